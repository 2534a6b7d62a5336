// Codes of 1 to 8 bits, from their dense stream into the lanes of a vector.
//
// Each 32-bit lane takes a few neighbouring codes, so a lane lies within one group and has one scale. The codes leave
// their lanes a "plane" at a time, and the lines of a are rearranged once to match.
//
// Beyond the steps in stream.h, `Isa` supplies:
//   load_first, store_first   so many bytes, with zeros after them, and so many lanes; neither touches other memory
//   permute, shuffle_bytes    lanes from anywhere in a vector, and bytes from within each 16
//   zip                       the lanes of two vectors, in alternation
//   look_up<Bits>             in a table of up to `table_bits`, which repeats to fill a vector; higher bits are ignored
//   add_bytes<Bits>           adds four products of an unsigned code and a signed byte to each lane
// and, if it `moves_bytes_freely`:
//   permute_bytes             bytes from anywhere in a vector
//   bytes_from_bits           for each byte, the eight bits from some place in its 64
#pragma once

#include <type_traits>
#include <utility>

#include "stream.h"

namespace anygemm {
namespace {

template <class Vector, class Function, int... Lane>
constexpr Vector from_lanes(Function value_of, std::integer_sequence<int, Lane...>) {
    return Vector{value_of(Lane)...};
}

// The vector of 32-bit lanes whose lane i is value_of(i).
template <class Vector, class Function>
constexpr Vector from_lanes(Function value_of) {
    return from_lanes<Vector>(value_of, std::make_integer_sequence<int, sizeof(Vector) / 4>());
}

constexpr std::uint32_t repeated(std::uint32_t field, int bits, int count) {
    std::uint32_t word = 0;
    for (int i = 0; i < count; ++i) word |= field << i * bits;
    return word;
}

// Reorders lines to suit a decoder, a small matrix at a time.
template <class T, int Rows, int Columns>
void transpose_each(Byte* lines, Index bytes) {
    if constexpr (Columns == 1) return;
    T values[Rows][Columns], turned[Columns][Rows];
    for (Byte* step = lines; step < lines + bytes; step += sizeof values) {
        std::memcpy(values, step, sizeof values);
        for (int i = 0; i < Rows; ++i) {
            for (int j = 0; j < Columns; ++j) turned[j][i] = values[i][j];
        }
        std::memcpy(step, turned, sizeof turned);
    }
}

template <class Isa, int Bits>
struct LaneCodes {
    using Integers = typename Isa::Integers;
    using Unsigned = typename Vectors<Isa>::Unsigned;
    using Codes = Unsigned;
    static constexpr int bits = Bits, lanes = Vectors<Isa>::lanes;
    static constexpr int per_lane = 32 % Bits == 0 ? 32 / Bits : Bits == 3 ? 8 : 4, lane_bits = per_lane * Bits;
    static constexpr int step = lanes * per_lane, step_bytes = step * Bits / 8;
    static constexpr int span = per_lane;  // A group is a multiple of this.

    static constexpr int reach =
        8 * sizeof(Codes) / Bits + (8 * sizeof(Codes) % Bits > 0);  // The codes that `read` touches.

    // A lane's codes are its lowest bits, with anything above them.
    static INLINED Codes read(const Byte* codes) { return spread(load<Integers>(codes)); }

    // Codes past `count` are 0.
    static INLINED Codes read_first(const Byte* codes, int count, Byte* = nullptr) {
        constexpr auto firsts = from_lanes<Integers>([](int lane) { return lane * lane_bits; });
        const Integers used = count * Bits - firsts, stream = Isa::load_first(codes, (count * Bits + 7) / 8);
        const Unsigned mask = (((Unsigned{} + 1) << Unsigned(used & 31)) - 1) | Unsigned(used >= 32);
        return spread(stream) & mask & Unsigned(used > 0);
    }

    // Byte i of a plane is code `i * byte_planes + plane` of its lane, plus `sign`, which leaves none negative.
    static constexpr int byte_planes = per_lane / 4;
    static INLINED Integers bytes(Codes codes, int plane, std::uint32_t sign) {
        constexpr int field = lane_bits / 4;
        constexpr bool flips_last = sizeof(Codes) == 64;  // AVX-512 masks and flips in one instruction.
        if constexpr (!flips_last) codes ^= signs(sign);
        if constexpr (field < 8 && Isa::moves_bytes_freely) {
            constexpr auto firsts =
                from_lanes<Integers>([](int lane) { return lane % 2 * 0x20202020 + field * 0x03020100; });
            codes = Codes(Isa::bytes_from_bits(Integers(codes), firsts + plane * Bits * 0x01010101));
        } else {
            if constexpr (field < 8) {
                constexpr std::uint32_t halves = 0xFFFF, quarters = repeated((1 << field) - 1, 16, 2);
                codes = (codes & halves) | (codes << (16 - 2 * field) & ~halves);
                codes = (codes & quarters) | (codes << (8 - field) & ~quarters);
            }
            codes >>= plane * Bits;
        }
        return Integers((codes & repeated((1 << Bits) - 1, 8, 4)) ^ (flips_last ? sign * 0x01010101 : 0));
    }

    // The sign bits of a lane's codes.
    static std::uint32_t signs(std::uint32_t sign) { return sign * repeated(1, Bits, per_lane); }

private:
    static INLINED Codes spread(Integers stream) {
        if constexpr (lane_bits == 32) return Codes(stream);
        // Each 16 bytes get the words that hold their four lanes' codes, and then each lane gets its bytes.
        constexpr auto words = from_lanes<Integers>([](int lane) { return lane / 4 * lane_bits / 8 + lane % 4; });
        constexpr auto places = from_lanes<Integers>([](int lane) {
            const int first = lane * lane_bits / 8 - lane / 4 * lane_bits / 8 * 4;
            return first * 0x01010101 + 0x03020100;
        });
        constexpr auto shifts = from_lanes<Unsigned>([](int lane) { return std::uint32_t(lane * lane_bits % 8); });
        if constexpr (Isa::moves_bytes_freely) {
            stream = Isa::permute_bytes(
                stream, from_lanes<Integers>([](int lane) { return lane * lane_bits / 8 * 0x01010101 + 0x03020100; }));
        } else {
            stream = Isa::shuffle_bytes(lanes > 4 ? Isa::permute(stream, words) : stream, places);
        }
        return lane_bits % 8 ? Codes(stream) >> shifts : Codes(stream);
    }
};

constexpr bool is_affine(const Block& block) { return block.zeros || block.offsets || block.a_scales; }

#define FOR_EACH_WIDTH(ROW, ...)                                                                             \
    ROW(1, __VA_ARGS__), ROW(2, __VA_ARGS__), ROW(3, __VA_ARGS__), ROW(4, __VA_ARGS__), ROW(5, __VA_ARGS__), \
        ROW(6, __VA_ARGS__), ROW(7, __VA_ARGS__), ROW(8, __VA_ARGS__)

}  // namespace
}  // namespace anygemm
