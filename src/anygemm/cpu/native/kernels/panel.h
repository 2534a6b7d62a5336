// Kernels for many rows that still read the weights where they lie. They unpack a panel of them into the first-level
// cache, and multiply every row by it.
//
// A `Tiles` class multiplies up to `rows` lines of a by one panel, whose scales are [groups][columns].
#pragma once

#include "unpacking.h"

namespace anygemm {
namespace {

// A `Step` of tile.h, with signed bytes in a and unsigned codes in b. A group's sum ends up with its `start` added.
template <class Isa, int Bits>
struct ByteSteps : Lanes<std::int32_t, sizeof(typename Isa::Integers), 4> {
    using Vector = typename Isa::Integers;
    static constexpr int most_group = 128;  // Its sum stays under 2^24, which a float holds.
    static Vector start(std::int32_t value) { return splat<Vector>(value); }
    static Vector add(Vector sum, Vector a, Vector b) { return Isa::template add_bytes<Bits>(sum, b, a); }
    static Vector finish(Vector sum, std::int32_t) { return sum; }
};

// The other way round, for packed tiles, in which a may be shifted into the unsigned range.
template <class Isa>
struct UnsignedBySigned : ByteSteps<Isa, 8> {
    using Vector = typename Isa::Integers;
    static Vector add(Vector sum, Vector a, Vector b) { return ByteSteps<Isa, 8>::add(sum, b, a); }
};

template <class InstructionSet, int Rows, int Columns>
struct TileShape {
    using Isa = InstructionSet;
    static constexpr int rows = Rows, columns = Columns, row_step = 2, number_bytes = 1, most_group = 0;
    static constexpr int depth_bytes = 512, step_bytes = 4;  // Of K, in a whole panel and in one instruction.
    static constexpr bool signed_codes = false;
    static void enter(const Block&) {}
    static void leave() {}
};

template <class Isa, class Step, int Rows, int Vectors>
struct PlainTiles : TileShape<Isa, Rows, Vectors * anygemm::Vectors<Isa>::lanes> {
    static constexpr int number_bytes = 4 / Step::group;
    static constexpr int depth_bytes = number_bytes == 4 && Vectors == 2 ? 1024 : 512;

    template <int Height = Rows>
    static void multiply(const Block& block) {
        if constexpr (Height > 2) {
            if (block.rows <= Height - 2) return multiply<Height - 2>(block);
        }
        multiply_tile<Step, Height, Vectors, true>(block);
    }
};

// Adds one group's integer sums, for one vector of columns, to a line's floats. `at` and `a_at` find its terms.
template <class Isa, bool Affine>
INLINED auto add_group(typename Isa::Floats total, typename Isa::Integers whole, const Block& block, Index at,
                       Index a_at) {
    using Floats = typename Isa::Floats;
    Floats sum = __builtin_convertvector(whole, Floats), scale = load<Floats>(block.scales + at);
    if constexpr (Affine) {
        const float a_sum = block.a_sums[a_at], own = block.a_scales ? block.a_scales[a_at] : 1;
        if (block.zeros) sum = Isa::fma(sum, splat<Floats>(-a_sum), load<Floats>(block.zeros + at));
        if (block.offsets) total = Isa::fma(total, splat<Floats>(a_sum * own), load<Floats>(block.offsets + at));
        if (block.a_scales) scale *= own;
    }
    return Isa::fma(total, sum, scale);
}

// The integer sums of a group fill the registers, and the float sums stay in the cache.
template <class Isa, class Step, int Rows, int Vectors>
struct GroupTiles : TileShape<Isa, Rows, Vectors * anygemm::Vectors<Isa>::lanes> {
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;
    static constexpr int most_group = Step::most_group, lanes = anygemm::Vectors<Isa>::lanes;

    template <int Height = Rows>
    static void multiply(const Block& block) {
        if constexpr (Height > 2) {
            if (block.rows <= Height - 2) return multiply<Height - 2>(block);
        }
        is_affine(block) ? multiply_rows<Height, true>(block) : multiply_rows<Height, false>(block);
    }

    template <int Height, bool Affine>
    static __attribute__((noinline)) void multiply_rows(const Block& given) {
        const Block block = given;  // A copy, which no store can alias.
        Floats totals[Height][Vectors];
        float* const tile = static_cast<float*>(block.sums);
        UNROLLED for (int i = 0; i < Height; ++i) {
            UNROLLED for (int j = 0; j < Vectors; ++j) totals[i][j] =
                block.accumulate ? load<Floats>(tile + i * block.sums_stride + j * lanes) : Floats{};
        }
        const Byte *a = block.a, *b = block.b;
        for (Index group = 0; a < block.a + block.depth; ++group) {
            asm("" : "+m"(totals));  // Or they would compete for the registers.
            Integers sums[Height][Vectors];
            const auto start = [&](int i) { return block.a_starts[i * block.a_groups_stride + group]; };
            UNROLLED for (int i = 0; i < Height; ++i) {
                UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = Step::start(start(i));
            }
            const Byte* const end = a + block.group;
            do {
                Integers columns[Vectors];
                UNROLLED for (int j = 0; j < Vectors; ++j) columns[j] = load<Integers>(b + j * sizeof(Integers));
                UNROLLED for (int i = 0; i < Height; ++i) {
                    const auto row = splat<Integers>(load<std::int32_t>(a + i * block.a_stride));
                    UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = Step::add(sums[i][j], row, columns[j]);
                }
                a += 4, b += sizeof columns;
            } while (a != end);
            UNROLLED for (int i = 0; i < Height; ++i) {
                UNROLLED for (int j = 0; j < Vectors; ++j) totals[i][j] =
                    add_group<Isa, Affine>(totals[i][j], Step::finish(sums[i][j], start(i)), block,
                                           (group * Vectors + j) * lanes, i * block.a_groups_stride + group);
            }
        }
        UNROLLED for (int i = 0; i < Height; ++i) {
            UNROLLED for (int j = 0; j < Vectors; ++j) store(tile + i * block.sums_stride + j * lanes, totals[i][j]);
        }
    }
};

constexpr int least_panel_group = 16, panel_padding = 128, longest_step = 512;

// How the weights of one width fill a panel.
struct Unpacking {
    void (*unpack)(const Block&, Index, Index, Index, Byte*);
    int word_bits;  // The bits of codes that meet four bytes of a.
    int span;       // The bytes of a that go together.

    Index bytes_for(Index a_bytes) const { return a_bytes * word_bits / 32; }
};

// One panel, from `column` and `k` on. Meanwhile it prefetches the codes at `next`, and a too if that is new.
template <class Tiles>
void multiply_panel(const Block& block, Unpacking codes, Index column, Index k, Index count, const Byte* next,
                    bool is_a_new) {
    constexpr int width = Tiles::columns, most_depth = Tiles::depth_bytes + longest_step;
    constexpr int most_groups = Tiles::most_group ? (Tiles::depth_bytes + panel_padding) / least_panel_group + 16 : 1;
    alignas(64) Byte panel[most_depth * width];
    alignas(64) float terms[3][most_groups * width];
    const Index lines = smaller(width, block.columns - column);
    const Index unit = Tiles::most_group                ? block.group
                       : Tiles::step_bytes < codes.span ? codes.span
                                                        : Tiles::step_bytes;
    const Index units = (count + unit - 1) / unit, first_group = k / unit;
    if (lines < width) std::memset(panel, 0, units * unit * width);  // Stale bytes could spell slow subnormal numbers.
    codes.unpack(block, column, k, units * unit, panel);

    Block part = block;
    part.b = panel, part.depth = units * unit / Tiles::number_bytes, part.accumulate = block.accumulate || k > 0;
    if constexpr (Tiles::most_group > 0) {
        const auto turned = [&](const float* from, float* to) {
            if (!from) return from;
            return turn_groups<typename Tiles::Isa, width>(from + column * block.scales_stride + first_group,
                                                           block.scales_stride, lines, units, to);
        };
        part.scales = turned(block.scales, terms[0]), part.zeros = turned(block.zeros, terms[1]);
        part.offsets = turned(block.offsets, terms[2]);
    }
    const auto prefetch = [](const Byte* line, Index bytes) {
        for (Index byte = 0; byte < bytes; byte += 64) __builtin_prefetch(line + byte, 0, 2);
    };
    const Index tiles = (block.rows + Tiles::rows - 1) / Tiles::rows, share = (width + tiles - 1) / tiles;
    for (Index row = 0, line = 0; row < block.rows; row += Tiles::rows) {
        part.rows = smaller(Tiles::rows, block.rows - row), part.a = block.a + row * block.a_stride + k;
        part.sums = static_cast<float*>(block.sums) + row * block.sums_stride + column;
        if constexpr (Tiles::most_group > 0) {
            const Index at = row * block.a_groups_stride + first_group;
            part.a_starts = block.a_starts + at, part.a_sums = block.a_sums + at;
            part.a_scales = block.a_scales ? block.a_scales + at : nullptr;
        }
        for (const Index end = smaller(line + share, width); line < end; ++line)
            prefetch(next + line * block.b_stride, codes.bytes_for(count));
        for (Index i = Tiles::rows; is_a_new && i < smaller(2 * Tiles::rows, block.rows - row); ++i)
            prefetch(part.a + i * block.a_stride, count);
        Tiles::multiply(part);
    }
}

// Here K is counted in the bytes of a. Numbers of two bytes pass through as two codes of 8 bits.
template <class Tiles>
__attribute__((noinline)) void walk_panels(const Block& block, Unpacking codes) {
    constexpr int width = Tiles::columns;
    const Index bytes = block.depth * Tiles::number_bytes;
    const auto codes_at = [&](Index column, Index k) { return block.b + column * block.b_stride + codes.bytes_for(k); };
    // Many rows stay in the cache while all the columns pass. For few, it matters more that b is read in long runs.
    const Index swath = block.rows > 64 ? block.columns : width;
    Tiles::enter(block);
    for (Index left = 0; left < block.columns; left += swath) {
        const Index right = smaller(left + swath, block.columns);
        for (Index k = 0, count; k < bytes; k += count) {
            const bool is_last = bytes - k <= Tiles::depth_bytes + panel_padding;  // It takes in a sliver.
            count = is_last ? bytes - k : Tiles::depth_bytes;
            for (Index column = left; column < right; column += width) {
                const Byte* const next = column + width < right ? codes_at(column + width, k)
                                         : k + count < bytes    ? codes_at(left, k + count)
                                                                : codes_at(right, 0);
                multiply_panel<Tiles>(block, codes, column, k, count, next, column == left);
            }
        }
    }
    Tiles::leave();
}

template <class Tiles, int Bits>
void multiply_panels(const Block& block) {
    using Isa = typename Tiles::Isa;
    constexpr auto unpack = unpack_codes<Isa, Bits, Tiles::columns, Tiles::number_bytes, Tiles::signed_codes>;
    walk_panels<Tiles>(block, {unpack, 4 * Bits, LaneCodes<Isa, Bits>::span});
}

template <class Tiles, class Decoder>
void multiply_float_panels(const Block& block) {
    walk_panels<Tiles>(block,
                       {unpack_values<typename Tiles::Isa, Decoder, Tiles::columns>, Decoder::bits, sizeof(float)});
}

// Puts the bytes of a in the order in which each lane's codes come out.
template <class Isa, int Planes>
void arrange_planes(Byte* lines, Index bytes) {
    using Integers = typename Isa::Integers;
    if constexpr (Planes == 2 || Planes == 4) {
        constexpr auto places = from_lanes<Integers>([](int lane) {
            return (lane % 4 / Planes * 4 * Planes + lane % Planes) * 0x01010101 + Planes * 0x03020100;
        });
        for (Byte* at = lines; at < lines + bytes; at += sizeof(Integers))
            store(at, Isa::shuffle_bytes(load<Integers>(at), places));
    } else {
        transpose_each<Byte, 4, Planes>(lines, bytes);
    }
}

template <class Tiles, int Bits>
constexpr Kernel panel_kernel(const char* name, const char* instruction, Number number = Number::byte) {
    using Codes = LaneCodes<typename Tiles::Isa, Bits>;
    Kernel kernel = stream_kernel(name, instruction, multiply_panels<Tiles, Bits>, number);
    kernel.b_group = Codes::span < least_panel_group ? least_panel_group : Codes::span;
    kernel.depth_step = panel_padding / Tiles::number_bytes, kernel.row_step = Tiles::row_step;
    kernel.most_group = Tiles::most_group, kernel.arrange_a = arrange_planes<typename Tiles::Isa, Codes::byte_planes>;
    return kernel;
}

template <class Tiles, class Decoder>
constexpr Kernel float_panel_kernel(const char* name, const char* instruction) {
    Kernel kernel = stream_kernel(name, instruction, multiply_float_panels<Tiles, Decoder>, Number::float32);
    kernel.b_group = Decoder::span, kernel.row_step = Tiles::row_step;
    return kernel;
}

// clang-format off
#define FLOAT_PANEL_KERNELS_OF(bits, Tiles, fma) \
    float_panel_kernel<Tiles, IntegerDecoder<Tiles::Isa, bits>>("panel scaled whole" #bits, fma), \
    float_panel_kernel<Tiles, Table<Tiles::Isa, bits>>("panel scaled table" #bits, fma)

#define FLOAT_PANEL_KERNELS(Tiles, fma) FOR_EACH_WIDTH(FLOAT_PANEL_KERNELS_OF, Tiles, fma)

#define PANEL_KERNELS_OF(bits, Exact, Groups, instruction) \
    panel_kernel<Exact<bits>, bits>("panel int8 whole" #bits, instruction), \
    panel_kernel<Groups<bits>, bits>("panel groups whole" #bits, instruction)

// `Exact` and `Groups` give the `Tiles` for a width.
#define PANEL_KERNELS(Exact, Groups, instruction) FOR_EACH_WIDTH(PANEL_KERNELS_OF, Exact, Groups, instruction)
// clang-format on

}  // namespace
}  // namespace anygemm
