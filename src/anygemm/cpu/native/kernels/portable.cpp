// Kernels for any processor. They also serve the products that the other instruction sets leave out.
#include "bits.h"
#include "scalars.h"

namespace anygemm {
namespace {

template <class T>
struct Complex {
    T real, imaginary;
    Complex operator+(Complex other) const { return {real + other.real, imaginary + other.imaginary}; }
    Complex operator*(Complex other) const {
        return {real * other.real - imaginary * other.imaginary, real * other.imaginary + imaginary * other.real};
    }
};

// Each line holds `Group` numbers together, so that compilers see a dot product, which they vectorise well.
template <class Input, class Sum, int Size, int Group>
void multiply_scalars(const Block& block) {
    const Input *a = reinterpret_cast<const Input*>(block.a), *b = reinterpret_cast<const Input*>(block.b);
    Sum* const tile = static_cast<Sum*>(block.sums);
    Sum sums[Size][Size];
    for (int i = 0; i < Size; ++i) {
        for (int j = 0; j < Size; ++j) sums[i][j] = block.accumulate ? tile[i * block.sums_stride + j] : Sum{};
    }
    for (Index k = 0; k < block.depth; k += Group, a += Size * Group, b += Size * Group) {
        for (int i = 0; i < Size; ++i) {
            for (int j = 0; j < Size; ++j) {
                Sum sum = sums[i][j];
#pragma GCC unroll 8
                for (int g = 0; g < Group; ++g) sum = sum + a[i * Group + g] * b[j * Group + g];
                sums[i][j] = sum;
            }
        }
    }
    for (int i = 0; i < Size; ++i) std::memcpy(tile + i * block.sums_stride, sums[i], sizeof sums[i]);
}

template <class Input, class Sum, int Size, int Group = 1>
constexpr Kernel scalar_kernel(const char* name, Number number) {
    return {name, "multiply, add", multiply_scalars<Input, Sum, Size, Group>, number, Size, Size, Group, Group, Group};
}

template <class Op>
struct CountBits : Lanes<std::uint32_t, 16, 4> {
    static Vector add(Vector sum, Vector a, Vector b) {
        Vector x = Op::of(a, b);
        x -= x >> 1 & 0x55555555;
        x = (x & 0x33333333) + (x >> 2 & 0x33333333);
        x = (x + (x >> 4)) & 0x0F0F0F0F;
        x += x >> 8;
        return sum + ((x + (x >> 16)) & 0xFF);
    }
};

// Independent partial sums let floats vectorise without leave to reorder them; integers need only one.
template <class Input, class Weight, class Sum, int Partials>
void plain_dot(const Block& block) {
    for (Index j = 0; j < block.columns; ++j) {
        const Byte* const b = block.b + j * block.b_stride;
        for (Index i = 0; i < block.rows; ++i) {
            const Input* const a = reinterpret_cast<const Input*>(block.a + i * block.a_stride);
            const auto term = [&](Index k) -> Sum { return a[k] * Input(load<Weight>(b + k * sizeof(Weight))); };
            Sum partials[Partials] = {};
            Index k = 0;
            for (; k + Partials <= block.depth; k += Partials) {
                for (int lane = 0; lane < Partials; ++lane) partials[lane] = partials[lane] + term(k + lane);
            }
            Sum& out = static_cast<Sum*>(block.sums)[i * block.sums_stride + j];
            Sum sum = block.accumulate ? out : Sum{};
            for (; k < block.depth; ++k) sum = sum + term(k);
            for (const Sum& partial : partials) sum = sum + partial;
            out = sum;
        }
    }
}

template <class Input, class Weight, class Sum>
void plain_axpy(const Block& block) {
    const Index columns = block.columns;
    for (Index k = 0; k < block.depth; ++k) {
        const Byte* const b = block.b + k * block.b_stride;
        for (Index i = 0; i < block.rows; ++i) {
            const Input a = reinterpret_cast<const Input*>(block.a + i * block.a_stride)[k];
            Sum* const sums = static_cast<Sum*>(block.sums) + i * block.sums_stride;
            if (k == 0 && !block.accumulate) std::memset(sums, 0, columns * sizeof(Sum));
            for (Index j = 0; j < columns; ++j) sums[j] = sums[j] + a * Input(load<Weight>(b + j * sizeof(Weight)));
        }
    }
}

template <class T>
void plain_small(const Block& block) {
    for (Index i = 0; i < block.rows; ++i) {
        for (Index j = 0; j < block.columns; ++j) {
            const Byte *const a = block.a + i * block.a_stride, *const b = block.b + j * sizeof(T);
            T sum{};
            for (Index k = 0; k < block.depth; ++k)
                sum = sum + load<T>(a + k * sizeof(T)) * load<T>(b + k * block.b_stride);
            store(static_cast<Byte*>(block.sums) + (i * block.sums_stride + j) * sizeof(T), sum);
        }
    }
}

template <class T>
constexpr Kernel plain_small_kernel(const char* name, Number number) {
    return {name, "multiply, add", plain_small<T>, number, 1, 1, 1, 1, 1};
}

#define PLAIN_PAIR(name, number, Input, Weight, Sum, partials)                                    \
    stream_kernel("dot " name, "multiply, add", plain_dot<Input, Weight, Sum, partials>, number), \
        stream_kernel("axpy " name, "multiply, add", plain_axpy<Input, Weight, Sum>, number)

using std::int16_t, std::int32_t, std::int8_t, std::uint64_t;

struct BitCounter {
    using Vector = std::uint64_t;
    static Vector count(Vector bits) { return __builtin_popcountll(bits); }
};

constexpr Kernel kernels[] = {
    tile_kernel<CountBits<Xor>, 4, 2>("tile xor", "shift, mask, add", Number::bits),
    tile_kernel<CountBits<And>, 4, 2>("tile and", "shift, mask, add", Number::bits),
    scalar_kernel<int16_t, int32_t, 4, 64>("tile int8", Number::int16),
    scalar_kernel<uint64_t, uint64_t, 2>("tile int64", Number::uint64),
    tile_kernel<MultiplyThenAdd<float, 16>, 4, 2>("tile float32", "multiply, add", Number::float32),
    tile_kernel<MultiplyThenAdd<double, 16>, 4, 2>("tile float64", "multiply, add", Number::float64),
    scalar_kernel<Complex<float>, Complex<float>, 4>("tile complex64", Number::complex64),
    scalar_kernel<Complex<double>, Complex<double>, 2>("tile complex128", Number::complex128),
    plain_small_kernel<uint64_t>("small int64", Number::uint64),
    plain_small_kernel<float>("small float32", Number::float32),
    plain_small_kernel<double>("small float64", Number::float64),
    plain_small_kernel<Complex<float>>("small complex64", Number::complex64),
    plain_small_kernel<Complex<double>>("small complex128", Number::complex128),
    BIT_DOT_KERNELS(BitCounter, "popcount"),
    PLAIN_PAIR("int8 int8", Number::int16, int16_t, int8_t, int32_t, 1),
    PLAIN_PAIR("int8 uint8", Number::int16, int16_t, Byte, int32_t, 1),
    PLAIN_PAIR("int64 int64", Number::uint64, uint64_t, uint64_t, uint64_t, 1),
    PLAIN_PAIR("float32 float32", Number::float32, float, float, float, 16),
    PLAIN_PAIR("float64 float64", Number::float64, double, double, double, 8),
    PLAIN_PAIR("complex64 complex64", Number::complex64, Complex<float>, Complex<float>, Complex<float>, 4),
    PLAIN_PAIR("complex128 complex128", Number::complex128, Complex<double>, Complex<double>, Complex<double>, 2),
};

constexpr RowKernels rows = {
    [](const Byte* codes, Index count, float* values) {
        for (Index i = 0; i < count; ++i) store(values + i, from_float16(load<uint16_t>(codes + 2 * i)));
    },
    [](const Byte* codes, Index count, float* values) {
        for (Index i = 0; i < count; ++i) store(values + i, uint32_t(load<uint16_t>(codes + 2 * i)) << 16);
    },
    [](const float* values, Index count, Byte* codes) {
        for (Index i = 0; i < count; ++i) store(codes + 2 * i, to_float16(values[i]));
    },
    [](const float* values, Index count, Byte* codes) {
        for (Index i = 0; i < count; ++i) store(codes + 2 * i, uint16_t(round_mantissa<16>(values[i])));
    },
    [](const float* values, Index count, float divisor, Byte* codes) {
        for (Index i = 0; i < count; ++i) codes[i] = Byte(saturate<int8_t>(values[i] / divisor));
    },
    [](const float* values, Index count) {
        int32_t largest = 0;
        for (Index i = 0; i < count; ++i) largest = std::max(largest, load<int32_t>(values + i) & INT32_MAX);
        return bit_cast<float>(largest);
    },
};

}  // namespace

const KernelSet portable_kernels = {"portable", kernels, sizeof kernels / sizeof *kernels, &rows};

}  // namespace anygemm
