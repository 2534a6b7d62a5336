// The steps of AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "stream.h"

namespace anygemm {
namespace {

using Words = Lanes<std::uint16_t, 32>::Vector;
using Octets = Lanes<Byte, 32>::Vector;

struct Avx2 {
    using Floats = Lanes<float, 32>::Vector;
    using Integers = Lanes<std::int32_t, 32>::Vector;

    static __m128i eight_bytes(const Byte* codes) { return _mm_cvtsi64_si128(load<std::int64_t>(codes)); }
    static Integers signed_words(const Byte* codes) { return Integers(_mm256_cvtepi8_epi16(load<__m128i>(codes))); }
    static Integers unsigned_words(const Byte* codes) { return Integers(_mm256_cvtepu8_epi16(load<__m128i>(codes))); }
    static Integers signed_lanes(const Byte* codes) { return Integers(_mm256_cvtepi8_epi32(eight_bytes(codes))); }
    static Integers unsigned_lanes(const Byte* codes) { return Integers(_mm256_cvtepu8_epi32(eight_bytes(codes))); }
    static Integers short_lanes(const Byte* codes) { return Integers(_mm256_cvtepu16_epi32(load<__m128i>(codes))); }

    static Integers nibble_words(const Byte* codes) {
        constexpr Words byte_of = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
        const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi64x(load<std::int64_t>(codes)), __m256i(byte_of));
        return Integers(_mm256_mullo_epi16(bytes, _mm256_set1_epi32(1 << 12 | 1 << 8 << 16)));
    }
    static Integers nibble_lanes(const Byte* codes) {
        const __m256i shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
        return Integers(_mm256_sllv_epi32(_mm256_set1_epi32(load<std::int32_t>(codes)), shifts));
    }

    static Pair<Floats> widen(Words halves) {
        return {Floats(_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)))),
                Floats(_mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1)))};
    }
    static Pair<Floats> float16(const Byte* codes) {
        return {Floats(_mm256_cvtph_ps(load<__m128i>(codes))), Floats(_mm256_cvtph_ps(load<__m128i>(codes + 16)))};
    }
    static Pair<Floats> e5m2(const Byte* codes) { return widen(Words(unsigned_words(codes)) << 8); }
    static Pair<Floats> e4m3(const Byte* codes) {
        const Pair<Floats> small = widen(e4m3_as_float16(Words(signed_words(codes))));
        return {small.low * 256.0f, small.high * 256.0f};
    }
    static Floats e2m1(Integers top) {
        const __m256 magnitudes = _mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6);
        return Floats(Integers(_mm256_permutevar8x32_ps(magnitudes, __m256i(top >> 28))) | (top & INT32_MIN));
    }

    static Floats fma(Floats sum, Floats a, Floats b) {
        return Floats(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(sum)));
    }
    static Integers add_pairs(Integers sum, Integers a, Integers b) {
        return Integers(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b))));
    }
    static Integers add_scaled(Integers sum, std::int16_t a, Integers b) {
        return add_pairs(sum, splat<Integers>(std::int32_t(std::uint16_t(a))), b);
    }
    template <class Vector>
    static auto total(Vector v) {
        return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }

    static __m256i first_lanes(Index count) { return __m256i(Integers{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count)); }
    static Integers load_first(const Byte* from, Index bytes) {
        const auto whole = Integers(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), first_lanes(bytes / 4)));
        std::int32_t rest = 0;
        for (Index i = 0; i < (bytes & 3); ++i) rest |= from[(bytes & -4) + i] << 8 * i;
        return whole | (rest & ~Integers(first_lanes(bytes / 4)) & Integers(first_lanes((bytes + 3) / 4)));
    }
    static void store_first(Byte* to, Index lanes, Integers v) {
        _mm256_maskstore_epi32(reinterpret_cast<int*>(to), first_lanes(lanes), __m256i(v));
    }
    static Integers permute(Integers v, Integers from) {
        return Integers(_mm256_permutevar8x32_epi32(__m256i(v), __m256i(from)));
    }
    static Integers shuffle_bytes(Integers v, Integers from) {
        return Integers(_mm256_shuffle_epi8(__m256i(v), __m256i(from)));
    }
    static Pair<Integers> zip(Integers a, Integers b) {
        const __m256i low = _mm256_unpacklo_epi32(__m256i(a), __m256i(b)),
                      high = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
        return {Integers(_mm256_permute2x128_si256(low, high, 0x20)),
                Integers(_mm256_permute2x128_si256(low, high, 0x31))};
    }
    static constexpr bool moves_bytes_freely = false;
    static constexpr int table_bits = 3;
    template <int Bits>
    static Floats look_up(const Floats* table, Integers codes) {
        return Bits <= 2 ? Floats(_mm256_permutevar_ps(__m256(*table), __m256i(codes)))
                         : Floats(permute(Integers(*table), codes));
    }
    // vpmaddubsw would saturate on codes of 8 bits, so their top bits go by themselves.
    template <int Bits>
    static Integers add_bytes(Integers sum, Integers codes, Integers a) {
        if constexpr (Bits == 8) return add_bytes<7>(add_bytes<7>(sum, codes & 0x7F7F7F7F, a), codes & ~0x7F7F7F7F, a);
        return add_pairs(sum, Integers(_mm256_maddubs_epi16(__m256i(codes), __m256i(a))), splat<Integers>(0x00010001));
    }
    static __m128i to_float16(Floats v) { return _mm256_cvtps_ph(__m256(v), _MM_FROUND_TO_NEAREST_INT); }
    static std::int64_t low_bytes(Integers v) {
        const Integers gathered = permute(shuffle_bytes(v, splat<Integers>(0x0C080400)), Integers{0, 4});
        return load<std::int64_t>(&gathered);
    }
};

}  // namespace
}  // namespace anygemm
