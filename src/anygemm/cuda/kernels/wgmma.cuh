// The Hopper pipeline: persistent blocks, a ring of stages that TMA fills, and warpgroups that multiply from it.
// Each warpgroup computes 64 rows of the tile. The blocks of a cluster each fetch a part of B for all of them.
#include "planes.cuh"
#include "strip.cuh"

using Roles = PlaneFlowPartition<PARTITION, THRESHOLD>;

struct Parameters {
  TensorMap a_map, b_map, out_map;
  Problem problem;
  i64 out_map_stride;  // The bytes that one step in `out_map`'s last coordinate stands for.
};

constexpr int A_BYTES = TILE_M * STEP_BYTES, B_BYTES = TILE_N * STEP_BYTES;
constexpr int PANEL_BYTES = 64 * STEP_BYTES;  // 64 rows of a K-major operand, or 64 x 64 elements of a transposed one.
constexpr int MMAS_PER_STEP = STEP_BYTES / 32;

extern __shared__ __align__(1024) char shared[];

// A position in the ring of stages. `full` says that a stage's data has landed; `empty`, that the cluster has read it.
struct Ring {
  u32 stage = 0, parity = 0;

  INLINE u32 a() const { return shared_address(shared) + stage * (A_BYTES + B_BYTES); }
  INLINE u32 b() const { return a() + A_BYTES; }
  INLINE u32 full() const { return shared_address(shared) + BARRIERS_OFFSET + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// ---- Loading

// One thread's walk over every step of every tile, for the operands of one flow.
template <Flow FLOW> class Loader {
  const Parameters& parameters;
  Schedule schedule;
  Ring ring;
  Tile tile = {};
  int a_matrix, b_matrix;

  template <int ROWS, bool TRANSPOSED, int BLOCKS>
  INLINE void load_operand(u32 destination, const TensorMap& map, int row, int matrix) const {
    const int part = blockIdx.x % BLOCKS, step = tile.first_step;
    if constexpr (TRANSPOSED) {
      UNROLL for (int panel = 0; panel < ROWS / 64; ++panel) {
        const int3 at = {2 * (row + 64 * panel), 64 * step + part * (64 / BLOCKS), matrix};
        load_box<BLOCKS>(destination + panel * PANEL_BYTES + part * (PANEL_BYTES / BLOCKS), map, at, ring.full());
      }
    } else {
      const int3 at = {step * STEP_BYTES, row + part * (ROWS / BLOCKS), matrix};
      load_box<BLOCKS>(destination + part * (ROWS / BLOCKS * STEP_BYTES), map, at, ring.full());
    }
  }

 public:
  static constexpr int BYTES = (A_FLOW == FLOW) * A_BYTES + (B_FLOW == FLOW) * B_BYTES;

  INLINE explicit Loader(const Parameters& parameters) : parameters(parameters), schedule(parameters.problem) {}

  INLINE bool load_step() {
    const Problem& problem = parameters.problem;
    while (tile.steps == 0) {
      if (!schedule.next(tile)) return false;
      a_matrix = problem.a.offset(problem.batch, tile.batch);
      b_matrix = problem.b.offset(problem.batch, tile.batch);
    }
    await_phase(ring.empty(), ring.parity ^ 1);
    arrive_expecting(ring.full(), BYTES);
    if constexpr (A_FLOW == FLOW) load_operand<TILE_M, A_TRANSPOSED, 1>(ring.a(), parameters.a_map, tile.row, a_matrix);
    if constexpr (B_FLOW == FLOW) load_operand<TILE_N, B_TRANSPOSED, CLUSTER>(ring.b(), parameters.b_map, tile.column, b_matrix);
    ring.advance();
    ++tile.first_step, --tile.steps;
    return true;
  }
};

// ---- Multiplying

// What tells wgmma where slice `mma` of an operand lies: 128-byte swizzle, and 1,024 bytes from one 8 rows to the next.
template <bool TRANSPOSED> INLINE u64 operand_descriptor(u32 address, int mma) {
  constexpr u64 LAYOUT = 1ull << 62 | u64(1024 >> 4) << 32 | u64(TRANSPOSED ? PANEL_BYTES >> 4 : 1) << 16;
  return LAYOUT + ((address & 0x3FFFF) >> 4) + mma * ((TRANSPOSED ? 16 * STEP_BYTES : 32) >> 4);
}

class Consumer {
  static constexpr bool LOADS = Loader<Flow::MAIN_ONLY>::BYTES > 0;

  const int index;  // Among the compute planes.
  Ring reading, releasing;
  Loader<Flow::MAIN_ONLY> loader;

  INLINE void load(int steps) {
    if constexpr (LOADS) {
      if (index == 0 && lane_index() == 0)
        for (int i = 0; i < steps; ++i) loader.load_step();
      __syncwarp();
    }
  }

  INLINE void release() {
    if constexpr (CLUSTER == 1) {
      if (lane_index() == 0) arrive(releasing.empty());
    } else {
      if (lane_index() < CLUSTER) arrive_in_block(releasing.empty(), lane_index());
    }
    releasing.advance();
    load(1);
  }

  INLINE void start_mmas(Sum (&sums)[MMA_N / 2], int column, bool accumulate) const {
    const u32 a = reading.a() + index / 4 * PANEL_BYTES, b = reading.b() + column * STEP_BYTES;
    pin(sums);
    begin_mmas();
    UNROLL for (int i = 0; i < MMAS_PER_STEP; ++i)
      mma(sums, operand_descriptor<A_TRANSPOSED>(a, i), operand_descriptor<B_TRANSPOSED>(b, i), accumulate || i > 0);
    commit_mmas();
  }

 public:
  INLINE Consumer(const Parameters& parameters, int index) : index(index), loader(parameters) { load(STAGES); }

  // `meanwhile` runs while the last MMAs do.
  template <int COUNT, class Work> INLINE auto multiply(Sum (&sums)[COUNT], int steps, Work meanwhile) {
    if constexpr (PROMOTES) {
      // The fp8 unit keeps about 14 bits, so each step is summed apart. The other warpgroup's MMAs hide the additions.
      Sum part[MMA_N / 2];
      for (int step = 0; step < steps; ++step, reading.advance()) {
        await_phase(reading.full(), reading.parity);
        UNROLL for (int column = 0; column < TILE_N; column += MMA_N) {
          start_mmas(part, column, false);
          await_mmas<0>();
          pin(part);
          if (column + MMA_N == TILE_N) release();
          UNROLL for (int i = 0; i < MMA_N / 2; ++i) sums[column / 2 + i] += part[i];
        }
      }
      return meanwhile();
    } else {
      // One step stays in flight, so a stage is released a step late.
      for (int step = 0; step < steps; ++step, reading.advance()) {
        await_phase(reading.full(), reading.parity);
        start_mmas(sums, 0, true);
        await_mmas<1>();
        if (step > 0) release();
      }
      const auto result = meanwhile();
      await_mmas<0>();
      pin(sums);
      if (steps > 0) release();
      return result;
    }
  }

  // For a warpgroup whose rows all lie past the edge: it leaves the tensor cores to the other.
  INLINE void skip(int steps) {
    for (int step = 0; step < steps; ++step, reading.advance()) {
      await_phase(reading.full(), reading.parity);
      __syncwarp();
      release();
    }
  }
};

// ---- Storing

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
    const Problem& problem = parameters.problem;
    const i64 matrix = problem.out.offset(problem.batch, tile.batch) + tile.split * problem.split_stride;
    // TMA stops at the edge of the matrix, but not at the end of a group.
    const bool by_tma = STORES_BY_TMA && (!GROUPED || (!tile.blank && row + STRIP_ROWS <= tile.row_end));
    UNROLL for (int offset = 0; offset < TILE_N; offset += SLAB_COLUMNS) {
      char* slab = slabs + next * SLAB_BYTES;
      next = next + 1 == SLABS ? 0 : next + 1;
      if (STORES_BY_TMA && lane_index() == 0) await_box_stores<SLABS - 1>();
      __syncwarp();
      fill_slab(slab, sums, offset, epilogue, row, rows, columns);
      if (by_tma) publish_to_async_proxy();
      __syncwarp();
      const int column = tile.column + offset;
      if (!by_tma) drain_slab(slab, problem, tile, problem.out.data + matrix * parameters.out_map_stride, row, column);
      if (STORES_BY_TMA && lane_index() == 0) {
        if (by_tma) store_box(parameters.out_map, {column * OutFormat::bytes, row, int(matrix)}, shared_address(slab));
        commit_box_stores();
      }
    }
  }

  INLINE ~Storer() {
    if (STORES_BY_TMA && lane_index() == 0) await_box_stores<0>();
  }
};

// ---- The kernel

INLINE void compute(const Parameters& parameters, int index) {
  const Problem& problem = parameters.problem;
  Consumer consumer(parameters, index);
  Storer storer(parameters, index);
  Schedule schedule(problem);
  for (Tile tile; schedule.next(tile);) {
    if (tile.row + index / 4 * 64 >= tile.row_end) {
      consumer.skip(tile.steps);
      continue;
    }
    const int row = tile.row + index * STRIP_ROWS;
    const Epilogue epilogue(problem, tile.batch);
    Sum sums[TILE_N / 2] = {};
    RowTerms rows[2];
    const auto columns = consumer.multiply(sums, tile.steps, [&] {
      UNROLL for (int half = 0; half < 2; ++half) rows[half] = epilogue.row_terms(row + lane_index() / 4 + 8 * half);
      return PlaneColumns<TILE_N>(epilogue, tile.column, tile.blank);
    });
    if (row < tile.row_end) storer.store(sums, tile, row, epilogue, rows, columns);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const int plane = plane_index();
  const bool is_leader = Roles::elect_load_leader(plane, lane_index());
  if (is_leader) {
    prefetch_map(parameters.a_map);
    prefetch_map(parameters.b_map);
    if (STORES_BY_TMA) prefetch_map(parameters.out_map);
    for (Ring ring; ring.parity == 0; ring.advance()) {
      init_barrier(ring.full(), A_FLOW == B_FLOW ? 1 : 2);
      init_barrier(ring.empty(), COMPUTE_PLANES * CLUSTER);
    }
    publish_barriers();
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) sync_cluster();
  await_earlier_kernels();

  if (Roles::is_load_plane(plane)) {
    if constexpr (TRADES_REGISTERS) shrink_registers<40>();
    if constexpr (Loader<Flow::LOAD_ONLY>::BYTES > 0)
      if (is_leader)
        for (Loader<Flow::LOAD_ONLY> loader(parameters); loader.load_step();) {}
  } else {
    if constexpr (TRADES_REGISTERS) grow_registers<232>();
    compute(parameters, Roles::compute_index(plane));
  }

  // A block's barriers must outlive its peer's last signal.
  if constexpr (CLUSTER > 1) sync_cluster();
}
