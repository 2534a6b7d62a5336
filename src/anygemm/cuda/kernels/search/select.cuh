// Finds the k-th best of each query's candidates, one block for each query. After a sample, that is the next scan's
// limit. After the last scan, the keys up to it are the result, whatever the order in which they arrived.
// Where the keys are only bounds, the most promising rows are rescored first. Their k-th best rules out most of the rest.
#include "search/rescoring.cuh"

constexpr int DIGITS = 256, QUEUE = 4096;
static_assert(THREADS == DIGITS);

__shared__ Key best[MOST_K];

// Radix selection, from the highest byte down. `place` counts from 1.
INLINE Key key_at_place(const Key* keys, int count, int place) {
  __shared__ __align__(16) int tallies[DIGITS];
  __shared__ int chosen_digit, place_in_digit;
  Key prefix = 0;
  tallies[threadIdx.x] = 0;
  __syncthreads();
  for (int shift = 56; shift >= 0; shift -= 8) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < count; i += THREADS) {
      const Key digit = (keys[i] ^ prefix) >> shift;
      if (digit < DIGITS) atomicAdd(&tallies[digit], 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      int own[8], total = 0;
      UNROLL for (int i = 0; i < 8; ++i) total += own[i] = tallies[8 * threadIdx.x + i];
      int through = total;
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, through, distance);
        if (threadIdx.x >= distance) through += earlier;
      }
      int left = place - (through - total);
      UNROLL for (int i = 0; i < 8; ++i) {
        if (0 < left && left <= own[i]) chosen_digit = 8 * threadIdx.x + i, place_in_digit = left;
        left -= own[i];
        tallies[8 * threadIdx.x + i] = 0;
      }
    }
    __syncthreads();
    prefix |= Key(chosen_digit) << shift;
    place = place_in_digit;
  }
  return prefix;
}

// A key that has `place` or a few more up to it: the one at that place among the best keys of some groups.
INLINE Key key_past_place(const Key* keys, int count, int place) {
  __shared__ Key firsts[THREADS], chosen;
  const int groups = place <= 16 ? THREADS / 4 : THREADS, own = threadIdx.x;
  Key first = NO_KEY;
  _Pragma("unroll 8") for (int i = own; i < count; i += THREADS) first = smaller(first, keys[i]);
  firsts[own] = first;
  if (own == 0) chosen = NO_KEY;
  __syncthreads();
  if (own < groups) {
    for (int i = own + groups; i < THREADS; i += groups) first = smaller(first, firsts[i]);
    firsts[own] = first;
  }
  __syncthreads();
  if (own < groups && first != NO_KEY) {
    int better = 0;
    _Pragma("unroll 8") for (int other = 0; other < groups; ++other) better += firsts[other] < first;
    if (better == place - 1) chosen = first;
  }
  __syncthreads();
  return chosen;
}

// Calls `take(slot, i, key)` for each key below the limit, and gives their number.
template <class Take> INLINE int compact(const Key* keys, int first, int end, Key limit, Take take) {
  __shared__ int taken;
  __syncthreads();
  if (threadIdx.x == 0) taken = 0;
  __syncthreads();
  for (int start = first + threadIdx.x; start < end; start += 8 * THREADS) {
    Key some[8];
    UNROLL for (int i = 0; i < 8; ++i) some[i] = start + i * THREADS < end ? keys[start + i * THREADS] : NO_KEY;
    UNROLL for (int i = 0; i < 8; ++i)
      if (some[i] < limit) take(atomicAdd(&taken, 1), start + i * THREADS, some[i]);
  }
  __syncthreads();
  return taken;
}

// Fills `best` with the best `wanted` keys, or all if there are fewer, and perhaps a few more. It gives their number.
INLINE int gather_best(const Key* keys, int count, int wanted) {
  for (bool is_rough = wanted <= THREADS / 2;; is_rough = false) {
    const Key last = count <= wanted ? NO_KEY : is_rough ? key_past_place(keys, count, wanted) : key_at_place(keys, count, wanted);
    const int size = compact(keys, 0, count, limit_after(last), [](int slot, int, Key key) {
      if (slot < MOST_K) best[slot] = key;
    });
    if (size <= MOST_K) return size;
  }
}

// Calls `take(place, key)` for each key in `best`. A key's place is the number of better ones.
template <class Take> INLINE void rank_best(int size, Take take) {
  for (int i = threadIdx.x; i < size; i += THREADS) {
    const Key key = best[i];
    int place = 0;
    _Pragma("unroll 8") for (int other = 0; other < size; ++other) place += best[other] < key;
    take(place, key);
  }
}

// A limit that k true scores are below: from the rows whose bounds are best, or else from an earlier scan.
INLINE Key settle(const Rescoring& rescoring, int query, const Key* keys, int count) {
  __shared__ Key limit;
  const Search& search = rescoring.search;
  const int k = search.k, size = gather_best(keys, count, smaller(2 * k + 8, MOST_K));
  if (threadIdx.x == 0) limit = search.settled[query];
  rescoring.make_true(query, size, [](int i) -> Key& { return best[i]; });
  rank_best(size, [&](int place, Key key) {
    if (place == k - 1) limit = smaller(limit, key + 1);
  });
  __syncthreads();
  return limit;
}

// Puts the true key in place of each bound below the limit. The other bounds then lose to k true keys, as they should.
INLINE void rescore_below(const Rescoring& rescoring, int query, Key* keys, int count, Key limit) {
  __shared__ u16 queue[QUEUE];  // A list has no more than 2^15 keys.
  for (int first = 0; first < count; first += QUEUE) {
    const int size = compact(keys, first, smaller(first + QUEUE, count), limit, [](int slot, int i, Key) { queue[slot] = i; });
    rescoring.make_true(query, size, [&](int i) -> Key& { return keys[queue[i]]; });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESCORES ? RESCORING_BLOCKS : 5) KERNEL_NAME(const __grid_constant__ Rescoring rescoring) {
  const Search& search = rescoring.search;
  await_earlier_kernels();
  if (blockIdx.x >= search.query_count()) return;
  const int query = search.query_at(blockIdx.x), k = search.k;
  Key* const keys = search.list(query);
  const u32 found = search.has_all_keys ? search.columns : search.counts[query];
  const bool is_full = found > search.capacity;
  const int count = is_full ? search.capacity + (RESCORES ? 0 : k) : found;

  if constexpr (RESCORES) {
    const Key limit = settle(rescoring, query, keys, count);
    if (!search.is_last || is_full) {
      if (threadIdx.x != 0) return;
      search.limits[query] = search.settled[query] = limit;
      search.counts[query] = 0;
      if (search.is_last) rescoring.retry(query);
      return;
    }
    rescore_below(rescoring, query, keys, count, limit);
  }

  if (search.is_last) {
    const int size = gather_best(keys, count, k);
    const i64 start = (search.first_query + query) * k;
    rank_best(size, [&](int place, Key key) {
      if (place < k) search.report(start + place, key);
    });
    for (int place = size + threadIdx.x; place < k; place += THREADS) search.report(start + place, NO_KEY);
  } else if constexpr (!RESCORES) {
    if (k <= THREADS / 2) {
      rank_best(gather_best(keys, count, k), [&](int place, Key key) {
        if (place == k - 1) search.limits[query] = key + 1;
      });
    } else if (count >= k) {
      const Key last = key_at_place(keys, count, k);
      if (threadIdx.x == 0) search.limits[query] = limit_after(last);
    }
    // The next scan visits this one's rows again, so it starts with an empty list.
    __syncthreads();
    if (threadIdx.x == 0) search.counts[query] = 0;
    if (is_full)
      for (int i = threadIdx.x; i < k; i += THREADS) search.spills(query)[i] = NO_KEY;
  }
}
