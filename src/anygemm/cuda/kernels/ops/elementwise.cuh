// out = Functor(left, right), for arrays of one shape. A thread computes RUNS runs of WIDTH elements, a block apart.
#include "ops/types.cuh"

struct And { template <class T> static INLINE T of(T a, T b) { return a & b; } };
struct Or { template <class T> static INLINE T of(T a, T b) { return a | b; } };
struct Xor { template <class T> static INLINE T of(T a, T b) { return a ^ b; } };
struct Equal { template <class T> static INLINE bool of(T a, T b) { return a == b; } };
struct NotEqual { template <class T> static INLINE bool of(T a, T b) { return a != b; } };
struct Greater { template <class T> static INLINE bool of(T a, T b) { return a > b; } };
struct GreaterEqual { template <class T> static INLINE bool of(T a, T b) { return a >= b; } };
struct Less { template <class T> static INLINE bool of(T a, T b) { return a < b; } };
struct LessEqual { template <class T> static INLINE bool of(T a, T b) { return a <= b; } };

// As in NumPy, a negative count is an oversized one.
struct LeftShift { template <class T> static INLINE T of(T a, T b) { return u64(b) < 8 * sizeof(T) ? a << b : 0; } };
struct RightShift { template <class T> static INLINE T of(T a, T b) { return a >> smaller<u64>(b, 8 * sizeof(T) - 1); } };

#include "ops/array.cuh"

struct Parameters {
  Left left;
  Right right;
  Out out;
  Batch sizes;
  i64 columns, runs;
};

using LeftRun = Run<Left::Format, WIDTH>;
using RightRun = Run<Right::Format, WIDTH>;
using OutRun = Run<Out::Format, WIDTH>;

template <class F> INLINE auto value_of(const Run<F, WIDTH>& run, int i) {
  // The general decoder takes more instructions than the memory leaves time for.
  if constexpr (has_pair_instruction<F> && F::exponent_bits == 4)
    return decode_half(e4m3_to_halves(run.words[i / 4] >> 16 * (i / 2 % 2)) >> 16 * (i % 2));
  else
    return decode<F>(run.get(i));
}

template <class F> INLINE OutRun combine(const LeftRun& left, const RightRun& right) {
  OutRun out = {};
  if constexpr (BY_WORDS) {
    UNROLL for (int i = 0; i < ceil_div(OutRun::bytes, 4); ++i) out.words[i] = F::of(left.words[i], right.words[i]);
  } else {
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      const auto a = value_of(left, i);
      const auto b = value_of(right, i);
      auto result = F::of(Number(a), Number(b));
      if (LEFT_MAY_BE_LOWER && i64(a) < 0) result = F::of(Number(0), Number(1));
      if (RIGHT_MAY_BE_LOWER && i64(b) < 0) result = F::of(Number(1), Number(0));
      out.put(i, result);
    }
  }
  return out;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const Count first = Count(blockIdx.x) * (THREADS * RUNS) + threadIdx.x, runs = parameters.runs;
  Position at[RUNS];
  int counts[RUNS];
  UNROLL for (int i = 0; i < RUNS; ++i) {
    at[i] = position_of(first + i * THREADS, parameters.sizes, WIDTH);
    counts[i] = first + i * THREADS < runs ? smaller<i64>(WIDTH, parameters.columns - at[i].along[LAST_AXIS]) : 0;
  }
  bool is_whole = true;
  UNROLL for (int i = 0; i < RUNS; ++i) is_whole &= counts[i] == WIDTH;
  await_earlier_kernels();

  if (is_whole) {
    // All loads come first, so that enough bytes are in flight.
    LeftRun left[RUNS];
    RightRun right[RUNS];
    UNROLL for (int i = 0; i < RUNS; ++i) {
      left[i] = parameters.left.load<WIDTH>(at[i], WIDTH);
      right[i] = parameters.right.load<WIDTH>(at[i], WIDTH);
    }
    UNROLL for (int i = 0; i < RUNS; ++i) parameters.out.store(at[i], combine<Functor>(left[i], right[i]), WIDTH);
  } else {
    _Pragma("unroll 1") for (Count run = first; run < smaller<Count>(runs, first + RUNS * THREADS); run += THREADS) {
      const Position edge = position_of(run, parameters.sizes, WIDTH);
      const int count = smaller<i64>(WIDTH, parameters.columns - edge.along[LAST_AXIS]);
      const OutRun out = combine<Functor>(parameters.left.load<WIDTH>(edge, count), parameters.right.load<WIDTH>(edge, count));
      parameters.out.store(edge, out, count);
    }
  }
}
