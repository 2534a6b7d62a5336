// The `RowKernels` of an instruction set, which supplies `to_float16` and `low_bytes` too.
#pragma once

#include "stream.h"

namespace anygemm {
namespace {

// Applies `convert` to each `Count` items in turn. It finds zeros after the last item.
template <int Count, int FromBytes, int ToBytes, class Convert>
INLINED void convert_all(const void* source, Index count, void* target, const Convert& convert) {
    const Byte* from = static_cast<const Byte*>(source);
    Byte* to = static_cast<Byte*>(target);
    for (; count >= Count; count -= Count, from += Count * FromBytes, to += Count * ToBytes) store(to, convert(from));
    if (count == 0) return;
    Byte rest[Count * FromBytes] = {};
    std::memcpy(rest, from, count * FromBytes);
    const auto converted = convert(rest);
    std::memcpy(to, &converted, count * ToBytes);
}

template <class Isa>
struct Rows {
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;
    using Unsigned = typename Vectors<Isa>::Unsigned;
    static constexpr int lanes = Vectors<Isa>::lanes;

    static void read_float16(const Byte* codes, Index count, float* values) {
        convert_all<2 * lanes, 2, 4>(codes, count, values, [](const Byte* from) { return Isa::float16(from); });
    }

    static void read_bfloat16(const Byte* codes, Index count, float* values) {
        convert_all<lanes, 2, 4>(codes, count, values, [](const Byte* from) { return Decode<Isa>::bfloat16(from); });
    }

    static void write_float16(const float* values, Index count, Byte* codes) {
        convert_all<lanes, 4, 2>(values, count, codes,
                                 [](const Byte* from) { return Isa::to_float16(load<Floats>(from)); });
    }

    // The processors' own conversions flush subnormal numbers.
    static void write_bfloat16(const float* values, Index count, Byte* codes) {
        convert_all<lanes, 4, 2>(values, count, codes, [](const Byte* from) {
            const auto bits = load<Unsigned>(from);
            const Unsigned rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16;
            return __builtin_convertvector(Floats(bits) == Floats(bits) ? rounded : Unsigned{} + 0x7FFF,
                                           typename Lanes<std::uint16_t, 2 * lanes>::Vector);
        });
    }

    // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits. Larger sums keep their order as int32.
    static void write_int8(const float* values, Index count, float divisor, Byte* codes) {
        convert_all<lanes, 4, 1>(values, count, codes, [=](const Byte* from) {
            const Floats shifted = load<Floats>(from) / divisor + 0x1.8p23f;
            const Integers zero = Integers{} + 0x4B400000, low = zero - 128, high = zero + 127;
            Integers whole = shifted == shifted ? Integers(shifted) : zero;
            whole = whole < low ? low : whole, whole = whole > high ? high : whole;
            return Isa::low_bytes(whole);
        });
    }

    // As integers, magnitudes keep their order, and NaN comes last.
    static float largest_magnitude(const float* values, Index count) {
        Integers largest = {};
        const auto take = [&](Integers bits) { bits &= INT32_MAX, largest = bits > largest ? bits : largest; };
        Index i = 0;
        for (; i + lanes <= count; i += lanes) take(load<Integers>(values + i));
        if (i < count) take(Isa::load_first(reinterpret_cast<const Byte*>(values + i), 4 * (count - i)));
        UNROLLED for (int left = lanes; left > 1; left /= 2) {
            const Pair<Integers> zipped = Isa::zip(largest, largest);
            largest = zipped.low, take(zipped.high);
        }
        return Floats(largest)[0];
    }
};

template <class Isa>
constexpr RowKernels rows_of = {Rows<Isa>::read_float16,   Rows<Isa>::read_bfloat16, Rows<Isa>::write_float16,
                                Rows<Isa>::write_bfloat16, Rows<Isa>::write_int8,    Rows<Isa>::largest_magnitude};

}  // namespace
}  // namespace anygemm
