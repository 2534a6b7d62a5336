// The steps of 64-bit Arm NEON, with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "stream.h"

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

    static Integers load_first(const Byte* from, Index bytes) {
        if (bytes == 16) return load<Integers>(from);
        std::uint64_t halves[2] = {};
        if (bytes & 8) halves[0] = load<std::uint64_t>(from);
        for (Index i = bytes & 8; i < bytes; ++i) halves[bytes / 8] |= std::uint64_t(from[i]) << i % 8 * 8;
        return load<Integers>(halves);
    }
    static void store_first(Byte* to, Index lanes, Integers v) {
        UNROLLED for (int i = 0; i < 4; ++i) {
            if (i < lanes) store(to + 4 * i, v[i]);
        }
    }
    static Integers byte_places(Integers lanes) { return Integers(Unsigned(lanes) * 0x04040404 + 0x03020100); }
    static Integers permute(Integers v, Integers from) { return shuffle_bytes(v, byte_places(from)); }
    static Integers shuffle_bytes(Integers v, Integers from) {
        return Integers(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(from)));
    }
    static Pair<Integers> zip(Integers a, Integers b) {
        return {Integers(vzip1q_s32(int32x4_t(a), int32x4_t(b))), Integers(vzip2q_s32(int32x4_t(a), int32x4_t(b)))};
    }
    static constexpr bool moves_bytes_freely = false;
    static constexpr int table_bits = 4;
    template <int Bits>
    static Floats look_up(const Floats* table, Integers codes) {
        const Integers places = byte_places(codes & ((1 << Bits) - 1));
        if constexpr (Bits <= 2)
            return Floats(shuffle_bytes(Integers(*table), places));
        else if constexpr (Bits == 3)
            return Floats(vqtbl2q_u8(load<uint8x16x2_t>(table), uint8x16_t(places)));
        else
            return Floats(vqtbl4q_u8(load<uint8x16x4_t>(table), uint8x16_t(places)));
    }
    // sdot takes signed bytes, so codes of 8 bits lose 128, and a second product makes up for that.
    template <int Bits>
    static Integers add_bytes(Integers sum, Integers codes, Integers a) {
        if constexpr (Bits < 8)
            return Integers(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(a)));
        else
            return add_bytes<7>(sum, codes ^ ~0x7F7F7F7F, a) -
                   add_bytes<7>(Integers{}, splat<Integers>(~0x7F7F7F7F), a);
    }
    static float16x4_t to_float16(Floats v) { return vcvt_f16_f32(float32x4_t(v)); }
    static std::int32_t low_bytes(Integers v) { return shuffle_bytes(v, splat<Integers>(0x0C080400))[0]; }
};

}  // namespace
}  // namespace anygemm
