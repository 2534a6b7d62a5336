// One scan of a search on the Hopper pipeline.
#include "search/scan.cuh"
#include "gemm/wgmma_pipeline.cuh"

struct Parameters {
  Operands operands;  // This pass's queries and rows. Its padding reaches a multiple of 64 bytes.
  Problem whole;
  Search search;
};

INLINE void compute(const Parameters& parameters, int index) {
  const Problem& problem = parameters.operands.problem;
  Consumer<ScanOrder> consumer(parameters.operands, index);
  Scanner<TILE_N> scanner(parameters.search, parameters.whole, problem.n, shared + SLABS_OFFSET + index * Scanner<TILE_N>::STAGED_BYTES);
  ScanOrder order(problem);

  // With a short K a tile is over before a load returns, so its terms are fetched during the tile before.
  Tile coming;
  Scanner<TILE_N>::Columns columns;
  Scanner<TILE_N>::Queries queries;
  bool has_tile;
  int fetched_column = -1, staged_column = -1;
  const auto look_ahead = [&] {
    has_tile = order.next(coming);
    if (!has_tile) return;
    if (!ONE_STEP || coming.column != fetched_column) columns = scanner.fetch_columns(fetched_column = coming.column);
    queries = scanner.fetch_queries(coming.row + index * STRIP_ROWS);
  };

  Sum sums[TILE_N / 2] = {};
  for (look_ahead(); has_tile;) {
    const Tile tile = coming;
    if (tile.row + index / 4 * 64 >= tile.row_end) {
      consumer.skip(tile.steps);
      look_ahead();
      continue;
    }
    const int row = tile.row + index * STRIP_ROWS;
    if constexpr (PROMOTES)
      UNROLL for (Sum& sum : sums) sum = 0;
    const auto gates = consumer.multiply(sums, tile, [&] {
      if (!ONE_STEP || tile.column != staged_column) scanner.stage(columns), staged_column = tile.column;
      const auto gates = scanner.gates(queries, row, tile.column);
      look_ahead();
      return gates;
    }, [] {});
    if (row < tile.row_end) scanner.scan(sums, gates, row, tile.column);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  run_block<ScanOrder>(parameters.operands, [&](int index) { compute(parameters, index); });
}
