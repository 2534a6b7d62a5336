// The steps of AVX-512 F, BW, DQ and VL, with VNNI.
#pragma once

#include <immintrin.h>

#include "stream.h"

namespace anygemm {
namespace {

using Words = Lanes<std::uint16_t, 64>::Vector;

struct Avx512 {
    using Floats = Lanes<float, 64>::Vector;
    using Integers = Lanes<std::int32_t, 64>::Vector;

    static Integers signed_words(const Byte* codes) { return Integers(_mm512_cvtepi8_epi16(load<__m256i>(codes))); }
    static Integers unsigned_words(const Byte* codes) { return Integers(_mm512_cvtepu8_epi16(load<__m256i>(codes))); }
    static Integers signed_lanes(const Byte* codes) { return Integers(_mm512_cvtepi8_epi32(load<__m128i>(codes))); }
    static Integers unsigned_lanes(const Byte* codes) { return Integers(_mm512_cvtepu8_epi32(load<__m128i>(codes))); }
    static Integers short_lanes(const Byte* codes) { return Integers(_mm512_cvtepu16_epi32(load<__m256i>(codes))); }

    // Each byte has an int32 to itself, so two shifts put each of its nibbles at the top of a word.
    static Integers nibble_words(const Byte* codes) {
        const auto bytes = Lanes<std::uint32_t, 64>::Vector(unsigned_lanes(codes));
        return Integers((bytes << 12 & 0xFFFF) | bytes << 24);
    }
    static Integers nibble_lanes(const Byte* codes) {
        constexpr Integers byte_of = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
        const __m512i bytes = _mm512_shuffle_epi8(_mm512_set1_epi64(load<std::int64_t>(codes)), __m512i(byte_of));
        return Integers(_mm512_sllv_epi32(bytes, _mm512_set1_epi64(28 | 24LL << 32)));
    }

    static Pair<Floats> widen(Words halves) {
        return {Floats(_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves)))),
                Floats(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1)))};
    }
    static Pair<Floats> float16(const Byte* codes) {
        return {Floats(_mm512_cvtph_ps(load<__m256i>(codes))), Floats(_mm512_cvtph_ps(load<__m256i>(codes + 32)))};
    }
    static Pair<Floats> e5m2(const Byte* codes) { return widen(Words(unsigned_words(codes)) << 8); }
    static Pair<Floats> e4m3(const Byte* codes) {
        const Pair<Floats> small = widen(e4m3_as_float16(Words(signed_words(codes))));
        return {small.low * 256.0f, small.high * 256.0f};
    }
    static Floats e2m1(Integers top) {
        constexpr Floats values = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        return Floats(_mm512_permutexvar_ps(__m512i(top >> 28), __m512(values)));
    }

    static Floats fma(Floats sum, Floats a, Floats b) {
        return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)));
    }
    static Integers add_pairs(Integers sum, Integers a, Integers b) {
        return Integers(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
    }
    static Integers add_scaled(Integers sum, std::int16_t a, Integers b) {
        return add_pairs(sum, splat<Integers>(std::int32_t(std::uint16_t(a))), b);
    }
    static float total(Floats v) { return _mm512_reduce_add_ps(__m512(v)); }
    static std::int32_t total(Integers v) { return _mm512_reduce_add_epi32(__m512i(v)); }

    static Integers load_first(const Byte* from, Index bytes) {
        return Integers(_mm512_maskz_loadu_epi8(_bzhi_u64(~0ULL, unsigned(bytes)), from));
    }
    static void store_first(Byte* to, Index lanes, Integers v) {
        _mm512_mask_storeu_epi32(to, __mmask16(_bzhi_u32(~0U, unsigned(lanes))), __m512i(v));
    }
    static Integers permute(Integers v, Integers from) {
        return Integers(_mm512_permutexvar_epi32(__m512i(from), __m512i(v)));
    }
    static Integers shuffle_bytes(Integers v, Integers from) {
        return Integers(_mm512_shuffle_epi8(__m512i(v), __m512i(from)));
    }
    static Pair<Integers> zip(Integers a, Integers b) {
        constexpr Integers low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
        return {Integers(_mm512_permutex2var_epi32(__m512i(a), __m512i(low), __m512i(b))),
                Integers(_mm512_permutex2var_epi32(__m512i(a), __m512i(low + 8), __m512i(b)))};
    }
    static constexpr bool moves_bytes_freely = false;
    static constexpr int table_bits = 5;
    template <int Bits>
    static Floats look_up(const Floats* table, Integers codes) {
        if constexpr (Bits <= 4)
            return Floats(permute(Integers(*table), codes));
        else
            return Floats(_mm512_permutex2var_ps(__m512(table[0]), __m512i(codes), __m512(table[1])));
    }
    template <int Bits>
    static Integers add_bytes(Integers sum, Integers codes, Integers a) {
        return Integers(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(a)));
    }
    static __m256i to_float16(Floats v) { return _mm512_cvtps_ph(__m512(v), _MM_FROUND_TO_NEAREST_INT); }
    static __m128i low_bytes(Integers v) { return _mm512_cvtepi32_epi8(__m512i(v)); }
};

}  // namespace
}  // namespace anygemm
