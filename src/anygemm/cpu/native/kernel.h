// The contract between the loop nest and a micro-kernel.
//
// Files under kernels/ are compiled with their own instruction-set flags. They include nothing of ours but this
// header and each other, and keep their functions in unnamed namespaces: the linker would otherwise be free to hand
// an AVX-512 copy of a shared inline function to every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anygemm {

using Index = std::ptrdiff_t;
using Byte = std::uint8_t;

// What packed operands and sums are made of. `bits` is eight elements of K in a byte, and `nibbles` is four.
enum class Number { bits, nibbles, byte, int16, int32, int64, uint64, float32, float64, complex64, complex128 };

// One call: sums[i][j] = (accumulate ? sums[i][j] : 0) + the sum over k of a[i][k] * b[j][k].
struct Block {
    const Byte* a;
    const Byte* b;
    void* sums;
    Index sums_stride;  // In sums.
    Index depth;        // In the kernel's numbers.
    bool accumulate;
    const Byte* upcoming;      // Tile kernels: what to prefetch, an eighth as long as b. It may be out of bounds.
    Index rows, columns;       // Streaming kernels: the size of the block,
    Index a_stride, b_stride;  // and the bytes between lines.
    // Scaled kernels: each line of b has one scale, and one zero point, for each `group` of its elements.
    const float *scales = nullptr, *zeros = nullptr;
    Index scales_stride = 0, group = 0;
};

// A tile kernel reads two packed panels, each laid out as [depth / group][lines][group] and padded with zeros to a
// multiple of `depth_step`. It writes a whole tile, and adds in the order of k.
//
// A streaming kernel has rows == columns == 1. It reads whole padded lines of a, and reads b in the caller's format
// and memory, never past its end: "dot" where each line of b runs along K, "axpy" where each runs along N.
// The products "scaled" and "affine" (with zero points) are float32; their depth and group are multiples of `b_group`.
struct Kernel {
    const char* name;  // "tile PRODUCT", "dot PRODUCT FORMAT" or "axpy PRODUCT FORMAT".
    const char* instruction;
    void (*multiply)(const Block&);
    Number number;
    int rows, columns;
    int a_group, b_group, depth_step;
    bool unsigned_a = false;                          // Otherwise bytes are signed.
    void (*arrange_a)(Byte* panel, Index) = nullptr;  // Rewrites a packed panel of that many bytes, in place.
    void (*enter)() = nullptr;                        // Brackets a run of calls on one thread.
    void (*leave)() = nullptr;
};

struct KernelSet {
    const char* name;
    const Kernel* kernels;
    std::size_t count;
};

extern const KernelSet portable_kernels, avx2_kernels, avx512_kernels, amx_kernels, neon_kernels;

}  // namespace anygemm
