// The parameters of a selection. With RESCORES its keys are bounds, and it has the values that give the true ones.
#pragma once
#include "search/keys.cuh"

#ifdef READS_PAIRS
#include "search/pairs.cuh"

constexpr int LOADS = 4, QUADS = LOADS * THREADS, MOST_ROWS = 128;
__shared__ float4 values[QUADS + MOST_ROWS], asked[32];  // A gap after each row spreads the rows over the banks.
#endif

struct Rescoring {
  Search search;

#ifdef READS_PAIRS
  Pairs pairs;

  // By one thread.
  INLINE Key true_key(int query, Key bound) const {
    return key_of(pairs.score(search.first_query + query, pairs.factor(query), u32(bound)), u32(bound));
  }

  // By a whole block: puts the true key in place of each `key_at(i)`, for i below `size`. All threads bring a batch of
  // rows to shared memory, some columns at a time, and one for each row adds them up. Fewer rows come in fewer steps.
  template <class Keys> INLINE void make_true(int query, int size, Keys key_at) const {
    const int length = pairs.rows.length, own = threadIdx.x;
    for (int first = 0, height; first < size; first += height) {
      const int shift = size - first <= 32 ? 5 : size - first <= 64 ? 4 : 3, quads = 1 << shift, quad = own & (quads - 1);
      const auto line = [&](int j) { return (own + j * THREADS) >> shift; };
      height = QUADS >> shift;
      u32 rows[LOADS];
      UNROLL for (int j = 0; j < LOADS; ++j) rows[j] = key_at(smaller(first + line(j), size - 1));
      if (height < MOST_ROWS)
        UNROLL for (const u32 row : rows) pairs.rows.prefetch(row, 4 * quads + 32 * quad);

      float next[LOADS][4], next_asked, sum = 0;
      double squares = 0;
      const auto fetch = [&](int column) {
        if (column + 4 * quads <= length) {
          UNROLL for (int j = 0; j < LOADS; ++j) pairs.rows.read_inside(rows[j], column + 4 * quad, next[j]);
        } else {
          UNROLL for (int j = 0; j < LOADS; ++j) pairs.rows.read_last(rows[j], column + 4 * quad, next[j]);
        }
        // The last threads do this, since they may have to wait for it and have no row to add up.
        if (THREADS - 1 - own < 4 * quads) next_asked = pairs.asked(search.first_query + query, pairs.factor(query), column + THREADS - 1 - own);
      };
      fetch(0);
      _Pragma("unroll 1") for (int column = 0; column < length; column += 4 * quads) {
        __syncthreads();
        UNROLL for (int j = 0; j < LOADS; ++j) values[line(j) * (quads + 1) + quad] = {next[j][0], next[j][1], next[j][2], next[j][3]};
        if (THREADS - 1 - own < 4 * quads) reinterpret_cast<float*>(asked)[THREADS - 1 - own] = next_asked;
        __syncthreads();
        if (column + 4 * quads < length) fetch(column + 4 * quads);
        if (own < height)
          _Pragma("unroll 2") for (int i = 0; i < quads; ++i) {
            const float4 left = asked[i], right = values[own * (quads + 1) + i];
            sum = Pairs::step(Pairs::step(Pairs::step(Pairs::step(sum, left.x, right.x), left.y, right.y), left.z, right.z), left.w, right.w);
            if constexpr (IS_COSINE)
              squares = Pairs::add_square(Pairs::add_square(Pairs::add_square(Pairs::add_square(squares, right.x), right.y), right.z), right.w);
          }
      }
      if (own < height && first + own < size) key_at(first + own) = key_of(Pairs::finish(sum, inverse_norm(squares)), key_at(first + own));
    }
    __syncthreads();
  }
#else
  INLINE Key true_key(int, Key key) const { return key; }
  template <class Keys> INLINE void make_true(int, int, Keys) const {}
#endif

  // Leaves a query whose list was full to the scan of the values.
  INLINE void retry(int query) const { search.retries[1 + atomicAdd(search.retries, 1)] = query; }
};
