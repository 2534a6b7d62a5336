// AVX-512 F, BW, DQ and VL, with VNNI: all that Cascade Lake has, and most of what later processors use.
#include "avx512.h"
#include "narrow.h"
#include "panel.h"
#include "rows.h"
#include "small.h"

namespace anygemm {
namespace {

struct Float32 : Lanes<float, 64> {
    static Vector add(Vector sum, Vector a, Vector b) { return Avx512::fma(sum, a, b); }
};

struct Float64 : Lanes<double, 64> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm512_fmadd_pd(__m512d(a), __m512d(b), __m512d(sum)));
    }
};

template <int>
using Groups = GroupTiles<Avx512, ByteSteps<Avx512, 8>, 6, 4>;

template <int>
using Exact = PlainTiles<Avx512, ByteSteps<Avx512, 8>, 6, 4>;

using FloatTiles = PlainTiles<Avx512, Float32, 6, 4>;

constexpr Kernel kernels[] = {
    tile_kernel<UnsignedBySigned<Avx512>, 6, 4>("tile int8", "vpdpbusd", Number::byte, true),
    tile_kernel<MultiplyThenAdd<std::uint64_t, 64>, 8, 2>("tile int64", "vpmullq", Number::uint64),
    tile_kernel<Float32, 12, 2>("tile float32", "vfmadd231ps", Number::float32),
    tile_kernel<Float64, 12, 2>("tile float64", "vfmadd231pd", Number::float64),
    small_kernel<Avx512, Float32>("small float32", "vfmadd231ps", Number::float32),
    small_kernel<Avx512, Float64>("small float64", "vfmadd231pd", Number::float64),
    NARROW_FLOAT_KERNELS(Avx512, "vfmadd231ps"),
    FLOAT_PANEL_KERNELS(FloatTiles, "vfmadd231ps"),
    NARROW_BYTE_KERNELS(Avx512, "vpdpbusd"),
    PANEL_KERNELS(Exact, Groups, "vpdpbusd"),
    STREAM_KERNELS(Avx512, "vfmadd231ps", "vpdpwssd"),
};

}  // namespace

const KernelSet avx512_vnni_kernels = {"avx512_vnni", kernels, sizeof kernels / sizeof *kernels, &rows_of<Avx512>};

}  // namespace anygemm
