// An operand's parts: a value is (code - zero) * scale * global_scale + offset.
#pragma once
#include "common/matrix.cuh"
#include "common/ptx.cuh"

struct Scales {
  Matrix scale, zero, global_scale, offset;
  const char* group_index;
  i64 index_stride, groups;
};

// The scales of one matrix of a stack. S is its `Scaling`; an absent array reads as the value that changes nothing.
template <class S, class Real> class ScaleReader {
  const Scales& scales;
  const char *const scale_start, *const zero_start, *const global_start, *const offset_start;

  template <int AXIS, int SIZE> INLINE i64 block(i64 position) const {
    if constexpr (S::group_axis == AXIS) {
      using Index = typename S::Index;
      const i64 group = decode<Index>(read<Index>(scales.group_index + position * scales.index_stride));
      return clamp<i64>(group, 0, scales.groups - 1);
    } else if constexpr (SIZE == WHOLE_AXIS) {
      return 0;
    } else {
      return u64(position) / SIZE;
    }
  }

  template <class F> static INLINE Code<F> read(const char* at) { return load_with_neighbours<F::bytes>(at); }

 public:
  // The bits of one block. They are decoded apart, so that a load can run ahead of its use.
  struct Codes {
    Code<typename S::Scale> scale;
    Code<typename S::Zero> zero;
    Code<typename S::Offset> offset;
  };

  // One row's blocks, for a main loop: a load costs one multiply-add. It takes no group index along the row.
  struct Row {
    const char *scales, *zeros, *offsets;
    int scale_stride, zero_stride, offset_stride;

    static INLINE int block_of(u32 column) { return S::block_columns == WHOLE_AXIS ? 0 : column / S::block_columns; }

    INLINE Codes load(u32 column) const {
      const int block = block_of(column);
      return read_codes(scales + i64(block) * scale_stride, zeros + i64(block) * zero_stride, offsets + i64(block) * offset_stride);
    }

    INLINE void prefetch(u32 column) const {
      const i64 block = block_of(column);
      if constexpr (S::has_scale) prefetch_line(scales + block * scale_stride);
      if constexpr (S::has_zero) prefetch_line(zeros + block * zero_stride);
      if constexpr (S::has_offset) prefetch_line(offsets + block * offset_stride);
    }
  };

  INLINE ScaleReader(const Scales& scales, const Batch& batch, u32 index)
      : scales(scales),
        scale_start(scales.scale.start(batch, index)),
        zero_start(scales.zero.start(batch, index)),
        global_start(scales.global_scale.start(batch, index)),
        offset_start(scales.offset.start(batch, index)) {}

  INLINE Row row(i64 row) const {
    const i64 r = block<-2, S::block_rows>(row);
    return {scale_start + r * scales.scale.row_stride, zero_start + r * scales.zero.row_stride, offset_start + r * scales.offset.row_stride,
            int(scales.scale.column_stride), int(scales.zero.column_stride), int(scales.offset.column_stride)};
  }

  INLINE Codes load(i64 row_index, i64 column) const {
    const Row starts = row(row_index);
    const i64 c = block<-1, S::block_columns>(column);
    return read_codes(starts.scales + c * scales.scale.column_stride, starts.zeros + c * scales.zero.column_stride,
                      starts.offsets + c * scales.offset.column_stride);
  }

  static INLINE Codes read_codes(const char* scale, const char* zero, const char* offset) {
    Codes codes = {};
    if constexpr (S::has_scale) codes.scale = read<typename S::Scale>(scale);
    if constexpr (S::has_zero) codes.zero = read<typename S::Zero>(zero);
    if constexpr (S::has_offset) codes.offset = read<typename S::Offset>(offset);
    return codes;
  }

  static INLINE Real scale(Codes codes) { return value<typename S::Scale>(codes.scale, 1); }
  static INLINE Real zero(Codes codes) { return value<typename S::Zero>(codes.zero, 0); }
  static INLINE Real offset(Codes codes) { return value<typename S::Offset>(codes.offset, 0); }

  // A code's value, with each step rounded.
  static INLINE Real apply(Real x, Codes codes, Real global_scale) {
    if constexpr (S::has_zero) x = plus(x, -zero(codes));
    if constexpr (S::has_scale) x = times(x, scale(codes));
    if constexpr (S::has_global) x = times(x, global_scale);
    return S::has_offset ? plus(x, offset(codes)) : x;
  }

  INLINE Real global_scale() const {
    if constexpr (S::has_global) return value<typename S::Global>(read<typename S::Global>(global_start), 1);
    else return 1;
  }

  template <class F> static INLINE Real value(Code<F> code, Real if_absent) {
    if constexpr (is_same<F, Absent>) return if_absent;
    else if constexpr (has_pair_instruction<F> && F::exponent_bits == 4) return decode_half(e4m3_to_halves(code));
    else return Real(decode<F>(code));
  }
};
