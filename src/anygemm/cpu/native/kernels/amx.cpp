// AMX: a 32 x 32 tile of int32 in four tile registers, with two more for each operand.
#include <immintrin.h>

#include "../kernel.h"

namespace anygemm {
namespace {

struct alignas(64) TileShapes {
    Byte palette, start_row, reserved[14];
    std::uint16_t row_bytes[16];
    Byte rows[16];
};

constexpr TileShapes shapes = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// Other libraries on this thread may have set other shapes since the last task.
void configure() { _tile_loadconfig(&shapes); }

void release() { _tile_release(); }

void multiply(const Block& block) {
    const Index stride = block.sums_stride * sizeof(std::int32_t);
    Byte* const upper = static_cast<Byte*>(block.sums);
    Byte* const lower = upper + 16 * stride;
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
    const Byte *a = block.a, *b = block.b, *upcoming = block.upcoming;
    for (Index k = 0; k < block.depth; k += 64, a += 32 * 64, b += 32 * 64, upcoming += 4 * 64) {
        _tile_stream_loadd(4, a, 64);  // The hint keeps a from pushing b out of the first-level cache.
        _tile_loadd(6, b, 128);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, b + 64, 128);
        _tile_dpbssd(1, 4, 7);
        _tile_stream_loadd(5, a + 16 * 64, 64);
        _tile_dpbssd(2, 5, 6);
        _tile_dpbssd(3, 5, 7);
        for (int line = 0; line < 4; ++line) __builtin_prefetch(upcoming + 64 * line, 0, 2);
    }
    _tile_stored(0, upper, stride);
    _tile_stored(1, upper + 64, stride);
    _tile_stored(2, lower, stride);
    _tile_stored(3, lower + 64, stride);
}

constexpr Kernel kernels[] = {
    {"tile int8", "tdpbssd", multiply, Number::byte, 32, 32, 64, 4, 64, false, nullptr, configure, release},
};

}  // namespace

const KernelSet amx_kernels = {"amx", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
