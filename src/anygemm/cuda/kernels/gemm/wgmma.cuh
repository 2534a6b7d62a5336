// The product on the Hopper pipeline: each plane finishes its strip and stores it through shared memory.
#include "gemm/strip.cuh"
#include "gemm/wgmma_pipeline.cuh"

struct Parameters {
  TensorMap out_map;
  Operands operands;
};

INLINE const Problem& problem_in(const Parameters& parameters) { return parameters.operands.problem; }

// Each plane has its own ring of slabs, so planes never wait for each other. A tile takes longer to leave than to
// finish, so its last KEPT_SLABS wait in spare registers, and leave during the next tile's first steps.
class Storer {
  static constexpr int FIRST_KEPT_COLUMN = OUT_N - KEPT_SLABS * SLAB_COLUMNS;

  const Parameters& parameters;
  char* const slabs;
  u32 next = 0;
  SlabValues kept[larger(KEPT_SLABS, 1)];
  int next_kept = KEPT_SLABS;
  int3 at;  // Of the next slab to leave by TMA.

  INLINE char* fill(const SlabValues& values) {
    char* slab = slabs + next * SLAB_BYTES;
    next = next + 1 == SLABS ? 0 : next + 1;
    if (STORES_BY_TMA && is_first_lane()) await_box_stores<SLABS - 1>();
    __syncwarp();
    values.fill(slab);
    if constexpr (STORES_BY_TMA) publish_to_async_proxy();
    __syncwarp();
    return slab;
  }

  // A group is committed for each slab, even an empty one, so that `fill` can count them.
  INLINE void send(const char* slab, bool wanted) {
    if (STORES_BY_TMA && is_first_lane()) {
      if (wanted) store_box(parameters.out_map, at, shared_address(slab), parameters.operands.problem.out_streams);
      commit_box_stores();
    }
    at.x += SLAB_ROW_BYTES;
  }

  INLINE void send_all_kept() {
    _Pragma("unroll 1") while (KEPT_SLABS > 0 && next_kept < KEPT_SLABS) send_one_kept();
  }

 public:
  INLINE Storer(const Parameters& parameters, int index)
      : parameters(parameters), slabs(shared + SLABS_OFFSET + index * SLABS * SLAB_BYTES) {}

  INLINE void store(const Sum (&sums)[TILE_N / 2], const Tile& tile, int row, const Epilogue& epilogue,
                    const RowTerms (&rows)[2], const PlaneColumns<OUT_N>& columns) {
    static_assert(KEPT_SLABS == 0 || (STORES_BY_TMA && !GROUPED));
    const Problem& problem = parameters.operands.problem;
    const i64 matrix = problem.out.offset(problem.batch, tile.batch) + tile.split * problem.split_stride;
    // TMA stops at the edge of the matrix, but not at the end of a group.
    const bool by_tma = STORES_BY_TMA && (!GROUPED || (!tile.blank && row + STRIP_ROWS <= tile.row_end));
    send_all_kept();
    at = {tile.column * OutFormat::bytes, row, int(matrix)};
    UNROLL for (int offset = 0; offset < FIRST_KEPT_COLUMN; offset += SLAB_COLUMNS) {
      SlabValues values;
      values.finish(sums, offset, epilogue, row, rows, columns);
      const char* slab = fill(values);
      if (!by_tma) drain_slab(slab, problem, tile, problem.out.data + matrix * problem.out_unit, row, tile.column + offset);
      send(slab, by_tma);
    }
    UNROLL for (int i = 0; i < KEPT_SLABS; ++i) kept[i].finish(sums, FIRST_KEPT_COLUMN + i * SLAB_COLUMNS, epilogue, row, rows, columns);
    next_kept = 0;
  }

  INLINE void send_one_kept() {
    if (KEPT_SLABS == 0 || next_kept == KEPT_SLABS) return;
    UNROLL for (int i = 0; i < KEPT_SLABS; ++i)
      if (i == next_kept) send(fill(kept[i]), true);  // Registers can only be named by constants.
    ++next_kept;
  }

  INLINE ~Storer() {
    send_all_kept();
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
    const auto fetch_terms = [&] {
      UNROLL for (int half = 0; half < 2; ++half) rows[half] = epilogue.row_terms(row + lane_index() / 4 + 8 * half);
      return PlaneColumns<OUT_N>(epilogue, tile.column);
    };
    const auto columns = consumer.multiply(sums, tile, fetch_terms, [&] { storer.send_one_kept(); });
    if (row < tile.row_end) storer.store(sums, tile, row, epilogue, rows, columns);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Joint<Parameters> joint) {
  const Parameters& parameters = joint.own();
  run_block(parameters.operands, [&](int index) { compute(parameters, index); });
}
