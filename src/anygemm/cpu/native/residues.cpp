// Whole numbers are held in doubles, in digits of 32 bits, since every vector unit can multiply those exactly.
#include "residues.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "matrix.h"

namespace anygemm {
namespace {

using std::int32_t, std::int64_t, std::uint32_t, std::uint64_t;

constexpr Index chunk = Rebuilder::longest_stretch;
constexpr int fine_bits = 15;  // The largest element of a line is measured to this many.
constexpr double digit_unit = 0x1p32;

#ifdef __x86_64__
template <class Work>
__attribute__((flatten, target("avx2,fma"))) void with_avx2(const Work& work) {
    work();
}
#endif

// The same arithmetic either way, so the same bits.
template <class Work>
void vectorised([[maybe_unused]] bool uses_avx2, const Work& work) {
#ifdef __x86_64__
    if (uses_avx2) return with_avx2(work);
#endif
    work();
}

template <class T>
using RealOf = decltype(std::abs(T{}));
template <class T>
constexpr int parts_of = 1 + is_complex<T>;

// For numbers under 2^51. Ties go to even.
double nearest(double x) { return (x + 0x1.8p52) - 0x1.8p52; }
double residue(double x, double modulus, double inverse) { return x - nearest(x * inverse) * modulus; }
int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// The numbers of a chunk: `low + 2^32 * high`.
struct Digits {
    double low[chunk], high[chunk];
};

template <int parts, bool has_high>
void write_residues(const Splitter& splitter, const Digits (&numbers)[parts], Index count, Byte* plane, Index stride) {
    for (const auto& [whole_modulus, whole_root, byte] : splitter.planes) {
        const double modulus = whole_modulus, inverse = 1 / modulus, root = whole_root;
        const double carry = double((int64_t(1) << 32) % whole_modulus);
        int32_t residues[chunk];
        for (Index i = 0; i < count; ++i) {
            const auto reduced = [&](const Digits& x) { return has_high ? x.low[i] + carry * x.high[i] : x.low[i]; };
            const double sum =
                parts == 1 ? reduced(numbers[0]) : reduced(numbers[0]) + root * reduced(numbers[parts - 1]);
            residues[i] = int32_t(residue(sum, modulus, inverse));
        }
        std::copy_n(residues, count, plane);
        plane += stride;
    }
}

template <class Real, int parts>
LineFacts split_floats(const Splitter& splitter, const Real* line, Index k, Byte* planes, Index stride,
                       Byte* magnitudes) {
    using Limits = std::numeric_limits<Real>;
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

    // The largest exponent.
    int32_t field = 1;
    for (Index i = 0; i < parts * k; ++i)
        field = std::max(field, int32_t(bit_cast<Bits>(line[i]) << 1 >> Limits::digits));
    if (field == 2 * Limits::max_exponent - 1) {
        return {std::numeric_limits<float>::quiet_NaN(), 0, 0};  // Nothing will depend on its planes.
    }
    const int to_fine = fine_bits + Limits::max_exponent - 2 - field;  // It may be more than one factor can hold.
    const Real first_factor = std::ldexp(Real(1), to_fine / 2),
               second_factor = std::ldexp(Real(1), to_fine - to_fine / 2);
    const auto fine = [&](Real x) { return x * first_factor * second_factor; };

    // Two norms, from above.
    uint64_t total = 0, squares = 0;
    for (Index i = 0; i < parts * k; ++i) {
        const uint32_t size = int32_t(std::abs(fine(line[i]))) + (line[i] != 0);
        total += size, squares += size * size;
    }
    const int to_whole = (splitter.squares_bits - bit_length(squares)) / 2;
    const int to_magnitude = 4 + bit_length(k) - bit_length(total);
    const double whole_factor = std::ldexp(1.0, to_whole);
    const Real magnitude_factor = std::ldexp(Real(1), to_magnitude);

    // The planes.
    int64_t is_rounded = 0;
    for (Index first = 0; first < k; first += chunk) {
        const Index count = std::min(chunk, k - first);
        const Real* const values = line + parts * first;
        Digits numbers[parts];
        for (int part = 0; part < parts; ++part) {
            for (Index i = 0; i < count; ++i) {
                const double x = values[parts * i + part], scaled = fine(values[parts * i + part]) * whole_factor;
                const double high = sizeof(Real) == 4 ? 0 : nearest(scaled / digit_unit),
                             rest = scaled - high * digit_unit;
                numbers[part].high[i] = high, numbers[part].low[i] = nearest(rest);
                is_rounded |= int64_t(nearest(rest) != rest) | (int64_t(scaled == 0) & int64_t(x != 0));
            }
        }
        for (Index four = 0; 4 * four < count; ++four) {
            const Index i = 4 * four + four % 4;
            const Real size =
                i < count ? std::max(std::abs(values[parts * i]), std::abs(values[parts * i + parts - 1])) : 0;
            magnitudes[first / 4 + four] = Byte(std::min(fine(size) * magnitude_factor, Real(127)));
        }
        write_residues<parts, sizeof(Real) == 8>(splitter, numbers, count, planes + first, stride);
    }
    const auto slack = std::uint16_t(is_rounded * (127 + to_magnitude - to_whole) << 7);
    return {std::ldexp(float(total), to_magnitude), slack, std::int16_t(to_fine + to_whole)};
}

// ---- Rebuilding

// One part's sums, in `length` signed digits that have room for their carries.
template <int length>
struct WholeSums {
    double digits[length][chunk] = {};

    WholeSums(const Rebuilder& rebuilder, const Stretch& stretch, int part) {
        const Index count = stretch.count, planes = rebuilder.moduli.size();
        double fractions[chunk] = {}, sums[chunk];
        for (Index plane = 0, row = part * planes; plane < planes; ++plane, ++row) {
            const Byte* const start = stretch.sums + plane * stretch.plane_stride;
            if (rebuilder.has_long_sums)
                std::copy_n(reinterpret_cast<const int64_t*>(start), count, sums);
            else
                std::copy_n(reinterpret_cast<const int32_t*>(start), count, sums);
            const double modulus = rebuilder.moduli[plane], inverse = 1 / modulus;
            const double fraction = rebuilder.fractions[row] / double(1 << rebuilder.fraction_bits);
            for (Index i = 0; i < count; ++i)
                sums[i] = residue(sums[i], modulus, inverse), fractions[i] += sums[i] * fraction;
            add(sums, count, &rebuilder.weights[row * length]);
        }
        for (Index i = 0; i < count; ++i) fractions[i] = -nearest(fractions[i]);
        add(fractions, count, rebuilder.period.data());
    }

    void add(const double* factors, Index count, const int* number) {
        for (int digit = 0; digit < length; ++digit) {
            const double weight = number[digit];
            for (Index i = 0; i < count; ++i) digits[digit][i] += factors[i] * weight;
        }
    }

    auto at(Index i) const {
        std::conditional_t<length == 2, uint64_t, __uint128_t> whole = 0;
        for (int digit = length - 1; digit >= 0; --digit) whole = (whole << 32) + int64_t(digits[digit][i]);
        return whole;
    }
};

// Rounded once, unless it then becomes subnormal.
float scaled_down(uint64_t whole, int shift) {
    return float(double(float(int64_t(whole))) * bit_cast<double>(uint64_t(1023 - shift) << 52));
}

double scaled_down(__uint128_t whole, int shift) {
    const double rounded = double(__int128_t(whole));
    return std::abs(shift) < 1000 ? rounded * bit_cast<double>(uint64_t(1023 - shift) << 52)
                                  : std::ldexp(rounded, -shift);
}

template <class Real>
Real multiply_add(Real a, Real b, Real sum) {
    return std::fma(a, b, sum);
}

template <class Real>
std::complex<Real> multiply_add(std::complex<Real> a, std::complex<Real> b, std::complex<Real> sum) {
    return {std::fma(-a.imag(), b.imag(), std::fma(a.real(), b.real(), sum.real())),
            std::fma(a.imag(), b.real(), std::fma(a.real(), b.imag(), sum.imag()))};
}

// Processors differ in a NaN's sign and payload, and a GPU's padding of K decides the sign of a zero.
float normalised(float x) { return x == x ? x + 0.0f : bit_cast<float>(~uint32_t(0) >> 1); }
double normalised(double x) { return x == x ? x + 0.0 : bit_cast<double>(~uint64_t(0) >> 1); }

template <class Real>
std::complex<Real> normalised(std::complex<Real> x) {
    return {normalised(x.real()), normalised(x.imag())};
}

// Each sum is one chain, so several are taken side by side.
template <class T>
void sum_in_order(const Stretch& stretch, const Index* columns, Index count, T* totals) {
    constexpr int together = 8 / parts_of<T>;
    const T* const a = reinterpret_cast<const T*>(stretch.a);
    for (Index first = 0; first < count; first += together) {
        const auto column = [&](int j) { return columns[std::min(first + j, count - 1)]; };
        const T* b[together];
        T sums[together] = {};
        for (int j = 0; j < together; ++j) b[j] = reinterpret_cast<const T*>(stretch.b + column(j) * stretch.b_stride);
        for (Index k = 0; k < stretch.k; ++k) {
            for (int j = 0; j < together; ++j) sums[j] = multiply_add(a[k], b[j][k], sums[j]);
        }
        for (int j = 0; j < together; ++j) totals[column(j)] = normalised(sums[j]);
    }
}

template <class T>
void rebuild_floats(const Rebuilder& rebuilder, const Stretch& stretch, T* totals) {
    using Real = RealOf<T>;
    const LineFacts row = *stretch.row;
    for (int part = 0; part < parts_of<T>; ++part) {
        const WholeSums<sizeof(Real) / 2> sums(rebuilder, stretch, part);
        for (Index i = 0; i < stretch.count; ++i) {
            reinterpret_cast<Real*>(totals + i)[part] = scaled_down(sums.at(i), row.shift + stretch.columns[i].shift);
        }
    }
    Index failures[chunk], count = 0;
    for (Index i = 0; i < stretch.count; ++i) {
        const LineFacts column = stretch.columns[i];
        const auto value = [](uint32_t bfloat) { return bit_cast<float>(bfloat << 16); };
        const float error = value(row.slack) * column.size + value(column.slack) * row.size;
        if (!(error <= value(stretch.sizes[i]) * rebuilder.tolerance)) failures[count++] = i;
    }
    sum_in_order(stretch, failures, count, totals);
}

void rebuild_integers(const Rebuilder& rebuilder, const Stretch& stretch, uint64_t* totals) {
    if (!rebuilder.moduli.empty()) {
        const WholeSums<2> sums(rebuilder, stretch, 0);
        for (Index i = 0; i < stretch.count; ++i) totals[i] = sums.at(i);
        return;
    }
    std::fill_n(totals, stretch.count, 0);
    for (std::size_t plane = 0; 2 * plane < rebuilder.weights.size(); ++plane) {
        const uint64_t weight = (uint64_t(rebuilder.weights[2 * plane + 1]) << 32) + rebuilder.weights[2 * plane];
        const auto add = [&](const auto* sums) {
            for (Index i = 0; i < stretch.count; ++i) totals[i] += uint64_t(sums[i]) * weight;
        };
        const Byte* const start = stretch.sums + plane * stretch.plane_stride;
        if (rebuilder.has_long_sums)
            add(reinterpret_cast<const int64_t*>(start));
        else
            add(reinterpret_cast<const int32_t*>(start));
    }
}

}  // namespace

template <class T>
LineFacts Splitter::split(const T* line, Index k, Byte* first_plane, Index stride, Byte* magnitudes) const {
    LineFacts found;
    const auto* const parts = reinterpret_cast<const RealOf<T>*>(line);
    vectorised(uses_avx2,
               [&] { found = split_floats<RealOf<T>, parts_of<T>>(*this, parts, k, first_plane, stride, magnitudes); });
    return found;
}

void Splitter::split_integers(const uint64_t* line, Index k, Byte* first_plane, Index stride) const {
    vectorised(uses_avx2, [&] {
        if (planes.back()[0] == 256) {
            for (const auto& plane : planes) {
                const int byte = plane[2];
                for (Index i = 0; i < k; ++i) first_plane[byte * stride + i] = Byte(line[i] >> 8 * byte);
            }
            return;
        }
        for (Index first = 0; first < k; first += chunk) {
            const Index count = std::min(chunk, k - first);
            Digits numbers[1];
            for (Index i = 0; i < count; ++i) {
                const uint32_t high = uint32_t(line[first + i] >> 32);
                numbers[0].low[i] = uint32_t(line[first + i]);
                numbers[0].high[i] = is_signed ? double(int32_t(high)) : double(high);
            }
            write_residues<1, true>(*this, numbers, count, first_plane + first, stride);
        }
    });
}

template <class T>
void Rebuilder::rebuild(const Stretch& stretch, T* totals) const {
    vectorised(uses_avx2, [&] {
        if constexpr (std::is_same_v<T, uint64_t>)
            rebuild_integers(*this, stretch, totals);
        else
            rebuild_floats(*this, stretch, totals);
    });
}

template LineFacts Splitter::split(const float*, Index, Byte*, Index, Byte*) const;
template LineFacts Splitter::split(const double*, Index, Byte*, Index, Byte*) const;
template LineFacts Splitter::split(const std::complex<float>*, Index, Byte*, Index, Byte*) const;
template LineFacts Splitter::split(const std::complex<double>*, Index, Byte*, Index, Byte*) const;
template void Rebuilder::rebuild(const Stretch&, uint64_t*) const;
template void Rebuilder::rebuild(const Stretch&, float*) const;
template void Rebuilder::rebuild(const Stretch&, double*) const;
template void Rebuilder::rebuild(const Stretch&, std::complex<float>*) const;
template void Rebuilder::rebuild(const Stretch&, std::complex<double>*) const;

}  // namespace anygemm
