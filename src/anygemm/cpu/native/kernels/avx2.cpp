// AVX2, with FMA, F16C and POPCNT.
#include "avx2.h"

#include "bits.h"
#include "narrow.h"
#include "panel.h"
#include "rows.h"
#include "small.h"

namespace anygemm {
namespace {

struct Float32 : Lanes<float, 32> {
    static Vector add(Vector sum, Vector a, Vector b) { return Avx2::fma(sum, a, b); }
};

struct Float64 : Lanes<double, 32> {
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm256_fmadd_pd(__m256d(a), __m256d(b), __m256d(sum)));
    }
};

// vpmaddubsw would saturate on full-range bytes, so they are packed as int16.
struct Int16 : Lanes<std::int32_t, 32, 2> {
    // In assembly, so that the two alternate: on Zen 5 that is faster than the order which the compiler picks.
    static Vector add(Vector sum, Vector a, Vector b) {
        Vector pairs;
        asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(a), "x"(b));
        return sum;
    }
};

// With one row, decoding e4m3 is most of the work, so this product does a third less of it than `E4m3Product`. It takes
// the even and the odd codes where they lie, multiplies by 256 once for each sum, and only notes that NaN has passed.
struct LeanE4m3Product {
    using Input = float;
    using Sum = float;
    using Vector = Avx2::Floats;
    static constexpr int bits = 8, step = 32;

    __m256i largest = _mm256_setzero_si256();  // Of the codes with their signs set, so 0xFF after a NaN.

    static void arrange(Byte* lines, Index bytes) { transpose_each<float, 16, 2>(lines, bytes); }
    Pair<Pair<Vector>> along(const Byte* codes) {
        const __m256i bytes = load<__m256i>(codes);
        largest = _mm256_max_epu8(largest, __m256i(Octets(bytes) | 0x80));
        Words halves[] = {Words(_mm256_maddubs_epi16(_mm256_set1_epi16(128), bytes)) & 0xBF80,
                          Words(_mm256_srai_epi16(bytes, 1)) & 0xBF80};
        asm("" : "+m"(halves));  // Splitting them through memory spares the vector units, which are the limit.
        return {Avx2::float16(reinterpret_cast<Byte*>(halves)), Avx2::float16(reinterpret_cast<Byte*>(halves + 1))};
    }
    static Vector dot(Vector sum, const Byte* a, Pair<Pair<Vector>> b) {
        return E4m3Product<Avx2>::dot(E4m3Product<Avx2>::dot(sum, a, b.low), a + 16 * sizeof(float), b.high);
    }
    Sum total(Vector sum, const Byte* line, Index depth) const {
        const bool suspect = _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(-1))) != 0;
        if (suspect && (std::memchr(line, 0x7F, depth) || std::memchr(line, 0xFF, depth))) return __builtin_nanf("");
        return Avx2::total(sum) * 256;
    }
};

// Nibbles, by table: two look-ups give the bytes of each value as bfloat16, which is the top of its float32.
template <const float (&Values)[16]>
struct NibbleTableProduct {
    using Input = float;
    using Sum = float;
    using Vector = Avx2::Floats;
    static constexpr int bits = 4, step = 32;

    static __m256i table(int byte) {
        Octets entries = {};
        UNROLLED for (int i = 0; i < 16; ++i) entries[i] = entries[i + 16] =
            Byte(__builtin_bit_cast(std::uint32_t, Values[i]) >> 8 * byte);
        return __m256i(entries);
    }
    static Pair<Vector> widen(__m256i words) {
        return {Vector(_mm256_slli_epi32(words, 16)), Vector(Avx2::Integers(words) & ~0xFFFF)};
    }
    static Pair<Pair<Vector>> along(const Byte* codes) {
        const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(codes));
        const __m256i nibbles = __m256i(Octets(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4))) & 15);
        const __m256i low = _mm256_shuffle_epi8(table(2), nibbles), high = _mm256_shuffle_epi8(table(3), nibbles);
        return {widen(_mm256_unpacklo_epi8(low, high)), widen(_mm256_unpackhi_epi8(low, high))};
    }
    // Those steps leave each 16 values transposed as a square.
    static void arrange(Byte* lines, Index bytes) { transpose_each<float, 4, 4>(lines, bytes); }
    static Vector dot(Vector sum, const Byte* a, Pair<Pair<Vector>> b) { return LeanE4m3Product::dot(sum, a, b); }
    static Sum total(Vector sum, const Byte*, Index) { return Avx2::total(sum); }
};

constexpr float int4_values[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
constexpr float uint4_values[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr float e2m1_values[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

template <>
struct Dots<Avx2> {
    using E2m1 = NibbleTableProduct<e2m1_values>;
    using E4m3 = LeanE4m3Product;
};

// Eight sums of two products of a nibble and a byte fit int16, which saves a multiplication in each step.
struct NibbleSteps : ByteSteps<Avx2, 4> {
    static constexpr int most_group = 32;
    static Vector start(std::int32_t) { return Vector{}; }
    static Vector add(Vector sum, Vector a, Vector b) {
        return Vector(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(b), __m256i(a))));
    }
    static Vector finish(Vector sum, std::int32_t start) {
        return Avx2::add_pairs(splat<Vector>(start), sum, splat<Vector>(0x00010001));
    }
};

template <int Bits>
using Groups = GroupTiles<Avx2, std::conditional_t<Bits <= 4, NibbleSteps, ByteSteps<Avx2, Bits <= 7 ? 7 : 8>>, 4, 2>;

template <int Bits>
using Exact = PlainTiles<Avx2, ByteSteps<Avx2, Bits <= 7 ? 7 : 8>, 4, 2>;

using FloatTiles = PlainTiles<Avx2, Float32, 6, 2>;

// Bits, by table. For the nibbles a0 and a1 of two rows, entry b of a 16-byte table holds count(a0 op b) in its low
// half and count(a1 op b) in its high half. A vector holds one nibble of 32 columns, so one vpshufb does 256 pairs.

struct CountTables {
    alignas(64) Byte entries[256 * 16];
};

constexpr CountTables count_tables(bool exclusive) {
    CountTables tables = {};
    for (int i = 0; i < 256 * 16; ++i) {
        const int rows = i >> 4, b = (i & 15) * 0x11, both = exclusive ? rows ^ b : rows & b;
        tables.entries[i] = Byte(__builtin_popcount(both & 15) + 16 * __builtin_popcount(both >> 4));
    }
    return tables;
}

constexpr CountTables xor_tables = count_tables(true), and_tables = count_tables(false);

// Replaces the nibbles of each pair of rows with the offset of their table.
void nibbles_to_offsets(Byte* panel, Index bytes) {
    for (Index i = 0; i < bytes; i += 2) {
        const auto pair = load<std::uint16_t>(panel + i);
        store(panel + i, std::uint16_t((pair & 0x000F) << 4 | (pair & 0x0F00)));
    }
}

// A tile of 4 rows by 64 columns. The depth is under 16,384 nibbles, so that 16 bits hold a total.
template <const CountTables& Tables>
void multiply_nibbles(const Block& block) {
    constexpr Index round = 63;  // The counts of a round fit a byte.
    Words even[4][2] = {}, odd[4][2] = {};
    const Byte *a = block.a, *b = block.b;

    for (Index left = block.depth; left > 0; left -= round) {
        Octets plain[2][2] = {}, shifted[2][2] = {};
        const Byte* const end = b + 64 * (left < round ? left : round);
        do {
            UNROLLED for (int pair = 0; pair < 2; ++pair) {
                Octets counts[2] = {};  // Three counts of at most 4 fit each half of a byte.
                UNROLLED for (int k = 0; k < 3; ++k) {
                    const Byte* const entries = Tables.entries + load<std::uint16_t>(a + 4 * k + 2 * pair);
                    const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(entries));
                    UNROLLED for (int j = 0; j < 2; ++j) counts[j] +=
                        Octets(_mm256_shuffle_epi8(table, load<__m256i>(b + 64 * k + 32 * j)));
                }
                UNROLLED for (int j = 0; j < 2; ++j) {
                    plain[pair][j] += counts[j];
                    shifted[pair][j] += Octets(Words(counts[j]) >> 4);
                }
            }
            a += 3 * 4;
            b += 3 * 64;
        } while (b != end);

        // Each byte of the two sums is one count plus 16 times the next, modulo 256; the last count stands alone.
        UNROLLED for (int pair = 0; pair < 2; ++pair) {
            UNROLLED for (int j = 0; j < 2; ++j) {
                const Words s = Words(plain[pair][j]), u = Words(shifted[pair][j]);
                const Words second_odd = u >> 8, first_odd = ((s >> 8) - (second_odd << 4)) & 255;
                const Words second_even = (u - (first_odd << 4)) & 255, first_even = (s - (second_even << 4)) & 255;
                even[2 * pair][j] += first_even, odd[2 * pair][j] += first_odd;
                even[2 * pair + 1][j] += second_even, odd[2 * pair + 1][j] += second_odd;
            }
        }
    }

    for (int i = 0; i < 4; ++i) {
        for (int j = 0; j < 2; ++j) {
            const __m256i low = _mm256_unpacklo_epi16(__m256i(even[i][j]), __m256i(odd[i][j]));
            const __m256i high = _mm256_unpackhi_epi16(__m256i(even[i][j]), __m256i(odd[i][j]));
            const __m128i eights[] = {_mm256_castsi256_si128(low), _mm256_castsi256_si128(high),
                                      _mm256_extracti128_si256(low, 1), _mm256_extracti128_si256(high, 1)};
            std::int32_t* const out = static_cast<std::int32_t*>(block.sums) + i * block.sums_stride + 32 * j;
            UNROLLED for (int part = 0; part < 4; ++part) {
                const __m256i counts = _mm256_cvtepu16_epi32(eights[part]);
                store(out + 8 * part,
                      block.accumulate ? _mm256_add_epi32(counts, load<__m256i>(out + 8 * part)) : counts);
            }
        }
    }
}

struct BitCounter : Lanes<std::uint64_t, 32> {
    static Vector count(Vector bits) {
        const __m256i table =
            _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
        // A difference of the two halves' counts, one taken from 4 and one added to it, is their sum.
        const __m256i low = _mm256_shuffle_epi8(__m256i(4 + Octets(table)), __m256i(Octets(bits) & 15));
        const __m256i high = _mm256_shuffle_epi8(__m256i(4 - Octets(table)), __m256i(Octets(bits >> 4) & 15));
        return Vector(_mm256_sad_epu8(low, high));
    }
};

constexpr Kernel kernels[] = {
    {"tile xor", "vpshufb", multiply_nibbles<xor_tables>, Number::nibbles, 4, 64, 1, 1, 3, false, nibbles_to_offsets},
    {"tile and", "vpshufb", multiply_nibbles<and_tables>, Number::nibbles, 4, 64, 1, 1, 3, false, nibbles_to_offsets},
    tile_kernel<Int16, 6, 2>("tile int8", "vpmaddwd", Number::int16),
    tile_kernel<MultiplyThenAdd<std::uint64_t, 32>, 4, 2>("tile int64", "vpmuludq", Number::uint64),
    tile_kernel<Float32, 6, 2>("tile float32", "vfmadd231ps", Number::float32),
    tile_kernel<Float64, 6, 2>("tile float64", "vfmadd231pd", Number::float64),
    small_kernel<Avx2, Float32>("small float32", "vfmadd231ps", Number::float32),
    small_kernel<Avx2, Float64>("small float64", "vfmadd231pd", Number::float64),
    NARROW_FLOAT_KERNELS(Avx2, "vfmadd231ps"),
    float_kernel<Avx2, Stepwise<Avx2, Dots<Avx2>::E2m1>>("dot scaled e2m1", "vfmadd231ps"),
    float_kernel<Avx2, Stepwise<Avx2, NibbleTableProduct<int4_values>>, true>("dot scaled int4", "vfmadd231ps"),
    float_kernel<Avx2, Stepwise<Avx2, NibbleTableProduct<uint4_values>>, true>("dot scaled uint4", "vfmadd231ps"),
    float_kernel<Avx2, Stepwise<Avx2, MixedProduct<Avx2, Bytes<Avx2, true>>>, true>("dot scaled int8", "vfmadd231ps"),
    FLOAT_PANEL_KERNELS(FloatTiles, "vfmadd231ps"),
    NARROW_BYTE_KERNELS(Avx2, "vpmaddubsw"),
    PANEL_KERNELS(Exact, Groups, "vpmaddubsw"),
    STREAM_KERNELS(Avx2, "vfmadd231ps", "vpmaddwd"),
    BIT_DOT_KERNELS(BitCounter, "vpshufb"),
};

}  // namespace

const KernelSet avx2_kernels = {"avx2", kernels, sizeof kernels / sizeof *kernels, &rows_of<Avx2>};

}  // namespace anygemm
