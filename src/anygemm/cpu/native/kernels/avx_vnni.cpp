// What AVX2 gains with AVX-VNNI, as on Intel's desktop processors since Alder Lake.
#include "avx2.h"
#include "narrow.h"
#include "panel.h"

namespace anygemm {
namespace {

struct AvxVnni : Avx2 {
    template <int Bits>
    static Integers add_bytes(Integers sum, Integers codes, Integers a) {
        return Integers(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(a)));
    }
};

template <int>
using Groups = GroupTiles<AvxVnni, ByteSteps<AvxVnni, 8>, 6, 2>;

template <int>
using Exact = PlainTiles<AvxVnni, ByteSteps<AvxVnni, 8>, 6, 2>;

constexpr Kernel kernels[] = {
    tile_kernel<UnsignedBySigned<AvxVnni>, 6, 2>("tile int8", "vpdpbusd", Number::byte, true),
    NARROW_BYTE_KERNELS(AvxVnni, "vpdpbusd"),
    PANEL_KERNELS(Exact, Groups, "vpdpbusd"),
};

}  // namespace

const KernelSet avx_vnni_kernels = {"avx_vnni", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
