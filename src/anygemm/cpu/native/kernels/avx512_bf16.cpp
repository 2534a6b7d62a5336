// What AVX-512 gains with BF16. The instruction reads subnormal numbers as zero.
#include "avx512.h"
#include "panel.h"

namespace anygemm {
namespace {

// A pair of numbers is copied as an integer, and so never read as the float that it spells.
struct Bfloat16 : Lanes<std::int32_t, 64, 2> {
    using Vector = Avx512::Floats;
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
    }
};

constexpr Kernel kernels[] = {
    tile_kernel<Bfloat16, 6, 4>("tile bfloat16", "vdpbf16ps", Number::bfloat16),
    panel_kernel<PlainTiles<Avx512, Bfloat16, 6, 4>, 8>("panel bfloat16 bfloat16", "vdpbf16ps", Number::bfloat16),
};

}  // namespace

const KernelSet avx512_bf16_kernels = {"avx512_bf16", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
