// One lane's way into the lists. A candidate waits here for the next, so that nobody waits for its slot's number.
#pragma once
#include "search/keys.cuh"

class Collector {
  static constexpr bool IS_RANGE = is_same<Kept, Matches>;

  const Search& search;
  Key key;
  Choose<IS_RANGE, u64, u32> slot;
  int query = -1;

  // Each atomic keeps the better key and passes the worse one on, so the k slots end in order, with no lock.
  INLINE void spill() const {
    Key *list = search.spills(query), moving = key;
    const int k = search.k;
    if (moving > __ldcg(list + k - 1)) return;
    _Pragma("unroll 1") for (int i = 0; i < k && moving != NO_KEY; ++i) moving = larger(moving, atomicMin(list + i, moving));
    atomicMin(search.limits + query, moving);  // What fell off the end has k better keys.
  }

 public:
  INLINE explicit Collector(const Search& search) : search(search) {}

  INLINE void flush() const {
    if (query < 0) return;
    if constexpr (IS_RANGE) {
      if (slot >= search.capacity) return;
      search.report(slot, key);
      search.query_indices[slot] = search.first_query + query;
    } else if (slot < u32(search.capacity)) {
      search.list(query)[slot] = key;
    } else if constexpr (RESCORES) {
      __stcg(search.limits + query, Key(0));  // Bounds cannot rule each other out, so the scan gives this query up.
    } else {
      spill();
    }
  }

  // Takes `key_at(i)` for each bit i of `chosen`, which has at least one.
  template <class Keys> INLINE void add(int for_query, u32 chosen, Keys key_at) {
    flush();
    query = for_query;
    if constexpr (IS_RANGE) slot = atomicAdd(search.matches, u64(__popc(chosen)));
    else slot = atomicAdd(search.counts + query, u32(__popc(chosen)));
    while (true) {
      key = key_at(__ffs(chosen) - 1);
      if (!(chosen &= chosen - 1)) return;
      flush();
      ++slot;
    }
  }
};

// One of a few values, without indexing registers.
template <int COUNT, int FIRST = 0, int SPAN = COUNT, class T> INLINE T pick(const T (&values)[COUNT], u32 i) {
  if constexpr (SPAN == 1) {
    return values[FIRST];
  } else {
    const T low = pick<COUNT, FIRST, SPAN / 2>(values, i), high = pick<COUNT, FIRST + SPAN / 2, SPAN / 2>(values, i);
    return i & SPAN / 2 ? high : low;
  }
}

// The best key of the lanes whose numbers differ only by the bits of SHARERS.
template <u32 SHARERS> INLINE Key best_of_lanes(Key key) { return across_lanes<SHARERS>(key, [](Key a, Key b) { return smaller(a, b); }); }
