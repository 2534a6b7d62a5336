// How TMA brings one step of a tile's operand into a stage.
#pragma once
#include "gemm/ring.cuh"
#include "gemm/schedule.cuh"

// TMA is slow to fill in zeros, so an operand's last rows have a map with a shorter box. The rest of that stage keeps
// old data, which reaches only sums that are dropped.
struct OperandMaps {
  TensorMap whole, edge;

  INLINE void prefetch() const { prefetch_map(whole), prefetch_map(edge); }
};

// A tile's ROWS rows of a K-major operand, of which each of BLOCKS blocks fetches a part for all.
template <int ROWS, int ROW_BYTES, int BLOCKS> class TileRows {
  static constexpr int PART = ROWS / BLOCKS;

  int row, matrix, rows_left;

  static INLINE int own() { return blockIdx.x % BLOCKS * PART; }

 public:
  INLINE void place(int first_row, int first_matrix, int rows_from_there) {
    row = first_row + own(), matrix = first_matrix, rows_left = clamp(rows_from_there, 0, ROWS);
  }

  INLINE u32 bytes() const { return rows_left * ROW_BYTES; }

  INLINE void load(u32 destination, const OperandMaps& maps, int byte, u32 barrier, bool streams) const {
    if (rows_left <= own()) return;
    const TensorMap& map = rows_left - own() < PART ? maps.edge : maps.whole;
    load_box<BLOCKS>(destination + own() * ROW_BYTES, map, {byte, row, matrix}, barrier, streams);
  }
};

// The same for a 16-bit operand that is contiguous along its rows. It comes in panels.
template <int ROWS, int BLOCKS> class TileColumns {
  int row, matrix;

 public:
  INLINE void place(int first_row, int first_matrix, int) { row = first_row, matrix = first_matrix; }

  INLINE u32 bytes() const { return ROWS / 64 * PANEL_BYTES; }

  INLINE void load(u32 destination, const OperandMaps& maps, int byte, u32 barrier, bool streams) const {
    const int own = blockIdx.x % BLOCKS * (64 / BLOCKS);
    UNROLL for (int panel = 0; panel < ROWS / 64; ++panel)
      load_box<BLOCKS>(destination + panel * PANEL_BYTES + own * 128, maps.whole, {2 * (row + 64 * panel), byte / 2 + own, matrix},
                       barrier, streams);
  }
};

// A tile's rows of a that lie apart, by `Problem::a_rows`. TMA cannot fetch those, so PLANES planes copy them, in its
// layout: eight lanes take 128 bytes of a row. Each of their threads then arrives at the stage's barrier.
template <int ROWS, int PLANES> class IndexedRows {
  static constexpr int DOWN = 4 * PLANES, PASSES = ROWS / DOWN;

  const Problem& problem;
  u32 sources[ceil_div(PASSES, 8)];  // The eight lanes of a row keep the indices of eight passes between them.
  int rows_left;

  static INLINE u32 own() { return threadIdx.x / 8 % DOWN; }

 public:
  INLINE explicit IndexedRows(const Problem& problem) : problem(problem) {}

  INLINE void place(const Tile& tile) {
    rows_left = tile.row_end - tile.row - own();
    UNROLL for (int i = 0; i < ceil_div(PASSES, 8); ++i) {
      const int row = (8 * i + lane_index() % 8) * DOWN;
      sources[i] = row < rows_left ? problem.a_rows[tile.row + own() + row] : 0;
    }
  }

  // Rows past the group keep old data, which reaches only sums that are dropped.
  template <int BOXES> INLINE void load(u32 destination, int first_byte, u32 barrier) const {
    const int byte = first_byte + lane_index() % 8 * 16, k_bytes = problem.k_bytes;
    destination += swizzle<128>(own() * 128 + lane_index() % 8 * 16);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const u32 source = __shfl_sync(~0u, sources[pass / 8], pass % 8, 8);
      const char* from = problem.a.data + byte + u64(source) * u32(problem.a.row_stride);
      if (pass * DOWN < rows_left)
        UNROLL for (int box = 0; box < BOXES; ++box)
          copy_async_or_zeros(destination + (box * ROWS + pass * DOWN) * 128, from + 128 * box, byte + 128 * box >= k_bytes);
    }
    arrive_after_copies(barrier);
  }
};

// A tile's part of b, and behind it that of any gate. `Part` is one of the two classes above, for OUT_N rows.
template <class Part, int ROW_BYTES> class TileOfB {
  Part parts[B_COUNT];

 public:
  INLINE void place(const Problem& problem, const Tile& tile) {
    UNROLL for (int i = 0; i < B_COUNT; ++i)
      parts[i].place(tile.column, problem.b[i].offset(problem.batch, tile.batch), int(problem.n) - tile.column);
  }

  INLINE u32 bytes() const { return B_COUNT * parts[0].bytes(); }

  INLINE void load(u32 destination, const OperandMaps (&maps)[B_COUNT], int byte, u32 barrier, bool streams) const {
    UNROLL for (int i = 0; i < B_COUNT; ++i) parts[i].load(destination + i * OUT_N * ROW_BYTES, maps[i], byte, barrier, streams);
  }
};

struct Operands {
  OperandMaps a_maps, b_maps[B_COUNT];
  Problem problem;

  INLINE void prefetch_maps() const {
    a_maps.prefetch();
    UNROLL for (const OperandMaps& maps : b_maps) maps.prefetch();
  }
};

INLINE const Problem& problem_in(const Operands& operands) { return operands.problem; }

// A group's tile may start on any row, for which there is no map; it leaves the end of A to TMA's zeros.
template <class A, class B> INLINE void place_operands(const Problem& problem, const Tile& tile, A& a, B& b) {
  a.place(tile.row, problem.a.offset(problem.batch, tile.batch), int(problem.m) - (GROUPED ? 0 : tile.row));
  b.place(problem, tile);
}
