// AVX-512 F, BW, DQ and VL, with VNNI and VPOPCNTDQ.
#include <immintrin.h>

#include "bits.h"
#include "scaled.h"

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
};

struct Float32 : Lanes<float, 64> {
    static Vector add(Vector sum, Vector a, Vector b) { return Avx512::fma(sum, a, b); }
};

struct Float64 : Lanes<double, 64> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm512_fmadd_pd(__m512d(a), __m512d(b), __m512d(sum)));
    }
};

struct UnsignedBySigned : Lanes<std::int32_t, 64, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
    }
};

template <class Op>
struct CountBits : Lanes<std::int32_t, 64, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return sum + Vector(_mm512_popcnt_epi32(__m512i(Op::of(a, b))));
    }
};

struct BitCounter : Lanes<std::uint64_t, 64> {
    static Vector count(Vector bits) { return Vector(_mm512_popcnt_epi64(__m512i(bits))); }
    static std::uint64_t total(Vector v) { return _mm512_reduce_add_epi64(__m512i(v)); }
};

constexpr Kernel kernels[] = {
    tile_kernel<CountBits<Xor>, 8, 2>("tile xor", "vpopcntd", Number::bits),
    tile_kernel<CountBits<And>, 8, 2>("tile and", "vpopcntd", Number::bits),
    tile_kernel<UnsignedBySigned, 6, 4>("tile int8", "vpdpbusd", Number::byte, true),
    tile_kernel<MultiplyThenAdd<std::uint64_t, 64>, 8, 2>("tile int64", "vpmullq", Number::uint64),
    tile_kernel<Float32, 12, 2>("tile float32", "vfmadd231ps", Number::float32),
    tile_kernel<Float64, 12, 2>("tile float64", "vfmadd231pd", Number::float64),
    SCALED_KERNELS(Avx512, "vfmadd231ps"),
    STREAM_KERNELS(Avx512, "vfmadd231ps", "vpdpwssd"),
    BIT_DOT_KERNELS(BitCounter, "vpopcntq"),
};

}  // namespace

const KernelSet avx512_kernels = {"avx512", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
