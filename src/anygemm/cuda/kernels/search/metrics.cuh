// What each metric makes of one query's sums. `merit` is paid for every sum, and its largest value in a group tells
// through `may_admit` whether any of the group can be a candidate. Only then is the exact `score` taken.
// `Term` is what a row of the database adds to its sums, and `Own` what a query does.
#pragma once
#include "gemm/epilogue.cuh"
#include "search/keys.cuh"

INLINE int better(int a, int b) { return max(a, b); }
INLINE float better(float a, float b) { return fmaxf(a, b); }

// What `better` prefers anything to.
template <class T> INLINE T no_merit() { return bit_cast<T>(is_same<T, int> ? 0x80000000u : 0x7FC00000u); }

// The scores that rank no worse than `rank`.
struct Cutoff {
  Score worst;
  bool admits_nan;

  INLINE explicit Cutoff(u32 rank)
      : worst(score_of(is_same<Score, float> ? smaller(rank, MINUS_INFINITY_RANK) : rank)),
        admits_nan(is_same<Score, float> && rank == NAN_RANK) {}

  INLINE bool admits(Score score) const { return admits_nan | (score >= worst); }
};

// A metric of exact sums and each row's sum of squares, which for bits is their count.
struct Counted {
  using Term = int;
  using Own = int;
  static constexpr bool HAS_TERMS = true;

  static INLINE int term(const Search&, const Epilogue& epilogue, u32 row) { return epilogue.column_terms(row).count; }
  static INLINE int own(const Search& search, const Epilogue& epilogue, int query) {
    return epilogue.row_terms(int(search.first_query) + query).count;
  }
};

// -|a - b|^2 = 2 a.b - |b|^2 - |a|^2. The steps may wrap, although the result fits.
struct L2 : Counted {
  Cutoff cutoff;
  int count;

  INLINE L2(Cutoff cutoff, int count) : cutoff(cutoff), count(count) {}
  INLINE int merit(const Epilogue&, int both, int other) const { return 2 * u32(both) - other; }
  INLINE bool may_admit(int merit) const { return merit >= int(u32(cutoff.worst) + count); }
  INLINE int score(const Epilogue& epilogue, int both, int other) const { return merit(epilogue, both, other) - count; }
};

constexpr bool HAS_PAIRED_MAXIMUM = __CUDA_ARCH__ >= 900;

// The merits of short codes fit 16 bits, so one instruction adds and compares two. They are halved, and rounded up, so
// that one more packs both sums. `paired_best` stays at `paired_floor` unless one of them may be a candidate.
struct Hamming : L2 {
  using L2::L2;

  static INLINE short half_term(int other) { return -(other >> 1); }
  INLINE u32 paired_floor() const { return permute_bytes(clamp(int(u32(cutoff.worst) + count), -0x7FFF, 0x7FFF) - 1 >> 1, 0, 0x1010); }
  static INLINE u32 paired_best(u32 best, int left, int right, u32 terms) { return __viaddmax_s16x2(u32(right) * 0x10000 + left, terms, best); }
};

// A score of t or more needs |a and b| w - |b| >= |a|, where w is 1 + 1 / t for Tanimoto and 2 / t for Dice. A count's bits,
// read as a float, are that many of the smallest subnormal, so no conversion is needed; a negative merit stays negative.
template <bool IS_DICE> struct Overlap : Counted {
  Cutoff cutoff;
  int count, least_merit;
  float weight;

  INLINE Overlap(Cutoff cutoff, int count) : cutoff(cutoff), count(count) {
    least_merit = cutoff.worst > 0 ? larger(count, 1) : -0x7FFFFFFF - 1;
    // No score lies between 0 and 2^-24. The last factor covers every rounding.
    const float inverse = reciprocal(fmaxf(cutoff.worst, 0x1p-25f));
    weight = (IS_DICE ? 2 * inverse : 1 + inverse) * (1 + 0x1p-20f);
  }

  INLINE int merit(const Epilogue&, int both, int other) const {
    return __float_as_int(__fmaf_rn(__int_as_float(both), weight, -__int_as_float(other)));
  }

  INLINE bool may_admit(int merit) const { return merit >= least_merit; }

  // The steps of a correctly rounded division, without the branch for exponents that counts never have.
  INLINE float score(const Epilogue&, int both, int other) const {
    const float dividend = u32(both) << IS_DICE, divisor = larger(u32(count) + other - (IS_DICE ? 0 : both), 1u);
    const float rough = reciprocal(divisor);
    const float inverse = __fmaf_rn(rough, __fmaf_rn(-divisor, rough, 1), rough), quotient = times(dividend, inverse);
    return __fmaf_rn(inverse, __fmaf_rn(-divisor, quotient, dividend), quotient);
  }

  static INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

struct Tanimoto : Overlap<false> { using Overlap::Overlap; };
struct Dice : Overlap<true> { using Overlap::Overlap; };

struct Cosine {
  using Term = float;
  using Own = float;
  static constexpr bool HAS_TERMS = true;

  Cutoff cutoff;
  float factor;

  // The square root's slow path would be a call, which serialises wgmma.
  static INLINE float inverse_norm(int count) {
    float rough;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(float(count)));
    return count ? __fmaf_rn(__fmaf_rn(-times(float(count), rough), rough, 1), rough / 2, rough) : 0;
  }

  static INLINE float term(const Search& search, const Epilogue& epilogue, u32 row) { return inverse_norm(Counted::term(search, epilogue, row)); }
  static INLINE float own(const Search& search, const Epilogue& epilogue, int query) { return inverse_norm(Counted::own(search, epilogue, query)); }

  INLINE Cosine(Cutoff cutoff, float factor) : cutoff(cutoff), factor(factor) {}
  INLINE float merit(const Epilogue&, Sum sum, float other) const { return times(float(sum), other); }
  INLINE float finish(float merit) const { return clamp(times(merit, factor), -1.0f, 1.0f); }
  INLINE bool may_admit(float merit) const { return cutoff.admits(finish(merit)); }
  INLINE float score(const Epilogue& epilogue, Sum sum, float other) const { return finish(merit(epilogue, sum, other)); }
};

struct Dot {
  using Term = float;
  using Own = RowTerms;
  static constexpr bool HAS_TERMS = BLateScaling::any;

  Cutoff cutoff;
  RowTerms terms;

  static INLINE float term(const Search&, const Epilogue& epilogue, u32 row) { return epilogue.column_terms(row).scale; }
  static INLINE RowTerms own(const Search& search, const Epilogue& epilogue, int query) {
    return epilogue.row_terms(int(search.first_query) + query);
  }

  INLINE Dot(Cutoff cutoff, RowTerms terms) : cutoff(cutoff), terms(terms) {}
  INLINE Score merit(const Epilogue& epilogue, Sum sum, float scale) const { return epilogue.apply(sum, 0, 0, terms, {0, scale}); }
  INLINE bool may_admit(Score merit) const { return cutoff.admits(merit); }
  INLINE Score score(const Epilogue& epilogue, Sum sum, float scale) const { return merit(epilogue, sum, scale); }
};

// The best score that the floats behind two rows of int8 codes can have.
struct Bound {
  using Term = BoundTerms;
  using Own = BoundTerms;
  static constexpr bool HAS_TERMS = true;

  Cutoff cutoff;
  BoundTerms query;

  static INLINE BoundTerms term(const Search& search, const Epilogue&, u32 row) { return search.row_terms[row]; }
  static INLINE BoundTerms own(const Search& search, const Epilogue&, int query) { return search.query_terms[query]; }

  INLINE Bound(Cutoff cutoff, BoundTerms query) : cutoff(cutoff), query(query) {}

  INLINE float merit(const Epilogue&, Sum sum, BoundTerms row) const {
    const float rest = __fmaf_rn(query.slack, row.slack, SMALLEST_FIRST ? row.bias : times(query.bias, row.bias));
    return __fmaf_rn(times(float(sum), row.scale), query.scale, rest);
  }

  INLINE float finish(float merit) const { return SMALLEST_FIRST ? plus(merit, query.bias) : merit; }
  INLINE bool may_admit(float merit) const { return cutoff.admits(finish(merit)); }
  INLINE float score(const Epilogue& epilogue, Sum sum, BoundTerms row) const { return finish(merit(epilogue, sum, row)); }
};
