// The selection of a top-1 search, a thread for each query. A scan has left the best key, or else bounds in the list.
#include "search/rescoring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2) KERNEL_NAME(const __grid_constant__ Rescoring rescoring) {
  const Search& search = rescoring.search;
  const int place = blockIdx.x * THREADS + threadIdx.x;
  await_earlier_kernels();
  if (place >= search.query_count()) return;
  const int query = search.query_at(place);
  Key best = search.limits[query];

  if constexpr (RESCORES) {
    // The row with the best bound sets the limit of the second scan, whose other candidates may beat it.
    const Key* const keys = search.is_last ? search.list(query) : search.limits + query;
    const u32 count = search.is_last ? search.counts[query] : best != NO_KEY;
    best = search.settled[query];
    if (count > search.capacity) {
      search.limits[query] = best;
      return rescoring.retry(query);
    }
    for (u32 i = 0; i < count; ++i) {
      // Lanes skip ahead by themselves, and so rescore together.
      while (i < count && (keys[i] > best || u32(keys[i]) == u32(best))) ++i;
      if (i < count) best = smaller(best, rescoring.true_key(query, keys[i]));
    }
    if (!search.is_last) {
      search.settled[query] = best;
      search.limits[query] = limit_after(best);
      return;
    }
  }
  search.report(search.first_query + query, best);
}
