// 64-bit Arm NEON, with the dot-product extension.
#include <arm_neon.h>

#include "bits.h"
#include "scaled.h"

namespace anygemm {
namespace {

using Words = Lanes<std::uint16_t, 16>::Vector;
using Unsigned = Lanes<std::uint32_t, 16>::Vector;

struct Neon {
    using Floats = Lanes<float, 16>::Vector;
    using Integers = Lanes<std::int32_t, 16>::Vector;

    static uint8x8_t four_bytes(const Byte* codes) { return vcreate_u8(load<std::uint32_t>(codes)); }
    static Integers signed_words(const Byte* codes) { return Integers(vmovl_s8(load<int8x8_t>(codes))); }
    static Integers unsigned_words(const Byte* codes) { return Integers(vmovl_u8(vld1_u8(codes))); }
    static Integers signed_lanes(const Byte* codes) {
        return Integers(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(four_bytes(codes))))));
    }
    static Integers unsigned_lanes(const Byte* codes) {
        return Integers(vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(codes)))));
    }
    static Integers short_lanes(const Byte* codes) { return Integers(vmovl_u16(load<uint16x4_t>(codes))); }

    static Integers nibble_words(const Byte* codes) {
        const uint8x8_t bytes = four_bytes(codes);
        return Integers(Words(vmovl_u8(vzip1_u8(bytes, bytes))) << Words{12, 8, 12, 8, 12, 8, 12, 8});
    }
    static Integers nibble_lanes(const Byte* codes) {
        return Integers(splat<Unsigned>(std::uint32_t(load<std::uint16_t>(codes))) << Unsigned{28, 24, 20, 16});
    }

    static Pair<Floats> widen(Words halves) {
        const float16x8_t values = vreinterpretq_f16_u16(uint16x8_t(halves));
        return {Floats(vcvt_f32_f16(vget_low_f16(values))), Floats(vcvt_high_f32_f16(values))};
    }
    static Pair<Floats> float16(const Byte* codes) { return widen(load<Words>(codes)); }
    static Pair<Floats> e5m2(const Byte* codes) { return widen(Words(unsigned_words(codes)) << 8); }
    static Pair<Floats> e4m3(const Byte* codes) {
        const Pair<Floats> small = widen(e4m3_as_float16(Words(signed_words(codes))));
        return {small.low * 256.0f, small.high * 256.0f};
    }
    static Floats e2m1(Integers top) {
        constexpr Lanes<std::int8_t, 16>::Vector doubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
        const uint8x16_t codes = uint8x16_t(Unsigned(top) >> 28 << 24);  // The other bytes look up zero.
        return Floats(vcvtq_n_f32_s32(int32x4_t(vqtbl1q_s8(int8x16_t(doubled), codes)), 25));
    }

    static Floats fma(Floats sum, Floats a, Floats b) {
        return Floats(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
    }
    static Integers add_pairs(Integers sum, Integers a, Integers b) {
        const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
        return Integers(vmlal_high_s16(vmlal_s16(int32x4_t(sum), vget_low_s16(x), vget_low_s16(y)), x, y));
    }
    static Integers add_scaled(Integers sum, std::int16_t a, Integers b) { return sum + b * std::int32_t(a); }
    static float total(Floats v) { return vaddvq_f32(float32x4_t(v)); }
    static std::int32_t total(Integers v) { return vaddvq_s32(int32x4_t(v)); }
};

struct Float32 : Lanes<float, 16> {
    static Vector add(Vector sum, Vector a, Vector b) { return Neon::fma(sum, a, b); }
};

struct Float64 : Lanes<double, 16> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vfmaq_f64(float64x2_t(sum), float64x2_t(a), float64x2_t(b)));
    }
};

struct SignedDot : Lanes<std::int32_t, 16, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
    }
};

// cnt counts each byte; a dot product with ones adds the four bytes of each column.
template <class Op>
struct CountBits : Lanes<std::uint32_t, 16, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vdotq_u32(uint32x4_t(sum), vcntq_u8(uint8x16_t(Op::of(a, b))), vdupq_n_u8(1)));
    }
};

struct BitCounter : Lanes<std::uint64_t, 16> {
    static Vector count(Vector bits) {
        return Vector(vpaddlq_u32(vdotq_u32(vdupq_n_u32(0), vcntq_u8(uint8x16_t(bits)), vdupq_n_u8(1))));
    }
    static std::uint64_t total(Vector v) { return v[0] + v[1]; }
};

constexpr Kernel kernels[] = {
    tile_kernel<CountBits<Xor>, 4, 4>("tile xor", "cnt", Number::bits),
    tile_kernel<CountBits<And>, 4, 4>("tile and", "cnt", Number::bits),
    tile_kernel<SignedDot, 5, 4>("tile int8", "sdot", Number::byte),
    tile_kernel<Float32, 5, 4>("tile float32", "fmla", Number::float32),
    tile_kernel<Float64, 5, 4>("tile float64", "fmla", Number::float64),
    SCALED_KERNELS(Neon, "fmla"),
    STREAM_KERNELS(Neon, "fmla", "smlal"),
    BIT_DOT_KERNELS(BitCounter, "cnt"),
};

}  // namespace

const KernelSet neon_kernels = {"neon", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
