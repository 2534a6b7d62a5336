// Decodes narrow weights in registers, two at a time, to the 16-bit format M that a tensor core takes.
// Conversion instructions are too slow for this, so a code's bits are placed in a float's and corrected by arithmetic.
// There is one decoder for each family of formats. `cuda/decoders.py` picks it, and every kernel knows it as `Weights`.
#pragma once
#include "weights/pair_scales.cuh"
#include "weights/places.cuh"

// What a main loop asks of a decoder. A family supplies `values(x, shift)`, the values of the codes that lie `shift` bits
// up in each half of `x`, whose other bits may be anything. It replaces any of the rest that it can do more cheaply.
template <class Self, class F, class M> struct Decoder {
  template <class S> using Scale = PairScale<S, M>;

  // What `neighbours` makes of a code of 1.
  static constexpr float UNIT = 1;

  // Readies a block's scale for `neighbours`.
  template <class Scale> static INLINE void adjust(Scale&) {}

  // Elements 2t and 2t + 1 of one of the eights at `words`, with their block's scale applied.
  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    return scale.apply(Self::values(spread(words, eight, t)));
  }

  // For a loop that is free to order K: what `values` takes for pair p of an eight, whose elements lie this far apart.
  static constexpr int PAIR_DISTANCE = F::bits == 8 ? 2 : 4;
  static INLINE Place any_pair(const u32* words, int eight, int p) { return place_in_halves<F::bits>(words, eight, p); }

  // Whether `folded_values` can decode and scale in one step, for scales without an excess. See `Mxfp4`.
  static constexpr bool FOLDS_SCALE = false;

  // Every thread that decodes calls it first. If there is a table, they then meet at a barrier.
  static constexpr bool HAS_TABLE = false;
  static INLINE void fill_table(int, int) {}

  // Two neighbours, one at the bottom of each half.
  static INLINE u32 spread(const u32* words, int eight, u32 t) {
    if constexpr (F::bits == 4) {
      return permute_bytes(words[eight], 0, 0x4440 + t) * 0x1001;  // Unlike a shift, this spares the busy integer pipe.
    } else if constexpr (F::bits == 8) {
      return permute_bytes(words[2 * eight], words[2 * eight + 1], 0x100 + 0x202 * t);
    } else {
      const auto [x, shift] = place_of_neighbours<F::bits>(words, eight, t);
      return permute_bytes(x >> shift, x >> shift << (16 - F::bits), 0x7610);
    }
  }
};

// ---- Integers

template <class F, class M> class Integers : public Decoder<Integers<F, M>, F, M> {
  static constexpr u32 MASK = (1 << F::bits) - 1, TOP = 1 << (F::bits - 1);

  // A float in whose mantissa the bit `up` counts 1, with a code of 0 there.
  static INLINE constexpr u32 origin(int up) {
    return (M::bias + M::mantissa_bits - up) << M::mantissa_bits | (F::family == Family::SIGNED ? TOP << up : 0);
  }

  // Codes anywhere in the mantissa are decoded where they lie, which saves their shifts.
  static INLINE u32 in_place(u32 x, int low_up, int high_up) {
    const u32 origins = origin(low_up) | origin(high_up) << 16;
    return subtract_pairs<M>(mask_and_flip(x, MASK << low_up | MASK << (16 + high_up), origins), origins);
  }

 public:
  static INLINE u32 values(u32 x, int shift = 0) {
    if constexpr (F::bits <= M::mantissa_bits) {
      const int rest = shift % (M::mantissa_bits / F::bits * F::bits), up = rest + F::bits <= M::mantissa_bits ? rest : 0;
      return in_place(x >> (shift - up), up, up);
    } else {
      // Eight bits overflow bfloat16's mantissa. The top one doubles what is subtracted: 128 or 256.
      constexpr u32 WHOLE = powers_of_two<M>(M::mantissa_bits), TOPS = both_halves(TOP);
      x >>= shift;
      const u32 low = mask_and_flip(x, both_halves(MASK ^ TOP), WHOLE);
      if constexpr (F::family == Family::SIGNED) return subtract_pairs<M>(low, mask_and_flip(x, TOPS, WHOLE));
      else return subtract_pairs<M>(low, (~x & TOPS) * (WHOLE / TOPS));
    }
  }

  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    if constexpr (2 * F::bits <= M::mantissa_bits) {
      const auto [x, shift] = place_of_neighbours<F::bits>(words, eight, t);
      return scale.apply(in_place(permute_bytes(x, 0, 0x1010 + 0x1111 * (shift / 8)), 0, F::bits));
    } else {
      return scale.apply(values(this->spread(words, eight, t)));
    }
  }
};

// Bits as -1 and 1.
template <class F, class M> struct Signs : Decoder<Signs<F, M>, F, M> {
  static INLINE u32 values(u32 x, int shift = 0) { return mask_and_flip(x << (15 - shift), SIGN_BITS, powers_of_two<M>(0) | SIGN_BITS); }
};

// Both 4-bit integers of a byte are decoded where they lie, which saves a shift. In bfloat16 the upper one reaches the
// exponent's lowest bit, and only subnormal numbers stay linear there. One multiplication cannot raise those to 1.
template <class F, class M> class Nibbles : public Integers<F, M> {
  static constexpr int OFFSET = F::family == Family::SIGNED ? 8 : 0, WHOLE = is_bfloat<M> ? 0 : 1 << M::mantissa_bits;
  static constexpr u32 ORIGIN = constant_pair<M>(WHOLE, WHOLE) | OFFSET * 0x100001;
  static constexpr u32 FACTORS = is_bfloat<M> ? constant_pair<M>(0x1p127, 0x1p123) : constant_pair<M>(1, 0x1p-4);

  const u32 factors = held(FACTORS);

 public:
  static constexpr float UNIT = is_bfloat<M> ? 0x1p-6 : 1;
  static constexpr u32 TERMS = constant_pair<M>(-(WHOLE + OFFSET) * UNIT, -(WHOLE / 16 + OFFSET) * UNIT);

  // The zero point joins the terms that are added anyway.
  template <class Scale> static INLINE void adjust(Scale& scale) { scale.zero = subtract_pairs<M>(TERMS, scale.zero); }

  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    const u32 placed = mask_and_flip(permute_bytes(words[eight], 0, 0x101 * t), 0x00F0000F, ORIGIN);
    return scale.multiply(multiply_add_pairs<M>(placed, factors, Scale::HAS_ZERO ? scale.zero : TERMS));
  }
};

// ---- Floats

template <class F, class M> class Floats : public Decoder<Floats<F, M>, F, M> {
  static constexpr u32 CODES = both_halves((1 << F::bits) - 1), TOP = both_halves(1 << (F::bits - 1));
  static constexpr int FIELD_SHIFT = M::mantissa_bits - F::mantissa_bits, SIGN_SHIFT = 16 - F::bits;

 public:
  // The fields where M has them. That gives values that are too small by the difference of the biases, subnormals too.
  static INLINE u32 placed(u32 x, int shift) {
    if constexpr (SIGN_SHIFT - FIELD_SHIFT >= F::bits) {
      // One multiplication copies each code to the place of the fields and to that of the sign.
      const int up = shift % 8 <= FIELD_SHIFT ? shift % 8 : 0;
      return (x >> (shift - up) & CODES << up) * ((1 << FIELD_SHIFT | 1 << SIGN_SHIFT) >> up) & ((CODES ^ TOP) << FIELD_SHIFT | SIGN_BITS);
    } else {
      x >>= shift;
      const u32 bits = (x & (CODES ^ TOP)) * (1 << FIELD_SHIFT) + (x & TOP) * (1 << SIGN_SHIFT);
      return F::specials == Specials::NAN_ONLY ? bits | ((x & (CODES ^ TOP)) + both_halves(1) & TOP) * 0xFF : bits;
    }
  }

  static INLINE u32 values(u32 x, int shift = 0) {
    if constexpr (F::specials != Specials::IEEE) return multiply_pairs<M>(placed(x, shift), powers_of_two<M>(M::bias - F::bias));
    else if constexpr (is_bfloat<M>) return encode_float_pair<M>(decode<F>(x >> shift & 0xFF), decode<F>(x >> shift >> 16 & 0xFF));
    else return (x >> shift & CODES) << 8;
  }
};

// e2m1 to bfloat16. An e8m0 scale of at most 2, as nearly all are, can also correct the bias of `placed`.
// What a scale has beyond 2 is its excess.
template <class F, class M> class Mxfp4 : public Floats<F, M> {
  static constexpr u32 LARGEST_FOLDED_CODE = 128;

  static INLINE u32 folded(u32 code) { return (code + 126) * both_halves(1 << 7); }

  template <class Codes> static INLINE u32 largest_code(const Codes& codes, u32 so_far) { return larger<u32>(so_far, codes.scale); }

  template <class Codes, int COUNT> static INLINE u32 largest_code(const Codes (&several)[COUNT], u32 so_far) {
    UNROLL for (const Codes& codes : several) so_far = largest_code(codes, so_far);
    return so_far;
  }

 public:
  static constexpr bool FOLDS_SCALE = true;

  // Of an array of scale codes, in any lane of the plane.
  template <class Codes> static INLINE bool has_excess(const Codes& codes) {
    return __any_sync(~0u, largest_code(codes, 0) > LARGEST_FOLDED_CODE);
  }

  static INLINE u32 folded_values(u32 x, int shift, u32 scale_code) {
    return multiply_pairs<M>(Floats<F, M>::placed(x, shift), folded(scale_code));
  }

  // It leaves the excess out, for a second multiplication.
  template <class S> struct Scale {
    using Reader = ScaleReader<S, float>;

    u32 code, pair;

    static INLINE Scale of(typename Reader::Codes codes, float) { return {codes.scale, folded(smaller(codes.scale, LARGEST_FOLDED_CODE))}; }

    INLINE Scale of_lane(int lane) const { return {0, __shfl_sync(~0u, pair, lane, 4)}; }

    INLINE u32 excess_of_lane(int lane) const {
      const float excess = decode<typename S::Scale>(larger(__shfl_sync(~0u, code, lane, 4), LARGEST_FOLDED_CODE)) / 2;
      return encode_float_pair<M>(excess, excess);
    }
  };

  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    return multiply_pairs<M>(Floats<F, M>::placed(this->spread(words, eight, t), 0), scale.pair);
  }
};

// An e4m3 scale has room for all of that correction but 2^8.
template <class F, class M> struct Nvfp4 : Floats<F, M> {
  static constexpr float UNIT = 0x1p-8;

  template <class Scale> static INLINE void adjust(Scale& scale) { scale.high = multiply_pairs<M>(scale.high, powers_of_two<M>(118)); }

  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    return scale.multiply(Floats<F, M>::placed(this->spread(words, eight, t), 0));
  }
};

// ---- Any format

// Values come from shared memory, where each lane has a bank of its own. Up to 4 bits, one entry holds a whole pair.
template <class F, class M> class Table : public Decoder<Table<F, M>, F, M> {
  static constexpr int INDEX_BITS = F::bits <= 4 ? 2 * F::bits : F::bits, ENTRIES = 1 << INDEX_BITS;

  static INLINE char* entries() {
    __shared__ uint4 table[ENTRIES][8];
    return reinterpret_cast<char*>(table);
  }

  static INLINE u32 look_up(u32 x, int shift) {
    const u32 moved = shift < 7 ? x << (7 - shift) : x >> (shift - 7);
    return *reinterpret_cast<const u32*>(entries() + mask_and_flip(moved, (ENTRIES - 1) << 7, 4 * lane_index()));
  }

 public:
  static constexpr bool HAS_TABLE = true;
  static constexpr int PAIR_DISTANCE = 1;

  static INLINE void fill_table(int thread, int threads) {
    _Pragma("unroll 1") for (int entry = thread; entry < ENTRIES; entry += threads) {
      const u32 pair = encode_float_pair<M>(decode<F>(entry % (1 << F::bits)), decode<F>(entry >> F::bits));
      UNROLL for (int i = 0; i < 8; ++i) reinterpret_cast<uint4*>(entries())[8 * entry + (entry + i) % 8] = {pair, pair, pair, pair};
    }
  }

  // Here the two codes lie side by side.
  static INLINE u32 values(u32 x, int shift) {
    if constexpr (F::bits <= 4) return look_up(x, shift);
    else return permute_bytes(look_up(x, shift), look_up(x, shift + F::bits), 0x5410);
  }

  static INLINE Place any_pair(const u32* words, int eight, int p) { return place_of_bits(words, (8 * eight + 2 * p) * F::bits, 2 * F::bits); }

  template <class Scale> INLINE u32 neighbours(const u32* words, int eight, u32 t, const Scale& scale) const {
    const auto [x, shift] = place_of_neighbours<F::bits>(words, eight, t);
    return scale.apply(values(x, shift));
  }
};

// ---- Four bits to an 8-bit M

// A code is a selector of `prmt`, whose top bit asks for the sign of the selected byte. No byte in either half of the
// table has one, so each look-up gives zeros for the other half's codes. The upper half is held divided by a factor.
template <class F, class M> struct Bytes : Decoder<Bytes<F, M>, F, M> {
  static constexpr float UNIT = BYTE_UNIT;

  // Of the four codes in the low half. A block's scale waits for its sums.
  static INLINE u32 bytes(u32 codes) {
    const auto look_up = [](u64 bytes, u32 selector) { return permute_bytes(bytes, bytes >> 32, selector); };
    return look_up(LOWER_BYTES, codes) + UPPER_FACTOR * look_up(UPPER_BYTES, codes ^ 0x8888);
  }
};

// ---- The choice

template <Decoding KIND, template <class, class> class Kind, class Otherwise>
using If = Choose<DECODING == KIND, Kind<WeightFormat, MathFormat>, Otherwise>;

using Weights = If<Decoding::NIBBLES, Nibbles, If<Decoding::SIGNS, Signs, If<Decoding::FLOATS, Floats, If<Decoding::MXFP4, Mxfp4,
                If<Decoding::NVFP4, Nvfp4, If<Decoding::TABLE, Table, If<Decoding::BYTES, Bytes,
                Integers<WeightFormat, MathFormat>>>>>>>>;
