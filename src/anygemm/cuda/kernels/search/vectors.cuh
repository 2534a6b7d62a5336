// Reading the values of rows in any format and layout, with their scales.
#pragma once
#include "common/scales.cuh"

// ALIGNMENT divides the address of each row if HAS_RUNS, in which case rows are contiguous, and else of each element.
template <class F, class S, bool HAS_RUNS, int ALIGNMENT> struct Vectors {
  static constexpr bool IS_PLAIN = HAS_RUNS && !S::any;

  Matrix codes;
  Scales scales;
  i64 length;

  // `column` is a multiple of COUNT, and the values lie within the row.
  template <class T, int COUNT> INLINE void read_inside(i64 row, int column, T (&values)[COUNT]) const {
    if constexpr (HAS_RUNS && COUNT * F::bits % 8 == 0) {
      using Codes = Run<F, COUNT>;
      constexpr int UNIT = common_unit(ALIGNMENT, Codes::bytes);
      const Codes run = Codes::template load<UNIT>(codes.data + row * codes.row_stride + column / COUNT * Codes::bytes);
      UNROLL for (int i = 0; i < COUNT; ++i) values[i] = scaled(T(decode<F>(run.get(i))), row, column + i);
    } else {
      UNROLL for (int i = 0; i < COUNT; ++i) values[i] = at<T>(row, column + i);
    }
  }

  // The same, with zeros past the end.
  template <class T, int COUNT> INLINE void read_last(i64 row, int column, T (&values)[COUNT]) const {
    UNROLL for (int i = 0; i < COUNT; ++i) values[i] = column + i < int(length) ? at<T>(row, column + i) : 0;
  }

  template <class T, int COUNT> INLINE void read(i64 row, int column, T (&values)[COUNT]) const {
    if (column + COUNT <= int(length)) read_inside(row, column, values);
    else read_last(row, column, values);
  }

  template <class T> INLINE T at(i64 row, int column) const {
    if constexpr (HAS_RUNS && F::bits >= 8) {
      const char* const element = codes.data + row * codes.row_stride + column * F::bytes;
      return scaled(T(decode<F>(Run<F, 1>::template load<common_unit(ALIGNMENT, F::bytes)>(element).get(0))), row, column);
    } else {
      return scaled(T(decode<F>(codes.load<F, ALIGNMENT>(codes.data, row, column))), row, column);
    }
  }

  INLINE void prefetch(i64 row, int column) const {
    if (HAS_RUNS && column < int(length)) prefetch_line(codes.data + row * codes.row_stride + column / 8 * F::bits);
  }

 private:
  template <class T> INLINE T scaled(T code, i64 row, int column) const {
    if constexpr (S::any) {
      const ScaleReader<S, T> reader(scales, {{1}}, 0);
      return reader.apply(code, reader.load(row, column), reader.global_scale());
    } else {
      return code;
    }
  }
};

// Squares are summed in float64, where those of float32 neither overflow nor vanish.
INLINE double inverse_norm(double squares) { return squares > 0 ? rsqrt(squares) : 0; }
