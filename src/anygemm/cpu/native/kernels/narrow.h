// Kernels for a few rows, of floats or of bytes, against any format of up to 8 bits, with or without groups.
#pragma once

#include <initializer_list>

#include "decoders.h"

namespace anygemm {
namespace {

// `affine` has zero points, offsets or scales in a. `exact` has bytes in a, and no scales at all.
enum class Terms { exact, scaled, affine };

// Follows a line a step at a time, and knows the group of each lane.
template <class Isa, class Decoder>
class GroupCursor {
public:
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;

    GroupCursor(Index group, Index depth)
        : group_(group),
          last_((depth - 1) / group),
          leap_(last_ ? ((Index(step) << fraction_bits) + group - 1) / group : 0),
          is_even_(group % step == 0 || step % group == 0),
          inverse_(1.0f / float(group)) {
        find_lanes(0);
    }

    // Each lane's entry of an array that has one for each group.
    INLINED Floats spread(const float* entries) const {
        if constexpr (Decoder::span == step)
            return splat<Floats>(entries[first()]);
        else
            return Floats(Isa::permute(load<Integers>(entries + first()), lanes_));
    }

    // To the step that starts at element `k`, which is the next one.
    INLINED void advance(Index k) {
        place_ += leap_;
        if (__builtin_expect(!is_even_, 0)) find_lanes(k - first() * group_);
    }

    // Lanes past the end of a line must not meet another line's NaN.
    INLINED void stop_at_last() {
        const auto last = splat<Integers>(std::int32_t(last_ - first()));
        lanes_ = lanes_ < last ? lanes_ : last;
    }

private:
    static constexpr int step = Decoder::step, fraction_bits = 40;

    Index first() const { return place_ >> fraction_bits; }

    INLINED void find_lanes(Index passed) {
        constexpr auto middles = from_lanes<Floats>([](int lane) { return (lane + 0.5f) * Decoder::span; });
        lanes_ = __builtin_convertvector((middles + float(passed)) * inverse_, Integers);
    }

    Index group_, last_;
    Index leap_, place_ = 0;  // Counted in groups, in fixed point, which spares the loop a division.
    bool is_even_;
    float inverse_;
    Integers lanes_;
};

// Products: `add` takes one step of `Columns` lines of b. `at` has where each of those lines' groups begin.

template <class Isa, class Codec>
struct FloatRows : Codec {
    using Codec::Codec;
    using Floats = typename Isa::Floats;
    static constexpr int input_bytes = sizeof(float);

    template <Terms Kind, int Rows, int Columns, class Cursor>
    INLINED void add(Floats (&sums)[Rows][Columns], const Block& block, const Byte* const (&a)[Rows],
                     const Index (&)[Rows], const typename Codec::Codes (&codes)[Columns], const Cursor& groups,
                     const Index (&at)[Columns]) const {
        constexpr bool affine = Kind == Terms::affine;
        const auto input = [&](int i, int plane) { return load<Floats>(a[i] + plane * sizeof(Floats)); };
        // With registers enough, four rows share each vector of a between their columns.
        constexpr int together = Rows > 2 && Vectors<Isa>::lanes == 16 ? Columns : 1;
        UNROLLED for (int first = 0; first < Columns; first += together) {
            Floats scales[together], zeros[together], partial = {};
            UNROLLED for (int j = 0; j < together; ++j) {
                scales[j] = groups.spread(block.scales + at[first + j]);
                zeros[j] = affine && block.zeros ? groups.spread(block.zeros + at[first + j]) : Floats{};
            }
            const Byte* lines[Rows];
            UNROLLED for (int i = 0; i < Rows; ++i) {
                lines[i] = a[i];
                // Where a's vectors cannot all stay in registers, they are read again, and not spilled.
                if (together == 1 && Rows * Codec::planes > Vectors<Isa>::lanes) asm volatile("" : "+r"(lines[i]));
            }
            // One row scales each lane's sum, which is the least work. More rows share the cost of scaling the weights.
            UNROLLED for (int plane = 0; plane < Codec::planes; ++plane) {
                Floats weights[together];
                UNROLLED for (int j = 0; j < together; ++j) {
                    weights[j] = this->value(codes[first + j], plane);
                    if (affine) weights[j] -= zeros[j];
                    if (Rows > 1) weights[j] *= scales[j];
                }
                UNROLLED for (int i = 0; i < Rows; ++i) {
                    Floats own = load<Floats>(lines[i] + plane * sizeof(Floats));
                    if (Rows == 1) partial = plane ? Isa::fma(partial, own, weights[0]) : own * weights[0];
                    UNROLLED for (int j = 0; Rows > 1 && j < together; ++j) sums[i][first + j] =
                        Isa::fma(sums[i][first + j], own, weights[j]);
                }
            }
            if (Rows == 1) sums[0][first] = Isa::fma(sums[0][first], partial, scales[0]);
        }
        if (!affine || !block.offsets) return;
        UNROLLED for (int i = 0; i < Rows; ++i) {
            Floats total = input(i, 0);
            for (int plane = 1; plane < Codec::planes; ++plane) total += input(i, plane);
            UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] =
                Isa::fma(sums[i][j], total, groups.spread(block.offsets + at[j]));
        }
    }
};

// A lane's sum is under 2^24, so it is still exact as a float, and stays so when a whole zero point leaves it.
template <class Isa, int Bits>
struct ByteRows : LaneCodes<Isa, Bits> {
    using Base = LaneCodes<Isa, Bits>;
    using Floats = typename Isa::Floats;
    using Integers = typename Isa::Integers;
    static constexpr int input_bytes = 1, planes = Base::byte_planes;
    static constexpr void (*arrange)(Byte*, Index) = transpose_each<Byte, 4 * Base::lanes, planes>;

    explicit ByteRows(const Block& block) : sign(block.sign) {}

    template <Terms Kind, class Sum, int Rows, int Columns, class Cursor>
    INLINED void add(Sum (&sums)[Rows][Columns], const Block& block, const Byte* const (&a)[Rows],
                     const Index (&a_at)[Rows], const typename Base::Codes (&codes)[Columns], const Cursor& groups,
                     const Index (&at)[Columns]) const {
        UNROLLED for (int i = 0; i < Rows; ++i) {
            const auto dot = [&](Integers sum, const auto& weights) __attribute__((always_inline)) {
                UNROLLED for (int plane = 0; plane < planes; ++plane) sum =
                    Isa::template add_bytes<Bits>(sum, weights(plane), load<Integers>(a[i] + plane * sizeof(Integers)));
                return sum;
            };
            const auto times = [&](std::uint32_t bytes) __attribute__((always_inline)) {
                return dot(Integers{}, [=](int) { return splat<Integers>(std::int32_t(bytes)); });
            };
            const Integers start = Kind == Terms::exact ? Integers{} : -times(sign * 0x01010101);
            const Floats total = __builtin_convertvector(times(0x01010101), Floats);
            UNROLLED for (int j = 0; j < Columns; ++j) {
                const auto weights = [&](int plane) { return Base::bytes(codes[j], plane, sign); };
                if constexpr (Kind == Terms::exact) {
                    sums[i][j] += Sum(dot(start, weights));
                } else {
                    Floats sum = __builtin_convertvector(dot(start, weights), Floats);
                    Floats scale = groups.spread(block.scales + at[j]);
                    if constexpr (Kind == Terms::affine) {
                        const Floats own =
                            block.a_scales ? groups.spread(block.a_scales + a_at[i]) : splat<Floats>(1.0f);
                        if (block.zeros) sum = Isa::fma(sum, -total, groups.spread(block.zeros + at[j]));
                        if (block.offsets)
                            sums[i][j] = Isa::fma(sums[i][j], total * own, groups.spread(block.offsets + at[j]));
                        scale *= own;
                    }
                    sums[i][j] = Isa::fma(sums[i][j], sum, scale);
                }
            }
        }
    }

    std::uint32_t sign;
};

// The totals of four vectors, which together take little longer than one alone.
template <class Isa, class Vector>
INLINED auto totals_of(const Vector* vectors) {
    using Four = typename Lanes<std::decay_t<decltype(vectors[0][0])>, 16>::Vector;
    const auto fold = [](Vector a, Vector b) {
        const auto zipped = Isa::zip(typename Isa::Integers(a), typename Isa::Integers(b));
        return Vector(zipped.low) + Vector(zipped.high);
    };
    const Vector folded = fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3]));
    Four total = load<Four>(&folded);
    UNROLLED for (unsigned at = 16; at < sizeof folded; at += 16) total +=
        load<Four>(reinterpret_cast<const Byte*>(&folded) + at);
    return total;
}

// Takes the columns from `column` to `end`, each together with those that lie multiples of `gap` further on.
template <class Isa, class Product, Terms Kind, int Rows>
__attribute__((noinline)) void narrow_rows(const Block& given, const Product& original, Index row, Index column,
                                           Index end, Index gap) {
    using Sum = std::conditional_t<Kind == Terms::exact, std::uint32_t, float>;
    using Vector = typename Lanes<Sum, sizeof(typename Isa::Floats)>::Vector;
    constexpr int Columns = Rows <= 2 ? 4 : 2, step = Product::step, step_bytes = Product::step_bytes;
    constexpr int prefetch_bytes = 1024;
    alignas(64) Byte room[Columns][64];  // For a decoder that copies the end of a line.
    const Block block = given;           // Copies, which no store can alias.
    const Product product = original;
    const GroupCursor<Isa, Product> start(Kind == Terms::exact ? step : block.group, block.depth);

    for (; column < end; ++column) {
        Vector sums[Rows][Columns] = {};
        const Byte *a[Rows], *lines[Columns];
        Index a_at[Rows], at[Columns];
        UNROLLED for (int i = 0; i < Rows; ++i) {
            const Index line = smaller(row + i, block.rows - 1);
            a[i] = block.a + line * block.a_stride, a_at[i] = line * block.a_groups_stride;
        }
        UNROLLED for (int j = 0; j < Columns; ++j) {
            const Index line = column + j * gap;
            lines[j] = block.b + line * block.b_stride, at[j] = line * block.scales_stride;
        }
        auto groups = start;
        for (Index byte = 0, left = block.depth; left > 0;
             byte += step_bytes, left -= step, groups.advance(block.depth - left)) {
            // The hardware's prefetcher stops at the end of each page.
            UNROLLED for (int j = 0; j < Columns; ++j) __builtin_prefetch(lines[j] + byte + prefetch_bytes);
            typename Product::Codes codes[Columns];
            if (__builtin_expect(left >= Product::reach, 1)) {
                UNROLLED for (int j = 0; j < Columns; ++j) codes[j] = Product::read(lines[j] + byte);
            } else {
                UNROLLED for (int j = 0; j < Columns; ++j) codes[j] =
                    Product::read_first(lines[j] + byte, int(smaller(left, step)), room[j]);
                groups.stop_at_last();
            }
            product.template add<Kind>(sums, block, a, a_at, codes, groups, at);
            UNROLLED for (int i = 0; i < Rows; ++i) a[i] += step * Product::input_bytes;
        }
        UNROLLED for (int first = 0; first < Rows * Columns; first += 4) {
            Vector four[4];
            UNROLLED for (int each = 0; each < 4; ++each) four[each] = sums[(first + each) / Columns][each % Columns];
            const auto totals = totals_of<Isa>(four);
            UNROLLED for (int each = 0; each < 4; ++each) {
                const Index i = row + (first + each) / Columns, j = column + each % Columns * gap;
                if ((Rows > 1 && i >= block.rows) || (gap == 0 && each % Columns)) continue;
                Sum& out = static_cast<Sum*>(block.sums)[i * block.sums_stride + j];
                out = block.accumulate ? out + totals[each] : totals[each];
            }
        }
    }
}

template <class Isa, class Product, Terms Kind, bool SharesRows = true>
void multiply_narrow(const Block& block) {
    const Product product(block);
    // Each quarter of the columns is one long run of memory. Later rows find a few lines of each in the cache.
    const Index quarter = block.columns / 4, cached = block.rows == 1 ? quarter : 4;
    for (Index column = 0; column < quarter; column += cached) {
        const Index end = smaller(column + cached, quarter);
        Index row = 0;
        if constexpr (SharesRows) {
            for (; row + 2 < block.rows; row += 4) {
                for (const Index half : {Index(0), 2 * quarter})
                    narrow_rows<Isa, Product, Kind, 4>(block, product, row, half + column, half + end, quarter);
            }
            for (; row + 1 < block.rows; row += 2)
                narrow_rows<Isa, Product, Kind, 2>(block, product, row, column, end, quarter);
        }
        for (; row < block.rows; ++row) narrow_rows<Isa, Product, Kind, 1>(block, product, row, column, end, quarter);
    }
    for (Index row = 0; row < block.rows && block.columns % 4; ++row)
        narrow_rows<Isa, Product, Kind, 1>(block, product, row, 4 * quarter, block.columns, 0);
}

template <class Isa, class Product, bool SharesAffineRows>
void multiply_groups(const Block& block) {
    if (is_affine(block)) return multiply_narrow<Isa, Product, Terms::affine, SharesAffineRows>(block);
    multiply_narrow<Isa, Product, Terms::scaled>(block);
}

template <class Product>
constexpr Kernel narrow_kernel(const char* name, const char* instruction, void (*multiply)(const Block&),
                               Number number) {
    return {name, instruction, multiply, number, 1, 1, 1, Product::span, Product::step, false, Product::arrange};
}

// Only integers often have zero points, so only they spend code on several rows with them.
template <class Isa, class Decoder, bool IsInteger = false>
constexpr Kernel float_kernel(const char* name, const char* instruction) {
    using Product = FloatRows<Isa, Decoder>;
    return narrow_kernel<Product>(name, instruction, multiply_groups<Isa, Product, IsInteger>, Number::float32);
}

template <class Isa, class Product, bool Exact>
constexpr Kernel byte_kernel(const char* name, const char* instruction) {
    if constexpr (Exact)
        return narrow_kernel<Product>(name, instruction, multiply_narrow<Isa, Product, Terms::exact>, Number::byte);
    else
        return narrow_kernel<Product>(name, instruction, multiply_groups<Isa, Product, true>, Number::byte);
}

// clang-format off
#define FLOAT_KERNELS_OF(bits, Isa, fma) \
    float_kernel<Isa, IntegerDecoder<Isa, bits>, true>("dot scaled whole" #bits, fma), \
    float_kernel<Isa, Table<Isa, bits>, looks_up_integers<Isa, bits>>("dot scaled table" #bits, fma)

#define NARROW_FLOAT_KERNELS(Isa, fma) \
    FOR_EACH_WIDTH(FLOAT_KERNELS_OF, Isa, fma), \
    float_kernel<Isa, Table<Isa, 6, true>>("dot scaled mirrored6", fma), \
    float_kernel<Isa, Table<Isa, 7, true>>("dot scaled mirrored7", fma), \
    float_kernel<Isa, Table<Isa, 8, true>>("dot scaled mirrored8", fma), \
    float_kernel<Isa, Stepwise<Isa, E4m3Product<Isa>>>("dot scaled e4m3", fma), \
    float_kernel<Isa, Stepwise<Isa, FloatProduct<Isa, Floating<Isa, 8, Isa::e5m2>>>>("dot scaled e5m2", fma)

#define BYTE_KERNELS_OF(bits, Isa, instruction) \
    byte_kernel<Isa, ByteRows<Isa, bits>, true>("dot int8 whole" #bits, instruction), \
    byte_kernel<Isa, ByteRows<Isa, bits>, false>("dot groups whole" #bits, instruction)

#define NARROW_BYTE_KERNELS(Isa, instruction) FOR_EACH_WIDTH(BYTE_KERNELS_OF, Isa, instruction)
// clang-format on

}  // namespace
}  // namespace anygemm
