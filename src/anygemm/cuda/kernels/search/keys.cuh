// How a search orders its candidates, and where it keeps them. `cuda/search/rounds.py` tells how the passes fit together.
#pragma once
#include "gemm/problem.cuh"

// A score's rank and then its row: the smaller key is the better candidate, and no two rows of a query share one.
// A larger score is always better here, so distances are negated until they are reported.
using Key = u64;
constexpr Key NO_KEY = ~0ull;
constexpr u32 NAN_RANK = ~0u, MINUS_INFINITY_RANK = 0xFF800000;

INLINE u32 rank_of(int score) { return 0x7FFFFFFFu - u32(score); }

INLINE u32 rank_of(float score) {
  const int bits = __float_as_int(plus(score, 0.0f));  // -0.0 becomes 0.0.
  return score != score ? NAN_RANK : bits < 0 ? u32(bits) : rank_of(bits);
}

INLINE Score score_of(u32 rank) {
  if constexpr (is_same<Score, int>) return 0x7FFFFFFFu - rank;
  else return __uint_as_float(int(rank) < 0 ? rank : 0x7FFFFFFFu - rank);
}

template <class T> INLINE Key key_of(T score, u32 row) { return Key(rank_of(score)) << 32 | row; }

// The least limit that admits this key.
INLINE Key limit_after(Key key) { return key == NO_KEY ? key : key + 1; }

INLINE Score as_reported(Score score) { return SMALLEST_FIRST ? 0 - score : score; }

// What a scan keeps: `Kept` is one of these.
struct Candidates;  // The keys below each query's limit, in its list.
struct Matches;     // The same, in the results of a range search.
struct AllKeys;     // Every key, at its own place in the list.
struct BestKey;     // Each query's best key, in place of its limit.
struct AllScores;   // Every score, in the result.

// What goes with a vector's int8 codes: see `contract/screening.py`.
struct BoundTerms { float scale, bias, slack; };

// One pass over one block of queries. A query's number counts from the block's first.
struct Search {
  Key* limits;  // For each query: only keys below this can be among its results.
  u32* counts;  // For each query: how many candidates were found, which may be more than `capacity`.
  Key* lists;   // For each query: `capacity` candidates, and then the best `k` of those that found no room, in order.
  Score* scores;
  Index* indices;
  int* query_indices;
  u64* matches;
  const u8* allowed;  // For each row, or null.

  // Where candidates are rescored. A query whose list is full has its limit zeroed, so the last true one is kept too.
  Key* settled;
  u32* retries;  // How many queries could not be proved, and then their numbers.
  const BoundTerms *query_terms, *row_terms;

  i64 k, capacity, list_stride, first_query, queries;
  i64 row_step, columns;  // The pass visits so many rows, which are the multiples of the step.
  i64 has_all_keys, is_last;
  i64 is_retry;  // The pass takes only the queries in `retries`.
  double index_base[2], threshold[2];

  INLINE Key* list(int query) const { return lists + u64(u32(query)) * u32(list_stride); }
  INLINE Key* spills(int query) const { return list(query) + u32(capacity); }

  // The queries of this pass.
  INLINE int query_count() const { return is_retry ? retries[0] : queries; }
  INLINE int query_at(int place) const { return is_retry ? retries[1 + place] : place; }

  INLINE void report(i64 place, Key key) const {
    const Score worst = is_same<Score, int> ? score_of(~0u - SMALLEST_FIRST) : score_of(MINUS_INFINITY_RANK);
    scores[place] = as_reported(key == NO_KEY ? worst : score_of(key >> 32));
    indices[place] = key == NO_KEY ? -1 : i64(index_base[0]) + u32(key);
  }
};
