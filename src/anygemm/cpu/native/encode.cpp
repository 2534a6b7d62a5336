// From numbers to the caller's formats: one rounding, to nearest with ties to even.
#include <algorithm>
#include <cmath>
#include <limits>

#include "dispatch.h"
#include "matrix.h"

namespace anygemm {
namespace {

// The neighbour whose last bit is set, after which a second, coarser rounding is still correct.
template <class T>
double to_odd_double(T value) {
    if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
        constexpr T spare = 1 << 11, exact = T(1) << 53;
        const bool too_long = value >= exact || (std::is_signed_v<T> && value <= -exact);
        return double(too_long && (value & (spare - 1)) ? (value & -spare) | spare : value);
    } else {
        return value;
    }
}

template <class T>
float to_odd_float(T value) {
    if constexpr (std::is_same_v<T, float>) {
        return value;
    } else {
        const double wide = to_odd_double(value);
        const float nearest = float(wide);
        return bit_cast<float>((bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(wide))) |
                               (nearest != wide));
    }
}

template <class T, class Encode>
void write_slots(Byte* first, Index stride, Index count, const T* __restrict values, const Encode& encode) {
    constexpr Index size = sizeof(encode(T{}));
    const auto put = [&](Byte* address, T value) {
        const auto code = encode(value);
        std::memcpy(address, &code, size);
    };
    if (stride == size) {  // A constant stride vectorises.
        for (Index i = 0; i < count; ++i) put(first + i * size, values[i]);
    } else {
        for (Index i = 0; i < count; ++i) put(first + i * stride, values[i]);
    }
}

template <class T, class Encode>
void write_codes(const Matrix& matrix, Index row, Index column, Index count, const T* values, const Encode& code_of) {
    Byte* const line = matrix.data + row * matrix.row_stride;
    const Index stride = matrix.column_stride;
    if (matrix.packing == Packing::none) return write_slots(line + column * stride, stride, count, values, code_of);

    const Matrix layout = matrix;  // A copy, which the stores cannot alias.
    const int bits = layout.bits;
    for (Index first = 0; first < count; first += 8) {
        const int size = int(std::min<Index>(8, count - first));
        std::uint64_t word = 0;
        for (int i = 0; i < size; ++i)
            word |= std::uint64_t(code_of(values[first + i])) << (layout.big_bit_order ? 7 - i : i * bits);
        for (int byte = 0; 8 * byte < size * bits; ++byte) {
            line[layout.stream_offset((column + first) / 8 * bits + byte, stride)] = Byte(word >> 8 * byte);
        }
    }
}

template <class T>
void write_by_table(const Matrix& matrix, Index row, Index column, Index count, const T* values) {
    const auto look_up = [table = matrix.codes](T value) {
        // Folding the low half into the last bit keeps enough to round correctly.
        const uint32_t bits = bit_cast<uint32_t>(to_odd_float(value));
        return table[(((bits & 0xFFFF) + 0xFFFF) | bits) >> 16];
    };
    const auto search = [table = matrix.codes, limits = matrix.limits, half = 1 << (matrix.bits - 1)](T value) {
        const auto bits = bit_cast<std::int64_t>(to_odd_double(value));
        const std::int64_t key = bits ^ (bits >> 63 & std::numeric_limits<std::int64_t>::max());
        int entry = 0;
        for (int step = half; step > 0; step /= 2) entry += step * (key >= limits[entry + step - 1]);
        return table[value != value ? 256 : entry];
    };
    if (matrix.limits)
        write_codes(matrix, row, column, count, values, search);
    else
        write_codes(matrix, row, column, count, values, look_up);
}

}  // namespace

template <class T>
void write_row(const Matrix& matrix, Index row, Index column, Index count, const T* values) {
    const auto write = [&](const auto& encode) {
        write_slots(matrix.data + row * matrix.row_stride + column * matrix.column_stride, matrix.column_stride, count,
                    values, encode);
    };
    if constexpr (std::is_same_v<T, float>) {
        if (matrix.packing == Packing::none && matrix.column_stride == matrix.slot_bytes && count >= least_vector_row) {
            Byte* const first = matrix.data + row * matrix.row_stride + column * matrix.column_stride;
            if (matrix.coding == Coding::float16) return row_kernels().write_float16(values, count, first);
            if (matrix.coding == Coding::bfloat16) return row_kernels().write_bfloat16(values, count, first);
            if (matrix.coding == Coding::float32) return void(std::memcpy(first, values, count * sizeof(T)));
        }
    }
    if (matrix.coding == Coding::complex64)
        return write([](T value) { return static_cast<std::complex<float>>(value); });
    if (matrix.coding == Coding::complex128)
        return write([](T value) { return static_cast<std::complex<double>>(value); });
    if constexpr (!is_complex<T>) {
        switch (matrix.coding) {
            case Coding::int8: return write([](T value) { return saturate<std::int8_t>(value); });
            case Coding::uint8: return write([](T value) { return saturate<Byte>(value); });
            case Coding::int16: return write([](T value) { return saturate<std::int16_t>(value); });
            case Coding::uint16: return write([](T value) { return saturate<uint16_t>(value); });
            case Coding::int32: return write([](T value) { return saturate<std::int32_t>(value); });
            case Coding::uint32: return write([](T value) { return saturate<uint32_t>(value); });
            case Coding::int64: return write([](T value) { return saturate<std::int64_t>(value); });
            case Coding::uint64: return write([](T value) { return saturate<std::uint64_t>(value); });
            case Coding::float16: return write([](T value) { return to_float16(to_odd_float(value)); });
            case Coding::bfloat16:
                return write([](T value) { return uint16_t(round_mantissa<16>(to_odd_float(value))); });
            case Coding::tf32: return write([](T value) { return round_mantissa<13>(to_odd_float(value)) << 13; });
            case Coding::float32: return write([](T value) { return float(value); });
            case Coding::float64: return write([](T value) { return double(value); });
            default: return write_by_table(matrix, row, column, count, values);
        }
    }
}

template void write_row(const Matrix&, Index, Index, Index, const std::int32_t*);
template void write_row(const Matrix&, Index, Index, Index, const std::int64_t*);
template void write_row(const Matrix&, Index, Index, Index, const std::uint64_t*);
template void write_row(const Matrix&, Index, Index, Index, const float*);
template void write_row(const Matrix&, Index, Index, Index, const double*);
template void write_row(const Matrix&, Index, Index, Index, const std::complex<float>*);
template void write_row(const Matrix&, Index, Index, Index, const std::complex<double>*);

}  // namespace anygemm
