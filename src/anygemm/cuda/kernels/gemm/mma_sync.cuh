// The product on the `mma_sync` pipeline.
#include "gemm/mma_sync_store.cuh"

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Joint<Problem> joint) {
  const Problem& problem = joint.own();
  run_block(problem, [&](const Sums& sums, const Tile& tile, int row, int column, int index) {
    store_strips(sums, problem, tile, row, column, index);
  });
}
