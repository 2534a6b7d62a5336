// Scores from the values of two rows, and the int8 codes that screen them.
#pragma once

#include "ranks.h"

namespace anygemm {
namespace {

constexpr int queries_at_once = vector_bytes == 64 ? 4 : 2;  // As many as there are registers for.

template <class Real>
using Reals = typename Lanes<Real, vector_bytes>::Vector;
template <class Real>
constexpr int lanes_of = vector_bytes / sizeof(Real);

template <class Vector>
Vector multiply_add(Vector a, Vector b, Vector sum) {
    [[maybe_unused]] constexpr bool is_float = sizeof a[0] == 4;
#if defined(__AVX512F__)
    return is_float ? Vector(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)))
                    : Vector(_mm512_fmadd_pd(__m512d(a), __m512d(b), __m512d(sum)));
#elif defined(__AVX2__)
    return is_float ? Vector(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(sum)))
                    : Vector(_mm256_fmadd_pd(__m256d(a), __m256d(b), __m256d(sum)));
#else
    return a * b + sum;
#endif
}

// Fewer values than a vector holds, and then zeros.
template <class Real>
Reals<Real> load_first(const Real* values, int count) {
    [[maybe_unused]] const int words = count * int(sizeof(Real) / 4);
#if defined(__AVX512F__)
    return Reals<Real>(_mm512_maskz_loadu_ps(__mmask16((1 << words) - 1), values));
#elif defined(__AVX2__)
    const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    return Reals<Real>(_mm256_maskload_ps(reinterpret_cast<const float*>(values), mask));
#else
    Reals<Real> vector = {};
    for (int i = 0; i < count; ++i) vector[i] = values[i];
    return vector;
#endif
}

constexpr auto plus = [](auto a, auto b) { return a + b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

// In float64, where the squares of float32 neither overflow nor vanish.
template <class Real>
double sum_squares(const Real* values, Index count) {
    constexpr int lanes = lanes_of<double>, chains = 4;
    using Narrow = typename Lanes<Real, lanes * sizeof(Real)>::Vector;
    Reals<double> sums[chains] = {};
    Index at = 0;
    for (; at + chains * lanes <= count; at += chains * lanes) {
        UNROLLED for (int i = 0; i < chains; ++i) {
            const auto wide = __builtin_convertvector(load<Narrow>(values + at + i * lanes), Reals<double>);
            sums[i] = multiply_add(wide, wide, sums[i]);
        }
    }
    double total = fold<double>(sums[0] + sums[1] + (sums[2] + sums[3]), plus);
    for (; at < count; ++at) total += double(values[at]) * values[at];
    return total;
}

double inverse_root(double squares) { return squares > 0 ? 1 / __builtin_sqrt(squares) : 0; }

// Differences are squared as they are, since |q|^2 - 2 q.x + |x|^2 cancels.
template <bool IsDistance, int Queries, int Rows, class Real>
void score_tile(const PairBlock<Real>& block, Index query, Index row) {
    constexpr int lanes = lanes_of<Real>;
    const Real *const queries = block.queries + query * block.query_stride, *const rows =
                                                                                block.rows + row * block.row_stride;
    const Index length = block.length, query_stride = block.query_stride, row_stride = block.row_stride;
    Reals<Real> sums[Queries][Rows] = {};
    const auto step = [&](Index at, auto read) __attribute__((always_inline)) {
        Reals<Real> right[Rows];
        UNROLLED for (int j = 0; j < Rows; ++j) right[j] = read(rows + j * row_stride + at);
        UNROLLED for (int i = 0; i < Queries; ++i) {
            const Reals<Real> left = read(queries + i * query_stride + at);
            UNROLLED for (int j = 0; j < Rows; ++j) {
                const Reals<Real> difference = left - right[j];
                sums[i][j] = IsDistance ? multiply_add(difference, difference, sums[i][j])
                                        : multiply_add(left, right[j], sums[i][j]);
            }
        }
    };
    Index at = 0;
    for (; at + lanes <= length; at += lanes) {
        if (Rows > 1 && Queries == 1) {  // So few queries wait for memory.
            UNROLLED for (int j = 0; j < Rows; ++j) __builtin_prefetch(rows + (Rows + j) * row_stride + at, 0, 2);
        }
        step(at, [](const Real* values) { return load<Reals<Real>>(values); });
    }
    if (at < length) step(at, [&](const Real* values) { return load_first(values, int(length - at)); });
    UNROLLED for (int i = 0; i < Queries; ++i) {
        UNROLLED for (int j = 0; j < Rows; ++j) {
            const Real sum = fold<Real>(sums[i][j], plus);
            block.scores[(query + i) * block.scores_stride + row + j] = IsDistance ? -sum : sum;
        }
    }
}

template <int Rows, class Real>
void finish_cosines(const PairBlock<Real>& block, Index row) {
    for (Index j = row; block.metric == Metric::cosine && j < row + Rows; ++j) {
        const double factor = inverse_root(sum_squares(block.rows + j * block.row_stride, block.length));
        for (Index query = 0; query < block.query_count; ++query) {
            Real& score = block.scores[query * block.scores_stride + j];
            const Real cosine = Real(score * factor);
            score = cosine > 1 ? 1 : cosine < -1 ? -1 : cosine;
        }
    }
}

template <bool IsDistance, int Rows, class Real>
void score_rows(const PairBlock<Real>& block, Index row) {
    Index query = 0;
    for (; query + queries_at_once <= block.query_count; query += queries_at_once)
        score_tile<IsDistance, queries_at_once, Rows>(block, query, row);
    for (; query < block.query_count; ++query) score_tile<IsDistance, 1, Rows>(block, query, row);
    finish_cosines<Rows>(block, row);
}

// Short rows would spend their time adding lanes together, so each of these has a lane to itself.
template <bool IsDistance, class Real>
void score_short_rows(const PairBlock<Real>& block, Index row) {
    constexpr int lanes = lanes_of<Real>;
    const Index count = block.row_count - row < lanes ? block.row_count - row : lanes, length = block.length;
    Real columns[least_long_row][lanes];
    for (int j = 0; j < lanes; ++j) {
        const Real* const values = block.rows + (row + (j < count ? j : 0)) * block.row_stride;
        for (Index at = 0; at < length; ++at) columns[at][j] = values[at];
    }
    for (Index query = 0; query < block.query_count; ++query) {
        const Real* const asked = block.queries + query * block.query_stride;
        Reals<Real> sum = {};
        for (Index at = 0; at < length; ++at) {
            const auto left = splat<Reals<Real>>(asked[at]), right = load<Reals<Real>>(columns[at]);
            sum = IsDistance ? multiply_add(left - right, left - right, sum) : multiply_add(left, right, sum);
        }
        store(block.scores + query * block.scores_stride + row, IsDistance ? -sum : sum);
    }
    for (Index j = 0; j < count; ++j) finish_cosines<1>(block, row + j);
}

template <class Real>
void score_pairs(const PairBlock<Real>& block) {
    const bool is_distance = block.metric == Metric::l2;
    Index row = 0;
    for (; block.length < least_long_row && row < block.row_count; row += lanes_of<Real>)
        is_distance ? score_short_rows<true>(block, row) : score_short_rows<false>(block, row);
    for (; row + 4 <= block.row_count; row += 4)
        is_distance ? score_rows<true, 4>(block, row) : score_rows<false, 4>(block, row);
    for (; row < block.row_count; ++row)
        is_distance ? score_rows<true, 1>(block, row) : score_rows<false, 1>(block, row);
}

// The steps are those of contract/screening.py.
BoundTerms encode_vector(const CodedVector& vector) {
    using Floats = Reals<float>;
    constexpr int lanes = lanes_of<float>;
    constexpr float largest_squares = 0x1p100f, least_slack = 0x1p-48f, whole_numbers = 0x1.8p23f;
    const Index length = vector.padded_length;
    const float* const centre = vector.centre;
    float* const values = vector.values;
    const bool is_distance = vector.metric == Metric::l2;

    // Bring it to unit length.
    const double inverse = vector.metric == Metric::cosine ? inverse_root(sum_squares(values, length)) : 1;
    const bool is_extreme = inverse > 0x1p100 || (0 < inverse && inverse < 0x1p-100);
    const float factor = is_extreme ? 1 : float(inverse);

    // Find how much of the centre to take out.
    float weight = 1, bias = 0, whole = 0;
    if (!is_distance) {
        Floats own = {}, along = {}, centres = {};
        for (Index at = 0; at < length; at += lanes) {
            const Floats value = load<Floats>(values + at) * factor, middle = load<Floats>(centre + at);
            own += value * value, along += value * middle, centres += middle * middle;
        }
        const float product = fold<float>(along, plus), centre_squares = fold<float>(centres, plus);
        const bool has_direction = 0x1p-40f < centre_squares && centre_squares < largest_squares;
        weight = has_direction ? product / centre_squares : 0;
        bias = has_direction ? product / __builtin_sqrtf(centre_squares) : 0;
        whole = fold<float>(own, plus);
    }
    Floats largest = {}, rest_squares = {};
    for (Index at = 0; at < length; at += lanes) {
        const Floats rest = load<Floats>(values + at) * factor - weight * load<Floats>(centre + at);
        store(values + at, rest);
        largest = larger(largest, larger(rest, -rest)), rest_squares += rest * rest;
    }
    const float squares = fold<float>(rest_squares, plus);
    if (is_distance) whole = squares;
    if (is_extreme || !(whole <= largest_squares)) {
        std::memset(vector.codes, 0, length);
        return {0, whole != whole ? whole : 0, __builtin_inff()};
    }

    // Round, and measure what is lost. An error is itself rounded, by less than 2^-24 of what is kept.
    const float scale = larger(fold<float>(largest, larger) / 127, 0x1p-80f), inverse_scale = 1 / scale;
    Floats error_squares = {}, code_squares = {};
    for (Index at = 0; at < length; at += lanes) {
        const Floats rest = load<Floats>(values + at), code = rest * inverse_scale + whole_numbers - whole_numbers;
        const Floats error = rest - code * scale;
        error_squares += error * error, code_squares += code * code;
        store(values + at, code);
    }
    std::int8_t* __restrict const codes = vector.codes;
    for (Index at = 0; at < length; ++at) codes[at] = std::int8_t(int32_t(values[at]));

    const float errors = fold<float>(error_squares, plus), kept = fold<float>(code_squares, plus) * scale * scale;
    const float rho = vector.rho, spare = is_distance ? 0 : vector.rounding_share * whole;
    const float slack_squares =
        vector.is_query ? squares + errors / (rho * rho) + spare / rho : errors + rho * rho * kept + spare * rho;
    const float times = is_distance && vector.is_query ? 2 : 1;
    return {times * scale, is_distance ? -squares * (1 - 2 * vector.rounding_share) : bias,
            times * (1.002f * __builtin_sqrtf(slack_squares) + least_slack)};
}

constexpr SearchLoops search_loops = {rank_line,
                                      find_ranks,
                                      restore_scores,
                                      encode_vector,
                                      {score_pairs<float>, sum_squares<float>},
                                      {score_pairs<double>, sum_squares<double>}};

}  // namespace
}  // namespace anygemm
