// The product on the Hopper pipeline: each plane finishes its strip and stores it through shared memory.
#include "strip.cuh"
#include "wgmma_pipeline.cuh"

struct Parameters {
  TensorMap out_map;
  Operands operands;
};

// Each plane has its own ring of slabs, so planes never wait for each other.
class Storer {
  const Parameters& parameters;
  char* const slabs;
  u32 next = 0;

 public:
  INLINE Storer(const Parameters& parameters, int index)
      : parameters(parameters), slabs(shared + SLABS_OFFSET + index * SLABS * SLAB_BYTES) {}

  INLINE void store(const Sum (&sums)[TILE_N / 2], const Tile& tile, int row, const Epilogue& epilogue,
                    const RowTerms (&rows)[2], const PlaneColumns<TILE_N>& columns) {
    const Problem& problem = parameters.operands.problem;
    const i64 matrix = problem.out.offset(problem.batch, tile.batch) + tile.split * problem.split_stride;
    // TMA stops at the edge of the matrix, but not at the end of a group.
    const bool by_tma = STORES_BY_TMA && (!GROUPED || (!tile.blank && row + STRIP_ROWS <= tile.row_end));
    UNROLL for (int offset = 0; offset < TILE_N; offset += SLAB_COLUMNS) {
      char* slab = slabs + next * SLAB_BYTES;
      next = next + 1 == SLABS ? 0 : next + 1;
      if (STORES_BY_TMA && is_first_lane()) await_box_stores<SLABS - 1>();
      __syncwarp();
      fill_slab(slab, sums, offset, epilogue, row, rows, columns);
      if (by_tma) publish_to_async_proxy();
      __syncwarp();
      const int column = tile.column + offset;
      if (!by_tma) drain_slab(slab, problem, tile, problem.out.data + matrix * problem.out_unit, row, column);
      if (STORES_BY_TMA && is_first_lane()) {
        const int3 at = {column * OutFormat::bytes, row, int(matrix)};
        if (by_tma) store_box(parameters.out_map, at, shared_address(slab), problem.out_streams);
        commit_box_stores();
      }
    }
  }

  INLINE ~Storer() {
    if (STORES_BY_TMA && is_first_lane()) await_box_stores<0>();
  }
};

INLINE void compute(const Parameters& parameters, int index) {
  const Problem& problem = parameters.operands.problem;
  if (STORES_BY_TMA && index == 0 && lane_index() == 0) prefetch_map(parameters.out_map);
  Consumer consumer(parameters.operands, index);
  Storer storer(parameters, index);
  Schedule schedule(problem);
  for (Tile tile; schedule.next(tile);) {
    if (tile.row + index / 4 * 64 >= tile.row_end) {
      consumer.skip(tile.steps);
      continue;
    }
    const int row = tile.row + index * STRIP_ROWS;
    const Epilogue epilogue(problem, tile.blank ? 0 : tile.batch);
    Sum sums[TILE_N / 2] = {};
    RowTerms rows[2];
    const auto columns = consumer.multiply(sums, tile, [&] {
      UNROLL for (int half = 0; half < 2; ++half) rows[half] = epilogue.row_terms(row + lane_index() / 4 + 8 * half);
      return PlaneColumns<TILE_N>(epilogue, tile.column);
    });
    if (row < tile.row_end) storer.store(sums, tile, row, epilogue, rows, columns);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  run_block(parameters.operands, [&](int index) { compute(parameters, index); });
}
