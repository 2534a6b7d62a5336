// A matrix in the caller's memory, in any format and with any strides, and how to read and write its rows.
#pragma once

#include <complex>
#include <cstring>

#include "kernel.h"
#include "kernels/scalars.h"

namespace anygemm {

// `table` is every other format of up to 8 bits: Python supplies its codes and values.
enum class Coding {
    table,
    int8,
    uint8,
    int16,
    uint16,
    int32,
    uint32,
    int64,
    uint64,
    float16,
    bfloat16,
    tf32,
    float32,
    float64,
    complex64,
    complex128,
};

enum class Packing { none, along_rows, along_columns };

struct Matrix {
    Byte* data = nullptr;
    Index row_stride = 0, column_stride = 0;  // Bytes between slots.
    Coding coding = Coding::uint8;
    int bits = 8;
    int slot_bytes = 1;
    Packing packing = Packing::none;  // `along_rows`: each row is a bit stream.
    bool big_bit_order = false;
    const float* floats = nullptr;          // The value of each of the 256 bytes, whose spare bits are ignored,
    const std::int8_t* integers = nullptr;  // and the same for an integer format.
    const Byte* codes = nullptr;            // The code of each float32, by its high half. With `limits`, that of
    const std::int64_t* limits = nullptr;   // each of 256 entries and then NaN's: see `Grid` in Python.

    Matrix at(Byte* address) const {
        Matrix moved = *this;
        moved.data = address;
        return moved;
    }

    Matrix transposed() const {
        Matrix turned = *this;
        std::swap(turned.row_stride, turned.column_stride);
        if (packing != Packing::none)
            turned.packing = packing == Packing::along_rows ? Packing::along_columns : Packing::along_rows;
        return turned;
    }

    // The offset of a byte of a bit stream whose slots are `stride` apart.
    Index stream_offset(Index byte, Index stride) const {
        return slot_bytes == 1 ? byte * stride : byte / slot_bytes * stride + byte % slot_bytes;
    }
};

constexpr Index least_vector_row = 16;  // A shorter row does not repay a call.

// Converts `count` elements of a row to T: a byte (modulo 256), int16, uint64 (modulo 2^64), a float or a complex.
template <class T>
void read_row(const Matrix& matrix, Index row, Index column, Index count, T* values);

// The same for the bits of a bfloat16, from a format whose values it holds.
enum class Bfloat16 : std::uint16_t {};
void read_row(const Matrix& matrix, Index row, Index column, Index count, Bfloat16* values);

// Copies `count` bits of a row, from a column that is a multiple of 8, lowest first. Spare bits become zero.
void read_bits(const Matrix& matrix, Index row, Index column, Index count, Byte* bytes);

// The same for eight rows, from a multiple of 8, of a matrix packed along its columns. They land `stride` bytes apart.
void read_eight_bit_rows(const Matrix& matrix, Index row, Index column, Index count, Byte* bytes, Index stride);

// The contract's one conversion. In a packed row, `column` is a multiple of 8.
template <class T>
void write_row(const Matrix& matrix, Index row, Index column, Index count, const T* values);

template <class T>
constexpr bool is_complex = std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

constexpr Index size_of(Number number) {
    switch (number) {
        case Number::bits:
        case Number::nibbles:
        case Number::byte: return 1;
        case Number::int16:
        case Number::bfloat16: return 2;
        case Number::int32:
        case Number::float32: return 4;
        case Number::complex128: return 16;
        default: return 8;
    }
}

// How many elements of K one number holds.
constexpr Index elements_in(Number number) { return number == Number::bits ? 8 : number == Number::nibbles ? 4 : 1; }

// Calls `visit` with a value of the C++ type that an operand's numbers have.
template <class Visitor>
void with_operand_type(Number number, const Visitor& visit) {
    switch (number) {
        case Number::int16: return visit(std::int16_t{});
        case Number::bfloat16: return visit(Bfloat16{});
        case Number::uint64: return visit(std::uint64_t{});
        case Number::float32: return visit(float{});
        case Number::float64: return visit(double{});
        case Number::complex64: return visit(std::complex<float>{});
        case Number::complex128: return visit(std::complex<double>{});
        default: return visit(Byte{});
    }
}

}  // namespace anygemm
