// Kernels for a few rows against weights with a scale, and perhaps a zero point, for each group along K.
#pragma once

#include "stream.h"

namespace anygemm {
namespace {

template <class Part>
Pair<Part> operator-(Pair<Part> pair, float value) {
    return {pair.low - value, pair.high - value};
}

template <class Part>
Pair<Part> operator*(Pair<Part> pair, float value) {
    return {pair.low * value, pair.high * value};
}

// One row scales each group's sum, which is the least work. More rows share the cost of scaling the weights.
template <class Product, bool HasZeros, int Rows>
void scaled_rows(const Block& block, Index row, Index column, Index end) {
    using Vector = typename Product::Vector;
    constexpr int Columns = Rows <= 2 ? 4 : 2, step = Product::step, step_bytes = step * Product::bits / 8;
    const Index a_stride = block.a_stride, line_bytes = block.depth / step * step_bytes;
    const Index group_bytes = block.group / step * step_bytes;

    for (; column < end; column += Columns) {
        Vector sums[Rows][Columns] = {};
        const Byte* lines[Columns];
        Index scales_at[Columns];
        UNROLLED for (int j = 0; j < Columns; ++j) {
            const Index line = column + j < end ? column + j : column;
            lines[j] = block.b + line * block.b_stride, scales_at[j] = line * block.scales_stride;
        }
        const Byte* const next_lines = lines[0] + Columns * block.b_stride;
        const Byte* a = block.a + row * a_stride;

        for (Index at = 0, group = 0; at < line_bytes; ++group) {
            const Index group_end = at + group_bytes < line_bytes ? at + group_bytes : line_bytes;
            Vector partials[Columns] = {};
            do {
                UNROLLED for (int byte = 0; byte < Columns * step_bytes; byte += 64)
                    __builtin_prefetch(next_lines + Columns * at + byte, 0, 2);
                UNROLLED for (int j = 0; j < Columns; ++j) {
                    auto weights = Product::along(lines[j] + at);
                    if constexpr (HasZeros) weights = weights - block.zeros[scales_at[j] + group];
                    if constexpr (Rows == 1) {
                        partials[j] = Product::dot(partials[j], a, weights);
                    } else {
                        weights = weights * block.scales[scales_at[j] + group];
                        UNROLLED for (int i = 0; i < Rows; ++i) sums[i][j] =
                            Product::dot(sums[i][j], a + i * a_stride, weights);
                    }
                }
                at += step_bytes, a += step * sizeof(float);
            } while (at < group_end);
            if constexpr (Rows == 1) {
                UNROLLED for (int j = 0; j < Columns; ++j) sums[0][j] =
                    Product::scale(sums[0][j], block.scales[scales_at[j] + group], partials[j]);
            }
        }
        UNROLLED for (int i = 0; i < Rows; ++i) {
            float* const out = static_cast<float*>(block.sums) + (row + i) * block.sums_stride + column;
            UNROLLED for (int j = 0; j < Columns; ++j) {
                if (column + j < end) out[j] = (block.accumulate ? out[j] : 0) + Product::total(sums[i][j], nullptr, 0);
            }
        }
    }
}

template <class Product, bool HasZeros>
void multiply_scaled(const Block& block) {
    Index row = 0;
    for (; row + 4 <= block.rows; row += 4) scaled_rows<Product, HasZeros, 4>(block, row, 0, block.columns);
    for (; row + 2 <= block.rows; row += 2) scaled_rows<Product, HasZeros, 2>(block, row, 0, block.columns);
    if (row < block.rows) scaled_rows<Product, HasZeros, 1>(block, row, 0, block.columns);
}

template <class Product, bool HasZeros = false>
constexpr Kernel scaled_kernel(const char* name, const char* instruction) {
    Kernel kernel = dot_kernel<Product>(name, instruction, Number::float32, multiply_scaled<Product, HasZeros>);
    kernel.b_group = Product::step;
    return kernel;
}

// clang-format off
#define SCALED_INTEGER_PAIR(format, fma, ...) \
    scaled_kernel<__VA_ARGS__>("dot scaled " format, fma), scaled_kernel<__VA_ARGS__, true>("dot affine " format, fma)

#define SCALED_KERNELS(Isa, fma) \
    SCALED_INTEGER_PAIR("int8", fma, MixedProduct<Isa, Bytes<Isa, true>>), \
    SCALED_INTEGER_PAIR("uint8", fma, MixedProduct<Isa, Bytes<Isa, false>>), \
    SCALED_INTEGER_PAIR("int4", fma, Dots<Isa>::Int4), \
    SCALED_INTEGER_PAIR("uint4", fma, Dots<Isa>::Uint4), \
    scaled_kernel<Dots<Isa>::E2m1>("dot scaled e2m1", fma), \
    scaled_kernel<FloatProduct<Isa, Floating<Isa, 8, Isa::e5m2>>>("dot scaled e5m2", fma), \
    scaled_kernel<E4m3Product<Isa>>("dot scaled e4m3", fma)
// clang-format on

}  // namespace
}  // namespace anygemm
