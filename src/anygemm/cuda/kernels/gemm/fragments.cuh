// How a stage of the `mma_sync` pipeline is laid out, and how a plane multiplies one on tensor cores.
// A multiplier calls `refill` for each quarter of the coming copies, and `await_next` once it has read the whole stage.
// After `end`, its sums are strips.
#pragma once
#include "gemm/schedule.cuh"

constexpr int STRIPS = PLANE_M / STRIP_ROWS, EIGHTS = PLANE_N / 8;
using Sums = Sum[STRIPS][PLANE_N / 2];

// The row of the staged b at which a plane's jth eight columns start, counted from its first.
INLINE constexpr int eight_row(int j) { return j / (EIGHTS / B_COUNT) * OUT_N + j % (EIGHTS / B_COUNT) * 8; }

// The offset of a byte of a row. Rows 8 apart are swizzled alike, so a lane adds constants to one offset.
INLINE u32 staged(int row, int byte) { return swizzle<STEP_BYTES>(row * STEP_BYTES + byte); }

// A turned operand is contiguous along M or N, and is staged so: this is a byte of the ROWS elements at one place along K.
// A swizzle keeps those that a tensor core reads together in different banks: see `read_double`.
template <class F, int ROWS> INLINE u32 staged_turned(int k, int byte) {
  const int along = k * F::bytes;
  return along * ROWS + (byte ^ (ON_TENSOR_CORES ? (along & 64) | (along & 8) * 4 : 0));
}

// The compiler puts a constant into the instruction only if it comes last.
template <class T> INLINE T read_shared(u32 offset, int constant = 0) {
  u32 address = shared_address(shared) + offset;
  asm("" : "+r"(address));
  return *reinterpret_cast<const T*>(static_cast<const char*>(__cvta_shared_to_generic(address)) + constant);
}

// A complex product is two real ones over the same rows of a, with twice the K. Their b are (re, -im) and (im, re).
constexpr bool HAS_DOUBLES = is_same<Sum, double> || is_same<Sum, Complex<double>>;
using ColumnFragment = u32[is_complex<Sum> ? 4 : 2];

// ldmatrix would tear doubles apart. This reads one of row `first + eight`, in matrices of ROWS rows from START on, or with
// `other_part`, its neighbour. Unless the order of K matters, it takes one that has no bank conflicts.
template <int ROWS, bool IS_TURNED, int START> INLINE uint2 read_double(u32 stage, int first, int eight, int slice, bool other_part = false) {
  const int t = lane_index() % 4 ^ other_part, row = first + lane_index() / 4;
  const int byte = IS_ONE_CHAIN ? 32 * slice + 8 * t : (t & 2) * 32 + (t & 1) * 8;
  if constexpr (!IS_TURNED) return read_shared<uint2>(stage + (staged(row, byte) ^ !IS_ONE_CHAIN * 16 * slice), START + eight * STEP_BYTES);
  constexpr int SIZE = larger(AFormat::bytes, 8), LINE_ROWS = 128 / SIZE;
  const u32 own = staged_turned<AFormat, ROWS>(byte / SIZE, (row + eight % LINE_ROWS) * SIZE + byte % SIZE);
  return read_shared<uint2>(stage + own, START + (eight / ROWS * STEP_BYTES + 16 * slice) * ROWS + eight % ROWS / LINE_ROWS * 128);
}

// A plane's columns of a b that is staged in the instruction's format. `weights/mma_sync.cuh` has the other kind.
class PlainColumns {
  const int row;

 public:
  INLINE PlainColumns(const Problem&, const Tile&, int column) : row(column) {}

  INLINE void fetch(ColumnFragment (&b)[EIGHTS], u32 stage, int slice) const {
    const int lane = lane_index();
    if constexpr (HAS_DOUBLES) {
      UNROLL for (int j = 0; j < EIGHTS; ++j)
        UNROLL for (int part = 0; part <= is_complex<Sum>; ++part) {
          const uint2 bits = read_double<OUT_N, B_TURNED, TILE_M * STEP_BYTES>(stage, row, eight_row(j), slice, part);
          b[j][2 * part] = bits.x, b[j][2 * part + 1] = bits.y ^ (is_complex<Sum> && part == 0 ? lane << 31 : 0);
        }
    } else {
      const u32 at = shared_address(shared) + stage + staged(TILE_M + row + lane % 8 + lane / 16 * 8, 32 * slice + (lane & 8) * 2);
      UNROLL for (int j = 0; j < EIGHTS; j += 2) load_matrices(b[j][0], b[j][1], b[j + 1][0], b[j + 1][1], at + eight_row(j) * STEP_BYTES);
    }
  }
};

template <class T, class Columns = PlainColumns> class TensorCores {
  static constexpr int SLICES = STEP_BYTES / 32;

  struct Fragments {
    u32 a[STRIPS][4];
    ColumnFragment b[EIGHTS];
  };

  const int a_row;
  Columns columns;
  Fragments fragments[2];  // One slice is fetched while the one before it is multiplied.

  INLINE void fetch(u32 stage, int slice) {
    auto& [a, b] = fragments[slice % 2];
    if constexpr (HAS_DOUBLES) {
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
        const uint2 bits = read_double<TILE_M, A_TURNED, 0>(stage, a_row, 8 * i, slice);
        a[i / 2][i % 2] = bits.x, a[i / 2][i % 2 + 2] = bits.y;
      }
    } else {
      const u32 at = shared_address(shared) + stage + staged(a_row + lane_index() % 16, 32 * slice + lane_index() / 16 * 16);
      UNROLL for (int i = 0; i < STRIPS; ++i) load_matrices(a[i][0], a[i][1], a[i][2], a[i][3], at + 16 * i * STEP_BYTES);
    }
    columns.fetch(b, stage, slice);
  }

 public:
  INLINE TensorCores(const Problem& problem, const Tile& tile, int row, int column) : a_row(row), columns(problem, tile, column) {}

  // Call it once the first stage has arrived.
  INLINE void begin() { fetch(0, 0); }
  INLINE void end(const T (&)[STRIPS][PLANE_N / 2], char*, int) {}

  template <class Refill, class Await>
  INLINE void multiply(T (&sums)[STRIPS][PLANE_N / 2], u32 stage, Refill refill, Await await_next) {
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
      if (slice + 1 < SLICES) fetch(stage, slice + 1);
      refill(slice);  // A little at a time: a burst of copies would leave the tensor cores waiting.
      if (slice + 1 == SLICES) fetch(await_next(), 0);
      const auto& [a, b] = fragments[slice % 2];
      UNROLL for (int i = 0; i < STRIPS; ++i) {
        UNROLL for (int turn = 0; turn < EIGHTS; ++turn) {
          const int j = i % 2 ? EIGHTS - 1 - turn : turn;  // Back and forth, so that neighbours share a register operand.
          mma(&sums[i][4 * j], a[i], b[j]);
        }
      }
    }
  }
};
