// One number at a time, to and from the formats that need no table. Only code that has no instruction-set flags of its
// own may include this.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace anygemm {

using std::uint16_t, std::uint32_t;

template <class To, class From>
To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// A choice that compilers vectorise even where one side holds a floating-point operation.
inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    const uint32_t mask = -uint32_t(condition);
    return (yes & mask) | (no & ~mask);
}

inline float from_float16(uint16_t code) {
    const uint32_t magnitude = uint32_t(code & 0x7FFF) << 13, exponent = code & 0x7C00, rebias = (127 - 15) << 23;
    const uint32_t normal = magnitude + choose(exponent == 0x7C00, 2 * rebias, rebias);
    const float subnormal = bit_cast<float>(magnitude + rebias + (1 << 23)) - 0x1p-14f;
    return bit_cast<float>(choose(exponent == 0, bit_cast<uint32_t>(subnormal), normal) | uint32_t(code & 0x8000)
                                                                                              << 16);
}

template <int Dropped>
uint32_t round_mantissa(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t rounded = bits + (bits >> Dropped & 1) + (1u << (Dropped - 1)) - 1;
    return choose(value != value, 0x7FFFFFFF, rounded) >> Dropped;
}

inline uint16_t to_float16(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const std::int32_t magnitude = bits & 0x7FFFFFFF;
    const uint32_t normal = (uint32_t(magnitude) - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // The last bit of a float32 near one half is worth the smallest float16, so the addition rounds.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = choose(magnitude < (127 - 14) << 23, subnormal, normal);
    const uint32_t code = choose(magnitude < (127 + 16) << 23, finite, choose(magnitude > 0x7F800000, 0x7E00, 0x7C00));
    return uint16_t(code | (bits >> 16 & 0x8000));
}

template <class Integer, class T>
Integer saturate(T value) {
    constexpr Integer lowest = std::numeric_limits<Integer>::min(), largest = std::numeric_limits<Integer>::max();
    if constexpr (std::is_integral_v<T>) {
        constexpr T low = std::is_unsigned_v<T> ? 0 : T(std::max<std::int64_t>(lowest, std::numeric_limits<T>::min()));
        constexpr T high = T(std::min<std::uint64_t>(largest, std::numeric_limits<T>::max()));
        return Integer(std::clamp(value, low, high));
    } else if constexpr (sizeof(Integer) <= 2 && std::is_same_v<T, float>) {
        // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits. Larger sums keep their order as int32.
        constexpr std::int32_t zero = 0x4B400000;
        const std::int32_t shifted = choose(value != value, zero, bit_cast<uint32_t>(value + 0x1.8p23f));
        return Integer(std::clamp(shifted, zero + lowest, zero + largest) - zero);
    } else {
        const double whole = std::rint(double(value));
        return whole != whole             ? 0
               : whole <= double(lowest)  ? lowest
               : whole >= double(largest) ? largest
                                          : Integer(whole);
    }
}

}  // namespace anygemm
