// The `mma_sync` pipeline for narrow weights: their codes are staged, and each plane decodes its columns in registers.
#include "gemm/mma_sync_store.cuh"
#include "weights/turn_scales.cuh"

class DecodedColumns {
  static constexpr int STEP_ELEMENTS = STEP_BYTES / 2;
  using Scale = Weights::Scale<WeightScaling>;

  const Weights decoder{};
  const u32 start;
  TurnScales<Scale, EIGHTS, STEP_ELEMENTS, 1> scales;
  u32 turn = -1;
  Scale scale[EIGHTS];

 public:
  INLINE DecodedColumns(const Problem& problem, const Tile& tile, int column)
      : start(TILE_M * STEP_BYTES + (column + lane_index() / 4) * B_ROW_BYTES),
        scales(problem, tile, tile.first_step, [&](int j) { return eight_row(j) + column + lane_index() / 4; }) {}

  INLINE void fetch(u32 (&b)[EIGHTS][2], u32 stage, int slice) {
    if (slice == 0 && ++turn % scales.SPAN == 0) scales.advance();
    UNROLL for (int j = 0; j < EIGHTS; ++j) {
      scales.update(scale[j], j, turn, 16 * slice);
      // The compiler keeps only the loads that this slice needs.
      const auto codes = Run<WeightFormat, STEP_ELEMENTS>::load<common_unit(B_ROW_BYTES, 16)>(shared + stage + start + eight_row(j) * B_ROW_BYTES);
      UNROLL for (int half = 0; half < 2; ++half) b[j][half] = decoder.neighbours(codes.words, 2 * slice + half, lane_index() % 4, scale[j]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * COMPUTE_PLANES, BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Joint<Problem> joint) {
  const Problem& problem = joint.own();
  Weights::fill_table(threadIdx.x, blockDim.x);
  run_block<Schedule, TensorCores<Sum, DecodedColumns>>(problem, [&](Sums& sums, const Tile& tile, int row, int column, int index) {
    UNROLL for (auto& strip : sums) UNROLL for (Sum& sum : strip) sum /= Weights::UNIT;
    store_strips(sums, problem, tile, row, column, index);
  });
}
