// Decodes 4-bit and 8-bit weights in registers, two at a time, to the 16-bit format M that a tensor core takes.
// Conversion instructions are too slow for this, so a code's bits are placed in a float's and corrected by arithmetic.
#pragma once
#include "scales.cuh"

template <class M> constexpr bool is_bfloat = M::exponent_bits == 8;

INLINE constexpr u32 both_halves(u32 bits) { return bits * 0x10001; }
template <class M> INLINE constexpr u32 powers_of_two(int exponent) { return both_halves((M::bias + exponent) << M::mantissa_bits); }

// The bits of zero, or of a normal number that M holds exactly.
template <class M> INLINE consteval u32 constant_bits(double x) {
  if (x <= 0) return x == 0 ? 0 : 0x8000 | constant_bits<M>(-x);
  int exponent = M::bias;
  for (; x >= 2; x /= 2) ++exponent;
  for (; x < 1; x *= 2) --exponent;
  return (exponent << M::mantissa_bits) + u32((x - 1) * (1 << M::mantissa_bits));
}

template <class M> INLINE consteval u32 constant_pair(double low, double high) {
  return constant_bits<M>(low) | constant_bits<M>(high) << 16;
}

template <class M> INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_bfloat<M>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

constexpr u32 SIGN_BITS = 0x80008000;
template <class M> INLINE u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs<M>(a, b, SIGN_BITS); }
template <class M> INLINE u32 subtract_pairs(u32 a, u32 b) { return multiply_add_pairs<M>(b, powers_of_two<M>(0) | SIGN_BITS, a); }

// (x & mask) ^ flip. The compiler would spend two instructions on two constants.
INLINE u32 mask_and_flip(u32 x, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(x), "r"(mask), "r"(flip));
  return result;
}

template <class F, class M>
constexpr bool is_fp4_to_bfloat = F::family == Family::FLOAT && F::bits == 4 && F::exponent_bits == 2 && is_bfloat<M>;

// Two e2m1 codes as bfloat16 values that are 2^126 times too small. One multiplication copies each code to the
// place of the exponent and to that of the sign.
INLINE u32 place_fp4(u32 x, int shift) {
  const int up = shift % 8;
  return (x >> (shift - up) & 0x000F000F << up) * ((1 << 6 | 1 << 12) >> up) & 0x81C081C0;
}

// An MXFP4 scale of at most 2, as nearly all are, can also correct the bias of those: one multiplication, not two.
template <class F, class S, class M>
constexpr bool is_mxfp4_to_bfloat = is_fp4_to_bfloat<F, M> && S::Scale::family == Family::FLOAT && S::Scale::mantissa_bits == 0;
constexpr u32 LARGEST_FOLDED_CODE = 128;
INLINE u32 folded_scales(u32 code) { return (code + 126) * both_halves(1 << 7); }

// The codes lie `shift` bits up in each half of `x`; its other bits may be anything.
template <class F, class M> INLINE u32 decode_pair(u32 x, int shift = 0) {
  if constexpr (is_fp4_to_bfloat<F, M>) return multiply_pairs<M>(place_fp4(x, shift), powers_of_two<M>(126));
  x >>= shift;
  constexpr u32 CODES = both_halves((1 << F::bits) - 1), TOP = both_halves(1 << (F::bits - 1));
  constexpr u32 WHOLE = powers_of_two<M>(M::mantissa_bits);  // From here on, the mantissa counts whole numbers.
  if constexpr (F::family != Family::FLOAT && F::bits <= M::mantissa_bits) {
    constexpr u32 ORIGIN = WHOLE | (F::family == Family::SIGNED ? TOP : 0);
    return subtract_pairs<M>(mask_and_flip(x, CODES, ORIGIN), ORIGIN);
  } else if constexpr (F::family != Family::FLOAT) {
    // Eight bits overflow bfloat16's mantissa. The top one doubles what is subtracted: 128 or 256.
    const u32 low = mask_and_flip(x, CODES ^ TOP, WHOLE);
    if constexpr (F::family == Family::SIGNED) return subtract_pairs<M>(low, mask_and_flip(x, TOP, WHOLE));
    else return subtract_pairs<M>(low, (~x & TOP) * (WHOLE / TOP));
  } else if constexpr (F::specials == Specials::IEEE) {
    if constexpr (is_bfloat<M>) return encode_float_pair<M>(decode<F>(x & 0xFF), decode<F>(x >> 16 & 0xFF));
    else return (x & CODES) << 8;
  } else {
    // Put the fields where M has them; one multiplication then corrects the bias, for subnormals too.
    constexpr int FIELD_SHIFT = M::mantissa_bits - F::mantissa_bits, SIGN_SHIFT = 16 - F::bits;
    u32 bits = (x & (CODES ^ TOP)) * (1 << FIELD_SHIFT) + (x & TOP) * (1 << SIGN_SHIFT);
    if constexpr (F::specials == Specials::NAN_ONLY) bits |= ((x & (CODES ^ TOP)) + both_halves(1) & TOP) * 0xFF;
    return multiply_pairs<M>(bits, powers_of_two<M>(M::bias - F::bias));
  }
}

template <class F> constexpr bool is_nibble_integer = F::bits == 4 && F::family != Family::FLOAT;

// Decodes both 4-bit integers of a byte where they lie, which saves a shift. In bfloat16 the upper one reaches the
// exponent's lowest bit, and only subnormal numbers stay linear there. One multiplication cannot raise those to 1,
// so a code of 1 decodes to UNIT.
template <class F, class M> class ByteDecoder {
  static constexpr int OFFSET = F::family == Family::SIGNED ? 8 : 0, WHOLE = is_bfloat<M> ? 0 : 1 << M::mantissa_bits;
  static constexpr u32 ORIGIN = constant_pair<M>(WHOLE, WHOLE) | OFFSET * 0x100001;
  static constexpr u32 FACTORS = is_bfloat<M> ? constant_pair<M>(0x1p127, 0x1p123) : constant_pair<M>(1, 0x1p-4);

  const u32 factors = is_nibble_integer<F> ? held(FACTORS) : 0;

 public:
  static constexpr float UNIT = is_nibble_integer<F> && is_bfloat<M> ? 0x1p-6 : 1;
  static constexpr u32 TERMS = constant_pair<M>(-(WHOLE + OFFSET) * UNIT, -(WHOLE / 16 + OFFSET) * UNIT);

  // The byte lies low in each half of `x`. `terms` is TERMS, less the zero point.
  INLINE u32 decode(u32 x, u32 terms) const { return multiply_add_pairs<M>(mask_and_flip(x, 0x00F0000F, ORIGIN), factors, terms); }
};

// One block's scale and zero point, ready for pairs. A weight is rounded to M once.
template <class S, class M> struct PairScale {
  using Reader = ScaleReader<S, float>;
  using Scale = typename S::Scale;
  static constexpr bool FITS = Scale::family == Family::FLOAT && Scale::mantissa_bits <= M::mantissa_bits &&
                               Scale::exponent_bits <= M::exponent_bits;

  u32 high, low, zero;

  // `unit` is what a code of 1 decodes to.
  static INLINE PairScale of(typename Reader::Codes codes, float unit = 1) {
    const float scale = Reader::scale(codes), zero = Reader::zero(codes) * unit;
    PairScale made = {encode_float_pair<M>(scale, scale), 0, encode_float_pair<M>(zero, zero)};
    if constexpr (!FITS && is_bfloat<M>) {
      // Two bfloat16 parts hold 16 bits of a scale. The first is cut, not rounded, so that it cannot overflow.
      made.high = both_halves(__float_as_uint(scale) >> 16);
      const float rest = scale - __uint_as_float(made.high << 16);
      made.low = encode_float_pair<M>(rest, rest);
    } else if constexpr (!FITS) {
      made.high = __float_as_uint(scale);
    }
    return made;
  }

  // That of one of the four lanes that share a row.
  INLINE PairScale of_lane(int lane) const {
    PairScale found = {__shfl_sync(~0u, high, lane, 4)};
    if constexpr (!FITS && is_bfloat<M>) found.low = __shfl_sync(~0u, low, lane, 4);
    if constexpr (S::has_zero) found.zero = __shfl_sync(~0u, zero, lane, 4);
    return found;
  }

  INLINE u32 centre(u32 pair) const { return S::has_zero ? subtract_pairs<M>(pair, zero) : pair; }

  INLINE u32 apply(u32 pair) const { return multiply(centre(pair)); }

  INLINE u32 multiply(u32 pair) const {
    if constexpr (!S::has_scale) return pair;
    else if constexpr (FITS) return multiply_pairs<M>(pair, high);
    else if constexpr (is_bfloat<M>) return multiply_add_pairs<M>(pair, high, multiply_pairs<M>(pair, low));
    // float16 has too little range to hold a scale in parts.
    else return encode_float_pair<M>(decode_half(pair) * __uint_as_float(high), decode_half(pair >> 16) * __uint_as_float(high));
  }
};

// The same for a block whose scale waits for its sums. That rounds no weight, and is cheaper where the sums are few.
template <class S, class M> struct SumScale {
  using Reader = ScaleReader<S, float>;

  float factor;
  u32 zero;

  static INLINE SumScale of(typename Reader::Codes codes, float unit) {
    return {Reader::scale(codes), PairScale<S, M>::of(codes, unit).zero};
  }

  INLINE SumScale of_lane(int lane) const {
    return {__shfl_sync(~0u, factor, lane, 4), S::has_zero ? __shfl_sync(~0u, zero, lane, 4) : 0};
  }

  INLINE u32 apply(u32 pair) const { return S::has_zero ? subtract_pairs<M>(pair, zero) : pair; }
  INLINE u32 multiply(u32 pair) const { return pair; }
};

// An MXFP4 scale for the values of `place_fp4`. What it has beyond 2 is its excess, which needs a second multiplication.
template <class S, class M> struct BiasedScale {
  using Reader = ScaleReader<S, float>;

  u32 code, folded;
  u32 zero;  // As the other scales have; floats have no zero point.

  static INLINE BiasedScale of(typename Reader::Codes codes, float) {
    return {codes.scale, folded_scales(smaller(codes.scale, LARGEST_FOLDED_CODE))};
  }

  INLINE BiasedScale of_lane(int lane) const { return {0, __shfl_sync(~0u, folded, lane, 4)}; }

  INLINE u32 multiply(u32 pair) const { return multiply_pairs<M>(pair, folded); }

  INLINE u32 excess_of_lane(int lane) const {
    const float excess = decode<typename S::Scale>(larger(__shfl_sync(~0u, code, lane, 4), LARGEST_FOLDED_CODE)) / 2;
    return encode_float_pair<M>(excess, excess);
  }
};
