// From a format's bits to a number and back. `encode` is the contract's conversion: one rounding, ties to even.
#pragma once
#include "common/base.cuh"

// An element's bits, in the low end.
template <class F> using Code = Choose<F::bits <= 32, u32, Choose<F::bits == 64, u64, ulonglong2>>;

template <class To, class From> INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

INLINE constexpr float power_of_two(int exponent) {
  float power = 1;
  for (int i = 0; i < exponent; ++i) power *= 2;
  for (int i = 0; i > exponent; --i) power /= 2;
  return power;
}

// ---- Arithmetic

// These intrinsics are never fused into a multiply-add.
INLINE float times(float a, float b) { return __fmul_rn(a, b); }
INLINE float plus(float a, float b) { return __fadd_rn(a, b); }
INLINE double times(double a, double b) { return __dmul_rn(a, b); }
INLINE double plus(double a, double b) { return __dadd_rn(a, b); }
INLINE int plus(int a, int b) { return a + b; }
INLINE u64 plus(u64 a, u64 b) { return a + b; }
INLINE i64 plus(i64 a, i64 b) { return u64(a) + u64(b); }

template <class Real> INLINE Complex<Real> times(Complex<Real> a, Complex<Real> b) {
  return {plus(times(a.re, b.re), -times(a.im, b.im)), plus(times(a.re, b.im), times(a.im, b.re))};
}

template <class Real> INLINE Complex<Real> plus(Complex<Real> a, Complex<Real> b) {
  return {plus(a.re, b.re), plus(a.im, b.im)};
}

INLINE float multiply_add(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }
INLINE double multiply_add(double a, double b, double sum) { return __fma_rn(a, b, sum); }

template <class A, class B, class T> requires is_integer<T> INLINE T multiply_add(A a, B b, T sum) {
  return u64(i64(a)) * u64(i64(b)) + u64(sum);
}

template <class Real> INLINE Complex<Real> multiply_add(Complex<Real> a, Complex<Real> b, Complex<Real> sum) {
  return {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
}

// ---- Decoding

INLINE float decode_half(u32 code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(code)));
  return value;
}

// Two at once, from Ada on.
INLINE u32 e4m3_to_halves(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

template <class F> INLINE float decode_float(u32 code) {
  constexpr u32 SIGN = 1u << (F::bits - 1), QUIET_NAN = 0x7FC00000;
  if constexpr (F::mantissa_bits == 0) {
    return __uint_as_float(code == 255 ? QUIET_NAN : code == 0 ? 1 << 22 : code << 23);
  } else if constexpr (F::exponent_bits == 8) {
    return __uint_as_float(code << (32 - F::bits));
  } else if constexpr (F::exponent_bits == 5) {
    return decode_half(code << (16 - F::bits));
  } else {
    // Put the fields where float32 has them; one multiplication then corrects the bias, for subnormals too.
    const u32 magnitude = code & (SIGN - 1), sign = (code & SIGN) << (32 - F::bits);
    if (F::specials == Specials::NAN_ONLY && magnitude == SIGN - 1) return __uint_as_float(QUIET_NAN);
    return __uint_as_float(sign | magnitude << (23 - F::mantissa_bits)) * power_of_two(127 - F::bias);
  }
}

// A narrow float as a whole number of its smallest steps.
template <class F> INLINE int decode_steps(u32 code) {
  constexpr int SIGN = 1 << (F::bits - 1), ONE = 1 << F::mantissa_bits;
  const int magnitude = code & (SIGN - 1), shift = larger(magnitude / ONE - 1, 0);
  const int steps = (magnitude - shift * ONE) << shift;
  return code & SIGN ? -steps : steps;
}

template <class F> INLINE auto decode(Code<F> code) {
  if constexpr (F::family == Family::COMPLEX) return bit_cast<Complex<Choose<F::bits == 64, float, double>>>(code);
  else if constexpr (F::family == Family::FLOAT && F::bits == 64) return bit_cast<double>(code);
  else if constexpr (F::family == Family::FLOAT) return decode_float<F>(code);
  else if constexpr (F::family == Family::BOOK) return __uint_as_float(F::Values::at(code));
  else if constexpr (F::family == Family::STEPS) return decode_steps<F>(code);
  else if constexpr (F::family == Family::SIGN) return 2 * int(code) - 1;
  else if constexpr (F::family == Family::BOOL) return int(code != 0);
  else if constexpr (F::family == Family::SIGNED && F::bits == 64) return i64(code);
  else if constexpr (F::family == Family::SIGNED) return int(code << (32 - F::bits)) >> (32 - F::bits);
  else if constexpr (F::bits < 32) return int(code);
  else return code;
}

template <class F> using Value = decltype(decode<F>(Code<F>{}));

// ---- Encoding

// Rounds to odd, which a second rounding to a narrower float cannot tell from the exact value.
template <class T> INLINE float to_odd_float(T x) {
  if constexpr (is_same<T, float>) return x;
  float truncated;
  if constexpr (is_same<T, double>) truncated = __double2float_rz(x);
  else if constexpr (is_same<T, i64>) truncated = __ll2float_rz(x);
  else if constexpr (is_same<T, u64>) truncated = __ull2float_rz(x);
  else if constexpr (is_same<T, u32>) truncated = __uint2float_rz(x);
  else truncated = __int2float_rz(x);
  return __uint_as_float(__float_as_uint(truncated) | (T(truncated) != x));
}

template <int DROPPED> INLINE u32 shift_to_nearest_even(u32 bits) {
  return (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

// Whether one instruction encodes two floats.
template <class F> constexpr bool has_pair_instruction =
    F::family == Family::FLOAT && (F::bits == 16 || (F::bits == 8 && F::mantissa_bits > 0 && __CUDA_ARCH__ >= 890));

template <class F> INLINE u32 encode_float_pair(float low, float high) {
  if constexpr (F::bits == 16) {
    u32 pair;
    if constexpr (F::exponent_bits == 8) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    static_assert(F::exponent_bits == 4 || F::exponent_bits == 5);
    u16 pair;
    if constexpr (F::exponent_bits == 4) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
}

template <class F> INLINE u32 encode_narrow_float(float x) {
  const u32 bits = __float_as_uint(x);
  if constexpr (has_pair_instruction<F>) {
    return encode_float_pair<F>(x, 0);
  } else if constexpr (F::bits == 32) {
    return x != x ? bits | 1 << 22 : shift_to_nearest_even<13>(bits) << 13;
  } else if constexpr (F::mantissa_bits == 0) {
    // 2^-127 is subnormal in float32, so the first midpoint is not where the carry puts it.
    return x != x ? 255 : x < 1.5f * power_of_two(-127) ? 0 : smaller((bits + (1 << 22)) >> 23, 254u);
  } else {
    constexpr u32 SIGN = 1u << (F::bits - 1);
    constexpr u32 RESERVED = F::specials == Specials::IEEE ? 1 << F::mantissa_bits : F::specials == Specials::NAN_ONLY;
    const u32 subnormal = __float2uint_rn(fabsf(x) * power_of_two(F::bias - 1 + F::mantissa_bits));
    const u32 normal = shift_to_nearest_even<23 - F::mantissa_bits>((bits & 0x7FFFFFFF) - ((127 - F::bias) << 23));
    const u32 magnitude = fabsf(x) < power_of_two(1 - F::bias) ? subnormal : smaller(normal, SIGN - 1 - RESERVED);
    return x != x ? (F::bits == 8 ? 0x7F : 0) : magnitude | (bits >> 31) * SIGN;
  }
}

template <class F, class T> INLINE Code<F> encode_integer(T x) {
  constexpr bool SIGNED = F::family == Family::SIGNED;
  constexpr u64 MASK = ~0ull >> (64 - F::bits), LARGEST = MASK >> SIGNED;
  if constexpr (is_real_float<T>) {
    // These conversions saturate, but only some of them take NaN to 0.
    const T whole = x != x ? 0 : x;
    if constexpr (is_same<T, float> && F::bits - SIGNED < 32) return encode_integer<F>(__float2int_rn(x));
    else if constexpr (SIGNED) return encode_integer<F>(__double2ll_rn(whole));
    else return encode_integer<F>(__double2ull_rn(whole));
  } else {
    constexpr bool FROM_SIGNED = T(-1) < T(1);
    constexpr u64 FROM_LARGEST = ~0ull >> (64 - 8 * sizeof(T) + FROM_SIGNED);
    if constexpr (LARGEST < FROM_LARGEST) x = smaller(x, T(LARGEST));
    if constexpr (FROM_SIGNED && (!SIGNED || LARGEST < FROM_LARGEST)) x = larger(x, T(SIGNED ? ~LARGEST : 0));
    return Code<F>(x) & Code<F>(MASK);
  }
}

// The place of the nearest value among a book's values in order.
template <class F> INLINE int nearest_entry(double x) {
  constexpr int COUNT = F::Limits::count;
  const i64 bits = __double_as_longlong(x), key = bits ^ (bits >> 63 & (~0ull >> 1));
  int entry = 0;
  UNROLL for (int step = 1 << F::bits >> 1; step > 0; step /= 2)
    if (entry + step < COUNT && F::Limits::at(entry + step) <= key) entry += step;
  return entry;
}

template <class T> INLINE double to_odd_double(T x) {
  if constexpr (sizeof(T) < 8 || is_same<T, double>) {
    return x;
  } else {
    const double truncated = is_same<T, i64> ? __ll2double_rz(x) : __ull2double_rz(x);
    return __longlong_as_double(__double_as_longlong(truncated) | (T(truncated) != x));
  }
}

template <class F> __device__ __noinline__ u32 encode_by_search(double x) {
  return x != x ? F::nan_code : F::Codes::at(nearest_entry<F>(x));
}

template <class To, class From> INLINE To convert(From x) {
  if constexpr (!is_complex<To>) return To(x);
  else if constexpr (is_complex<From>) return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  else return {decltype(To::re)(x), 0};
}

template <class F, class T> INLINE Code<F> encode(T x) {
  if constexpr (F::family == Family::BIT) return x > 0;
  else if constexpr (F::family == Family::BOOL) return x != 0;
  else if constexpr (F::family == Family::SIGNED || F::family == Family::UNSIGNED) return encode_integer<F>(x);
  else if constexpr (F::family == Family::BOOK) return encode_by_search<F>(to_odd_double(x));
  else if constexpr (F::mantissa_bits >= 23) return bit_cast<Code<F>>(convert<Value<F>>(x));
  else return encode_narrow_float<F>(to_odd_float(x));
}

// ---- Runs of elements, as a bit stream in registers

template <class F, int COUNT> struct alignas(16) Run {
  static constexpr int bytes = COUNT * F::bits / 8;
  u32 words[(bytes + 3) / 4];

  INLINE Code<F> get(int i) const {
    const int word = i * F::bits / 32, shift = i * F::bits % 32;
    if constexpr (F::bits >= 32) {
      Code<F> code;
      memcpy(&code, &words[word], sizeof code);
      return code;
    } else {
      const u32 spill = shift + F::bits > 32 ? words[word + 1] << (32 - shift) : 0;
      return (words[word] >> shift | spill) & ((1u << F::bits) - 1);
    }
  }

  // The run must start as zeros. A narrow `code` may hold elements i and i + 1.
  INLINE void put(int i, Code<F> code) {
    const int word = i * F::bits / 32, shift = i * F::bits % 32;
    if constexpr (F::bits >= 32) {
      memcpy(&words[word], &code, sizeof code);
    } else {
      words[word] |= code << shift;
      if (shift + F::bits > 32) words[word + 1] |= code >> (32 - shift);
    }
  }

  template <class T> INLINE void encode_pair(int i, T first, T second) {
    if constexpr (has_pair_instruction<F>) {
      put(i, encode_float_pair<F>(to_odd_float(first), to_odd_float(second)));
    } else {
      put(i, encode<F>(first));
      put(i + 1, encode<F>(second));
    }
  }

  template <int BYTES> INLINE Unit<BYTES> unit(int offset) const {
    Unit<BYTES> unit;
    if constexpr (BYTES < 4) unit = words[offset / 4] >> 8 * (offset % 4);
    else memcpy(&unit, &words[offset / 4], BYTES);
    return unit;
  }

  // Accesses are UNIT bytes wide and stop at `valid_bytes`; the rest reads as zeros.
  template <int UNIT> static INLINE Run load(const char* source, i64 valid_bytes = bytes) {
    Run run = {};
    UNROLL for (int offset = 0; offset < bytes; offset += UNIT) {
      if (offset >= valid_bytes) continue;
      const auto unit = *reinterpret_cast<const Unit<UNIT>*>(source + offset);
      if constexpr (UNIT < 4) run.words[offset / 4] |= u32(unit) << 8 * (offset % 4);
      else memcpy(&run.words[offset / 4], &unit, UNIT);
    }
    return run;
  }

  template <int UNIT> INLINE void store(char* destination) const {
    UNROLL for (int offset = 0; offset < bytes; offset += UNIT)
      *reinterpret_cast<Unit<UNIT>*>(destination + offset) = unit<UNIT>(offset);
  }
};

// COUNT elements from `first` on, in another format.
template <class To, int COUNT, class From, int ALL> INLINE Run<To, COUNT> transcode(const Run<From, ALL>& from, int first = 0) {
  Run<To, COUNT> to = {};
  UNROLL for (int i = 0; i < COUNT; i += 2) {
    const auto x = decode<From>(from.get(first + i)), y = decode<From>(from.get(first + i + 1));
    // A narrow integer is exact in float32, which spares it the rounding to odd.
    if constexpr (To::family == Family::FLOAT && From::bits <= 16) to.encode_pair(i, float(x), float(y));
    else to.encode_pair(i, x, y);
  }
  return to;
}
