// Filling a panel, which is [depth / 4 bytes][`Width` columns][4 bytes], from weights whose lines run along K.
#pragma once

#include "decoders.h"

namespace anygemm {
namespace {

template <class Isa, int Count>
INLINED void transpose(typename Isa::Integers (&vectors)[Count]) {
    UNROLLED for (int round = 1; round < Count; round *= 2) {
        Pair<typename Isa::Integers> zipped[Count / 2];
        UNROLLED for (int i = 0; i < Count / 2; ++i) zipped[i] = Isa::zip(vectors[i], vectors[i + Count / 2]);
        UNROLLED for (int i = 0; i < Count / 2; ++i) vectors[2 * i] = zipped[i].low,
                                                                 vectors[2 * i + 1] = zipped[i].high;
    }
}

// One step of some lines, turned so that each lane is a line. Each has `left` codes. Lines past the last repeat it.
template <class Isa, class Codes>
INLINED void read_turned(const Byte* first, Index stride, Index lines, Index left,
                         typename Isa::Integers (&words)[Codes::lanes]) {
    using Integers = typename Isa::Integers;
    const auto line = [&](int i) { return first + smaller(i, lines - 1) * stride; };
    if (left >= Codes::reach) {
        UNROLLED for (int i = 0; i < Codes::lanes; ++i) words[i] = Integers(Codes::read(line(i)));
    } else {
        const int count = int(smaller(left, Codes::step));
        UNROLLED for (int i = 0; i < Codes::lanes; ++i) words[i] =
            left > 0 ? Integers(Codes::read_first(line(i), count)) : Integers{};
    }
    transpose<Isa>(words);
}

// From [lines][groups] to [groups][Width], in whole vectors of groups.
template <class Isa, int Width>
__attribute__((noinline)) const float* turn_groups(const float* from, Index stride, Index lines, Index groups,
                                                   float* to) {
    constexpr int lanes = Vectors<Isa>::lanes;
    for (Index column = 0; column < Width; column += lanes) {
        for (Index group = 0; group < groups; group += lanes) {
            typename Isa::Integers words[lanes];
            UNROLLED for (int i = 0; i < lanes; ++i) words[i] =
                load<typename Isa::Integers>(from + smaller(column + i, lines - 1) * stride + group);
            transpose<Isa>(words);
            UNROLLED for (int i = 0; i < lanes; ++i) store(to + (group + i) * Width + column, words[i]);
        }
    }
    return to;
}

// Fills `padded` bytes of depth, or up to a step more, from the line `first_column` and byte `first_k` of a.
template <class Isa, int Bits, int Width, int NumberBytes, bool Signed>
void unpack_codes(const Block& block, Index first_column, Index first_k, Index padded, Byte* panel) {
    using Codes = LaneCodes<Isa, Bits>;
    using Integers = typename Isa::Integers;
    using Octets = typename Lanes<Byte, sizeof(Integers)>::Vector;
    constexpr int lanes = Codes::lanes;
    const Index stride = block.b_stride, lines = block.columns - first_column,
                left = block.depth * NumberBytes - first_k;
    const Byte* const first = block.b + first_column * stride + first_k * Bits / 8;
    const int sign = block.sign;
    for (Index column = 0; column < smaller(Width, lines); column += lanes) {
        for (Index k = 0; k < padded; k += Codes::step) {
            Integers words[lanes];
            read_turned<Isa, Codes>(first + column * stride + k * Bits / 8, stride, lines - column, left - k, words);
            UNROLLED for (int i = 0; i < lanes; ++i) {
                for (int plane = 0; plane < Codes::byte_planes; ++plane) {
                    const auto bytes = Octets(Codes::bytes(typename Codes::Codes(words[i]), plane, sign));
                    store(panel + (k + i * Codes::per_lane + 4 * plane) * Width + 4 * column,
                          Signed ? bytes - Byte(sign) : bytes);
                }
            }
        }
    }
}

// The same for floats, with every term applied.
template <class Isa, class Decoder, int Width>
void unpack_values(const Block& given, Index first_column, Index first_k, Index padded, Byte* panel) {
    using Floats = typename Isa::Floats;
    constexpr int lanes = Decoder::lanes;
    const Block block = given;  // A copy, which no store can alias.
    const Decoder decoder(block);
    const float* const arrays[] = {block.scales, block.zeros, block.offsets};
    const Index start = first_k / sizeof(float), end = start + padded / sizeof(float);
    for (Index column = 0; column < smaller(Width, block.columns - first_column); column += lanes) {
        const Index line = first_column + column, lines = block.columns - line;
        Floats terms[3][lanes];  // For a vector's worth of groups.
        float* to = reinterpret_cast<float*>(panel) + column;
        for (Index k = start, group = k / block.group, first_group = -lanes; k < end;) {
            typename Isa::Integers words[lanes];
            read_turned<Isa, Decoder>(block.b + line * block.b_stride + k * Decoder::bits / 8, block.b_stride, lines,
                                      block.depth - k, words);
            for (int i = 0; i < lanes && k < end; ++i, k += Decoder::per_lane) {
                group += k >= (group + 1) * block.group;
                if (group >= first_group + lanes) {
                    for (int each = 0; each < 3; ++each) {
                        if (arrays[each])
                            turn_groups<Isa, lanes>(arrays[each] + line * block.scales_stride + group,
                                                    block.scales_stride, lines, 1,
                                                    reinterpret_cast<float*>(terms[each]));
                    }
                    first_group = group;
                }
                const auto term = [&](int each) { return arrays[each] ? terms[each][group - first_group] : Floats{}; };
                const Floats scale = term(0), zero = term(1), offset = term(2);
                const auto codes = typename Decoder::Codes(words[i]);
                UNROLLED for (int plane = 0; plane < Decoder::planes; ++plane)
                    store(to + plane * Width, Isa::fma(offset, decoder.value(codes, plane) - zero, scale));
                to += Decoder::planes * Width;
            }
        }
    }
}

}  // namespace
}  // namespace anygemm
