// From narrow codes to floats. A decoder is made once for a block; `value(codes, plane)` then gives one vector.
#pragma once

#include "codes.h"

namespace anygemm {
namespace {

// Plane i holds code i of each lane.
template <class Isa, int Bits>
struct LaneDecoder : LaneCodes<Isa, Bits> {
    using Base = LaneCodes<Isa, Bits>;
    static constexpr int planes = Base::per_lane;
    static constexpr void (*arrange)(Byte*, Index) = transpose_each<float, Base::lanes, planes>;
};

// Integers. Under the right exponent, a field of a float's mantissa counts in ones, so a code needs no shift of its
// own and no conversion: one mask picks both the field and that exponent, and a subtraction leaves the value.
template <class Isa, int Bits>
struct Whole : LaneDecoder<Isa, Bits> {
    using Floats = typename Isa::Floats;
    using Base = LaneCodes<Isa, Bits>;
    static constexpr int window = Bits <= 2 ? 8 : Bits <= 5 ? 4 : 2;  // The codes that a mantissa takes at once.

    explicit Whole(const Block& block) : signs(Base::signs(block.sign)) {
        for (int i = 0; i < window; ++i) bases[i] = float(1 << (23 - i * Bits)) + float(block.sign);
    }

    INLINED Floats value(typename Base::Codes codes, int plane) const {
        const int place = plane % window * Bits;
        const auto mantissa = (codes ^ signs) >> (plane * Bits - place) | 0x7F800000;
        return Floats(mantissa & (((1 << Bits) - 1) << place | (127 + 23 - place) << 23)) - bases[plane % window];
    }

    std::uint32_t signs;
    float bases[window];
};

// Any values. If `Mirrored`, a code's top bit is its sign, which halves the table.
template <class Isa, int Bits, bool Mirrored = false>
struct Table : LaneDecoder<Isa, Bits> {
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;
    using Codes = typename LaneCodes<Isa, Bits>::Codes;
    static constexpr int lanes = Vectors<Isa>::lanes, index_bits = Bits - Mirrored, size = 1 << index_bits;
    static constexpr int most_choices = lanes == 16 ? 3 : 2;  // Past so many bits, a load for each lane is faster.

    // The narrowest codes share an index, and so a shift. Each then has a table of its own.
    static constexpr int shared = Bits > 2 ? 1 : (lanes == 16 ? 4 : 2) / Bits, vectors = (size + lanes - 1) / lanes;

    explicit Table(const Block& block) {
        for (int each = 0; each < shared; ++each) {
            for (int i = 0; i < vectors * lanes; ++i)
                tables[each][i / lanes][i % lanes] = block.values[(i >> each * Bits) % size];
        }
    }

    INLINED Floats value(Codes codes, int plane) const {
        const Floats entry = pick<index_bits * shared>(tables[plane % shared], codes >> plane / shared * shared * Bits);
        return Mirrored ? Floats(Codes(entry) ^ (codes << (32 - (plane + 1) * Bits) & 0x80000000)) : entry;
    }

    template <int Used>
    static INLINED Floats pick(const Floats* entries, Codes index) {
        if constexpr (Used <= Isa::table_bits) {
            return Isa::template look_up<Used>(entries, Integers(index));
        } else if constexpr (Used <= Isa::table_bits + most_choices) {
            const Floats* const upper = entries + (1 << (Used - 1)) / lanes;
            const Floats low = pick<Used - 1>(entries, index), high = pick<Used - 1>(upper, index);
            return Integers(index << (32 - Used)) < 0 ? high : low;
        } else {
            const Codes places = index & (size - 1);
            return from_lanes<Floats>([&](int lane) { return reinterpret_cast<const float*>(entries)[places[lane]]; });
        }
    }

    Floats tables[shared][vectors];
};

// Where a look-up is one quick instruction, it beats the arithmetic.
template <class Isa, int Bits>
constexpr bool looks_up_integers = Bits <= (Vectors<Isa>::lanes == 16  ? 5
                                            : Vectors<Isa>::lanes == 8 ? 2
                                                                       : 0);

template <class Isa, int Bits>
using IntegerDecoder = std::conditional_t<looks_up_integers<Isa, Bits>, Table<Isa, Bits>, Whole<Isa, Bits>>;

// A format's own decoder from stream.h. Its lanes reach across a step, so a whole step has one scale.
template <class Isa, class Product>
struct Stepwise {
    using Floats = typename Isa::Floats;
    static constexpr int bits = Product::bits, step = 32, step_bytes = step * bits / 8;
    static constexpr int span = step, reach = step, planes = step / Vectors<Isa>::lanes;
    static constexpr void (*arrange)(Byte*, Index) = Product::arrange;
    using Codes = const Byte*;

    explicit Stepwise(const Block&) {}

    static INLINED Codes read(const Byte* codes) { return codes; }
    static INLINED Codes read_first(const Byte* codes, int count, Byte* room) {
        for (int i = 0; i < step_bytes; i += sizeof(Floats)) {
            const Index left = (count * bits + 7) / 8 - i;
            store(room + i,
                  left > 0 ? Isa::load_first(codes + i, smaller(left, sizeof(Floats))) : typename Isa::Integers{});
        }
        return room;
    }
    static INLINED Floats value(Codes codes, int plane) {
        constexpr int together = Product::step / Vectors<Isa>::lanes;
        struct Decoded {
            Floats values[together];
        };
        return __builtin_bit_cast(Decoded, Product::along(codes + plane / together * Product::step * bits / 8))
            .values[plane % together];
    }
};

}  // namespace
}  // namespace anygemm
