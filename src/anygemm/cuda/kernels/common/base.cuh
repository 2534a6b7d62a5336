// Names that every kernel uses. NVRTC's wheel has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool CONDITION, class Yes, class No> struct Choice { using Type = No; };
template <class Yes, class No> struct Choice<true, Yes, No> { using Type = Yes; };
template <bool CONDITION, class Yes, class No> using Choose = typename Choice<CONDITION, Yes, No>::Type;

// One memory access of BYTES bytes.
template <int BYTES>
using Unit = Choose<BYTES == 1, u8, Choose<BYTES == 2, u16, Choose<BYTES == 4, u32, Choose<BYTES == 8, uint2, uint4>>>>;

template <class Real> struct Complex { Real re, im; };
template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;
template <class T> constexpr bool is_real_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_integer = !is_complex<T> && !is_real_float<T>;

template <class T> INLINE constexpr T ceil_div(T dividend, T divisor) { return (dividend + divisor - 1) / divisor; }
template <class T> INLINE constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T larger(T a, T b) { return a < b ? b : a; }
template <class T> INLINE constexpr T clamp(T x, T low, T high) { return smaller(larger(x, low), high); }

// The largest power of two that divides both.
INLINE constexpr int common_unit(int a, int b) { return (a | b) & -(a | b); }

INLINE int lane_index() { return threadIdx.x % 32; }

// Taken from lane 0, so that the compiler knows that it is the same across the warp. Every lane must make the call.
INLINE int plane_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The types of the generated constants.
enum class Family { BIT, SIGN, BOOL, SIGNED, UNSIGNED, FLOAT, BOOK, STEPS, COMPLEX };  // SIGN, STEPS: see `Meaning` in Python.
enum class Specials { IEEE, NAN_ONLY, NONE };
enum class Activation { NONE, RELU, GELU, SILU };
enum class Partition { MAIN_FLOW_ONLY, LOAD_ONLY_FIRST, LOAD_ONLY_LAST };
enum class Flow { MAIN_ONLY, LOAD_ONLY };
enum class Axis { M, N, K };
enum class Along { K, LINES, NEITHER };
enum class Decoding { INTEGERS, NIBBLES, SIGNS, FLOATS, MXFP4, NVFP4, TABLE, BYTES };

template <int BITS, Family FAMILY, int EXPONENT_BITS, int MANTISSA_BITS, Specials SPECIALS> struct Format {
  static constexpr int bits = BITS, exponent_bits = EXPONENT_BITS, mantissa_bits = MANTISSA_BITS;
  static constexpr int bytes = (BITS + 7) / 8, bias = (1 << EXPONENT_BITS >> 1) - 1;
  static constexpr Family family = FAMILY;
  static constexpr Specials specials = SPECIALS;
};

template <class T, T... NUMBERS> __device__ const T numbers[] = {NUMBERS...};

// A list that lies in global memory.
template <class T, T... NUMBERS> struct Numbers {
  static constexpr int count = sizeof...(NUMBERS);
  static INLINE T at(int i) { return numbers<T, NUMBERS...>[i]; }

  // For an index that the compiler knows, at least once the loops are unrolled.
  static INLINE constexpr T constant(int i) {
    constexpr T all[] = {NUMBERS...};
    return all[i];
  }
};

// A code book, or any float that has no arithmetic in `codec.cuh`. Its lists are those of `formats/grid.py`.
template <int BITS, class VALUES, class CODES, class LIMITS, u32 NAN_CODE>
struct Book : Format<BITS, Family::BOOK, 0, 0, Specials::NONE> {
  using Values = VALUES;  // By code, as the bits of float32.
  using Codes = CODES;    // In the order of their values.
  using Limits = LIMITS;  // The least key that rounds to each of those.
  static constexpr u32 nan_code = NAN_CODE;
};

using Absent = Format<0, Family::BIT, 0, 0, Specials::NONE>;
constexpr int WHOLE_AXIS = -1;

template <class SCALE, class ZERO, class GLOBAL, class INDEX, class OFFSET, int GROUP_AXIS, int BLOCK_ROWS, int BLOCK_COLUMNS>
struct Scaling {
  using Scale = SCALE;
  using Zero = ZERO;
  using Global = GLOBAL;
  using Index = INDEX;
  using Offset = OFFSET;
  static constexpr bool has_scale = SCALE::bits > 0, has_zero = ZERO::bits > 0, has_global = GLOBAL::bits > 0;
  static constexpr bool has_offset = OFFSET::bits > 0, any = has_scale || has_zero || has_global || has_offset;
  static constexpr int group_axis = GROUP_AXIS, block_rows = BLOCK_ROWS, block_columns = BLOCK_COLUMNS;
};
