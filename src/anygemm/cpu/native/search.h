// The end of a search's epilogue: it keeps the best scores, or those within a threshold, and stores no others.
#pragma once

#include "matrix.h"

namespace anygemm {

enum class Metric { hamming, tanimoto, dot };

// A score's rank is an int32 that is larger for a better score. Ranks and rows make a total order, so it does not
// matter which thread offers which scores first.
struct Search {
    Metric metric;
    bool has_float_scores;
    const std::int32_t *query_counts, *row_counts;  // For tanimoto.
    Byte *scores, *indices;
    int index_bytes;
    std::int64_t index_base;

    // Top-k, where k > 0. Each query from `first_query` has a list: a lock and then a heap of k keys, all zero at
    // first.
    Index k, first_query;
    std::uint64_t* lists;
    Index list_stride;

    // A range search.
    std::int64_t least_rank;
    Index capacity;
    Byte* query_indices;
    std::int64_t* match_count;

    // Takes one query's sums with `count` consecutive rows. Any thread may call it.
    template <class Sum>
    void offer(Index query, Index row, Index count, const Sum* sums) const;

    // Writes out one query's list, best first.
    void finish(Index query) const;
};

}  // namespace anygemm
