// Products with at most 16 rows or columns, whose time is the bytes of the other, wide operand.
// That operand goes from global memory straight to the 16-row side of mma.sync, widened in registers if need be.
// A sum does not care about the order of K, so each lane takes whole 16-byte loads, the same range from both operands.
// The planes of a block share its rows and take turns along K; their sums meet in shared memory, in a fixed order.
#include "gemm/skinny_block.cuh"

constexpr int CHUNK = 128 / smaller(WideFormat::bits, ThinFormat::bits);  // A lane's elements of one row in one round.
constexpr int PART = 128 / WideMmaFormat::bits;                          // The elements of two MMAs.
constexpr int STEP = 4 * CHUNK * ROUNDS;                                 // The elements of one plane's turn.
constexpr int WIDE_EIGHTS = TILE_WIDE / 8, THIN_EIGHTS = TILE_THIN / 8;

// Lane 4g + t's view of an operand: row g of every 8, and chunk t of every 4.
template <class F, class MmaFormat, int EIGHTS, bool STREAMS> class Operand {
  using Chunk = Run<F, CHUNK>;

  const char* rows[EIGHTS];
  Chunk chunks[ROUNDS][EIGHTS];

 public:
  template <class RowAt> INLINE explicit Operand(RowAt row_at) {
    UNROLL for (int i = 0; i < EIGHTS; ++i) rows[i] = row_at(8 * i + lane_index() / 4);
  }

  template <bool WHOLE> INLINE void load(i64 step, i64 k) {
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const i64 byte = (4 * (step * ROUNDS + round) + lane_index() % 4) * Chunk::bytes;
        const i64 valid_bytes = (k * F::bits + 7) / 8 - byte;
        Chunk& chunk = chunks[round][i];
        if constexpr (WHOLE && STREAMS) {
          UNROLL for (int offset = 0; offset < Chunk::bytes; offset += 16) {
            const uint4 bits = load_streaming(rows[i] + byte + offset);
            memcpy(&chunk.words[offset / 4], &bits, 16);
          }
        } else if (WHOLE || valid_bytes >= Chunk::bytes) {
          chunk = Chunk::template load<16>(rows[i] + byte);
        } else {
          chunk = Chunk::template load<F::bytes>(rows[i] + byte, valid_bytes);
        }
      }
    }
  }

  INLINE uint4 part(int round, int eight, int index) const {
    const Chunk& chunk = chunks[round][eight];
    if constexpr (is_same<F, MmaFormat>) return chunk.template unit<16>(16 * index);
    else return transcode<MmaFormat, PART>(chunk, PART * index).template unit<16>(0);
  }
};

using Wide = Operand<WideFormat, WideMmaFormat, WIDE_EIGHTS, true>;
using Thin = Operand<ThinFormat, ThinMmaFormat, THIN_EIGHTS, false>;
using Sums = Sum[WIDE_EIGHTS / 2][THIN_EIGHTS][4];

template <bool WHOLE> INLINE void multiply_step(Sums& sums, Wide& wide, Thin& thin, i64 step, i64 k) {
  wide.load<WHOLE>(step, k);
  thin.load<WHOLE>(step, k);
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    UNROLL for (int part = 0; part < CHUNK / PART; ++part) {
      UNROLL for (int i = 0; i < WIDE_EIGHTS / 2; ++i) {
        const uint4 upper = wide.part(round, 2 * i, part), lower = wide.part(round, 2 * i + 1, part);
        UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) {
          const uint4 b = thin.part(round, j, part);
          mma(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
          mma(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * COMPUTE_PLANES, BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Joint<Problem> joint) {
  const Problem& problem = joint.own();
  __shared__ Sum plane_sums[COMPUTE_PLANES][TILE_THIN][TILE_WIDE + 4];  // Padded against bank conflicts.

  const SkinnyBlock block(problem, TILE_WIDE);
  if (block.finishes_at_once()) return;
  const int plane = plane_index();
  Wide wide([&](int row) { return block.wide_row(row); });
  Thin thin([&](int row) { return block.thin_row(row); });
  const i64 end = (block.place.split + 1) * problem.split_steps, whole_end = smaller(end, problem.k / STEP);
  constexpr int WIDE_STEP_BYTES = STEP * WideFormat::bits / 8;
  block.prefetch_rows((end - problem.split_steps) * WIDE_STEP_BYTES, whole_end * WIDE_STEP_BYTES);
  await_earlier_kernels();

  // Multiply.
  Sums sums = {};
  i64 step = block.place.split * problem.split_steps + plane;
  _Pragma("unroll 1") for (; step < whole_end; step += COMPUTE_PLANES) multiply_step<true>(sums, wide, thin, step, problem.k);
  if (step < end && step * STEP < problem.k) multiply_step<false>(sums, wide, thin, step, problem.k);

  // Gather the planes' sums.
  UNROLL for (int i = 0; i < WIDE_EIGHTS / 2; ++i)
    UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
      UNROLL for (int e = 0; e < 4; ++e)
        plane_sums[plane][8 * j + lane_index() % 4 * 2 + e % 2][16 * i + e / 2 * 8 + lane_index() / 4] = sums[i][j][e];
  __syncthreads();
  block.finish(COMPUTE_PLANES, [&](int plane, int t, int w) { return plane_sums[plane][t][w]; });
}
