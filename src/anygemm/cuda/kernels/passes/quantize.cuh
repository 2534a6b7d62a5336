// `quantize` and `fake_quantize`, for any blocks and strides. A block of one piece is read once. Larger blocks, and a
// global scale, need a SURVEY launch first, which leaves partial extremes.
#include "passes/quantizing.cuh"

// Neighbouring teams follow the source's contiguous axis.
INLINE Block block_at(const Parameters& parameters, u32 index) {
  const u32 down = parameters.blocks_down, across = parameters.blocks_across;
  if constexpr (ROWS_ARE_FAST) return {index / down / across, index % down, index / down % across};
  else return {index / across / down, index / across % down, index % across};
}

INLINE Share share_of(const Parameters& parameters, Block block, u32 piece, bool exists) {
  const u32 across = parameters.pieces_across;
  const i64 top = i64(piece / across) * PIECE_ROWS, left = i64(piece % across) * PIECE_COLUMNS;
  const i64 row = block.row * parameters.block_rows + top, column = block.column * parameters.block_columns + left;
  Share share;
  share.first_row = row, share.first_column = column;
  share.rows = exists ? clamp<i64>(smaller(parameters.block_rows - top, parameters.rows - row), 0, PIECE_ROWS) : 0;
  share.columns = clamp<i64>(smaller(parameters.block_columns - left, parameters.columns - column), 0, PIECE_COLUMNS);
  return share;
}

// A team takes every `partial_count`-th piece of its block. For a global scale, all the matrices are one block.
INLINE void survey(const Parameters& parameters, u32 team) {
  const u32 blocks = parameters.blocks, pieces = parameters.pieces, step = parameters.partial_count;
  const u32 all_pieces = HAS_GLOBAL_SCALE ? pieces * u32(parameters.matrices) : pieces;
  const bool exists = team / blocks < step;
  const Block block = block_at(parameters, team % blocks);
  await_earlier_kernels();

  Extremes own = {};
  for (u32 piece = team / blocks; exists && piece < all_pieces; piece += step) {
    Share share = share_of(parameters, block, piece % pieces, true);
    share.read(parameters.source, parameters.source.start(parameters.batch, block.matrix + piece / pieces));
    Extremes found = share.extremes();
    if (HAS_GLOBAL_SCALE && !is_finite(found)) found = share.extremes_where([](float x) { return is_finite(x); });
    own = merged(own, found);
  }
  own = merged_across<TEAM, SPACING>(own);
  if (exists && member_index() == 0) parameters.partials[team] = own;
}

INLINE void quantize(const Parameters& parameters, u32 team) {
  const u32 blocks = parameters.blocks, index = ONE_PIECE ? team : team % blocks;
  const bool exists = ONE_PIECE ? team < blocks : team / blocks < u32(parameters.pieces);
  const u32 piece = ONE_PIECE ? 0 : team / blocks;
  const Block block = block_at(parameters, index);
  Share share = share_of(parameters, block, piece, exists);
  const char* source = parameters.source.start(parameters.batch, block.matrix);
  await_earlier_kernels();
  share.read(parameters.source, source);

  float global_scale = 1;
  if constexpr (HAS_GLOBAL_SCALE) {
    global_scale = global_scale_for(merged_partials<THREADS, 1>(parameters.partials, parameters.partial_count, 1));
    if (!WRITES_VALUES && team == 0) *parameters.global_scale = global_scale;
  }
  Extremes extremes = {};
  if constexpr (NEEDS_EXTREMES && ONE_PIECE) extremes = merged_across<TEAM, SPACING>(share.extremes());
  else if constexpr (NEEDS_EXTREMES)
    extremes = merged_partials<TEAM, SPACING>(parameters.partials + index, parameters.partial_count, blocks);
  share.write(parameters, block, extremes, global_scale, exists, piece == 0 && member_index() == 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  // After a survey the order is reversed, to start with what that has left in L2.
  const u32 group = !SURVEY && (HAS_GLOBAL_SCALE || !ONE_PIECE) ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 team = group * TEAMS + (INTERLEAVED ? threadIdx.x % TEAMS : threadIdx.x / TEAM);
  if constexpr (SURVEY) survey(parameters, team);
  else quantize(parameters, team);
}
