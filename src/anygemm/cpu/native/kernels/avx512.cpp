// What AVX-512 gains with VPOPCNTDQ and VBMI, from Ice Lake and Zen 4 on.
#include "avx512.h"

#include "bits.h"
#include "narrow.h"

namespace anygemm {
namespace {

template <class Op>
struct CountBits : Lanes<std::int32_t, 64, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return sum + Vector(_mm512_popcnt_epi32(__m512i(Op::of(a, b))));
    }
};

struct BitCounter : Lanes<std::uint64_t, 64> {
    static Vector count(Vector bits) { return Vector(_mm512_popcnt_epi64(__m512i(bits))); }
};

struct Vbmi : Avx512 {
    static constexpr bool moves_bytes_freely = true;
    static Integers permute_bytes(Integers v, Integers from) {
        return Integers(_mm512_permutexvar_epi8(__m512i(from), __m512i(v)));
    }
    static Integers bytes_from_bits(Integers v, Integers from) {
        return Integers(_mm512_multishift_epi64_epi8(__m512i(from), __m512i(v)));
    }
};

// Looks up one byte of 64 values at a time. Values that bfloat16 holds need only their top two `Bytes`.
template <int Bits, int Bytes>
struct ByteTables : LaneDecoder<Vbmi, Bits> {
    using Base = LaneCodes<Vbmi, Bits>;
    static constexpr int vectors = 1 << (Bits - 6);

    explicit ByteTables(const Block& block) {
        for (int byte = 0; byte < Bytes; ++byte) {
            for (int i = 0; i < 4 * vectors; ++i) {
                const auto values = load<Vectors<Vbmi>::Unsigned>(block.values + 16 * i);
                store(reinterpret_cast<Byte*>(tables[byte]) + 16 * i,
                      Vbmi::low_bytes(Vbmi::Integers(values >> 8 * (3 - byte))));
            }
        }
    }

    INLINED Vbmi::Floats value(typename Base::Codes codes, int plane) const {
        // Unpacking turns each square of 4 x 4 bytes, so they are turned beforehand.
        constexpr auto turned = from_lanes<Vbmi::Integers>([](int lane) { return lane % 4 * 0x01010101 + 0x0C080400; });
        const auto index = __m512i(Vbmi::shuffle_bytes(Base::bytes(codes, 0, 0), turned));
        const auto look_up = [&](const __m512i* table) __attribute__((always_inline)) {
            if constexpr (Bits == 6) return _mm512_permutexvar_epi8(index, table[0]);
            const auto half = [&](int i) { return _mm512_permutex2var_epi8(table[i], index, table[i + 1]); };
            return Bits == 7 ? half(0) : _mm512_mask_blend_epi8(_mm512_movepi8_mask(index), half(0), half(2));
        };
        const auto words = [&](int byte) __attribute__((always_inline)) {
            const __m512i high = look_up(tables[byte]), low = look_up(tables[byte + 1]);
            return plane < 2 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high);
        };
        const __m512i high = words(0), low = Bytes == 4 ? words(2) : _mm512_setzero_si512();
        return Vbmi::Floats(plane % 2 ? _mm512_unpackhi_epi16(low, high) : _mm512_unpacklo_epi16(low, high));
    }

    __m512i tables[Bytes][vectors];  // The top byte first.
};

constexpr Kernel kernels[] = {
    float_kernel<Vbmi, Table<Vbmi, 3>, true>("dot scaled whole3", "vfmadd231ps"),
    float_kernel<Vbmi, Table<Vbmi, 3>, true>("dot scaled table3", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<6, 2>>("dot scaled short6", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<7, 2>>("dot scaled short7", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<8, 2>>("dot scaled short8", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<8, 2>>("dot scaled e4m3", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<7, 4>>("dot scaled table7", "vfmadd231ps"),
    float_kernel<Vbmi, ByteTables<8, 4>>("dot scaled table8", "vfmadd231ps"),
    BYTE_KERNELS_OF(3, Vbmi, "vpdpbusd"),
    BYTE_KERNELS_OF(5, Vbmi, "vpdpbusd"),
    BYTE_KERNELS_OF(6, Vbmi, "vpdpbusd"),
    BYTE_KERNELS_OF(7, Vbmi, "vpdpbusd"),
    tile_kernel<CountBits<Xor>, 8, 2>("tile xor", "vpopcntd", Number::bits),
    tile_kernel<CountBits<And>, 8, 2>("tile and", "vpopcntd", Number::bits),
    BIT_DOT_KERNELS(BitCounter, "vpopcntq"),
};

}  // namespace

const KernelSet avx512_kernels = {"avx512", kernels, sizeof kernels / sizeof *kernels};

}  // namespace anygemm
