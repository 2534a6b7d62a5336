// Adds the sums of K's ranges in a fixed order, then applies the epilogue. It serves split K, integer sums that outgrow
// 32 bits, results under 8 bits, and K = 0. `problem.a` holds the sums.
// Neighbouring ranges are added in runs of RUN_SPLITS. TEAMS threads take turns at those runs, and are added in order.
#include "passes/result_run.cuh"

using Total = Value<TotalFormat>;
using Totals = Total[WIDTH];

INLINE void add(Totals& totals, const Totals& more) {
  UNROLL for (int i = 0; i < WIDTH; ++i) totals[i] = plus(totals[i], more[i]);
}

// Every `step`th from `first` on. Several loads are in flight.
INLINE void add_splits(Totals& totals, const Problem& problem, const char* sums, int first, int end, int step) {
  constexpr int AT_ONCE = WIDTH * SumFormat::bytes > 16 ? 2 : 8;
  _Pragma("unroll 1") for (; first < end; first += AT_ONCE * step) {
    Run<SumFormat, WIDTH> runs[AT_ONCE] = {};
    UNROLL for (int j = 0, split = first; j < AT_ONCE; ++j, split += step)
      if (split < end) runs[j] = Run<SumFormat, WIDTH>::load<16>(sums + split * problem.split_stride);
    UNROLL for (const auto& run : runs)
      UNROLL for (int i = 0; i < WIDTH; ++i) totals[i] = plus(totals[i], Total(decode<SumFormat>(run.get(i))));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Problem problem) {
  const ResultRun run(problem);
  const char* sums = run.within(problem.a, SumFormat::bytes);
  const int splits = run.exists && !run.is_blank ? problem.splits : 0;
  Totals totals = {};
  if constexpr (RUN_SPLITS == 1) {
    add_splits(totals, problem, sums, threadIdx.y, splits, TEAMS);
  } else {
    for (int first = threadIdx.y * RUN_SPLITS; first < splits; first += TEAMS * RUN_SPLITS) {
      Totals own = {};
      add_splits(own, problem, sums, first, smaller(first + RUN_SPLITS, splits), 1);
      add(totals, own);
    }
  }
  if constexpr (TEAMS > 1) {
    __shared__ __align__(16) Totals posted[TEAMS][THREADS / TEAMS];
    memcpy(posted[threadIdx.y][threadIdx.x], totals, sizeof totals);
    __syncthreads();
    if (threadIdx.y > 0) return;
    _Pragma("unroll 8") for (int team = 1; team < TEAMS; ++team) add(totals, posted[team][threadIdx.x]);
  }
  if (run.exists) run.finish(totals);
}
