// What NEON gains with the int8 matrix extension.
#include "narrow.h"
#include "neon.h"
#include "panel.h"

namespace anygemm {
namespace {

struct I8mm : Neon {
    template <int Bits>
    static Integers add_bytes(Integers sum, Integers codes, Integers a) {
        return Integers(vusdotq_s32(int32x4_t(sum), uint8x16_t(codes), int8x16_t(a)));
    }
};

// smmla takes 8 bytes of two rows and of two columns, and holds their four sums, row by row.
void multiply_squares(const Block& block) {
    constexpr int pairs = 4;
    int32x4_t squares[pairs][pairs] = {};
    for (const Byte *a = block.a, *b = block.b; a < block.a + block.depth * 2 * pairs;
         a += 16 * pairs, b += 16 * pairs) {
        UNROLLED for (int i = 0; i < pairs; ++i) {
            UNROLLED for (int j = 0; j < pairs; ++j) squares[i][j] =
                vmmlaq_s32(squares[i][j], load<int8x16_t>(a + 16 * i), load<int8x16_t>(b + 16 * j));
        }
    }
    UNROLLED for (int i = 0; i < 2 * pairs; ++i) {
        UNROLLED for (int j = 0; j < pairs; ++j) {
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride + 2 * j;
            const int32x2_t two = i % 2 ? vget_high_s32(squares[i / 2][j]) : vget_low_s32(squares[i / 2][j]);
            vst1_s32(out, block.accumulate ? vadd_s32(vld1_s32(out), two) : two);
        }
    }
}

// Narrower codes fit sdot, which is as fast.
constexpr Kernel kernels[] = {
    {"tile int8", "smmla", multiply_squares, Number::byte, 8, 8, 8, 8, 8},
    BYTE_KERNELS_OF(8, I8mm, "usdot"),
    panel_kernel<GroupTiles<I8mm, ByteSteps<I8mm, 8>, 4, 4>, 8>("panel groups whole8", "usdot"),
    panel_kernel<PlainTiles<I8mm, ByteSteps<I8mm, 8>, 4, 4>, 8>("panel int8 whole8", "usdot"),
};

}  // namespace

const KernelSet i8mm_kernels = {"i8mm", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
