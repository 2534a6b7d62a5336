// The pipeline for every chip since Ampere: cp.async fills a ring of stages, and each plane multiplies its own
// rectangle of the tile from registers. The block meets at one barrier a step, whatever the planes' roles.
#pragma once
#include "gemm/cuda_cores.cuh"
#include "gemm/fragments.cuh"
#include "common/planes.cuh"

using Roles = PlaneFlowPartition<PARTITION, THRESHOLD>;
using PlainMultiplier = Choose<ON_TENSOR_CORES, TensorCores<Sum>, CudaCores<Sum>>;

// One thread's share of an operand's copies. Neighbouring threads cover the ROW_BYTES that a row has in one step.
// Bytes past the end of K arrive as zeros. Rows past the edge keep whatever was there, and their sums are dropped.
template <int ROWS, int ROW_BYTES, int ALIGNMENT, int START, Flow FLOW, Flow OWN_FLOW> class Loader {
  static constexpr int UNIT = common_unit(ROW_BYTES, ALIGNMENT), UNITS = ROW_BYTES / UNIT;
  static constexpr int ACROSS = UNITS > 8 ? UNITS : UNITS > 4 ? 8 : UNITS > 2 ? 4 : UNITS;
  static constexpr int PASS_ROWS = 32 / ACROSS * (FLOW == Flow::MAIN_ONLY ? COMPUTE_PLANES : LOAD_PLANES);

  const char* source;
  i64 pass_stride;
  int row, byte, rows_left;

  INLINE u32 place(u32 stage, int pass) const {
    const u32 within = ROW_BYTES == STEP_BYTES ? staged(row + pass % 8, byte) : (row + pass % 8) * ROW_BYTES + byte;
    return shared_address(shared) + stage + within + (START + pass / 8 * 8 * ROW_BYTES);
  }

 public:
  INLINE Loader(const Problem& problem, const Matrix& matrix, const Tile& tile, int first_row, int row_end, int plane) {
    row = 32 / ACROSS * Roles::load_index(plane, FLOW) + lane_index() / ACROSS;
    byte = lane_index() % ACROSS * UNIT;
    rows_left = UNITS == ACROSS || byte < ROW_BYTES ? smaller(row_end - first_row, ROWS) - row : 0;
    pass_stride = PASS_ROWS * matrix.row_stride;
    source = matrix.start(problem.batch, tile.batch) + i64(first_row + row) * matrix.row_stride +
             i64(tile.first_step) * ROW_BYTES + byte;
  }

  INLINE void load_quarter(u32 stage, int quarter, bool wanted) const {
    if constexpr (FLOW == OWN_FLOW) {
      const int rows = wanted ? rows_left : 0;
      UNROLL for (int i = quarter; i * PASS_ROWS < ROWS; i += 4)
        copy_async_if<UNIT>(i * PASS_ROWS < rows, place(stage, i * PASS_ROWS), source + i * pass_stride);
    }
  }

  // For a last step that K does not fill. As a rolled loop, NVRTC 13.0 advances a register that the next loop reads.
  INLINE void load_part(u32 stage, int step_bytes) const {
    const int valid_bytes = clamp(step_bytes * ROW_BYTES / STEP_BYTES - byte, 0, UNIT);
    if constexpr (FLOW == OWN_FLOW)
      UNROLL for (int i = 0; i * PASS_ROWS < ROWS; ++i)
        if (i * PASS_ROWS < rows_left) copy_async<UNIT>(place(stage, i * PASS_ROWS), source + i * pass_stride, valid_bytes);
  }

  INLINE void advance() { source += ROW_BYTES; }
};

// The same for a turned operand. Neighbouring threads cover its ROWS elements at one place along K.
// Python has chosen an ALIGNMENT that leaves no copy across the edge. Only compute planes load.
template <class F, int ROWS, int ALIGNMENT, int START> class TurnedLoader {
  static constexpr int DEPTH = STEP_BYTES / F::bytes, ACROSS = ROWS * F::bytes / ALIGNMENT, PASS_DEPTH = 32 * COMPUTE_PLANES / ACROSS;
  static_assert(32 * COMPUTE_PLANES % ACROSS == 0 && DEPTH % PASS_DEPTH == 0);

  const char* source;
  i64 pass_stride;
  int k, byte;
  bool exists;

  INLINE u32 place(u32 stage, int pass) const {
    return shared_address(shared) + stage + START + staged_turned<F, ROWS>(k + pass, byte);
  }

 public:
  INLINE TurnedLoader(const Problem& problem, const Matrix& matrix, const Tile& tile, int first_row, int row_end, int) {
    k = threadIdx.x / ACROSS, byte = threadIdx.x % ACROSS * ALIGNMENT;
    exists = byte / F::bytes < row_end - first_row;
    pass_stride = PASS_DEPTH * matrix.column_stride;
    source = matrix.start(problem.batch, tile.batch) + i64(first_row) * F::bytes + byte + (i64(tile.first_step) * DEPTH + k) * matrix.column_stride;
  }

  INLINE void load_quarter(u32 stage, int quarter, bool wanted) const {
    UNROLL for (int i = quarter; i * PASS_DEPTH < DEPTH; i += 4)
      copy_async_if<ALIGNMENT>(wanted && exists, place(stage, i * PASS_DEPTH), source + i * pass_stride);
  }

  INLINE void load_part(u32 stage, int step_bytes) const {
    UNROLL for (int i = 0; i * PASS_DEPTH < DEPTH; ++i)
      if (exists)
        copy_async<ALIGNMENT>(place(stage, i * PASS_DEPTH), source + i * pass_stride, (k + i * PASS_DEPTH) * F::bytes < step_bytes ? ALIGNMENT : 0);
  }

  INLINE void advance() { source += DEPTH / PASS_DEPTH * pass_stride; }
};

INLINE u32 following(u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }

// __syncthreads must be one instruction for the whole block, and load planes reach the barrier from their own code.
INLINE void sync_roles() {
  if constexpr (LOAD_PLANES == 0) __syncthreads();
  else sync_block();
}

// One thread's copies for one tile.
template <Flow FLOW> class Feed {
  template <int START>
  using LoaderOfB = Choose<B_TURNED, TurnedLoader<BFormat, OUT_N, B_ALIGNMENT, START>, Loader<OUT_N, B_ROW_BYTES, B_ALIGNMENT, START, B_FLOW, FLOW>>;

  Choose<A_TURNED, TurnedLoader<AFormat, TILE_M, A_ALIGNMENT, 0>, Loader<TILE_M, STEP_BYTES, A_ALIGNMENT, 0, A_FLOW, FLOW>> a;
  LoaderOfB<TILE_M * STEP_BYTES> b;
  LoaderOfB<TILE_M * STEP_BYTES + OUT_N * B_ROW_BYTES> gate;
  int steps_left, last_step_bytes;
  u32 filling = 0;

 public:
  // Starts to fill every stage but the last.
  INLINE Feed(const Problem& problem, const Tile& tile, int plane)
      : a(problem, problem.a, tile, tile.row, tile.row_end, plane),
        b(problem, problem.b[0], tile, tile.column, problem.n, plane),
        gate(problem, problem.b[GATED], tile, tile.column, problem.n, plane),
        steps_left(tile.steps),
        last_step_bytes(smaller<i64>(problem.k_bytes - i64(tile.first_step + tile.steps - 1) * STEP_BYTES, STEP_BYTES)) {
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 1; ++i) load_step();
  }

  // Groups are committed even when empty, so that the number in flight is a constant.
  INLINE void load_quarter(int quarter) {
    const bool whole = steps_left > (last_step_bytes < STEP_BYTES);
    a.load_quarter(filling, quarter, whole), b.load_quarter(filling, quarter, whole);
    if constexpr (GATED) gate.load_quarter(filling, quarter, whole);
    if (quarter < 3) return;
    if (!whole && steps_left == 1) {
      a.load_part(filling, last_step_bytes), b.load_part(filling, last_step_bytes);
      if constexpr (GATED) gate.load_part(filling, last_step_bytes);
    }
    a.advance(), b.advance(), gate.advance();
    commit_copies();
    filling = following(filling);
    --steps_left;
  }

  INLINE void load_step() {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) load_quarter(quarter);
  }
};

// The last stage is free for `finish`: the next tile reaches it only after a barrier.
constexpr int SCRATCH_OFFSET = (STAGES - 1) * STAGE_BYTES;

// The life of a plane: a compute plane's flow is MAIN_ONLY, and a load plane's is LOAD_ONLY.
template <Flow FLOW, class Order, class Multiplier, class Finish> INLINE void run_plane(const Problem& problem, int plane, Finish finish) {
  Order schedule(problem);
  for (Tile tile; schedule.next(tile);) {
    Feed<FLOW> feed(problem, tile, plane);
    u32 reading = (STAGES - 1) * STAGE_BYTES;
    const auto await_next = [&] {
      await_copies<STAGES - 2>();
      sync_roles();
      return reading = following(reading);
    };

    if constexpr (FLOW == Flow::MAIN_ONLY) {
      const int index = Roles::compute_index(plane);
      const int row = index % (TILE_M / PLANE_M) * PLANE_M, column = index / (TILE_M / PLANE_M) * (PLANE_N / B_COUNT);
      Sums sums = {};
      Multiplier multiplier(problem, tile, row, column);
      await_next();
      multiplier.begin();
      const auto refill = [&](int quarter) { feed.load_quarter(quarter); };
      _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step) multiplier.multiply(sums, reading, refill, await_next);
      sync_roles();  // A plane fetches one slice past its last step, from a stage that is about to be reused.
      multiplier.end(sums, shared + SCRATCH_OFFSET, index);
      finish(sums, tile, tile.row + row, tile.column + column, index);
    } else {
      await_next();
      _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step) feed.load_step(), await_next();
      sync_roles();
    }
  }
}

// Gives each plane its role. After each tile, a compute plane calls `finish(sums, tile, row, column, index)`.
template <class Order = Schedule, class Multiplier = PlainMultiplier, class Finish>
INLINE void run_block(const Problem& problem, Finish finish) {
  const int plane = plane_index();
  await_earlier_kernels();
  if (Roles::is_compute_plane(plane)) run_plane<Flow::MAIN_ONLY, Order, Multiplier>(problem, plane, finish);
  else if constexpr (LOAD_PLANES > 0) run_plane<Flow::LOAD_ONLY, Order, Multiplier>(problem, plane, finish);
}
