// The kernel for a few rows of bits, which need no decoder.
#pragma once

#include <utility>

#include "stream.h"

namespace anygemm {
namespace {

template <class Op>
std::int32_t count_words(const Byte* a, const Byte* b, Index at, Index end) {
    std::int32_t count = 0;
    for (; at + 8 <= end; at += 8)
        count += __builtin_popcountll(Op::of(load<std::uint64_t>(a + at), load<std::uint64_t>(b + at)));
    for (; at < end; ++at) count += __builtin_popcount(Op::of(a[at], b[at]));
    return count;
}

// The sums of neighbouring lanes, those of `low` first.
template <class Vector, std::size_t... Lane>
Vector add_neighbours(Vector low, Vector high, std::index_sequence<Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(low, high, 2 * Lane...) + __builtin_shufflevector(low, high, 2 * Lane + 1 ...);
#else
    return __builtin_shuffle(low, high, Vector{2 * Lane...}) + __builtin_shuffle(low, high, Vector{2 * Lane + 1 ...});
#endif
}

// The counts of the dense codes that fill so many vectors, from the `first` of b on: one int32 lane for each code.
template <class Counter, class Op, int Vectors, int Period>
[[gnu::always_inline]] inline auto count_codes(const typename Counter::Vector (&query)[Period], const Byte* b,
                                               int first) {
    using Vector = typename Counter::Vector;
    using Counts = typename Lanes<std::int32_t, sizeof(Vector)>::Vector;
    if constexpr (Vectors == 1) {
        return Counts(Counter::count(Op::of(query[first % Period], load<Vector>(b + first * sizeof(Vector)))));
    } else {
        const Counts low = count_codes<Counter, Op, Vectors / 2>(query, b, first);
        const Counts high = count_codes<Counter, Op, Vectors / 2>(query, b, first + Vectors / 2);
        return add_neighbours(low, high, std::make_index_sequence<sizeof(Vector) / 4>());
    }
}

// Short codes that lie end to end, many to a vector. It gives the number of columns that it has done.
template <class Counter, class Op, int Words>
Index multiply_short_codes(const Block& block) {
    using Vector = typename Counter::Vector;
    constexpr int depth = 8 * Words, step = sizeof(Vector) / 4, period = (depth - 1) / sizeof(Vector) + 1;
    constexpr Index cached_columns = (16 << 10) / depth, prefetch_bytes = 4096;
    const Index columns = block.columns / step * step;
    for (Index first = 0; first < columns; first += cached_columns) {
        const Index end = first + cached_columns < columns ? first + cached_columns : columns;
        for (Index i = 0; i < block.rows; ++i) {
            Vector query[period];
            for (std::size_t byte = 0; byte < sizeof query; byte += depth)
                std::memcpy(reinterpret_cast<Byte*>(query) + byte, block.a + i * block.a_stride, depth);
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride;
            for (Index column = first; column < end; column += step) {
                const Byte* const b = block.b + column * depth;
                if (i == 0) {
                    UNROLLED for (int byte = 0; byte < step * depth; byte += 64)
                        __builtin_prefetch(b + prefetch_bytes + byte);
                }
                store(out + column, count_codes<Counter, Op, 2 * Words>(query, b, 0));
            }
        }
    }
    return columns;
}

template <class Counter, class Op>
Index multiply_any_short_codes(const Block& block) {
    if constexpr (sizeof(typename Counter::Vector) > 8) {
        switch (block.accumulate || block.b_stride != block.depth ? 0 : block.depth) {
            case 8: return multiply_short_codes<Counter, Op, 1>(block);
            case 16: return multiply_short_codes<Counter, Op, 2>(block);
            case 32: return multiply_short_codes<Counter, Op, 4>(block);
            case 64: return multiply_short_codes<Counter, Op, 8>(block);
        }
    }
    return 0;
}

// A `Counter` has a `Vector` of uint64, `count` for the set bits of each lane, and `total` for the sum of the lanes.
template <class Counter, class Op>
void multiply_bit_dot(const Block& block) {
    using Vector = typename Counter::Vector;
    constexpr int Columns = 4, step = sizeof(Vector), prefetch_bytes = 2048;
    const Index depth = block.depth, whole = depth / step * step, columns = block.columns, b_stride = block.b_stride;
    const Index ahead = (prefetch_bytes / (Columns * depth) + 1) * Columns * b_stride;

    for (Index column = multiply_any_short_codes<Counter, Op>(block); column < columns; column += Columns) {
        const Byte* lines[Columns];
        UNROLLED for (int j = 0; j < Columns; ++j) lines[j] =
            block.b + (column + j < columns ? column + j : column) * b_stride;
        for (Index i = 0; i < block.rows; ++i) {
            const Byte* const a = block.a + i * block.a_stride;
            Vector sums[Columns] = {};
            for (Index at = 0; at < whole; at += step) {
                UNROLLED for (int byte = 0; byte < Columns * step; byte += 64)
                    __builtin_prefetch(lines[0] + ahead + Columns * at + byte);
                UNROLLED for (int j = 0; j < Columns; ++j) sums[j] +=
                    Counter::count(Op::of(load<Vector>(a + at), load<Vector>(lines[j] + at)));
            }
            // Two counts share each lane, which halves the work of adding the lanes.
            const std::uint64_t pairs[] = {Counter::total(sums[0] | sums[1] << 32),
                                           Counter::total(sums[2] | sums[3] << 32)};
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride + column;
            UNROLLED for (int j = 0; j < Columns; ++j) {  // The sums have room for a whole step.
                const std::int32_t rest = whole < depth ? count_words<Op>(a, lines[j], whole, depth) : 0;
                out[j] = (block.accumulate ? out[j] : 0) + std::int32_t(pairs[j / 2] >> j % 2 * 32) + rest;
            }
        }
    }
}

#define BIT_DOT_KERNELS(Counter, instruction)                                                \
    stream_kernel("dot xor bin", instruction, multiply_bit_dot<Counter, Xor>, Number::bits), \
        stream_kernel("dot and bin", instruction, multiply_bit_dot<Counter, And>, Number::bits)

}  // namespace
}  // namespace anygemm
