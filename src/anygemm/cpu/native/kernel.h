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
enum class Number {
    bits,
    nibbles,
    byte,
    int16,
    int32,
    int64,
    uint64,
    bfloat16,
    float32,
    float64,
    complex64,
    complex128
};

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

    // Narrow kernels. A line of b has one entry of each array that is not null for each `group` of its elements, and
    // an element is (code - zero) * scale + offset. Each array may be read for 64 bytes past its end.
    const float* values = nullptr;  // Of each code.
    int sign = 0;                   // The sign bit of an integer code, or 0.
    const float *scales = nullptr, *zeros = nullptr, *offsets = nullptr;
    Index scales_stride = 0, group = 0;
    // For each group of each line of bytes in a: its scale, if it has one; its sum; and that times -sign.
    const float *a_scales = nullptr, *a_sums = nullptr;
    const std::int32_t* a_starts = nullptr;
    Index a_groups_stride = 0;
};

// A tile kernel reads two packed panels, each laid out as [depth / group][lines][group] and padded with zeros to a
// multiple of `depth_step`. It writes a whole tile, and adds in the order of k.
//
// A streaming kernel has rows == columns == 1. It reads whole padded lines of a, and reads b in the caller's format
// and memory, never past its end: "dot" and "panel" where each line of b runs along K, "axpy" where each runs along N.
// A narrow one takes any format of some width, in groups that are multiples of `b_group`. With bytes in a and no
// scales, its sums are int32 sums of a * (code + sign); otherwise they are float32.
//
// A "small" kernel reads a and b in place, with b's lines along N, and writes no sum but its own.
struct Kernel {
    const char* name;  // "tile" or "small" and a product; "dot", "panel" or "axpy", a product and b's formats.
    const char* instruction;
    void (*multiply)(const Block&);
    Number number;
    int rows, columns;
    int a_group, b_group, depth_step;
    bool unsigned_a = false;                          // Otherwise bytes are signed.
    void (*arrange_a)(Byte* panel, Index) = nullptr;  // Rewrites a packed panel of that many bytes, in place.
    void (*enter)() = nullptr;                        // Brackets a run of calls on one thread.
    void (*leave)() = nullptr;
    int row_step = 1;    // A panel kernel may read lines of a, and write sums, up to a multiple of this.
    int most_group = 0;  // If not 0, its groups divide this.
};

// Loops over contiguous values, which need not be aligned. Every set gives the same values.
struct RowKernels {
    void (*read_float16)(const Byte* codes, Index count, float* values);
    void (*read_bfloat16)(const Byte* codes, Index count, float* values);
    void (*write_float16)(const float* values, Index count, Byte* codes);
    void (*write_bfloat16)(const float* values, Index count, Byte* codes);
    void (*write_int8)(const float* values, Index count, float divisor, Byte* codes);
    float (*largest_magnitude)(const float* values, Index count);  // NaN is the largest of all.
};

struct KernelSet {
    const char* name;
    const Kernel* kernels;
    std::size_t count;
    const RowKernels* rows = nullptr;
};

extern const KernelSet portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels, avx512_kernels,
    avx512_bf16_kernels, amx_kernels, neon_kernels, i8mm_kernels;

}  // namespace anygemm
