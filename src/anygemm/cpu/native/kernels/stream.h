// Kernels for a few rows. They read the weights once, where they lie, and decode them in registers.
//
// `Isa` supplies vectors of `Floats` and of int32 `Integers`, and these steps, each over two vectors' worth of codes:
//   signed_words, unsigned_words   bytes, widened to one vector of int16
//   nibble_words                   nibbles, each at the top of an int16, with anything below it
//   signed_lanes, unsigned_lanes, short_lanes   one vector's worth of bytes or of uint16, widened to int32
//   nibble_lanes                   one vector's worth of nibbles, each at the top of an int32, likewise
//   e4m3, e5m2, float16            decoded to a `Pair` of floats; e2m1 decodes the result of nibble_lanes
//   fma, add_pairs (int16 by int16), add_scaled (small int32 by one int16), total
#pragma once

#include "tile.h"

namespace anygemm {
namespace {

constexpr int line_padding = 32;  // The widest step of any instruction set.

template <class Vector>
struct Pair {
    Vector low, high;
};

constexpr Kernel stream_kernel(const char* name, const char* instruction, void (*multiply)(const Block&),
                               Number number) {
    return {name, instruction, multiply, number, 1, 1, line_padding, 1, line_padding};
}

// From sign-extended e4m3 codes to the float16 of each value / 256. After the shift, the top bit of the exponent is a
// copy of the sign. Adding one to the code flips that copy for NaN alone, so the XOR leaves it set for NaN alone.
template <class UnsignedWords>
UnsignedWords e4m3_as_float16(UnsignedWords codes) {
    const UnsignedWords shifted = codes << 7;
    return shifted ^ ((shifted + 0x80) & 0x4000);
}

// Decoders. Each reads `step` codes of `bits` bits, and finds zero in a code of zero.

template <class Isa>
struct Vectors {
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;
    static constexpr int lanes = sizeof(Floats) / sizeof(float), step = 2 * lanes;
    static constexpr void (*arrange)(Byte*, Index) = nullptr;  // For a product that decodes in another order.
    typedef std::uint32_t Unsigned __attribute__((vector_size(sizeof(Floats))));
    typedef std::int16_t Words __attribute__((vector_size(sizeof(Floats))));
    typedef std::uint16_t UnsignedWords __attribute__((vector_size(sizeof(Floats))));
};

template <class Isa, bool Signed>
struct Bytes {
    static constexpr int bits = 8;
    static auto words(const Byte* codes) { return Signed ? Isa::signed_words(codes) : Isa::unsigned_words(codes); }
    static auto lanes(const Byte* codes) { return Signed ? Isa::signed_lanes(codes) : Isa::unsigned_lanes(codes); }
};

template <class Isa, bool Signed>
struct Nibbles {
    using V = Vectors<Isa>;
    using Integers = typename V::Integers;
    static constexpr int bits = 4;
    static Integers words(const Byte* codes) {
        const Integers top = Isa::nibble_words(codes);
        return Signed ? Integers(typename V::Words(top) >> 12) : Integers(typename V::UnsignedWords(top) >> 12);
    }
    static Integers lanes(const Byte* codes) {
        const Integers top = Isa::nibble_lanes(codes);
        return Signed ? top >> 28 : Integers(typename V::Unsigned(top) >> 28);
    }
};

// Decoders to floats. `Isa`'s own give a pair at once; the rest give one vector at a time.

template <class Isa, int Bits, Pair<typename Isa::Floats> (*Decode)(const Byte*)>
struct Floating {
    static constexpr int bits = Bits;
    static auto floats(const Byte* codes) { return Decode(codes); }
};

template <class Isa, int Bits, typename Isa::Floats (*Decode)(const Byte*)>
struct Twice {
    static constexpr int bits = Bits;
    static Pair<typename Isa::Floats> floats(const Byte* codes) {
        return {Decode(codes), Decode(codes + Vectors<Isa>::lanes * Bits / 8)};
    }
};

template <class Isa>
struct Decode {
    using Floats = typename Isa::Floats;
    static Floats float32(const Byte* codes) { return load<Floats>(codes); }
    static Floats bfloat16(const Byte* codes) {
        return Floats(typename Vectors<Isa>::Unsigned(Isa::short_lanes(codes)) << 16);
    }
    static Floats e2m1(const Byte* codes) { return Isa::e2m1(Isa::nibble_lanes(codes)); }
    template <class Codes>
    static Floats integer(const Byte* codes) {
        return __builtin_convertvector(Codes::lanes(codes), Floats);
    }
};

// Products: a decoder joined to an arithmetic. `total` also gets the line of weights that the sum came from.

template <class Isa, class Codes>
struct FloatProduct : Vectors<Isa> {
    using Input = float;
    using Sum = float;
    using Vector = typename Isa::Floats;
    static constexpr int bits = Codes::bits;
    static Pair<Vector> along(const Byte* codes) { return Codes::floats(codes); }
    static Pair<Vector> across(const Byte* codes) { return Codes::floats(codes); }
    static Vector dot(Vector sum, const Byte* a, Pair<Vector> b) {
        return Isa::fma(Isa::fma(sum, load<Vector>(a), b.low), load<Vector>(a + sizeof(Vector)), b.high);
    }
    static Vector scale(Vector sum, Input a, Vector b) { return Isa::fma(sum, splat<Vector>(a), b); }
    static Sum total(Vector sum, const Byte*, Index) { return Isa::total(sum); }
};

template <class Isa, class Codes>
struct IntegerProduct : Vectors<Isa> {
    using Input = std::int16_t;
    using Sum = std::int32_t;
    using Vector = typename Isa::Integers;
    static constexpr int bits = Codes::bits;
    static Vector along(const Byte* codes) { return Codes::words(codes); }
    static Pair<Vector> across(const Byte* codes) {
        return {Codes::lanes(codes), Codes::lanes(codes + Vectors<Isa>::lanes * bits / 8)};
    }
    static Vector dot(Vector sum, const Byte* a, Vector b) { return Isa::add_pairs(sum, load<Vector>(a), b); }
    static Vector scale(Vector sum, Input a, Vector b) { return Isa::add_scaled(sum, a, b); }
    static Sum total(Vector sum, const Byte*, Index) { return Isa::total(sum); }
};

// Weights whose lines run along K: a few dot products at a time.
template <class Product, int Rows>
void dot_rows(const Block& block, Index row, Index column, Index end) {
    using Sum = typename Product::Sum;
    constexpr int Columns = Rows <= 2 ? 4 : 2, step = Product::step, step_bytes = step * Product::bits / 8;
    const Index steps = block.depth / step, tail_bytes = (block.depth % step * Product::bits + 7) / 8;
    const Index a_stride = block.a_stride;

    for (; column < end; column += Columns) {
        Product product;
        typename Product::Vector sums[Rows][Columns] = {};
        const Byte* lines[Columns];
        UNROLLED for (int j = 0; j < Columns; ++j) lines[j] =
            block.b + (column + j < end ? column + j : column) * block.b_stride;
        const Byte* const next_lines = lines[0] + Columns * block.b_stride;
        const Byte* a = block.a + row * a_stride;
        const auto add = [&](int j, const Byte* codes) __attribute__((always_inline)) {
            const auto weights = product.along(codes);
            UNROLLED for (int i = 0; i < Rows; ++i) sums[i][j] = Product::dot(sums[i][j], a + i * a_stride, weights);
        };
        for (Index at = 0; at < steps * step_bytes; at += step_bytes, a += step * sizeof(typename Product::Input)) {
            // The hardware's prefetcher starts afresh on every page, which is about every line of weights.
            UNROLLED for (int byte = 0; byte < Columns * step_bytes; byte += 64)
                __builtin_prefetch(next_lines + Columns * at + byte, 0, 2);
            UNROLLED for (int j = 0; j < Columns; ++j) add(j, lines[j] + at);
        }
        if (tail_bytes) {
            Byte tails[Columns][step_bytes] = {};
            for (int j = 0; j < Columns; ++j) std::memcpy(tails[j], lines[j] + steps * step_bytes, tail_bytes);
            UNROLLED for (int j = 0; j < Columns; ++j) add(j, tails[j]);
        }
        UNROLLED for (int i = 0; i < Rows; ++i) {
            Sum* const out = static_cast<Sum*>(block.sums) + (row + i) * block.sums_stride + column;
            UNROLLED for (int j = 0; j < Columns; ++j) {
                if (column + j < end)
                    out[j] = (block.accumulate ? out[j] : 0) + product.total(sums[i][j], lines[j], block.depth);
            }
        }
    }
}

template <class Product>
void multiply_dot(const Block& block) {
    constexpr decltype(&dot_rows<Product, 1>) by_rows[] = {dot_rows<Product, 1>, dot_rows<Product, 2>,
                                                           dot_rows<Product, 3>, dot_rows<Product, 4>};
    constexpr Index cached_columns = 16;  // Later rows find these lines in the cache.
    for (Index column = 0; column < block.columns; column += cached_columns) {
        const Index end = column + cached_columns < block.columns ? column + cached_columns : block.columns;
        for (Index row = 0; row < block.rows; row += 4) {
            by_rows[block.rows - row < 4 ? block.rows - row - 1 : 3](block, row, column, end);
        }
    }
}

// Weights whose lines run along N: `Depth` lines are scaled and added to the sums, which have room for a whole step.
template <class Product, int Rows, int Depth>
void axpy_rows(const Block& block, Index row, Index k) {
    using Vector = typename Product::Vector;
    using Input = typename Product::Input;
    constexpr int step = Product::step, step_bytes = step * Product::bits / 8;
    const Index sums_stride = block.sums_stride, b_stride = block.b_stride, columns = block.columns;
    const bool accumulate = block.accumulate || k > 0;
    auto* const out = static_cast<typename Product::Sum*>(block.sums) + row * sums_stride;
    Input a[Rows][Depth];
    for (int i = 0; i < Rows; ++i)
        std::memcpy(a[i], block.a + (row + i) * block.a_stride + k * sizeof(Input), sizeof a[i]);

    const auto add = [&](Index column, const Byte* codes, Index stride) __attribute__((always_inline)) {
        Pair<Vector> sums[Rows];
        UNROLLED for (int i = 0; i < Rows; ++i) {
            sums[i].low = accumulate ? load<Vector>(out + i * sums_stride + column) : Vector{};
            sums[i].high = accumulate ? load<Vector>(out + i * sums_stride + column + step / 2) : Vector{};
        }
        UNROLLED for (int line = 0; line < Depth; ++line) {
            const Pair<Vector> weights = Product::across(codes + line * stride);
            UNROLLED for (int i = 0; i < Rows; ++i) {
                sums[i].low = Product::scale(sums[i].low, a[i][line], weights.low);
                sums[i].high = Product::scale(sums[i].high, a[i][line], weights.high);
            }
        }
        UNROLLED for (int i = 0; i < Rows; ++i) {
            store(out + i * sums_stride + column, sums[i].low);
            store(out + i * sums_stride + column + step / 2, sums[i].high);
        }
    };
    const Byte* codes = block.b + k * b_stride;
    Index column = 0;
    for (; column + step <= columns; column += step, codes += step_bytes) {
        UNROLLED for (int line = Depth; line < 2 * Depth; ++line) __builtin_prefetch(codes + line * b_stride, 0, 2);
        add(column, codes, b_stride);
    }
    if (column < columns) {
        Byte tails[Depth][step_bytes] = {};
        const Index tail_bytes = ((columns - column) * Product::bits + 7) / 8;
        for (int line = 0; line < Depth; ++line) std::memcpy(tails[line], codes + line * b_stride, tail_bytes);
        add(column, tails[0], step_bytes);
    }
}

template <class Product>
void multiply_axpy(const Block& block) {
    constexpr int lines = 4;
    Index k = 0;
    for (; k + lines <= block.depth; k += lines) {
        Index row = 0;
        for (; row + 4 <= block.rows; row += 4) axpy_rows<Product, 4, lines>(block, row, k);
        for (; row + 2 <= block.rows; row += 2) axpy_rows<Product, 2, lines>(block, row, k);
        if (row < block.rows) axpy_rows<Product, 1, lines>(block, row, k);
    }
    for (; k < block.depth; ++k) {
        for (Index row = 0; row < block.rows; ++row) axpy_rows<Product, 1, 1>(block, row, k);
    }
}

template <class Isa, class Codes>
using MixedProduct = FloatProduct<Isa, Twice<Isa, Codes::bits, Decode<Isa>::template integer<Codes>>>;

template <class Isa>
using E4m3Product = FloatProduct<Isa, Floating<Isa, 8, Isa::e4m3>>;

template <class Isa>
using E2m1Product = FloatProduct<Isa, Twice<Isa, 4, Decode<Isa>::e2m1>>;

// The products that "dot" kernels use for the narrowest floats. An instruction set may have faster ones.
template <class Isa>
struct Dots {
    using E2m1 = E2m1Product<Isa>;
    using E4m3 = E4m3Product<Isa>;
};

template <class Product>
constexpr Kernel dot_kernel(const char* name, const char* instruction, Number number) {
    Kernel kernel = stream_kernel(name, instruction, multiply_dot<Product>, number);
    kernel.arrange_a = Product::arrange;
    return kernel;
}

// clang-format off
#define STREAM_PAIR(name, instruction, number, ...) \
    dot_kernel<__VA_ARGS__>("dot " name, instruction, Number::number), \
    stream_kernel("axpy " name, instruction, multiply_axpy<__VA_ARGS__>, Number::number)

#define NARROW_PAIR(format, fma, Dot, ...) \
    dot_kernel<Dot>("dot float32 " format, fma, Number::float32), \
    stream_kernel("axpy float32 " format, fma, multiply_axpy<__VA_ARGS__>, Number::float32)

// The rows of a kernel table for every format of weights that has a decoder of its own.
#define STREAM_KERNELS(Isa, fma, madd) \
    STREAM_PAIR("float32 float32", fma, float32, FloatProduct<Isa, Twice<Isa, 32, Decode<Isa>::float32>>), \
    STREAM_PAIR("float32 bfloat16", fma, float32, FloatProduct<Isa, Twice<Isa, 16, Decode<Isa>::bfloat16>>), \
    STREAM_PAIR("float32 float16", fma, float32, FloatProduct<Isa, Floating<Isa, 16, Isa::float16>>), \
    STREAM_PAIR("float32 e5m2", fma, float32, FloatProduct<Isa, Floating<Isa, 8, Isa::e5m2>>), \
    STREAM_PAIR("float32 int8", fma, float32, MixedProduct<Isa, Bytes<Isa, true>>), \
    STREAM_PAIR("float32 uint8", fma, float32, MixedProduct<Isa, Bytes<Isa, false>>), \
    NARROW_PAIR("e4m3", fma, Dots<Isa>::E4m3, E4m3Product<Isa>), \
    NARROW_PAIR("e2m1", fma, Dots<Isa>::E2m1, E2m1Product<Isa>), \
    stream_kernel("axpy float32 int4", fma, multiply_axpy<MixedProduct<Isa, Nibbles<Isa, true>>>, Number::float32), \
    stream_kernel("axpy float32 uint4", fma, multiply_axpy<MixedProduct<Isa, Nibbles<Isa, false>>>, Number::float32), \
    STREAM_PAIR("int8 int8", madd, int16, IntegerProduct<Isa, Bytes<Isa, true>>), \
    STREAM_PAIR("int8 uint8", madd, int16, IntegerProduct<Isa, Bytes<Isa, false>>), \
    STREAM_PAIR("int8 int4", madd, int16, IntegerProduct<Isa, Nibbles<Isa, true>>), \
    STREAM_PAIR("int8 uint4", madd, int16, IntegerProduct<Isa, Nibbles<Isa, false>>)
// clang-format on

}  // namespace
}  // namespace anygemm
