// The sums that the guard does not pass, each as one chain of fused multiply-adds in the order of K.
// It is the `mma_sync` pipeline, on only those tiles that have such an element.
#include "gemm/mma_sync_store.cuh"
#include "wide/guard.cuh"

struct Parameters {
  Problem problem;  // It comes first, so that a schedule can find the guard from it.
  Guard guard;
};

class DoubtfulTiles : Schedule {
  static constexpr int RUN = 8, ACROSS = TILE_N / RUN, DOWN = 32 * COMPUTE_PLANES / ACROSS;

  const Parameters& parameters;

  INLINE bool has_failure(const Tile& tile) const {
    const auto& [problem, guard] = parameters;
    const int column = tile.column + threadIdx.x % ACROSS * RUN, count = problem.n - column;
    bool fails = false;
    if (count > 0) {
      const auto columns = guard.columns<RUN>(problem.batch, tile.batch, column);
      UNROLL for (int pass = 0; pass < TILE_M; pass += DOWN) {
        const int row = smaller<int>(tile.row + (pass + threadIdx.x / ACROSS) % TILE_M, tile.row_end - 1);
        const Line line = guard.row(problem.batch, tile.batch, row);
        const auto sizes = guard.sizes_at<RUN>(problem.batch, tile.batch, row, column);
        UNROLL for (int i = 0; i < RUN; ++i) fails |= (i < count) & !guard.passes(line, columns.at[i], sizes.get(i));
      }
    }
    return __syncthreads_or(fails);
  }

 public:
  INLINE explicit DoubtfulTiles(const Problem& problem) : Schedule(problem), parameters(reinterpret_cast<const Parameters&>(problem)) {}

  INLINE bool next(Tile& tile) {
    while (Schedule::next(tile))
      if (has_failure(tile)) return true;
    return false;
  }
};

extern "C" __global__ void __launch_bounds__(32 * COMPUTE_PLANES, BLOCKS_PER_SM) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  run_block<DoubtfulTiles>(parameters.problem, [&](const Sums& sums, const Tile& tile, int row, int column, int index) {
    store_strips(sums, parameters.problem, tile, row, column, index);
  });
}
