// Each step is rounded by itself: the build turns contraction into fused multiply-adds off.
#include "epilogue.h"

#include <algorithm>

#include "activations.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace anygemm {
namespace {

constexpr Index chunk = 256;

template <class Real>
Real narrow(std::complex<double> value) {
    if constexpr (is_complex<Real>)
        return Real(value);
    else
        return Real(value.real());
}

// std::complex's own product is a library call that treats infinities unlike NumPy and the GPU.
template <class Real>
Real times(Real x, Real y) {
    if constexpr (is_complex<Real>)
        return {x.real() * y.real() - x.imag() * y.imag(), x.real() * y.imag() + x.imag() * y.real()};
    else
        return x * y;
}

template <class Real>
void activate(Activation activation, Real* values, Index count) {
    if (activation == Activation::relu) {
        for (Index i = 0; i < count; ++i) values[i] = values[i] < 0 ? 0 : values[i];
    } else if (activation == Activation::gelu) {
        for (Index i = 0; i < count; ++i) values[i] = gelu(values[i]);
    } else if (activation == Activation::silu) {
        for (Index i = 0; i < count; ++i) values[i] = silu(values[i]);
    }
}

template <class T>
void deliver(const Epilogue& epilogue, Index row, Index column, Index count, const T* values) {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, float>) {
        if (epilogue.search) return epilogue.search->offer(row, column, count, values);
    }
    write_row(epilogue.out, row, column, count, values);
}

template <class Real, class Sum>
void apply_steps(const Epilogue& epilogue, const Sums& sums) {
    const Real alpha = narrow<Real>(epilogue.alpha), beta = narrow<Real>(epilogue.beta);
    Real values[chunk], c[chunk], bias[chunk];
    for (Index done = 0; done < sums.columns; done += chunk) {
        const Index count = std::min(chunk, sums.columns - done), column = sums.column + done;
        for (Index i = 0; i < sums.rows; ++i) {
            const Sum* const line = static_cast<const Sum*>(sums.values) + i * sums.stride + done;
            for (Index j = 0; j < count; ++j) values[j] = Real(line[j]);
            if constexpr (!is_complex<Real>) {
                for (const auto& scales : epilogue.scales) {
                    if (scales) scales->apply(sums.row + i, column, count, values);
                }
            }
            if (epilogue.has_alpha) {
                for (Index j = 0; j < count; ++j) values[j] = times(values[j], alpha);
            }
            if (epilogue.c && !epilogue.c_is_factor && epilogue.beta != 0.0) {
                read_row(*epilogue.c, sums.row + i, column, count, c);
                for (Index j = 0; j < count; ++j) values[j] += times(beta, c[j]);
            }
            if (epilogue.bias) {
                if (i == 0 || epilogue.bias->row_stride) read_row(*epilogue.bias, sums.row + i, column, count, bias);
                for (Index j = 0; j < count; ++j) values[j] += bias[j];
            }
            if constexpr (!is_complex<Real>) activate(epilogue.activation, values, count);
            if (epilogue.c_is_factor) {
                read_row(*epilogue.c, sums.row + i, column, count, c);
                for (Index j = 0; j < count; ++j) values[j] = times(values[j], c[j]);
            }
            deliver(epilogue, sums.row + i, column, count, values);
        }
    }
}

// Whole cache lines are written without being read first.
void copy_past_cache(Byte* to, const Byte* from, Index bytes) {
    Index done = 0;
#if defined(__SSE2__)
    done = std::min<Index>(-reinterpret_cast<std::uintptr_t>(to) % 64, bytes);
    std::memcpy(to, from, done);
    for (const Index end = done + (bytes - done) / 64 * 64; done < end; done += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    }
#endif
    std::memcpy(to + done, from + done, bytes - done);
}

template <class Real, class Sum>
void apply_as(const Epilogue& epilogue, const Sums& sums, Coding own_coding) {
    const bool scaled = epilogue.scales[0] || epilogue.scales[1];
    if (scaled || epilogue.has_alpha || epilogue.c || epilogue.bias || epilogue.activation != Activation::none) {
        return apply_steps<Real, Sum>(epilogue, sums);
    }
    const Matrix& out = epilogue.out;
    const bool bypass = epilogue.bypass_cache && out.coding == own_coding && out.column_stride == sizeof(Sum);
    for (Index i = 0; i < sums.rows; ++i) {
        const Sum* const line = static_cast<const Sum*>(sums.values) + i * sums.stride;
        if (bypass) {
            Byte* const to = out.data + (sums.row + i) * out.row_stride + sums.column * out.column_stride;
            copy_past_cache(to, reinterpret_cast<const Byte*>(line), sums.columns * sizeof(Sum));
        } else {
            deliver(epilogue, sums.row + i, sums.column, sums.columns, line);
        }
    }
#if defined(__SSE2__)
    if (bypass) _mm_sfence();
#endif
}

template <class Word>
void mirror(const Epilogue& epilogue, const Sums& sums) {
    const Word* const values = static_cast<const Word*>(sums.values);
    for (Index i = 0; i < sums.rows; ++i) {
        const Index skipped = std::max<Index>(sums.row + i - sums.column, 0);
        epilogue.apply({values + i * sums.stride + skipped, sums.number, 0, sums.row + i, 1, sums.column + skipped,
                        sums.columns - skipped});
    }
    constexpr Index together = 16;
    Word turned[together][chunk];
    for (Index top = 0; top < sums.rows; top += chunk) {
        for (Index left = 0; left < sums.columns; left += together) {
            const Index rows = std::min(chunk, sums.rows - top), columns = std::min(together, sums.columns - left);
            for (Index i = 0; i < rows; ++i) {
                for (Index j = 0; j < columns; ++j) turned[j][i] = values[(top + i) * sums.stride + left + j];
            }
            for (Index j = 0; j < columns; ++j) {
                const Index row = sums.column + left + j, column = sums.row + top;
                if (row > column)
                    epilogue.apply({turned[j], sums.number, 0, row, 1, column, std::min(rows, row - column)});
            }
        }
    }
}

}  // namespace

void Epilogue::apply_mirrored(const Sums& sums) const {
    size_of(sums.number) == 4 ? mirror<std::uint32_t>(*this, sums) : mirror<std::uint64_t>(*this, sums);
}

void Epilogue::apply(const Sums& sums) const {
    using std::complex;
    switch (sums.number) {
        case Number::int32: return apply_as<float, std::int32_t>(*this, sums, Coding::int32);
        case Number::int64: return apply_as<float, std::int64_t>(*this, sums, Coding::int64);
        case Number::uint64: return apply_as<float, std::uint64_t>(*this, sums, Coding::uint64);
        case Number::float32: return apply_as<float, float>(*this, sums, Coding::float32);
        case Number::float64: return apply_as<double, double>(*this, sums, Coding::float64);
        case Number::complex64: return apply_as<complex<float>, complex<float>>(*this, sums, Coding::complex64);
        default: return apply_as<complex<double>, complex<double>>(*this, sums, Coding::complex128);
    }
}

}  // namespace anygemm
