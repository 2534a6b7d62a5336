// Chooses scales and codes, in the same float32 steps as `formats/quantizing.py`.
// A team of TEAM threads holds one piece of a block in registers, as RUNS runs of WIDTH elements a thread.
// With WRITES_VALUES, neither is stored: `codes` gets the values that they stand for.
#pragma once
#include "common/ptx.cuh"
#include "common/stochastic.cuh"

// Both include zero; a NaN spreads to both.
struct alignas(8) Extremes { float high, low; };

struct Parameters {
  Matrix source, codes;
  Dice dice;
  Batch batch;
  char *scale, *zero;
  float* global_scale;
  Extremes* partials;  // [partial_count, blocks], or [partial_count] for a global scale.
  i64 rows, columns, block_rows, block_columns, blocks_down, blocks_across, blocks;
  i64 pieces_across, pieces, matrices, partial_count;
};

constexpr int PIECE_ROWS = TEAM * RUNS / RUNS_ACROSS, PIECE_COLUMNS = RUNS_ACROSS * WIDTH;
constexpr int TEAMS = THREADS / TEAM;
constexpr int SPACING = INTERLEAVED ? TEAMS : 1;  // Between a team's threads.
constexpr u32 EXPONENT_FIELD = 0x7F800000;

using HeldRun = Run<HeldFormat, WIDTH>;
using CodeRun = Run<SlotFormat, WIDTH>;

INLINE u32 member_index() { return threadIdx.x / SPACING % TEAM; }

// ---- Extremes

INLINE float higher(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float lower(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE Extremes merged(Extremes a, Extremes b) { return {higher(a.high, b.high), lower(a.low, b.low)}; }

// The same for two 16-bit floats in each word.
INLINE void merge_pairs(u32& high, u32& low, u32 pair) {
  if constexpr (HeldFormat::exponent_bits == 8)
    asm("max.NaN.bf16x2 %0, %0, %2; min.NaN.bf16x2 %1, %1, %2;" : "+&r"(high), "+&r"(low) : "r"(pair));
  else
    asm("max.NaN.f16x2 %0, %0, %2; min.NaN.f16x2 %1, %1, %2;" : "+&r"(high), "+&r"(low) : "r"(pair));
}

INLINE bool is_finite(float x) { return fabsf(x) < __uint_as_float(EXPONENT_FIELD); }
INLINE bool is_finite(Extremes extremes) { return is_finite(extremes.high) && is_finite(extremes.low); }
INLINE float largest_magnitude(Extremes extremes) { return fmaxf(extremes.high, -extremes.low); }

// Over COUNT threads that are STEP apart. Every thread of the launch must call it.
template <int COUNT, int STEP> INLINE Extremes merged_across(Extremes own) {
  constexpr u32 SHARERS = STEP * (COUNT - 1);
  own = {across_lanes<SHARERS>(own.high, higher), across_lanes<SHARERS>(own.low, lower)};
  if constexpr (STEP * COUNT > 32) {
    __shared__ Extremes posted[THREADS];
    posted[threadIdx.x] = own;
    __syncthreads();
    UNROLL for (int step = larger(STEP, 32); step < STEP * COUNT; step += larger(STEP, 32))
      own = merged(own, posted[threadIdx.x ^ step]);
  }
  return own;
}

template <int COUNT, int STEP> INLINE Extremes merged_partials(const Extremes* partials, int count, i64 stride) {
  Extremes own = {};
  UNROLL for (int turn = 0; turn < PARTIALS_EACH; ++turn)
    if (const int i = threadIdx.x / STEP % COUNT + turn * COUNT; i < count) own = merged(own, partials[i * stride]);
  return merged_across<COUNT, STEP>(own);
}

// ---- From extremes to a scale, and from a value to its code

INLINE float global_scale_for(Extremes extremes) {
  return fmaxf(__fdiv_rn(largest_magnitude(extremes), SPAN * LARGEST_SCALE), power_of_two(-126));
}

INLINE u32 scale_code_for(Extremes extremes, float global_scale) {
  float scale = largest_magnitude(extremes);
  if constexpr (HAS_ZERO) scale = __fsub_rn(__fmul_rn(extremes.high, 0.5f), __fmul_rn(extremes.low, 0.5f));
  if constexpr (IS_MICROSCALED) scale = __uint_as_float(__float_as_uint(scale) & EXPONENT_FIELD) * (1 / SPAN);
  else scale = __fdiv_rn(scale, SPAN);
  if constexpr (HAS_GLOBAL_SCALE) scale = __fdiv_rn(scale, global_scale);
  scale = clamp(scale, SMALLEST_SCALE, LARGEST_SCALE);
  if constexpr (ScaleFormat::mantissa_bits == 0 && !IS_MICROSCALED)
    scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & EXPONENT_FIELD);
  return is_finite(extremes) ? encode<ScaleFormat>(scale) : NAN_SCALE_CODE;
}

// The short ways below need a scale that `scale_code_for` chose, and a format whose codes follow from arithmetic.
constexpr bool TAKES_SHORT_WAYS = !IS_SCALE_GIVEN && CodeFormat::family != Family::BOOK;
// Stochastic rounding feels far smaller quotients than the remainder below allows for.
constexpr bool DIVIDES = !TAKES_SHORT_WAYS || (IS_STOCHASTIC && ScaleFormat::mantissa_bits > 0);

// A product with the reciprocal, corrected by its remainder, is the correctly rounded quotient (Markstein). `boost`
// keeps the remainder of any quotient that matters from underflowing.
struct Divisor {
  float boost, value, reciprocal;

  INLINE explicit Divisor(float scale) {
    constexpr float LIMIT = power_of_two(64);
    if constexpr (DIVIDES) {
      value = scale == 0 ? __uint_as_float(EXPONENT_FIELD) : scale;  // A caller's scale may be zero.
      return;
    }
    boost = scale < 1 / LIMIT ? LIMIT : scale > LIMIT ? 1 / LIMIT : 1;
    value = scale * boost;
    reciprocal = __frcp_rn(value);
  }

  INLINE float divide(float x) const {
    if constexpr (DIVIDES) return __fdiv_rn(x, value);
    if constexpr (ScaleFormat::mantissa_bits == 0) return __fmul_rn(x, reciprocal * boost);
    x = __fmul_rn(x, boost);
    const float estimate = __fmul_rn(x, reciprocal);
    // With the signs this way round, -0 stays -0.
    return __fmaf_rn(-__fmaf_rn(estimate, value, -x), reciprocal, estimate);
  }
};

// The power of two below a magnitude, or F's least normal number.
template <class F> INLINE float binade_of(float magnitude) {
  return fmaxf(__uint_as_float(__float_as_uint(magnitude) & EXPONENT_FIELD), power_of_two(1 - F::bias));
}

// As `choose_neighbour`, for a number that is not infinite.
template <class F> INLINE float short_way_neighbour(float x, float drawn) {
  const float step = F::family == Family::FLOAT ? binade_of<F>(fabsf(x)) * power_of_two(-F::mantissa_bits) : 1;
  const float steps = __fmul_rn(fabsf(x), __uint_as_float(0x7F000000 - __float_as_uint(step))), whole = floorf(steps);
  return copysignf((whole + (drawn < steps - whole)) * step, x);
}

// A number that is not NaN, rounded as by `encode`. Adding a large constant is faster than converting.
template <class F> struct Rounded {
  static constexpr float WHOLE = 1.5f * power_of_two(23);
  static constexpr int DROPPED = 23 - F::mantissa_bits;
  float quotient, binade, sum;

  INLINE Rounded(float quotient, float zero) : quotient(quotient) {
    if constexpr (F::family != Family::FLOAT) {
      sum = __fadd_rn(quotient, WHOLE);
      if constexpr (HAS_ZERO) sum += zero;
      sum = fminf(fmaxf(sum, WHOLE + LOWEST_CODE), WHOLE + LARGEST_CODE);
    } else {
      const float magnitude = fminf(fabsf(quotient), LARGEST_CODE);
      binade = binade_of<F>(magnitude);
      // The sum's mantissa counts the format's steps in this binade, and its exponent tells which binade that is.
      sum = __fmaf_rn(binade, power_of_two(DROPPED), magnitude);
    }
  }

  INLINE u32 code() const {
    const u32 bits = __float_as_uint(sum);
    if constexpr (F::family != Family::FLOAT) {
      return bits & ((1u << F::bits) - 1);
    } else {
      constexpr u32 SIGN = 1u << (F::bits - 1), FIRST_EXPONENT = 127 + 1 - F::bias + DROPPED;
      const u32 code = bits + (bits >> DROPPED) - (FIRST_EXPONENT << F::mantissa_bits);
      return (code & (SIGN - 1)) | (__float_as_uint(quotient) >> (32 - F::bits) & SIGN);
    }
  }

  INLINE float value() const {
    if constexpr (F::family != Family::FLOAT) return __fsub_rn(sum, WHOLE);
    else return copysignf(__fmaf_rn(binade, -power_of_two(DROPPED), sum), quotient);
  }
};

// A run over its scale. After stochastic rounding, the format holds each one that is in its range.
template <class F> struct Quotients {
  const HeldRun& run;
  const Divisor& divisor;
  const Draws& draws;

  INLINE float operator[](int i) const {
    const float x = divisor.divide(decode<HeldFormat>(run.get(i)));
    if constexpr (!IS_STOCHASTIC) return x;
    else if constexpr (TAKES_SHORT_WAYS) return short_way_neighbour<F>(x, draws(i));
    else return choose_neighbour<F, PRECISION, LEAST_EXPONENT>(x, draws(i));
  }

  INLINE u32 code(int i, float zero) const {
    if constexpr (TAKES_SHORT_WAYS) return Rounded<F>((*this)[i], zero).code();
    else return encode<F>(HAS_ZERO ? rintf((*this)[i]) + zero : (*this)[i]);
  }

  INLINE float value(int i, float zero) const {
    if constexpr (TAKES_SHORT_WAYS) return Rounded<F>((*this)[i], zero).value();
    else return decode<F>(code(i, zero));
  }
};

// One block's parts, as they are stored.
struct Parts { float scale, zero, global_scale; };

// The codes, or with WRITES_VALUES what `convert.cuh` would make of them.
template <class F> INLINE CodeRun encoded_run(const Quotients<F>& quotients, Parts parts) {
  CodeRun run = {};
  if constexpr (WRITES_VALUES) {
    using Real = Choose<SlotFormat::bits == 64, double, float>;
    const auto value = [&](int i) {
      Real x = quotients.value(i, parts.zero);
      x = times(HAS_ZERO ? plus(x, Real(-parts.zero)) : x, Real(parts.scale));
      return HAS_GLOBAL_SCALE ? times(x, Real(parts.global_scale)) : x;
    };
    if constexpr (WIDTH == 1) run.put(0, encode<SlotFormat>(value(0)));
    else UNROLL for (int i = 0; i < WIDTH; i += 2) run.encode_pair(i, value(i), value(i + 1));
  } else if constexpr (TAKES_SHORT_WAYS && has_pair_instruction<F> && WIDTH > 1) {
    UNROLL for (int i = 0; i < WIDTH; i += 2) run.put(i, encode_float_pair<F>(quotients[i], quotients[i + 1]));
  } else {
    UNROLL for (int i = 0; i < WIDTH; ++i) run.put(i, quotients.code(i, parts.zero));
    constexpr u32 NAN_CODES = F::specials == Specials::NONE ? 0 : 0x7F7F7F7F;
    const float divisor = quotients.divisor.value;
    if (TAKES_SHORT_WAYS && divisor != divisor) UNROLL for (u32& word : run.words) word = NAN_CODES;
  }
  return run;
}

// ---- Pieces

struct Block { u32 matrix, row, column; };

template <class F> INLINE void store_number(char* array, i64 index, u32 code) {
  reinterpret_cast<Unit<F::bytes>*>(array)[index] = code;
}

// One thread's share of a piece. Elements outside the block are held as zeros, which change no extreme.
struct Share {
  i64 first_row, first_column;
  int rows, columns;
  HeldRun runs[RUNS];

  // Where run i lies in the piece.
  static INLINE u32 place_of(int i) { return member_index() + i * TEAM; }
  static INLINE int row_of(int i) { return ROWS_ARE_FAST ? place_of(i) % PIECE_ROWS : place_of(i) / RUNS_ACROSS; }
  static INLINE int column_of(int i) {
    return (ROWS_ARE_FAST ? place_of(i) / PIECE_ROWS : place_of(i) % RUNS_ACROSS) * WIDTH;
  }

  // Calls `visit(run, row, column, count)` for each run that has elements.
  template <class Visit> INLINE void for_each_run(Visit visit) {
    UNROLL for (int i = 0; i < RUNS; ++i) {
      const int row = row_of(i), column = column_of(i);
      const int count = WHOLE_RUNS ? WIDTH : smaller(columns - column, WIDTH);
      if (row < rows && column < columns) visit(runs[i], first_row + row, first_column + column, count);
    }
  }

  INLINE void read(const Matrix& source, const char* start) {
    UNROLL for (HeldRun& run : runs) run = {};
    for_each_run([&](HeldRun& run, i64 row, i64 column, int count) {
      if constexpr (READS_RUNS) {
        constexpr int UNIT = common_unit(SOURCE_ALIGNMENT, HeldRun::bytes);
        const char* at = start + row * source.row_stride + column * HeldFormat::bytes;
        if (count == WIDTH) run = HeldRun::load<UNIT>(at);
        else run = HeldRun::load<common_unit(UNIT, HeldFormat::bytes)>(at, count * HeldFormat::bytes);
      } else {
        // Past the edge the last element repeats, which keeps the loads free of branches.
        UNROLL for (int i = 0; i < WIDTH; ++i) {
          const auto code = source.load<SourceFormat, SOURCE_ALIGNMENT>(start, row, column + smaller(i, count - 1));
          run.put(i, held_code<SourceFormat>(code));
        }
      }
    });
  }

  template <class F> static INLINE u32 held_code(Code<F> code) {
    if constexpr (is_same<F, HeldFormat>) return code;
    else return __float_as_uint(float(decode<F>(code)));
  }

  INLINE Extremes extremes() const {
    if constexpr (HeldFormat::bits == 16) {
      u32 high = 0, low = 0;
      UNROLL for (const HeldRun& run : runs) UNROLL for (const u32 pair : run.words) merge_pairs(high, low, pair);
      const auto half = [&](int shift) -> Extremes {
        return {decode<HeldFormat>(high >> shift & 0xFFFF), decode<HeldFormat>(low >> shift & 0xFFFF)};
      };
      return merged(half(0), half(16));
    } else {
      return extremes_where([](float) { return true; });
    }
  }

  template <class Test> INLINE Extremes extremes_where(Test counts) const {
    Extremes own = {};
    UNROLL for (const HeldRun& run : runs) UNROLL for (int i = 0; i < WIDTH; ++i) {
      const float x = decode<HeldFormat>(run.get(i));
      if (counts(x)) own = merged(own, {x, x});
    }
    return own;
  }

  // Chooses the block's parts from its extremes, and writes this share. The thread that `leads` writes the parts.
  INLINE void write(const Parameters& parameters, Block block, Extremes extremes, float global_scale, bool exists,
                    bool leads) {
    const i64 place = (block.matrix * parameters.blocks_down + block.row) * parameters.blocks_across + block.column;
    u32 scale_code = 0;
    if constexpr (!IS_SCALE_GIVEN) scale_code = scale_code_for(extremes, global_scale);
    else if (exists) scale_code = reinterpret_cast<const Unit<ScaleFormat::bytes>*>(parameters.scale)[place];
    const float scale = decode<ScaleFormat>(scale_code);
    const Divisor divisor(__fmul_rn(scale, global_scale));
    float zero = LOWEST_CODE - rintf(divisor.divide(extremes.low));
    zero = HAS_ZERO && is_finite(extremes) && zero == zero ? clamp(zero, LOWEST_CODE, LARGEST_CODE) : 0;
    if (!WRITES_VALUES && exists && leads) {
      if constexpr (!IS_SCALE_GIVEN) store_number<ScaleFormat>(parameters.scale, place, scale_code);
      if constexpr (HAS_ZERO) store_number<CodeFormat>(parameters.zero, place, int(zero));
    }

    const Matrix& codes = parameters.codes;
    char* start = codes.start(parameters.batch, block.matrix);
    for_each_run([&](const HeldRun& run, i64 row, i64 column, int count) {
      const Draws draws = parameters.dice.draws_from(parameters.batch, block.matrix, row, column);
      const CodeRun encoded = encoded_run<CodeFormat>({run, divisor, draws}, {scale, zero, global_scale});
      char* at = start + row * codes.row_stride + (column * SlotFormat::bits >> 3);
      if (count == WIDTH) encoded.store<common_unit(CODE_ALIGNMENT, CodeRun::bytes)>(at);
      else codes.store<CODE_ALIGNMENT>(start, row, column, encoded, count);
    });
  }
};
