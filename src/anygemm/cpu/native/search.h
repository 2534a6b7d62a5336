// The end of a search's epilogue: it keeps the best scores, those within a threshold, or all.
#pragma once

#include <functional>

#include "pool.h"
#include "scales.h"
#include "search_loops.h"

namespace anygemm {

// A pointer that Python gives as a number.
template <class T>
struct At {
    T* pointer;
    At(std::uintptr_t address) : pointer(reinterpret_cast<T*>(address)) {}
    operator T*() const { return pointer; }
};

// Rows of any format, as values.
struct Vectors {
    ScaledMatrix matrix;
    Index length;

    template <class Real>
    bool holds() const {
        const bool is_aligned = (reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_stride) % sizeof(Real) == 0;
        return matrix.coding == (sizeof(Real) == 4 ? Coding::float32 : Coding::float64) && !matrix.scales &&
               matrix.column_stride == sizeof(Real) && is_aligned;
    }

    // Some rows where they lie, or else in memory that the thread keeps until its next call. It sets their stride.
    template <class Real>
    const Real* read(Index first, Index count, Index& stride) const;
};

// Ranks and rows make a total order, so it does not matter which thread offers which scores first.
struct Search {
    const SearchLoops* loops;
    Metric metric;
    bool has_float_scores, smallest_first;
    At<const std::int32_t> query_counts, row_counts;  // Sums of squares, for the metrics that take them.
    At<const Byte> allowed;                           // Or null.
    At<Byte> scores, indices;
    int index_bytes;
    std::int64_t index_base;

    // Top-k, where k > 0. Each query from `first_query` has a list: a lock and then a heap of k keys, all zero at
    // first. With `row_length`, every score is kept instead, in rows of that length.
    Index k, first_query;
    At<std::uint64_t> lists;
    Index list_stride, row_length;

    // A range search.
    std::int64_t least_rank;
    Index capacity;
    At<std::int32_t> query_indices;
    At<std::int64_t> match_count;

    // Paired scores. The queries' values and terms start at `first_query`, and so do those that are offered.
    std::optional<Vectors> rows;
    At<const Byte> query_values;
    At<const BoundTerms> query_terms, row_terms;

    // Takes one query's sums with `count` consecutive rows. Any thread may call it.
    template <class Sum>
    void offer(Index query, Index row, Index count, const Sum* sums) const;

    // Takes the scores of the first `queries` with the first `count` rows, from their values.
    template <class Real>
    bool score_all(Index queries, Index count, Team& team) const;

    // Takes the rows that a scan of bounds found, best first, for as long as they can matter.
    void rescore(Index query, const float* bounds, const std::int64_t* candidates, Index count) const;

    // Writes out one query's list, best first.
    void finish(Index query) const;
};

}  // namespace anygemm
