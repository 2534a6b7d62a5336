// The int8 codes of rows or queries, and the terms of their bound: see `contract/screening.py`. LANES threads take a vector.
#include "search/keys.cuh"
#include "search/vectors.cuh"

constexpr int RUN = 4, STRIDE = RUN * LANES;
constexpr float LARGEST_SQUARES = 0x1p100f, LEAST_SLACK = 0x1p-48f;  // Between them, no step overflows or loses to underflow.

struct Parameters {
  Vectors<RowFormat, RowScaling, ROW_HAS_RUNS, ROW_ALIGNMENT> rows;
  const float* centre;  // As long as a row of codes.
  char* codes;
  BoundTerms* terms;
  i64 first_row, count, code_bytes, is_query, rounding_share;
};

// One lane's runs of a vector. The first HELD stay in registers, and any others are read again for each pass.
class Share {
  const Parameters& parameters;
  const i64 row;
  const int first = threadIdx.x % LANES * RUN;
  float held[HELD][RUN];

  template <class Work> INLINE void visit(int column, const float (&values)[RUN], Work work) const {
    const float4 loaded = *reinterpret_cast<const float4*>(parameters.centre + column);
    const bool is_whole = column + RUN <= int(parameters.rows.length);
    float centre[RUN] = {loaded.x, loaded.y, loaded.z, loaded.w};
    if (!is_whole)
      UNROLL for (int i = 0; i < RUN; ++i) centre[i] = column + i < int(parameters.rows.length) ? centre[i] : 0;
    work(column, values, centre);
  }

 public:
  INLINE Share(const Parameters& parameters, i64 row) : parameters(parameters), row(row) {
    // With no branch between them, the loads are in flight together.
    if (parameters.rows.length >= HELD * STRIDE) {
      UNROLL for (int i = 0; i < HELD; ++i) parameters.rows.read_inside(row, first + i * STRIDE, held[i]);
    } else {
      UNROLL for (int i = 0; i < HELD; ++i) parameters.rows.read(row, first + i * STRIDE, held[i]);
    }
  }

  // Calls `work(column, values, centre)`. Both are zero in the padding.
  template <class Work> INLINE void each_run(Work work) const {
    const int end = parameters.code_bytes;
    UNROLL for (int i = 0; i < HELD; ++i)
      if (first + i * STRIDE < end) visit(first + i * STRIDE, held[i], work);
    _Pragma("unroll 1") for (int column = first + HELD * STRIDE; column < end; column += STRIDE) {
      float values[RUN];
      parameters.rows.read(row, column, values);
      visit(column, values, work);
    }
  }

  template <class Work> INLINE void each(Work work) const {
    each_run([&](int, const float (&values)[RUN], const float (&centre)[RUN]) {
      UNROLL for (int i = 0; i < RUN; ++i) work(values[i], centre[i]);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  // Threads past the end repeat the last vector, so that every lane meets the shuffles.
  const i64 place = smaller((i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, parameters.count - 1);
  await_earlier_kernels();
  const Share share(parameters, parameters.first_row + place);

  // Bring it to unit length.
  float factor = 1;
  bool is_wild = false;
  if constexpr (IS_COSINE) {
    double squares = 0;
    share.each([&](double value, float) { squares += value * value; });
    const double inverse = inverse_norm(sum_of_lanes<LANES>(squares));
    is_wild = inverse > 0x1p100 || (0 < inverse && inverse < 0x1p-100);
    factor = is_wild ? 1 : inverse;
  }

  // Find how much of the centre to take out.
  float weight = 1, bias = 0, whole = 0;
  if constexpr (!SMALLEST_FIRST) {
    float along = 0, centre_squares = 0;
    share.each([&](float value, float centre) {
      value = times(value, factor);
      whole += value * value, along += value * centre, centre_squares += centre * centre;
    });
    whole = sum_of_lanes<LANES>(whole), along = sum_of_lanes<LANES>(along), centre_squares = sum_of_lanes<LANES>(centre_squares);
    const bool has_direction = 0x1p-40f < centre_squares && centre_squares < LARGEST_SQUARES;
    weight = has_direction ? along / centre_squares : 0, bias = has_direction ? along / sqrtf(centre_squares) : 0;
  }
  const auto rest_of = [&](float value, float centre) { return __fmaf_rn(-weight, centre, times(value, factor)); };

  float largest = 0, squares = 0;
  share.each([&](float value, float centre) {
    const float rest = rest_of(value, centre);
    largest = fmaxf(largest, fabsf(rest)), squares += rest * rest;
  });
  largest = across_lanes<LANES - 1>(largest, [](float a, float b) { return fmaxf(a, b); }), squares = sum_of_lanes<LANES>(squares);
  if constexpr (SMALLEST_FIRST) whole = squares;
  is_wild |= !(whole <= LARGEST_SQUARES);

  // Round. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float scale = fmaxf(largest / 127, 0x1p-80f), inverse_scale = 1 / scale;
  float errors = 0, kept = 0;
  share.each_run([&](int column, const float (&values)[RUN], const float (&centre)[RUN]) {
    u32 bits[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) {
      const float rest = rest_of(values[i], centre[i]), shifted = __fmaf_rn(rest, inverse_scale, 0x1.8p23f);
      const float code = plus(shifted, -0x1.8p23f), error = __fmaf_rn(-code, scale, rest);
      errors += error * error, kept += code * code, bits[i] = __float_as_uint(shifted);
    }
    const u32 word = permute_bytes(permute_bytes(bits[0], bits[1], 0x40), permute_bytes(bits[2], bits[3], 0x40), 0x5410);
    *reinterpret_cast<u32*>(parameters.codes + place * parameters.code_bytes + column) = word;
  });
  errors = sum_of_lanes<LANES>(errors), kept = sum_of_lanes<LANES>(kept) * scale * scale;

  const float rounding = __longlong_as_double(parameters.rounding_share), spare = SMALLEST_FIRST ? 0 : rounding * whole;
  const float slack_squares = parameters.is_query ? squares + errors / (RHO * RHO) + spare / RHO : errors + RHO * RHO * kept + spare * RHO;
  const float times_two = SMALLEST_FIRST && parameters.is_query ? 2 : 1;
  BoundTerms terms = {times_two * scale, SMALLEST_FIRST ? -squares * (1 - 2 * rounding) : bias, times_two * (1.001f * sqrtf(slack_squares) + LEAST_SLACK)};
  if (is_wild) terms = {0, whole != whole ? whole : 0, __uint_as_float(0x7F800000)};
  if (threadIdx.x % LANES == 0) parameters.terms[place] = terms;
}
