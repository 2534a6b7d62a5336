// The kernel for matrices so small that packing them would cost more than multiplying them.
#pragma once

#include "stream.h"

namespace anygemm {
namespace {

// The last vector of columns has `last_bytes`. Rows past the last repeat it.
template <class Isa, class Step, int Vectors, bool Partial>
INLINED void small_columns(const Block& block, Index first_byte, Index last_bytes) {
    using Vector = typename Step::Vector;
    using Lane = typename Step::Lane;
    constexpr int Rows = 4;
    const Byte* const next[] = {block.a + block.rows * block.a_stride, block.b + block.depth * block.b_stride,
                                static_cast<Byte*>(block.sums) + block.rows * block.sums_stride * sizeof(Lane)};
    for (Index row = 0; row < block.rows; row += Rows) {
        Vector sums[Rows][Vectors] = {};
        const Byte *a[Rows], *b = block.b + first_byte;
        UNROLLED for (int i = 0; i < Rows; ++i) a[i] = block.a + smaller(row + i, block.rows - 1) * block.a_stride;
        // A batch usually lies in order, and is too large for the cache. So these steps fetch their share of the next
        // product's matrices, a line at a time, since a burst would stall them.
        const Index share = first_byte * block.rows + row * Vectors * sizeof(Vector);
        for (Index k = 0; k < block.depth; ++k, b += block.b_stride) {
            if (!Partial && k < Index(Rows * Vectors * sizeof(Vector) / 64)) {
                UNROLLED for (const Byte* matrix : next) __builtin_prefetch(matrix + share + 64 * k);
            }
            UNROLLED for (int j = 0; j < Vectors; ++j) {
                const Byte* const from = b + j * sizeof(Vector);
                const Vector columns =
                    Partial && j == Vectors - 1 ? Vector(Isa::load_first(from, last_bytes & -4)) : load<Vector>(from);
                UNROLLED for (int i = 0; i < Rows; ++i) sums[i][j] =
                    Step::add(sums[i][j], splat<Vector>(load<Lane>(a[i] + k * sizeof(Lane))), columns);
            }
        }
        UNROLLED for (int i = 0; i < Rows; ++i) {
            if (row + i >= block.rows) break;
            Byte* const line =
                static_cast<Byte*>(block.sums) + (row + i) * block.sums_stride * sizeof(Lane) + first_byte;
            UNROLLED for (int j = 0; j < Vectors; ++j) {
                if (Partial && j == Vectors - 1)
                    Isa::store_first(line + j * sizeof(Vector), last_bytes / 4, typename Isa::Integers(sums[i][j]));
                else
                    store(line + j * sizeof(Vector), sums[i][j]);
            }
        }
    }
}

// One column whose numbers are neighbours: the vectors lie along K.
template <class Isa, class Step>
void small_dots(const Block& block) {
    using Vector = typename Step::Vector;
    using Lane = typename Step::Lane;
    constexpr Index size = sizeof(Vector), chains = 4;
    const Index bytes = block.depth * sizeof(Lane);
    for (Index row = 0; row < block.rows; ++row) {
        const Byte *const a = block.a + row * block.a_stride, *const b = block.b;
        Vector sums[chains] = {};
        Index at = 0;
        for (; at + chains * size <= bytes; at += chains * size) {
            UNROLLED for (int i = 0; i < chains; ++i) sums[i] =
                Step::add(sums[i], load<Vector>(a + at + i * size), load<Vector>(b + at + i * size));
        }
        Vector sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for (; at < bytes; at += size) {
            const Index count = smaller(size, bytes - at) & -4;
            sum = Step::add(sum, Vector(Isa::load_first(a + at, count)), Vector(Isa::load_first(b + at, count)));
        }
        Lane total = 0;
        UNROLLED for (unsigned i = 0; i < size / sizeof(Lane); ++i) total += sum[i];
        store(static_cast<Lane*>(block.sums) + row * block.sums_stride, total);
    }
}

template <class Isa, class Step>
void multiply_small(const Block& given) {
    constexpr Index size = sizeof(typename Step::Vector);
    const Block block = given;  // A copy, which no store can alias.
    const Index bytes = block.columns * sizeof(typename Step::Lane);
    if (block.columns == 1 && block.b_stride == bytes && block.depth > 8) return small_dots<Isa, Step>(block);
    Index at = 0;
    if constexpr (size == 64) {  // There are registers enough.
        for (; at + 4 * size <= bytes; at += 4 * size) small_columns<Isa, Step, 4, false>(block, at, size);
    }
    for (; at + 2 * size <= bytes; at += 2 * size) small_columns<Isa, Step, 2, false>(block, at, size);
    if (bytes - at > size)
        small_columns<Isa, Step, 2, true>(block, at, bytes - at - size);
    else if (bytes - at == size)
        small_columns<Isa, Step, 1, false>(block, at, size);
    else if (bytes > at)
        small_columns<Isa, Step, 1, true>(block, at, bytes - at);
}

template <class Isa, class Step>
constexpr Kernel small_kernel(const char* name, const char* instruction, Number number) {
    return {name, instruction, multiply_small<Isa, Step>, number, 1, 1, 1, 1, 1};
}

}  // namespace
}  // namespace anygemm
