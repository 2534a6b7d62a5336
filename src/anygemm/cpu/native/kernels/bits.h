// The kernel for a few rows of bits, which need no decoder.
#pragma once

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

// A `Counter` has a `Vector` of uint64, `count` for the set bits of each lane, and `total` for the sum of the lanes.
template <class Counter, class Op>
void multiply_bit_dot(const Block& block) {
    using Vector = typename Counter::Vector;
    constexpr int Columns = 4, step = sizeof(Vector), prefetch_bytes = 2048;
    const Index depth = block.depth, whole = depth / step * step, columns = block.columns, b_stride = block.b_stride;
    const Index ahead = (prefetch_bytes / (Columns * depth) + 1) * Columns * b_stride;

    for (Index column = 0; column < columns; column += Columns) {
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
