// The score of two rows of values. Every kernel adds its steps in the order of K, so that all give it the same bits.
#pragma once
#include "search/keys.cuh"
#include "search/vectors.cuh"

struct Pairs {
  Vectors<QueryFormat, QueryScaling, QUERY_HAS_RUNS, QUERY_ALIGNMENT> queries;
  Vectors<RowFormat, RowScaling, ROW_HAS_RUNS, ROW_ALIGNMENT> rows;
  const Score* factors;  // Under the cosine, what brings each query to unit length.

  INLINE Score factor(int query) const { return IS_COSINE ? factors[query] : 1; }

  // A query's value as the steps take it, or zero past the end.
  INLINE Score asked(i64 query, Score query_factor, int column) const {
    const Score value = column < int(queries.length) ? queries.at<Score>(query, column) : 0;
    return IS_COSINE ? times(value, query_factor) : value;
  }

  // Differences are squared as they are, since |q|^2 - 2 q.x + |x|^2 cancels.
  static INLINE Score step(Score sum, Score query, Score row) {
    const Score difference = plus(query, -row);
    return SMALLEST_FIRST ? fma(difference, difference, sum) : fma(query, row, sum);
  }

  static INLINE double add_square(double squares, Score row) { return fma(double(row), double(row), squares); }

  static INLINE Score finish(Score sum, double inverse_row_norm) {
    if constexpr (!IS_COSINE) return SMALLEST_FIRST ? -sum : sum;
    const Score cosine = times(double(sum), inverse_row_norm);
    return cosine > 1 ? 1 : cosine < -1 ? -1 : cosine;
  }

  // By one thread.
  INLINE Score score(i64 query, Score query_factor, i64 row) const {
    constexpr int RUN = decltype(rows)::IS_PLAIN && decltype(queries)::IS_PLAIN ? 16 : 4;
    Score sum = 0;
    double squares = 0;
    _Pragma("unroll 1") for (int column = 0; column < int(rows.length); column += RUN) {
      Score left[RUN], right[RUN];
      if (column + RUN <= int(rows.length)) queries.read_inside(query, column, left), rows.read_inside(row, column, right);
      else queries.read_last(query, column, left), rows.read_last(row, column, right);
      UNROLL for (int i = 0; i < RUN; ++i) {
        sum = step(sum, IS_COSINE ? times(left[i], query_factor) : left[i], right[i]);
        if constexpr (IS_COSINE) squares = add_square(squares, right[i]);
      }
    }
    return finish(sum, inverse_norm(squares));
  }
};
