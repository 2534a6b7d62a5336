// AMX, for bytes and for bfloat16, which it reads as zero where subnormal. Four tile registers hold sums, and two
// each hold a and b.
#include "avx512.h"
#include "panel.h"

namespace anygemm {
namespace {

struct alignas(64) TileShapes {
    Byte palette, start_row, reserved[14];
    std::uint16_t row_bytes[16];
    Byte rows[16];
};

// For instructions that take so many bytes of K.
constexpr TileShapes shapes_for(std::uint16_t bytes) {
    const Byte words = Byte(bytes / 4);
    return {1, 0, {}, {64, 64, 64, 64, bytes, bytes, 64, 64}, {16, 16, 16, 16, 16, 16, words, words}};
}

constexpr TileShapes shapes[] = {shapes_for(16), shapes_for(32), shapes_for(64)};

// Other libraries on this thread may have set other shapes since the last task.
void configure() { _tile_loadconfig(&shapes[2]); }

void release() { _tile_release(); }

// GCC does not know that tile loads and stores touch memory.
INLINED void fence() { asm volatile("" ::: "memory"); }

enum class Inputs { int8, int8_by_uint8, bfloat16 };

// Tile registers are named by literal numbers, which only a macro can pass on.
#define MULTIPLY(inputs, sums, a, b)                                             \
    do {                                                                         \
        if constexpr (inputs == Inputs::int8) _tile_dpbssd(sums, a, b);          \
        if constexpr (inputs == Inputs::int8_by_uint8) _tile_dpbsud(sums, a, b); \
        if constexpr (inputs == Inputs::bfloat16) _tile_dpbf16ps(sums, a, b);    \
    } while (false)

// 32 x 32 sums. Lines of a are `a_stride` apart, and its next 64 bytes `a_step` on.
template <Inputs inputs, bool Prefetches>
INLINED void multiply_square(const Block& block, Index a_stride, Index a_step) {
    const Index stride = block.sums_stride * 4, bytes = block.depth * (inputs == Inputs::bfloat16 ? 2 : 1);
    Byte* const upper = static_cast<Byte*>(block.sums);
    Byte* const lower = upper + 16 * stride;
    fence();
    if (block.accumulate) {
        _tile_loadd(0, upper, stride);
        _tile_loadd(1, upper + 64, stride);
        _tile_loadd(2, lower, stride);
        _tile_loadd(3, lower + 64, stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    const Byte *a = block.a, *b = block.b;
    for (Index k = 0; k < bytes; k += 64, a += a_step, b += 16 * 128) {
        _tile_stream_loadd(4, a, a_stride);  // The hint keeps a from pushing b out of the first-level cache.
        _tile_loadd(6, b, 128);
        MULTIPLY(inputs, 0, 4, 6);
        _tile_loadd(7, b + 64, 128);
        MULTIPLY(inputs, 1, 4, 7);
        _tile_stream_loadd(5, a + 16 * a_stride, a_stride);
        MULTIPLY(inputs, 2, 5, 6);
        MULTIPLY(inputs, 3, 5, 7);
        for (int line = 0; Prefetches && line < 4; ++line) __builtin_prefetch(block.upcoming + 4 * k + 64 * line, 0, 2);
    }
    _tile_stored(0, upper, stride);
    _tile_stored(1, upper + 64, stride);
    _tile_stored(2, lower, stride);
    _tile_stored(3, lower + 64, stride);
    fence();
}

template <Inputs inputs>
void multiply_packed(const Block& block) {
    multiply_square<inputs, true>(block, 64, 32 * 64);
}

template <Inputs inputs>
struct Squares : TileShape<Avx512, 32, 32> {
    static constexpr int row_step = 32, step_bytes = 64, depth_bytes = 1024;
    static constexpr int number_bytes = inputs == Inputs::bfloat16 ? 2 : 1;
    static void enter(const Block&) { configure(); }
    static void leave() { release(); }
    static void multiply(const Block& block) { multiply_square<inputs, false>(block, block.a_stride, 64); }
};

// 16 x 16 float sums stay in vector registers. They take each group's integer sums through memory, a few groups
// behind the tile unit, so that neither waits for the other.
struct GroupSquares : TileShape<Avx512, 16, 64> {
    static constexpr int row_step = 16, most_group = 128, lag = 3, places = 4;
    static constexpr bool signed_codes = true;

    static void enter(const Block& block) { _tile_loadconfig(&shapes[smaller(block.group / 32, 2)]); }
    static void leave() { release(); }

    static void multiply(const Block& block) {
        const auto run =
            block.sign
                ? (is_affine(block) ? multiply_columns<Inputs::int8, true> : multiply_columns<Inputs::int8, false>)
                : (is_affine(block) ? multiply_columns<Inputs::int8_by_uint8, true>
                                    : multiply_columns<Inputs::int8_by_uint8, false>);
        for (Index column = 0; column < columns; column += 16) run(block, column);
    }

    template <Inputs inputs>
    static INLINED void multiply_group(const Block& block, Index column, Index group) {
        const Byte *const a = block.a + group * block.group, *const b =
                                                                 block.b + group * block.group * columns + 4 * column;
        if (group % 2)
            _tile_zero(1);
        else
            _tile_zero(0);
        for (Index k = 0; k < block.group; k += 64) {
            if (group % 2) {
                _tile_loadd(5, a + k, block.a_stride);
                _tile_loadd(7, b + k * columns, 4 * columns);
                MULTIPLY(inputs, 1, 5, 7);
            } else {
                _tile_loadd(4, a + k, block.a_stride);
                _tile_loadd(6, b + k * columns, 4 * columns);
                MULTIPLY(inputs, 0, 4, 6);
            }
        }
    }

    template <Inputs inputs, bool Affine>
    static void multiply_columns(const Block& given, Index column) {
        using Floats = Avx512::Floats;
        fence();
        const Block block = given;  // A copy, which no store can alias.
        float* const tile = static_cast<float*>(block.sums) + column;
        Avx512::Integers squares[places][rows];
        Floats totals[rows];
        UNROLLED for (int i = 0; i < rows; ++i) totals[i] =
            block.accumulate ? load<Floats>(tile + i * block.sums_stride) : Floats{};
        const Index groups = block.depth >> __builtin_ctzll(block.group);
        for (Index group = 0; group < groups + lag; ++group) {
            if (group < groups) multiply_group<inputs>(block, column, group);
            if (0 < group && group <= groups) {
                if (group % 2)
                    _tile_stored(0, squares[(group - 1) % places], 64);
                else
                    _tile_stored(1, squares[(group - 1) % places], 64);
                asm volatile("" : "+m"(squares));
            }
            if (const Index done = group - lag; done >= 0) {
                UNROLLED for (int i = 0; i < rows; ++i) totals[i] =
                    add_group<Avx512, Affine>(totals[i], squares[done % places][i], block, done * columns + column,
                                              i * block.a_groups_stride + done);
            }
        }
        UNROLLED for (int i = 0; i < rows; ++i) store(tile + i * block.sums_stride, totals[i]);
    }
};

template <int>
using Groups = GroupSquares;

template <int>
using Exact = Squares<Inputs::int8_by_uint8>;

constexpr Kernel kernels[] = {
    {"tile int8", "tdpbssd", multiply_packed<Inputs::int8>, Number::byte, 32, 32, 64, 4, 64, false, nullptr, configure,
     release},
    {"tile bfloat16", "tdpbf16ps", multiply_packed<Inputs::bfloat16>, Number::bfloat16, 32, 32, 32, 2, 32, false,
     nullptr, configure, release},
    panel_kernel<Squares<Inputs::bfloat16>, 8>("panel bfloat16 bfloat16", "tdpbf16ps", Number::bfloat16),
    PANEL_KERNELS(Exact, Groups, "tdpbsud"),
};

}  // namespace

const KernelSet amx_kernels = {"amx", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
