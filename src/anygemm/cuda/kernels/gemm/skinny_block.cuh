// What the kernels for at most 16 rows or columns share: a block's place, and the way out for one sum.
// The wide operand takes the 16-row side of mma.sync, and the thin one its 8-row side.
// A block's wide rows come in eights. With a gate, which only a wide b has, every other eight is the gate's.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/skinny_groups.cuh"

class SkinnyBlock {
  const Problem& problem;
  const u32 tile_rows;  // Of the result.

  INLINE void store(int row, int column, Code<OutFormat> code) const {
    Run<OutFormat, 1> result = {};
    result.put(0, code);
    char* start = problem.out.start(problem.batch, place.batch) + place.split * problem.split_stride;
    problem.out.store<OUT_ALIGNMENT>(start, row, column, result, 1);
  }

  INLINE int wide_index(int row) const { return smaller<int>(place.first_row + row / (8 * B_COUNT) * 8 + row % 8, wide_rows - 1); }

 public:
  const Matrix& thin;
  const int wide_rows;
  int thin_rows;
  struct { u32 first_row, split, batch, first_thin_row; } place;

  INLINE SkinnyBlock(const Problem& problem, u32 read_rows)
      : problem(problem),
        tile_rows(read_rows / B_COUNT),
        thin(WIDE_IS_A ? problem.b[0] : problem.a),
        wide_rows(WIDE_IS_A ? problem.m : problem.n),
        thin_rows(WIDE_IS_A ? problem.n : problem.m),
        place{problem.block_index() * tile_rows} {
    if (const u32 index = problem.block_index(); u64(index) * tile_rows >= wide_rows) {  // Seldom; divisions would delay the first load.
      const u32 tiles = ceil_div<u32>(wide_rows, tile_rows), splits = problem.splits;
      place = {index % tiles * tile_rows, index / tiles % splits, index / tiles / splits};
    }
    if constexpr (GROUPED) {
      await_earlier_kernels();
      const GroupSlice slice = find_slice(problem, place.batch);
      place.batch = slice.group, place.first_thin_row = slice.first_row, thin_rows = slice.rows;
    }
  }

  // True if there is nothing to multiply. Rows past the last group become zeros here.
  INLINE bool finishes_at_once() const {
    if (!GROUPED || (thin_rows > 0 && place.batch < problem.batches)) return false;
    if (const u32 column = place.first_row + threadIdx.x; threadIdx.x < tile_rows && column < wide_rows)
      for (int i = 0; i < thin_rows; ++i) store(place.first_thin_row + i, column, {});
    return true;
  }

  // The start of one of the rows that the block reads. Those past the edge repeat the last; their sums are dropped.
  INLINE const char* wide_row(int row) const {
    const Matrix& wide = WIDE_IS_A ? problem.a : problem.b[row / 8 % B_COUNT];
    return wide.start(problem.batch, place.batch) + wide_index(row) * wide.row_stride;
  }

  // Keeps memory busy while the kernel before drains, with the start of each row's range of K.
  // More than it can deliver meanwhile would delay the first loads.
  INLINE void prefetch_rows(i64 first_byte, i64 end_byte) const {
    constexpr u32 ALL_LINES = 5 * 1024 * 1024 / 128;
    const u32 rows = tile_rows * B_COUNT, lines = ALL_LINES / rows / gridDim.x;
    if (!GROUPED && threadIdx.x < rows) prefetch_range(wide_row(threadIdx.x) + first_byte, clamp<i64>(end_byte - first_byte, 0, 128 * lines));
  }

  template <class Reader> INLINE Reader wide_reader(int row) const {
    return Reader(WIDE_IS_A ? problem.a_scales : problem.b_scales[row / 8 % B_COUNT], problem.batch, place.batch);
  }

  template <class Reader> INLINE auto wide_scales(int row) const { return wide_reader<Reader>(row).row(wide_index(row)); }

  INLINE const char* thin_row(int row) const {
    const u32 index = (GROUPED ? place.first_thin_row : 0) + smaller(row, thin_rows - 1);
    return thin.start(problem.batch, place.batch) + (INDEXES_A ? problem.a_rows[index] : index) * thin.row_stride;
  }

  // Adds the sums of `planes` planes in order, and finishes them. The block has a thread for each row that it reads.
  // `sum_of(plane, t, w)` is a plane's sum for thin row t and the block's wide row w.
  template <class SumOf> INLINE void finish(int planes, SumOf sum_of) const {
    const Epilogue epilogue(problem, place.batch);
    // Neighbouring threads lie along a row of the result, and each keeps to one column.
    const u32 rows_left = smaller(tile_rows, wide_rows - place.first_row);
    const u32 across = WIDE_IS_A ? thin_rows : tile_rows, down = blockDim.x / across, first = threadIdx.x / across;
    const u32 own = threadIdx.x - first * across;
    if (first >= down || (!WIDE_IS_A && own >= rows_left)) return;
    const int column = WIDE_IS_A ? own : place.first_row + own;
    const ColumnTerms column_terms = epilogue.column_terms(column);
    for (u32 i = first; i < (WIDE_IS_A ? rows_left : thin_rows); i += down) {
      const int w = WIDE_IS_A ? i : own + GATED * (own / 8 * 8), t = WIDE_IS_A ? own : i;
      const int row = i + (WIDE_IS_A ? place.first_row : GROUPED ? place.first_thin_row : 0);
      const auto total = [&](int wide) {
        Sum sum = sum_of(0, t, wide);
        for (int plane = 1; plane < planes; ++plane) sum = plus(sum, sum_of(plane, t, wide));
        return sum;
      };
      const Sum sum = total(w), gate = GATED ? total(w + 8) : sum;
      store(row, column, encode<OutFormat>(epilogue.apply(sum, row, column, epilogue.row_terms(row), column_terms, gate)));
    }
  }
};
