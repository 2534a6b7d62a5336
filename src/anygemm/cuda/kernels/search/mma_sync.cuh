// One scan of a search on the `mma_sync` pipeline.
#include "gemm/mma_sync_pipeline.cuh"
#include "search/scan.cuh"

struct Parameters {
  Problem problem;  // This pass's queries and rows.
  Problem whole;
  Search search;
};

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const Problem& problem = parameters.problem;
  // The stages are idle while a tile is scanned.
  Scanner<PLANE_N> scanner(parameters.search, parameters.whole, problem.n, shared + SCRATCH_OFFSET + plane_index() * Scanner<PLANE_N>::STAGED_BYTES);
  run_block<ScanOrder>(problem, [&](const Sums& sums, const Tile& tile, int first_row, int column, int) {
    if (first_row >= tile.row_end || column >= int(problem.n)) return;
    const auto columns = scanner.fetch_columns(column);
    Scanner<PLANE_N>::Queries queries[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) queries[strip] = scanner.fetch_queries(first_row + strip * STRIP_ROWS);
    scanner.stage(columns);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int row = first_row + strip * STRIP_ROWS;
      scanner.scan(sums[strip], scanner.gates(queries[strip], row, column), row, column);
    }
  });
}
