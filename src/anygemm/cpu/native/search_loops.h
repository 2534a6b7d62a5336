// The contract between a search and its vector loops, which are compiled once for each width of vector.
// The rules of kernel.h hold here too.
#pragma once

#include "kernel.h"

namespace anygemm {

enum class Metric { hamming, tanimoto, dice, dot, l2, cosine };

// What goes with a vector's int8 codes: see contract/screening.py.
struct BoundTerms {
    float scale, bias, slack;
};

// One query's sums with consecutive rows. With `row_terms` they are sums of codes, and what is ranked is their bound.
struct Line {
    Metric metric;
    Index count;
    const std::int32_t* integers;
    const float* floats;  // In place of the integers: scores, with distances negated.
    std::int32_t query_count;
    const std::int32_t* row_counts;
    const BoundTerms *query_terms, *row_terms;
    const Byte* allowed;  // Or null. The other rows get the lowest rank.
};

// Shorter rows are never screened, and their scores are written 16 at a time, so there must be room for that.
constexpr Index least_long_row = 16;

// Every pair of some queries and some rows. Strides count numbers. Under the cosine, the queries have unit length.
template <class Real>
struct PairBlock {
    Metric metric;
    Index length;
    const Real *queries, *rows;
    Index query_count, query_stride, row_count, row_stride;
    Real* scores;  // With distances negated.
    Index scores_stride;
};

// One vector on its way to int8. `values` is overwritten; it and the rest are padded with zeros to a multiple of 16.
struct CodedVector {
    Metric metric;
    bool is_query;
    Index padded_length;
    float rho, rounding_share;
    const float* centre;
    float* values;
    std::int8_t* codes;
};

template <class Real>
struct RealLoops {
    // A pair's bits do not depend on the block that it is in.
    void (*score_pairs)(const PairBlock<Real>&);
    double (*sum_squares)(const Real* values, Index count);
};

// A score's rank is an int32 that is larger for a better score.
struct SearchLoops {
    // It gives the largest rank. If that is below `least`, it may write none.
    std::int32_t (*rank)(const Line&, std::int64_t least, std::int32_t* ranks);
    // The places of the ranks from `least` up, and their number.
    Index (*find)(const std::int32_t* ranks, Index count, std::int32_t least, std::int32_t* places);
    void (*restore)(const std::int32_t* ranks, Index count, bool are_floats, bool smallest_first, std::int32_t* scores);
    BoundTerms (*encode)(const CodedVector&);
    RealLoops<float> floats;
    RealLoops<double> doubles;
};

extern const SearchLoops portable_search_loops, avx2_search_loops, avx512_search_loops;

}  // namespace anygemm
