// From sums to ranks and back. These are plain loops, which the compiler makes as wide as its flags allow.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../search_loops.h"
#include "tile.h"

namespace anygemm {
namespace {

using std::int32_t, std::uint32_t;

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

// Joins the halves of a vector until one lane is left.
template <class Real, int Bytes = vector_bytes, class Join>
Real fold(typename Lanes<Real, Bytes>::Vector vector, Join join) {
    if constexpr (Bytes == 2 * sizeof(Real)) {
        return join(vector[0], vector[1]);
    } else {
        typename Lanes<Real, Bytes / 2>::Vector halves[2];
        std::memcpy(halves, &vector, Bytes);
        return fold<Real, Bytes / 2>(join(halves[0], halves[1]), join);
    }
}

// Makes negative floats order as integers do. It is its own inverse.
int32_t mirror_negatives(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

int32_t bits_of(float value) { return load<int32_t>(&value); }

// A choice that compilers vectorise even where one side holds a floating-point operation.
int32_t either(bool condition, int32_t yes, int32_t no) {
    return (yes & -int32_t(condition)) | (no & (int32_t(condition) - 1));
}

// Adding zero turns -0 into 0. The rank of NaN is the lowest, and mirrors back to a NaN.
int32_t float_rank(float score) { return either(score == score, mirror_negatives(bits_of(score + 0.0f)), INT32_MIN); }

template <class Rank>
int32_t fill_ranks(const Line& line, int32_t* __restrict ranks, const Rank rank) {
    const Byte* const allowed = line.allowed;
    const Index count = line.count;
    int32_t best = INT32_MIN;
    const auto keep = [&](Index j, int32_t value) { ranks[j] = value, best = value > best ? value : best; };
    if (allowed) {
        for (Index j = 0; j < count; ++j) keep(j, either(allowed[j], rank(j), INT32_MIN));
    } else {
#pragma GCC unroll 2
        for (Index j = 0; j < count; ++j) keep(j, rank(j));
    }
    return best;
}

int32_t rank_bounds(const Line& line, int32_t* ranks) {
    const bool adds = line.metric == Metric::l2;
    const BoundTerms query = *line.query_terms;
    const float weight = adds ? 1 : query.bias, offset = adds ? query.bias : 0;
    return fill_ranks(line, ranks, [=, sums = line.integers, rows = line.row_terms](Index j) {
        const float rest = query.slack * rows[j].slack + weight * rows[j].bias;
        return float_rank(float(sums[j]) * rows[j].scale * query.scale + rest + offset);
    });
}

// The largest rank of sums that are their own scores, masked or not. It costs one instruction for each vector.
template <bool IsDistance>
int32_t best_sum(const int32_t* sums, Index count) {
    using Vector = Lanes<int32_t, vector_bytes>::Vector;
    constexpr int lanes = vector_bytes / 4, chains = 4;
    const auto better = [](auto a, auto b) { return (IsDistance ? a < b : a > b) ? a : b; };
    Vector best[chains];
    UNROLLED for (Vector& each : best) each = splat<Vector>(sums[0]);
    Index j = 0;
    for (; j + chains * lanes <= count; j += chains * lanes) {
        UNROLLED for (int i = 0; i < chains; ++i) best[i] = better(best[i], load<Vector>(sums + j + i * lanes));
    }
    int32_t result = fold<int32_t>(better(better(best[0], best[1]), better(best[2], best[3])), better);
    for (; j < count; ++j) result = better(result, sums[j]);
    return IsDistance ? ~result : result;
}

int32_t rank_line(const Line& line, std::int64_t least, int32_t* ranks) {
    if (line.floats) return fill_ranks(line, ranks, [scores = line.floats](Index j) { return float_rank(scores[j]); });
    if (line.row_terms) return rank_bounds(line, ranks);
    const int32_t *const sums = line.integers, *const others = line.row_counts, own = line.query_count;
    if (least > INT32_MIN && (line.metric == Metric::hamming || line.metric == Metric::dot)) {
        const int32_t best = (line.metric == Metric::dot ? best_sum<false> : best_sum<true>)(sums, line.count);
        if (best < least) return best;
    }
    // A ratio of counts is never negative, so its bits are its rank.
    const auto ratio = [](float dividend, float divisor) { return bits_of(dividend / divisor); };
    switch (line.metric) {
        case Metric::hamming: return fill_ranks(line, ranks, [=](Index j) { return ~sums[j]; });
        case Metric::tanimoto:
            return fill_ranks(line, ranks, [=](Index j) {
                const int32_t either = own - sums[j] + others[j];
                return ratio(float(sums[j]), float(either + (either == 0)));
            });
        case Metric::dice:
            return fill_ranks(line, ranks, [=](Index j) {
                const uint32_t total = uint32_t(own) + others[j];
                return ratio(2 * float(sums[j]), float(total + (total == 0)));
            });
        case Metric::l2:  // The steps may wrap, although the result fits.
            return fill_ranks(line, ranks, [=](Index j) { return ~int32_t(own - 2 * uint32_t(sums[j]) + others[j]); });
        case Metric::cosine:
            return fill_ranks(line, ranks, [=, left = float(own + (own == 0))](Index j) {
                const int32_t one = bits_of(1), right = others[j] + (others[j] == 0);
                const int32_t rank = mirror_negatives(bits_of(float(sums[j]) / __builtin_sqrtf(left * float(right))));
                return rank > one ? one : rank < ~one ? ~one : rank;
            });
        default: return fill_ranks(line, ranks, [=](Index j) { return sums[j]; });
    }
}

Index find_ranks(const int32_t* ranks, Index count, int32_t least, int32_t* places) {
    Index found = 0, j = 0;
#if defined(__AVX2__)
    for (; j + 32 <= count; j += 32) {
        uint32_t below = 0;
        UNROLLED for (int i = 0; i < 32; i += 8) {
            const __m256i lower = _mm256_cmpgt_epi32(_mm256_set1_epi32(least), load<__m256i>(ranks + j + i));
            below |= uint32_t(_mm256_movemask_ps(_mm256_castsi256_ps(lower))) << i;
        }
        for (uint32_t left = ~below; left; left &= left - 1) places[found++] = int32_t(j + __builtin_ctz(left));
    }
#endif
    for (; j < count; ++j) places[found] = int32_t(j), found += ranks[j] >= least;
    return found;
}

void restore_scores(const int32_t* ranks, Index count, bool are_floats, bool smallest_first, int32_t* scores) {
    if (!are_floats) {
        for (Index j = 0; j < count; ++j) scores[j] = ranks[j] ^ -int32_t(smallest_first);
        return;
    }
    const float sign = smallest_first ? -1 : 1;
    for (Index j = 0; j < count; ++j) {
        const int32_t bits = mirror_negatives(ranks[j]);
        scores[j] = bits_of(sign * load<float>(&bits) + 0.0f);
    }
}

}  // namespace
}  // namespace anygemm
