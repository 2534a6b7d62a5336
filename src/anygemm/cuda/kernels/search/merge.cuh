// Merges two results that are each in order. A thread finds one entry's place by a binary search of the other result.
#include "config.cuh"
#include "common/ptx.cuh"

struct Result {
  Score* scores;
  Index* indices;
  i64 width;
};

struct Parameters {
  Result first, second, merged;
  i64 queries;
};

// Missing results are alike, so `wins_ties` orders them.
INLINE bool precedes(Score score, Index index, Score other_score, Index other_index, bool wins_ties) {
  if (index < 0 || other_index < 0) return index >= 0 || (other_index < 0 && wins_ties);
  const bool is_nan = score != score, other_is_nan = other_score != other_score;
  if (is_nan != other_is_nan) return other_is_nan;
  if (is_nan || score == other_score) return index < other_index;
  return SMALLEST_FIRST ? score < other_score : score > other_score;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const auto& [first, second, merged, queries] = parameters;
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, both = first.width + second.width, query = thread / both;
  const bool in_first = thread % both < first.width;
  const Result &own = in_first ? first : second, &other = in_first ? second : first;
  const i64 position = thread % both - (in_first ? 0 : first.width);
  await_earlier_kernels();
  if (query >= queries) return;

  const Score score = own.scores[query * own.width + position];
  const Index index = own.indices[query * own.width + position];
  i64 low = 0, high = other.width;
  while (low < high) {
    const i64 middle = (low + high) / 2, at = query * other.width + middle;
    if (precedes(other.scores[at], other.indices[at], score, index, !in_first)) low = middle + 1;
    else high = middle;
  }
  if (const i64 place = position + low; place < merged.width) {
    merged.scores[query * merged.width + place] = score;
    merged.indices[query * merged.width + place] = index;
  }
}
