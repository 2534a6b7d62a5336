// Stochastic rounding, with the same choices as `formats/stochastic.py`.
#pragma once
#include "common/matrix.cuh"

// The random numbers of neighbours in a row, from SplitMix64.
struct Draws {
  static constexpr u64 GAMMA = 0x9E3779B97F4A7C15;
  u64 first, step;

  static INLINE u64 mixed(u64 state) {
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
  }

  // A number in (0, 1).
  INLINE float operator()(int i) const { return float(u32(mixed(first + i * step) >> 40) | 1) * power_of_two(-24); }
};

struct Dice {
  Matrix indices;  // Its strides number the elements. If it has memory, that holds a seed, which replaces the scalars.
  double high[2], low[2];

  INLINE Draws draws_from(const Batch& batch, u32 matrix, i64 row, i64 column) const {
    const u64* seed = reinterpret_cast<const u64*>(indices.data);
    const u64 start = seed ? Draws::mixed(*seed + Draws::GAMMA) : u64(high[0]) << 32 | u64(low[0]);
    const u64 index = indices.offset(batch, matrix) + row * indices.row_stride + column * indices.column_stride;
    return {start + (index + 1) * Draws::GAMMA, indices.column_stride * Draws::GAMMA};
  }
};

template <class F> INLINE double neighbour_in_book(double x, float drawn) {
  const auto value = [](int entry) -> double { return decode<F>(F::Codes::at(entry)); };
  const int nearest = nearest_entry<F>(x), below = clamp(nearest - (x < value(nearest)), 0, F::Codes::count - 2);
  const double low = value(below), high = value(below + 1);
  return times(double(drawn), plus(high, -low)) < plus(x, -low) ? high : low;
}

// The values lie 2^exponent apart. Scaling by a power of two is exact, unless the share is too small to matter.
template <class Real> INLINE Real neighbour_on_steps(Real x, int exponent, float drawn) {
  const Real steps = ldexp(fabs(x), -exponent), whole = floor(steps);
  return copysign(ldexp(whole + (drawn < steps - whole), exponent), x);
}

// One of the two values of F around `number`. PRECISION is 0 for an integer, and -1 for a code book.
template <class F, int PRECISION, int LEAST_EXPONENT, class T> INLINE auto choose_neighbour(T number, float drawn) {
  if constexpr (PRECISION == 0 && is_integer<T>) {
    return number;
  } else {
    using Real = Choose<is_same<T, float> && PRECISION >= 0, float, double>;
    const Real x = to_odd_double(number);
    if (!isfinite(x)) return x;
    if constexpr (PRECISION < 0) {
      return neighbour_in_book<F>(x, drawn);
    } else {
      int binade;
      frexp(x, &binade);
      return neighbour_on_steps(x, PRECISION == 0 ? 0 : larger(binade - PRECISION, LEAST_EXPONENT), drawn);
    }
  }
}
