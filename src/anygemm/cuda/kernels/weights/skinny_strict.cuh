// Products of narrow weights with a few rows of strict float32, on CUDA cores. A thread takes one weight row in the order
// of `cuda/strict.py`, so the bits are those of dequantizing and then multiplying. The block stages the activations.
#include "gemm/skinny_block.cuh"
#include "weights/pairs.cuh"
#include "weights/places.cuh"

using Reader = ScaleReader<WeightScaling, float>;
using Chunk = Run<WeightFormat, STEP>;

constexpr int BLOCK = WeightScaling::block_columns == WHOLE_AXIS ? STEP : smaller(WeightScaling::block_columns, STEP);

struct Step {
  Chunk chunk;
  Reader::Codes scales[STEP / BLOCK];

  // Codes past the end of K are zeros, as are the activations there.
  INLINE void load(const char* row, const Reader::Row& scale_row, int first, int k) {
    UNROLL for (int byte = 0; byte < Chunk::bytes; byte += 16) {
      const bool exists = first + 8 * byte / WeightFormat::bits < k;
      const uint4 bits = exists ? load_with_neighbours<16>(row + first / 8 * WeightFormat::bits + byte) : uint4{};
      memcpy(chunk.words + byte / 4, &bits, 16);
    }
    UNROLL for (int i = 0; i < STEP / BLOCK; ++i) scales[i] = scale_row.load(smaller(first + i * BLOCK, k - 1));
  }
};

// An integer is read where it lies, as part of a float's mantissa. The conversion instruction is slower.
template <class F> INLINE float code_at(const Run<F, STEP>& chunk, int i) {
  if constexpr (F::family == Family::SIGNED || F::family == Family::UNSIGNED) {
    const auto [x, shift] = place_of_bits(chunk.words, i * F::bits, F::bits);
    const int up = shift % 16;
    const u32 origin = (127 + 23 - up) << 23 | (F::family == Family::SIGNED) << (up + F::bits - 1);
    return __uint_as_float(mask_and_flip(x >> (shift - up), ((1 << F::bits) - 1) << up, origin)) - __uint_as_float(origin);
  } else {
    return decode<F>(chunk.get(i));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Joint<Problem> joint) {
  const Problem& problem = joint.own();
  __shared__ __align__(16) float panel[TILE_THIN][CHAIN];

  const SkinnyBlock block(problem, THREADS);
  if (block.finishes_at_once()) return;
  const int k = problem.k, begin = block.place.split * problem.split_steps * STEP, end = smaller<i64>(begin + problem.split_steps * STEP, k);
  const char* row = block.wide_row(threadIdx.x);
  const Reader::Row scale_row = block.wide_scales<Reader>(threadIdx.x);
  await_earlier_kernels();
  const float global_scale = block.wide_reader<Reader>(threadIdx.x).global_scale();
  Step coming;
  coming.load(row, scale_row, begin, end);

  float totals[TILE_THIN] = {};
  for (int start = begin; start < end; start += CHAIN) {
    float sums[TILE_THIN] = {};
    UNROLL for (int t = 0; t < TILE_THIN; ++t)
      for (int i = 4 * threadIdx.x; i < CHAIN && start + i < end + STEP; i += 4 * THREADS)
        copy_async<16>(shared_address(&panel[t][i]), block.thin_row(t) + 4ll * (start + i), clamp(4 * (end - start - i), 0, 16));
    commit_copies();
    await_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") for (int first = 0; first < CHAIN && start + first < end; first += STEP) {
      const Step step = coming;
      coming.load(row, scale_row, start + first + STEP, end);
      UNROLL for (int i = 0; i < STEP; i += 4) {
        float weights[4];
        UNROLL for (int j = 0; j < 4; ++j) weights[j] = Reader::apply(code_at(step.chunk, i + j), step.scales[i / BLOCK], global_scale);
        UNROLL for (int t = 0; t < TILE_THIN; ++t) {
          const float4 x = *reinterpret_cast<const float4*>(&panel[t][first + i]);
          sums[t] = fmaf(x.w, weights[3], fmaf(x.z, weights[2], fmaf(x.y, weights[1], fmaf(x.x, weights[0], sums[t]))));
        }
      }
    }
    UNROLL for (int t = 0; t < TILE_THIN; ++t) totals[t] = plus(totals[t], sums[t]);
    __syncthreads();
  }

  UNROLL for (int t = 0; t < TILE_THIN; ++t) panel[t][threadIdx.x] = totals[t];
  __syncthreads();
  block.finish(1, [&](int, int t, int w) { return panel[t][w]; });
}
