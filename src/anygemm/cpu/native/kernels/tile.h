// The register-tiled outer product that most tile kernels are, given the one step that differs.
#pragma once

#include <cstring>

#include "../kernel.h"

#if defined(__SANITIZE_ADDRESS__)  // With its checks in every copy, the kernels would take many minutes to compile.
#define UNROLLED
#define INLINED inline
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define INLINED __attribute__((always_inline)) inline
#endif

namespace anygemm {
namespace {

template <class T>
T load(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
void store(void* address, T value) {
    std::memcpy(address, &value, sizeof value);
}

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }

// Subtracting zero keeps -0, so it costs nothing.
template <class Vector, class Lane>
Vector splat(Lane value) {
    return value - Vector{};
}

// A `Step` has a `Vector` of `Lane`s, each of which holds `group` numbers of one line, and `add(sum, a, b)`.
// With `InLines`, a is whole lines, `a_stride` apart, and not a panel.
template <class Step, int Rows, int Vectors, bool InLines = false>
void multiply_tile(const Block& block) {
    using Vector = typename Step::Vector;
    using Lane = typename Step::Lane;
    constexpr int lanes = sizeof(Vector) / sizeof(Lane);
    Lane* const tile = static_cast<Lane*>(block.sums);
    const Index stride = block.sums_stride, a_stride = InLines ? block.a_stride : sizeof(Lane);

    Vector sums[Rows][Vectors];
    UNROLLED for (int i = 0; i < Rows; ++i) {
        UNROLLED for (int j = 0; j < Vectors; ++j) {
            sums[i][j] = block.accumulate ? load<Vector>(tile + i * stride + j * lanes) : Vector{};
        }
    }
    const Byte *a = block.a, *b = block.b;
    const Index groups = block.depth / Step::group;
    if (groups <= 0) __builtin_unreachable();  // A path around the loop would keep the sums in memory.
#pragma GCC unroll 2
    for (Index group = 0; group < groups; ++group) {
        if constexpr (!InLines && sizeof(Vector) == 64) __builtin_prefetch(block.upcoming + group * Vectors * 8, 0, 2);
        Vector columns[Vectors];
        UNROLLED for (int j = 0; j < Vectors; ++j) columns[j] = load<Vector>(b + j * sizeof(Vector));
        UNROLLED for (int i = 0; i < Rows; ++i) {
            typedef Lane Row __attribute__((vector_size(sizeof(Vector))));
            const auto row = Vector(splat<Row>(load<Lane>(a + i * a_stride)));
            UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = Step::add(sums[i][j], row, columns[j]);
        }
        a += (InLines ? 1 : Rows) * sizeof(Lane);
        b += Vectors * sizeof(Vector);
    }
    UNROLLED for (int i = 0; i < Rows; ++i) {
        UNROLLED for (int j = 0; j < Vectors; ++j) store(tile + i * stride + j * lanes, sums[i][j]);
    }
}

template <class Step, int Rows, int Vectors>
constexpr Kernel tile_kernel(const char* name, const char* instruction, Number number, bool unsigned_a = false) {
    constexpr int columns = Vectors * sizeof(typename Step::Vector) / sizeof(typename Step::Lane), group = Step::group;
    return {name,  instruction, multiply_tile<Step, Rows, Vectors>, number, Rows, columns, group, group,
            group, unsigned_a};
}

template <class T, int Bytes, int Group = 1>
struct Lanes {
    using Lane = T;
    typedef T Vector __attribute__((vector_size(Bytes)));
    static constexpr int group = Group;
};

template <class T, int Bytes>
struct MultiplyThenAdd : Lanes<T, Bytes> {
    template <class Vector>
    static Vector add(Vector sum, Vector a, Vector b) {
        return sum + a * b;
    }
};

struct Xor {
    template <class T>
    static T of(T a, T b) {
        return a ^ b;
    }
};

struct And {
    template <class T>
    static T of(T a, T b) {
        return a & b;
    }
};

}  // namespace
}  // namespace anygemm
