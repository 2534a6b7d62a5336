// From the caller's formats to numbers.
#include <algorithm>
#include <array>

#include "dispatch.h"
#include "matrix.h"

namespace anygemm {
namespace {

constexpr Index chunk = 512;

template <class Code, class T, class Decode>
void read_slots(const Byte* first, Index stride, Index count, T* __restrict values, const Decode& decode) {
    const auto value_at = [&](const Byte* address) {
        Code code;
        std::memcpy(&code, address, sizeof code);
        return static_cast<T>(decode(code));
    };
    if (stride == sizeof(Code)) {  // A constant stride vectorises.
        for (Index i = 0; i < count; ++i) values[i] = value_at(first + i * sizeof(Code));
    } else {
        for (Index i = 0; i < count; ++i) values[i] = value_at(first + i * stride);
    }
}

template <class Code, class T>
void read_slots(const Byte* first, Index stride, Index count, T* values) {
    constexpr bool same_bits = std::is_same_v<Code, T> || (sizeof(T) == 1 && sizeof(Code) == 1);
    if (same_bits && stride == sizeof(T) && count >= least_vector_row)
        return void(std::memcpy(values, first, count * sizeof(T)));
    read_slots<Code>(first, stride, count, values, [](Code code) { return code; });
}

// Codes of `Bits` bits from a contiguous stream, a whole number of bytes at a time. Spare high bits stay.
template <int Bits>
Index unpack_whole_bytes(const Byte* __restrict stream, Index count, Byte* __restrict codes) {
    constexpr int bytes = Bits / (Bits & -Bits), each = 8 * bytes / Bits;
    for (Index i = 0; i < count / each; ++i) {
        std::conditional_t<bytes <= 4, uint32_t, std::uint64_t> word = 0;
        for (int j = 0; j < bytes; ++j) word |= decltype(word)(stream[i * bytes + j]) << 8 * j;
        for (int j = 0; j < each; ++j) codes[i * each + j] = Byte(word >> j * Bits);
    }
    return count / each * each;
}

// One code a byte, in its lowest bits.
void unpack(const Matrix& matrix, Index row, Index column, Index count, Byte* __restrict codes) {
    const int bits = matrix.bits;
    const Index row_stride = matrix.row_stride, column_stride = matrix.column_stride;
    const auto shift_of = [&](Index bit) { return matrix.big_bit_order ? 7 - int(bit % 8) : int(bit % 8); };

    if (matrix.packing == Packing::along_columns) {
        const int shift = shift_of(row * bits);
        const Byte* const line = matrix.data + column * column_stride;
        const Byte* const low = line + matrix.stream_offset(row * bits / 8, row_stride);
        const Byte* const high = line + matrix.stream_offset(((row + 1) * bits - 1) / 8, row_stride);
        if (low == high)
            return read_slots<Byte>(low, column_stride, count, codes, [=](Byte code) { return code >> shift; });
        for (Index i = 0; i < count; ++i)
            codes[i] = Byte((low[i * column_stride] | high[i * column_stride] << 8) >> shift);
        return;
    }
    const Byte* const line = matrix.data + row * row_stride;
    Index i = 0;
    if (column_stride == matrix.slot_bytes && column * bits % 8 == 0 && !matrix.big_bit_order) {
        constexpr std::array whole = {unpack_whole_bytes<1>, unpack_whole_bytes<2>, unpack_whole_bytes<3>,
                                      unpack_whole_bytes<4>, unpack_whole_bytes<5>, unpack_whole_bytes<6>,
                                      unpack_whole_bytes<7>};
        i = whole[bits - 1](line + column * bits / 8, count, codes);
    }
    for (; i < count; ++i) {
        const Index bit = (column + i) * bits;
        const Byte low = line[matrix.stream_offset(bit / 8, column_stride)];
        const Byte high = line[matrix.stream_offset((bit + bits - 1) / 8, column_stride)];
        codes[i] = Byte((low | high << 8) >> shift_of(bit));
    }
}

template <class T>
void look_up(const Matrix& matrix, const Byte* codes, Index stride, Index count, T* values) {
    // An integer format under 8 bits is a mask and a sign away from its value, which vectorises. Signs (-1, 1) are not.
    if (matrix.bits < 8 && matrix.integers && matrix.integers[0] == 0) {
        const Byte mask = Byte((1 << matrix.bits) - 1), sign = matrix.integers[mask] < 0 ? (mask + 1) / 2 : 0;
        return read_slots<Byte>(codes, stride, count, values,
                                [=](Byte code) { return std::int8_t(((code & mask) ^ sign) - sign); });
    }
    if constexpr (std::is_integral_v<T>) {
        read_slots<Byte>(codes, stride, count, values, [table = matrix.integers](Byte code) { return table[code]; });
    } else {
        read_slots<Byte>(codes, stride, count, values, [table = matrix.floats](Byte code) { return table[code]; });
    }
}

Byte reversed(Byte byte) {
    byte = Byte(byte >> 4 | byte << 4);
    byte = Byte((byte >> 2 & 0x33) | (byte & 0x33) << 2);
    return Byte((byte >> 1 & 0x55) | (byte & 0x55) << 1);
}

}  // namespace

template <class T>
void read_row(const Matrix& matrix, Index row, Index column, Index count, T* values) {
    if (matrix.packing != Packing::none) {
        Byte codes[chunk];
        for (Index done = 0; done < count; done += chunk) {
            unpack(matrix, row, column + done, std::min(chunk, count - done), codes);
            look_up(matrix, codes, 1, std::min(chunk, count - done), values + done);
        }
        return;
    }
    const Index stride = matrix.column_stride;
    const Byte* const first = matrix.data + row * matrix.row_stride + column * stride;
    if constexpr (std::is_same_v<T, float>) {
        if (stride == 2 && count >= least_vector_row && matrix.coding == Coding::float16)
            return row_kernels().read_float16(first, count, values);
        if (stride == 2 && count >= least_vector_row && matrix.coding == Coding::bfloat16)
            return row_kernels().read_bfloat16(first, count, values);
    }
    switch (matrix.coding) {
        case Coding::table: return look_up(matrix, first, stride, count, values);
        case Coding::int8: return read_slots<std::int8_t>(first, stride, count, values);
        case Coding::uint8: return read_slots<Byte>(first, stride, count, values);
        default: break;
    }
    // A format is read only into a type of its own kind or a more general one.
    if constexpr (sizeof(T) >= 4) {
        switch (matrix.coding) {
            case Coding::int16: return read_slots<std::int16_t>(first, stride, count, values);
            case Coding::uint16: return read_slots<uint16_t>(first, stride, count, values);
            case Coding::int32: return read_slots<std::int32_t>(first, stride, count, values);
            case Coding::uint32: return read_slots<uint32_t>(first, stride, count, values);
            case Coding::int64: return read_slots<std::int64_t>(first, stride, count, values);
            case Coding::uint64: return read_slots<std::uint64_t>(first, stride, count, values);
            default: break;
        }
    }
    if constexpr (!std::is_integral_v<T>) {
        switch (matrix.coding) {
            case Coding::float16:
                return read_slots<uint16_t>(first, stride, count, values,
                                            [](uint16_t code) { return from_float16(code); });
            case Coding::bfloat16:
                return read_slots<uint16_t>(first, stride, count, values,
                                            [](uint32_t code) { return bit_cast<float>(code << 16); });
            case Coding::tf32:
            case Coding::float32: return read_slots<float>(first, stride, count, values);
            case Coding::float64: return read_slots<double>(first, stride, count, values);
            default: break;
        }
    }
    if constexpr (is_complex<T>) {
        if (matrix.coding == Coding::complex64)
            read_slots<std::complex<float>>(first, stride, count, values);
        else
            read_slots<std::complex<double>>(first, stride, count, values);
    }
}

template void read_row(const Matrix&, Index, Index, Index, Byte*);
template void read_row(const Matrix&, Index, Index, Index, std::int16_t*);
template void read_row(const Matrix&, Index, Index, Index, std::uint64_t*);
template void read_row(const Matrix&, Index, Index, Index, float*);
template void read_row(const Matrix&, Index, Index, Index, double*);
template void read_row(const Matrix&, Index, Index, Index, std::complex<float>*);
template void read_row(const Matrix&, Index, Index, Index, std::complex<double>*);

void read_row(const Matrix& matrix, Index row, Index column, Index count, Bfloat16* values) {
    if (matrix.coding == Coding::bfloat16) {
        return read_slots<Bfloat16>(matrix.data + row * matrix.row_stride + column * matrix.column_stride,
                                    matrix.column_stride, count, values);
    }
    float wide[chunk];
    for (Index done = 0; done < count; done += chunk) {
        read_row(matrix, row, column + done, std::min(chunk, count - done), wide);
        row_kernels().write_bfloat16(wide, std::min(chunk, count - done), reinterpret_cast<Byte*>(values + done));
    }
}

void read_bits(const Matrix& matrix, Index row, Index column, Index count, Byte* bytes) {
    const Index byte_count = divide_up(count, 8);
    if (matrix.packing == Packing::along_rows) {
        const Byte* const line = matrix.data + row * matrix.row_stride;
        if (matrix.column_stride == matrix.slot_bytes) {
            std::memcpy(bytes, line + column / 8, byte_count);
        } else {
            for (Index i = 0; i < byte_count; ++i)
                bytes[i] = line[matrix.stream_offset(column / 8 + i, matrix.column_stride)];
        }
        if (matrix.big_bit_order) std::transform(bytes, bytes + byte_count, bytes, reversed);
    } else {
        Byte codes[chunk] = {};
        for (Index done = 0; done < count; done += chunk) {
            const Index size = std::min(chunk, count - done);
            if (matrix.packing == Packing::along_columns)
                unpack(matrix, row, column + done, size, codes);
            else
                read_slots<Byte>(matrix.data + row * matrix.row_stride + (column + done) * matrix.column_stride,
                                 matrix.column_stride, size, codes);
            for (Index i = 0; i < size; i += 8) {
                std::uint64_t eight;
                std::memcpy(&eight, codes + i, 8);
                bytes[(done + i) / 8] =
                    Byte((eight & 0x0101010101010101) * 0x0102040810204080 >> 56);  // Gathers bit 0 of each.
            }
        }
    }
    if (count % 8) bytes[byte_count - 1] &= (1 << count % 8) - 1;
}

void read_eight_bit_rows(const Matrix& matrix, Index row, Index column, Index count, Byte* bytes, Index stride) {
    const Index step = matrix.column_stride;
    const Byte* from = matrix.data + matrix.stream_offset(row / 8, matrix.row_stride) + column * step;
    if (matrix.big_bit_order) bytes += 7 * stride, stride = -stride;
    for (; count > 0; count -= 8, from += 8 * step, ++bytes) {
        std::uint64_t square = 0;
        if (count >= 8) {
            for (int i = 0; i < 8; ++i) square |= std::uint64_t(from[i * step]) << 8 * i;
        } else {
            for (int i = 0; i < count; ++i) square |= std::uint64_t(from[i * step]) << 8 * i;
        }
        // Transposes 8 x 8 bits by exchanging the off-diagonal quarters of ever larger squares.
        const auto exchange = [&](int distance, std::uint64_t mask) {
            const std::uint64_t differences = (square ^ square >> distance) & mask;
            square ^= differences | differences << distance;
        };
        exchange(7, 0x00AA00AA00AA00AA), exchange(14, 0x0000CCCC0000CCCC), exchange(28, 0x00000000F0F0F0F0);
        for (int i = 0; i < 8; ++i) bytes[i * stride] = Byte(square >> 8 * i);
    }
}

}  // namespace anygemm
