// gelu and silu. The float32 forms call no library and take no branch, so that their loops vectorise.
#pragma once

#include <cmath>

#include "matrix.h"

namespace anygemm {

inline float choose(bool condition, float yes, float no) {
    return bit_cast<float>(choose(condition, bit_cast<std::uint32_t>(yes), bit_cast<std::uint32_t>(no)));
}

// Highest power first.
template <int Count>
float polynomial(const float (&coefficients)[Count], float x) {
    float sum = coefficients[0];
#pragma GCC unroll 16
    for (int i = 1; i < Count; ++i) sum = sum * x + coefficients[i];
    return sum;
}

// exp(x) for x <= 0, as 2^n * exp(r). It is zero where the result would be subnormal.
inline float exp_of_negative(float x) {
    // A Chebyshev fit of (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2.
    constexpr float series[] = {0.00139337539f, 0.00836324917f, 0.041666464f, 0.166665766f, 0.500000001f};
    constexpr float rounder = 0x1.8p23f, log2_high = 0.693359375f, log2_low = -2.12194440e-4f;
    const float bounded = choose(x > -87, x, -87.0f), shifted = bounded * 1.44269504f + rounder, n = shifted - rounder;
    const float r = bounded - n * log2_high - n * log2_low;
    const float power = bit_cast<float>((bit_cast<std::uint32_t>(shifted) + 127) << 23);
    return (1 + (r + r * r * polynomial(series, r))) * choose(x > -87, power, 0.0f);
}

inline float gelu(float x) {
    // A Chebyshev fit of Phi(-|x|) * exp(x^2 / 2) / t, where t = 3 / (3 + |x|), for |x| <= 12.
    constexpr float series[] = {-0.025255006f, 0.141364533f, -0.294838384f, 0.244975698f, -0.0706620328f,
                                0.126973746f,  0.110694484f, 0.133804865f,  0.132942097f};
    const float t = 3 / (3 + std::abs(x)), tail = t * polynomial(series, t) * exp_of_negative(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

inline float silu(float x) {
    const float small = exp_of_negative(-std::abs(x));
    return x * choose(x < 0, small, 1.0f) / (1 + small);
}

inline double gelu(double x) { return 0.5 * x * std::erfc(x * -0.70710678118654752440); }

inline double silu(double x) { return x / (1 + std::exp(-x)); }

}  // namespace anygemm
