// Readies a block of queries for its first scan. LANES threads take each row of the scan's left operand.
#include "search/keys.cuh"

struct Parameters {
  Search search;
  Matrix queries, interleaved;
  i64 row_bytes;
};

// The limit that admits exactly the scores within the threshold.
INLINE Key range_limit(double threshold) {
  const double lowest = SMALLEST_FIRST ? -threshold : threshold;
  if (lowest != lowest || (is_same<Score, int> && lowest > 0x7FFFFFFF)) return 0;
  const u32 rank = is_same<Score, int> ? rank_of(__double2int_ru(lowest)) : rank_of(__double2float_ru(lowest));
  return Key(rank) << 32 | ~0u;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const Search& search = parameters.search;
  const int row = (blockIdx.x * THREADS + threadIdx.x) / LANES, lane = threadIdx.x % LANES;
  const int query = row / 16 * STRIP_QUERIES + row % 16;
  const bool is_query = row % 16 < STRIP_QUERIES && query < search.queries;
  await_earlier_kernels();

  if constexpr (STRIP_QUERIES < 16) {
    const char* source = parameters.queries.data + (search.first_query + query) * parameters.queries.row_stride;
    char* destination = parameters.interleaved.data + row * parameters.interleaved.row_stride;
    for (i64 byte = lane; byte < parameters.row_bytes; byte += LANES) destination[byte] = is_query ? source[byte] : -1;
  }
  if (IS_RANGE && search.first_query + row == 0) *search.matches = 0;
  if (search.retries && row == 0) search.retries[0] = 0;
  if (!is_query) return;
  search.limits[query] = IS_RANGE ? range_limit(search.threshold[0]) : NO_KEY;
  if (search.settled) search.settled[query] = NO_KEY;
  if (!search.list_stride) return;
  search.counts[query] = 0;
  for (int i = lane; i < search.k; i += LANES) search.spills(query)[i] = NO_KEY;
}
