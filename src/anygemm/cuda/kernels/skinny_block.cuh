// What the two kernels for at most 16 rows or columns share: a block's place, and the way out for one sum.
// The wide operand takes the 16-row side of mma.sync, and the thin one its 8-row side.
#pragma once
#include "epilogue.cuh"

class SkinnyBlock {
  const Problem& problem;

 public:
  const Matrix &wide, &thin;
  const int wide_rows, thin_rows;
  u32 first_row, split, batch;

  INLINE SkinnyBlock(const Problem& problem, u32 tile_rows)
      : problem(problem),
        wide(WIDE_IS_A ? problem.a : problem.b),
        thin(WIDE_IS_A ? problem.b : problem.a),
        wide_rows(WIDE_IS_A ? problem.m : problem.n),
        thin_rows(WIDE_IS_A ? problem.n : problem.m) {
    const u32 tiles = ceil_div<u32>(wide_rows, tile_rows), splits = problem.splits;
    first_row = blockIdx.x % tiles * tile_rows;
    split = blockIdx.x / tiles % splits;
    batch = blockIdx.x / tiles / splits;
  }

  // Adds the sums of `planes` planes in order, and finishes one element in each thread.
  // `sum_of(plane, t, w)` is a plane's sum for thin row t and the tile's wide row w.
  template <class SumOf> INLINE void finish(u32 tile_rows, int planes, SumOf sum_of) const {
    const Epilogue epilogue(problem, batch);
    char* start = problem.out.start(problem.batch, batch) + split * problem.split_stride;
    for (u32 element = threadIdx.x; element < thin_rows * tile_rows; element += blockDim.x) {
      // Neighbouring threads lie along a row of the result.
      const int w = WIDE_IS_A ? element / thin_rows : element % tile_rows;
      const int t = WIDE_IS_A ? element % thin_rows : element / tile_rows;
      if (first_row + w >= wide_rows) continue;
      Sum sum = sum_of(0, t, w);
      for (int plane = 1; plane < planes; ++plane) sum = plus(sum, sum_of(plane, t, w));
      const int row = WIDE_IS_A ? first_row + w : t, column = WIDE_IS_A ? t : first_row + w;
      const auto value = epilogue.apply(sum, row, column, epilogue.row_terms(row), epilogue.column_terms(column));
      Run<OutFormat, 1> result = {};
      result.put(0, encode<OutFormat>(value));
      problem.out.store<OUT_ALIGNMENT>(start, row, column, result, 1);
    }
  }
};
