// Decides, for each element, whether rounding its row and column to whole numbers keeps it inside the ordinary bound.
#pragma once
#include "common/matrix.cuh"

// A row of a, or a column of b. `slack` and `size` count in the unit of its plane of magnitudes.
struct alignas(8) Line {
  float size;   // At least the sum of its magnitudes. NaN if it is not finite.
  u16 slack;    // In bfloat16: the step that it was rounded to, or 0 if that changed nothing.
  short shift;  // It was multiplied by 2 to this power.
};

template <int COUNT> struct alignas(16) Lines { Line at[COUNT]; };

struct Guard {
  Matrix a_lines, b_lines;
  Matrix sizes;  // The product of the magnitudes, in bfloat16.
  double tolerance;

  INLINE Line row(const Batch& batch, u32 matrix, int index) const { return reinterpret_cast<const Line*>(a_lines.start(batch, matrix))[index]; }

  // These and the rows of sizes are padded to whole runs.
  template <int COUNT> INLINE Lines<COUNT> columns(const Batch& batch, u32 matrix, int first) const {
    return *reinterpret_cast<const Lines<COUNT>*>(b_lines.start(batch, matrix) + first * sizeof(Line));
  }

  template <int COUNT> INLINE auto sizes_at(const Batch& batch, u32 matrix, int row, int column) const {
    using Sizes = Run<Format<16, Family::FLOAT, 8, 7, Specials::IEEE>, COUNT>;
    return Sizes::template load<Sizes::bytes>(sizes.start(batch, matrix) + row * sizes.row_stride + 2ll * column);
  }

  // A slack is a power of two, so fusing the sum would change no bit.
  INLINE bool passes(Line a, Line b, u32 size) const {
    const auto value = [](u32 bfloat) { return __uint_as_float(bfloat << 16); };
    return value(a.slack) * b.size + value(b.slack) * a.size <= times(value(size), float(tolerance));
  }
};
