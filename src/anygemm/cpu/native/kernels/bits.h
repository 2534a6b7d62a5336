// The kernel for a few rows of bits, which need no decoder.
#pragma once

#include <utility>

#include "stream.h"

namespace anygemm {
namespace {

template <class Op>
std::int32_t count_words(const Byte* a, const Byte* b, Index end) {
    std::int32_t count = 0;
    Index at = 0;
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
INLINED auto count_codes(const typename Counter::Vector (&query)[Period], const Byte* b, int first) {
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
    constexpr Index cached_columns = (16 << 10) / depth;
    const Index columns = block.columns / step * step;
    for (Index first = 0; first < columns; first += cached_columns) {
        const Index end = first + cached_columns < columns ? first + cached_columns : columns;
        for (Index i = 0; i < block.rows; ++i) {
            Vector query[period];
            for (std::size_t byte = 0; byte < sizeof query; byte += depth)
                std::memcpy(reinterpret_cast<Byte*>(query) + byte, block.a + i * block.a_stride, depth);
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride;
            for (Index column = first; column < end; column += step) {
                store(out + column, count_codes<Counter, Op, 2 * Words>(query, block.b + column * depth, 0));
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

// The counts of so many lines, from the `first` on. Two share each uint64 lane, which halves the shuffles.
template <int Count, class CountLine>
INLINED auto count_lines(const CountLine& count_line, int first = 0) {
    if constexpr (Count == 2) {
        const auto low = count_line(first);
        return low | count_line(first + 1) << 32;
    } else {
        const auto low = count_lines<Count / 2>(count_line, first);
        const auto high = count_lines<Count / 2>(count_line, first + Count / 2);
        return add_neighbours(low, high, std::make_index_sequence<sizeof low / 8>());
    }
}

// Lines of a vector or more: of so many `Vectors`, unless that is 0. Each is read whole before the next, since reading
// neighbouring lines side by side defeats the processor's prefetcher.
template <class Counter, class Op, int Vectors>
void multiply_long_codes(const Block& block, Index first) {
    using Vector = typename Counter::Vector;
    constexpr int size = sizeof(Vector), step = size / 4;
    const Index whole = Vectors ? Vectors - 1 : (block.depth - 1) / size, last = block.depth - size;
    Byte unseen[size];  // The last vector may overlap the one before it.
    for (int i = 0; i < size; ++i) unseen[i] = last + i < whole * size ? 0 : 0xFF;

    for (Index column = first; column < block.columns; column += step) {
        const Index count = smaller(step, block.columns - column);
        for (Index i = 0; i < block.rows; ++i) {
            const Byte* const a = block.a + i * block.a_stride;
            const Byte* b = block.b + column * block.b_stride;
            const auto counts = count_lines<step>([&](int j) __attribute__((always_inline)) {
                const auto bits = [&](Index at) { return Op::of(load<Vector>(a + at), load<Vector>(b + at)); };
                Vector sum = {};
                for (Index at = 0; at < whole * size; at += size) sum += Counter::count(bits(at));
                sum += Counter::count(bits(last) & load<Vector>(unseen));
                b += j + 1 < count ? block.b_stride : 0;
                return sum;
            });
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride + column;
            if (count == step && !block.accumulate) {
                store(out, counts);
                continue;
            }
            std::int32_t each[step];
            store(each, counts);
            for (Index j = 0; j < count; ++j) out[j] = (block.accumulate ? out[j] : 0) + each[j];
        }
    }
}

// A `Counter` has a `Vector` of uint64, and `count` for the set bits of each lane.
template <class Counter, class Op>
void multiply_bit_dot(const Block& given) {
    constexpr Index size = sizeof(typename Counter::Vector);
    const Block block = given;  // A copy, which no store can alias.
    const Index first = multiply_any_short_codes<Counter, Op>(block);
    if (block.depth >= size) {
        switch ((block.depth + size - 1) / size) {
            case 2: return multiply_long_codes<Counter, Op, 2>(block, first);
            case 3: return multiply_long_codes<Counter, Op, 3>(block, first);
            case 4: return multiply_long_codes<Counter, Op, 4>(block, first);
            default: return multiply_long_codes<Counter, Op, 0>(block, first);
        }
    }
    for (Index column = first; column < block.columns; ++column) {
        for (Index i = 0; i < block.rows; ++i) {
            std::int32_t& out = static_cast<std::int32_t*>(block.sums)[i * block.sums_stride + column];
            out = (block.accumulate ? out : 0) +
                  count_words<Op>(block.a + i * block.a_stride, block.b + column * block.b_stride, block.depth);
        }
    }
}

#define BIT_DOT_KERNELS(Counter, instruction)                                                \
    stream_kernel("dot xor bin", instruction, multiply_bit_dot<Counter, Xor>, Number::bits), \
        stream_kernel("dot and bin", instruction, multiply_bit_dot<Counter, And>, Number::bits)

}  // namespace
}  // namespace anygemm
