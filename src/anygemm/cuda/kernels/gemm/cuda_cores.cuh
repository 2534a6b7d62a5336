// How a plane of the `mma_sync` pipeline multiplies a stage on CUDA cores. Each sum takes its products in the order of K,
// and with CHAIN_STEPS it does so in chains: see `cuda/strict.py`.
// It is fastest on turned operands. The elements of K-major ones that meet in a product share a bank of registers.
#pragma once
#include "gemm/fragments.cuh"

// A lane's COUNT rows of a, or columns of b, over 16 bytes of K. The plane has LANES different sets of those.
// The tile has MATRICES matrices of ROWS rows, from START on, and the lane has an equal share of each.
template <class F, int COUNT, int LANES, bool IS_TURNED, int ROWS, int MATRICES, int START> class LaneLines {
  static constexpr int EACH = COUNT / MATRICES;

 public:
  static constexpr int DEPTH = 16 / F::bytes, RUN = IS_TURNED ? smaller(DEPTH, EACH) : 1;

  // Which of the plane's lines is a lane's ith.
  static INLINE constexpr int line(int lane, int i) { return (i / RUN * LANES + lane) * RUN + i % RUN; }

  Value<F> at[COUNT][DEPTH];

  INLINE void read(u32 stage, int first, int lane, int byte) {
    UNROLL for (int i = 0; i < COUNT; i += RUN) {
      const int within = line(0, i % EACH), start = START + i / EACH * ROWS * STEP_BYTES;
      if constexpr (IS_TURNED) {
        struct alignas(RUN * F::bytes) Neighbours { Value<F> at[RUN]; };
        const u32 own = stage + staged_turned<F, ROWS>(u32(byte) / F::bytes, (first + lane * RUN) * F::bytes);
        UNROLL for (int k = 0; k < DEPTH; ++k) {
          const auto run = read_shared<Neighbours>(own, start + (k * ROWS + within) * F::bytes);
          UNROLL for (int j = 0; j < RUN; ++j) at[i + j][k] = run.at[j];
        }
      } else {
        struct alignas(16) Chunk { Value<F> at[DEPTH]; };
        const auto chunk = read_shared<Chunk>(stage + (staged(first + lane + within % 8, 0) ^ byte), start + within / 8 * 8 * STEP_BYTES);
        UNROLL for (int k = 0; k < DEPTH; ++k) at[i][k] = chunk.at[k];
      }
    }
  }
};

template <class T> class CudaCores {
  static constexpr int ROWS = PLANE_M / 8, COLUMNS = PLANE_N / 4;
  using A = LaneLines<AFormat, ROWS, 8, A_TURNED, TILE_M, 1, 0>;
  using B = LaneLines<BFormat, COLUMNS, 4, B_TURNED, OUT_N, B_COUNT, TILE_M * STEP_BYTES>;
  using Strips = T[STRIPS][PLANE_N / 2];

  const int row, column;
  T chain[ROWS][COLUMNS] = {}, totals[ROWS][COLUMNS] = {};
  u32 steps = 0;

  // A load of 16 bytes takes half the time if lanes 1 apart, or else lanes 2 apart, read the same ones.
  static INLINE int row_lane() { return (lane_index() >> 1 & 1) | (lane_index() >> 2 & 6); }
  static INLINE int column_lane() { return (lane_index() & 1) | (lane_index() >> 1 & 2); }

  INLINE void end_chain() {
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; ++j) totals[i][j] = plus(totals[i][j], chain[i][j]), chain[i][j] = {};
    steps = 0;
  }

 public:
  INLINE CudaCores(const Problem&, const Tile&, int row, int column) : row(row), column(column) {}

  INLINE void begin() {}

  template <class Refill, class Await> INLINE void multiply(Strips&, u32 stage, Refill refill, Await await_next) {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) refill(quarter);
    _Pragma("unroll 4") for (int byte = 0; byte < STEP_BYTES; byte += 16) {
      A a;
      B b;
      a.read(stage, row, row_lane(), byte), b.read(stage, column, column_lane(), byte);
      UNROLL for (int k = 0; k < A::DEPTH; ++k)
        UNROLL for (int n = 0; n < ROWS * COLUMNS; ++n) {
          // Back and forth, so that each product shares a factor with the one before.
          constexpr bool DOWN = B_TURNED || !A_TURNED;
          constexpr int INNER = DOWN ? ROWS : COLUMNS;
          const int outer = n / INNER, inner = outer % 2 ? INNER - 1 - n % INNER : n % INNER;
          const int i = DOWN ? inner : outer, j = DOWN ? outer : inner;
          chain[i][j] = multiply_add(a.at[i][k], b.at[j][k], chain[i][j]);
        }
    }
    if (CHAIN_STEPS && ++steps == CHAIN_STEPS) end_chain();
    await_next();
  }

  // The lanes exchange their sums through `scratch`, 16 by 16 at a time.
  INLINE void end(Strips& strips, char* scratch, int index) {
    end_chain();
    const auto square = reinterpret_cast<T (*)[16]>(scratch + index * PLANE_SCRATCH_BYTES);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
      UNROLL for (int first = 0; first < COLUMNS; first += 4) {
        UNROLL for (int i = 0; i < ROWS; ++i) {
          const int within = A::line(row_lane(), i) - STRIP_ROWS * strip;
          if (A::line(7, i) < STRIP_ROWS * strip || A::line(0, i) >= STRIP_ROWS * (strip + 1)) continue;
          if (A::RUN <= 2 || u32(within) < STRIP_ROWS)
            UNROLL for (int j = 0; j < 4; ++j) square[within][B::line(column_lane(), j)] = totals[i][first + j];
        }
        __syncwarp();
        UNROLL for (int e = 0; e < 8; ++e)
          strips[strip][2 * first + e] = square[lane_index() / 4 + e / 2 % 2 * 8][e / 4 * 8 + lane_index() % 4 * 2 + e % 2];
        __syncwarp();
      }
  }
};
