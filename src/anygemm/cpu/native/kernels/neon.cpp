// 64-bit Arm NEON, with the dot-product extension.
#include "neon.h"

#include "bits.h"
#include "narrow.h"
#include "panel.h"
#include "rows.h"
#include "small.h"

namespace anygemm {
namespace {

struct Float32 : Lanes<float, 16> {
    static Vector add(Vector sum, Vector a, Vector b) { return Neon::fma(sum, a, b); }
};

struct Float64 : Lanes<double, 16> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vfmaq_f64(float64x2_t(sum), float64x2_t(a), float64x2_t(b)));
    }
};

struct SignedDot : Lanes<std::int32_t, 16, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
    }
};

// cnt counts each byte; a dot product with ones adds the four bytes of each column.
template <class Op>
struct CountBits : Lanes<std::uint32_t, 16, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(vdotq_u32(uint32x4_t(sum), vcntq_u8(uint8x16_t(Op::of(a, b))), vdupq_n_u8(1)));
    }
};

struct BitCounter : Lanes<std::uint64_t, 16> {
    static Vector count(Vector bits) {
        return Vector(vpaddlq_u32(vdotq_u32(vdupq_n_u32(0), vcntq_u8(uint8x16_t(bits)), vdupq_n_u8(1))));
    }
};

template <int Bits>
using Groups = GroupTiles<Neon, ByteSteps<Neon, Bits <= 7 ? 7 : 8>, 4, 4>;

template <int Bits>
using Exact = PlainTiles<Neon, ByteSteps<Neon, Bits <= 7 ? 7 : 8>, 4, 4>;

using FloatTiles = PlainTiles<Neon, Float32, 4, 4>;

constexpr Kernel kernels[] = {
    tile_kernel<CountBits<Xor>, 4, 4>("tile xor", "cnt", Number::bits),
    tile_kernel<CountBits<And>, 4, 4>("tile and", "cnt", Number::bits),
    tile_kernel<SignedDot, 5, 4>("tile int8", "sdot", Number::byte),
    tile_kernel<Float32, 5, 4>("tile float32", "fmla", Number::float32),
    tile_kernel<Float64, 5, 4>("tile float64", "fmla", Number::float64),
    small_kernel<Neon, Float32>("small float32", "fmla", Number::float32),
    small_kernel<Neon, Float64>("small float64", "fmla", Number::float64),
    NARROW_FLOAT_KERNELS(Neon, "fmla"),
    FLOAT_PANEL_KERNELS(FloatTiles, "fmla"),
    NARROW_BYTE_KERNELS(Neon, "sdot"),
    PANEL_KERNELS(Exact, Groups, "sdot"),
    STREAM_KERNELS(Neon, "fmla", "smlal"),
    BIT_DOT_KERNELS(BitCounter, "cnt"),
};

}  // namespace

const KernelSet neon_kernels = {"neon", kernels, sizeof kernels / sizeof *kernels, &rows_of<Neon>};

}  // namespace anygemm
