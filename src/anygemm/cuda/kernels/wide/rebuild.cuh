// From the planes' sums to the wide product's, by the Chinese remainder theorem, and on through the epilogue.
// `problem.a` holds the planes' sums, `split_stride` apart, and `problem.b` those that were taken in order.
#include "passes/result_run.cuh"
#include "wide/guard.cuh"

struct Parameters {
  Problem problem;
  Guard guard;
};

constexpr int PARTS = is_complex<Sum> ? 2 : 1, DIGITS = Period::count;
using PlaneRun = Run<PlaneFormat, WIDTH>;

// In two's complement.
struct Whole { u64 low, high; };

INLINE Whole rebuild(const PlaneRun (&planes)[PLANES], int element, int part) {
  u64 digits[DIGITS] = {};  // Each is signed, and has room for its carries.
  int fraction = 1 << (FRACTION_BITS - 1);
  UNROLL for (int plane = 0, row = part * PLANES; plane < PLANES; ++plane, ++row) {
    const auto sum = decode<PlaneFormat>(planes[plane].get(element));
    fraction += int(sum) * Fractions::constant(row);
    UNROLL for (int digit = 0; digit < DIGITS; ++digit) digits[digit] += u64(i64(sum)) * u64(i64(Weights::constant(row * DIGITS + digit)));
  }
  UNROLL for (int digit = 0; digit < DIGITS; ++digit) {
    digits[digit] += i64(-(fraction >> FRACTION_BITS)) * Period::constant(digit);
    if (digit > 0) digits[digit] += i64(digits[digit - 1]) >> 32;
  }
  const u64 low = u32(digits[0]) | digits[1] << 32;
  return {low, DIGITS == 2 ? u64(i64(low) >> 63) : u32(digits[DIGITS - 2]) | digits[DIGITS - 1] << 32};
}

// Rounded once, unless it then becomes subnormal.
template <class Real> INLINE Real scaled_down(Whole x, int shift) {
  if constexpr (is_same<Real, float>) {
    const int down = clamp(shift, -252, 252), half = down >> 1;  // Any more gives 0 or infinity all the same.
    return times(times(float(i64(x.low)), __int_as_float((127 - half) << 23)), __int_as_float((127 + half - down) << 23));
  } else {
    // What does not fit 64 bits only has to show that it is not zero.
    const int dropped = larger(65 - __clzll(x.high ^ i64(x.high) >> 63), 1);
    const bool fits = i64(x.high) == i64(x.low) >> 63;
    const i64 top = fits ? x.low : x.high << (64 - dropped) | x.low >> dropped | (x.low << (64 - dropped) != 0);
    return scalbn(double(top), (fits ? 0 : dropped) - shift);
  }
}

// Processors differ in a NaN's sign and payload, and the padding of K decides the sign of a zero.
template <class T> INLINE T normalised(T x) {
  if constexpr (is_complex<T>) return {normalised(x.re), normalised(x.im)};
  else if constexpr (is_same<T, float>) return x == x ? plus(x, 0.0f) : __uint_as_float(~0u >> 1);
  else return x == x ? plus(x, 0.0) : __longlong_as_double(~0ull >> 1);
}

template <class T> INLINE void find_totals(T (&totals)[WIDTH], const Parameters& parameters, const ResultRun& run) {
  const auto& [problem, guard] = parameters;
  const char* sums = run.within(problem.a, PlaneFormat::bytes);
  PlaneRun planes[PLANES];
  UNROLL for (int plane = 0; plane < PLANES; ++plane)
    planes[plane] = PlaneRun::load<smaller(PlaneRun::bytes, 16)>(sums + plane * problem.split_stride);
  if constexpr (is_integer<T>) {
    UNROLL for (int i = 0; i < WIDTH; ++i) totals[i] = rebuild(planes, i, 0).low;
  } else {
    const Line row = guard.row(problem.batch, run.batch, run.row);
    const auto sizes = guard.sizes_at<WIDTH>(problem.batch, run.batch, run.row, run.column);
    const auto columns = guard.columns<WIDTH>(problem.batch, run.batch, run.column);
    u32 failures = 0;
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      const Line column = columns.at[i];
      const int shift = row.shift + column.shift;
      if constexpr (is_complex<T>)
        totals[i] = {scaled_down<decltype(T::re)>(rebuild(planes, i, 0), shift), scaled_down<decltype(T::re)>(rebuild(planes, i, 1), shift)};
      else totals[i] = scaled_down<T>(rebuild(planes, i, 0), shift);
      failures |= (i < run.count && !guard.passes(row, column, sizes.get(i))) << i;
    }
    if (failures == 0) return;
    const T* ordered = reinterpret_cast<const T*>(run.within(problem.b[0], sizeof(T)));
    UNROLL for (int i = 0; i < WIDTH; ++i)
      if (failures >> i & 1) totals[i] = normalised(ordered[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const ResultRun run(parameters.problem);
  if (!run.exists) return;
  Sum totals[WIDTH];
  find_totals(totals, parameters, run);
  run.finish(totals);
}
