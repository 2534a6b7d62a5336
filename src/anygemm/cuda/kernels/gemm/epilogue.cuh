// From a sum to the value that gets encoded: the steps of the contract, each rounded by itself.
#pragma once
#include "common/residues.cuh"
#include "gemm/problem.cuh"

using Scalar = Value<EpilogueFormat>;

template <class T> INLINE T activate(T x) {
  if constexpr (ACTIVATION == Activation::RELU) return x < 0 ? 0 : x;
  else if constexpr (ACTIVATION == Activation::GELU) return T(0.5) * x * (1 + erf(x * T(0.70710678118654752440)));
  else if constexpr (ACTIVATION == Activation::SILU && is_same<T, float>) return __fdividef(x, 1 + __expf(-x));
  else if constexpr (ACTIVATION == Activation::SILU) return x / (1 + exp(-x));
  else return x;
}

template <class T> INLINE T from_parts(const double (&parts)[2]) {
  if constexpr (is_complex<T>) return convert<T>(Complex<double>{parts[0], parts[1]});
  else return T(parts[0]);
}

// What the elements of one row, or of one column, have in common.
struct RowTerms { int count; Scalar scale; };
struct ColumnTerms { int count; Scalar scale, bias, gate_scale; };

class Epilogue {
  const Problem& problem;
  const u32 batch;
  const Scalar alpha, beta;
  const bool reads_c;
  const char* const c_start;
  const Modulus modulus;  // For a plane of a wide product.

  INLINE int count(const Matrix& counts, int index) const {
    return USES_ROW_COUNTS ? reinterpret_cast<const int*>(counts.start(problem.batch, batch))[index] : 0;
  }

  // The scales that do not change along K.
  template <class S> INLINE Scalar late_scale(const Scales& scales, int index) const {
    if constexpr (S::any) {
      const ScaleReader<S, Scalar> reader(scales, problem.batch, batch);
      return times(reader.scale(reader.load(index, 0)), reader.global_scale());
    } else {
      return {};
    }
  }

  template <class T> INLINE auto finish_bits(T sum, RowTerms row, ColumnTerms column) const {
    if constexpr (USES_ROW_COUNTS) sum = u32(row.count) + u32(column.count) - 2 * u32(sum);  // From AND to XOR.
    if constexpr (SIGN_PRODUCT) sum = (T(problem.k) - sum) - sum;
    return sum;
  }

  template <class T> INLINE auto remove_steps(T sum) const {
    if constexpr (SUM_EXPONENT == 0) return sum;
    else return float(sum) * power_of_two(SUM_EXPONENT);
  }

  template <class T> INLINE Scalar scaled(T sum, Scalar row_scale, Scalar column_scale) const {
    Scalar x = convert<Scalar>(sum);
    if constexpr (ALateScaling::any) x = times(x, row_scale);
    if constexpr (BLateScaling::any) x = times(x, column_scale);
    return x;
  }

  INLINE Scalar c_at(int row, int column) const {
    row = smaller<int>(row, problem.m - 1), column = smaller<int>(column, problem.n - 1);
    return convert<Scalar>(decode<CFormat>(problem.c.load<CFormat, C_ALIGNMENT>(c_start, row, column)));
  }

 public:
  INLINE Epilogue(const Problem& problem, u32 batch)
      : problem(problem),
        batch(batch),
        alpha(from_parts<Scalar>(problem.alpha)),
        beta(from_parts<Scalar>(problem.beta)),
        reads_c(HAS_C && (problem.beta[0] != 0 || problem.beta[1] != 0)),
        c_start(problem.c.start(problem.batch, batch)),
        modulus{Moduli::at(batch % Moduli::count), Inverses::at(batch % Moduli::count)} {}

  // Positions past an edge repeat the last row or column, so that a tile needs no other bounds check.
  INLINE RowTerms row_terms(int row) const {
    row = smaller<int>(row, problem.m - 1);
    return {count(problem.a_counts, row), late_scale<ALateScaling>(problem.a_scales, row)};
  }

  INLINE ColumnTerms column_terms(int column) const {
    column = smaller<int>(column, problem.n - 1);
    ColumnTerms terms = {count(problem.b_counts, column), late_scale<BLateScaling>(problem.b_scales[0], column)};
    if constexpr (GATED) terms.gate_scale = late_scale<BLateScaling>(problem.b_scales[GATED], column);
    if constexpr (HAS_BIAS) {
      const char* start = problem.bias.start(problem.batch, batch);
      terms.bias = convert<Scalar>(decode<BiasFormat>(problem.bias.load<BiasFormat, 1>(start, 0, column)));
    }
    return terms;
  }

  template <class T> INLINE auto apply(T raw, int row, int column, RowTerms row_terms, ColumnTerms column_terms, T gate = {}) const {
    const auto sum = remove_steps(finish_bits(raw, row_terms, column_terms));
    constexpr bool HAS_STEPS = HAS_ALPHA || HAS_C || HAS_BIAS || ACTIVATION != Activation::NONE || GATED;
    if constexpr (Moduli::constant(0) > 0) {
      return modulus.byte_of(sum);
    } else if constexpr (!ALateScaling::any && !BLateScaling::any && !HAS_STEPS) {
      return sum;
    } else {
      Scalar x = scaled(sum, row_terms.scale, column_terms.scale);
      if constexpr (HAS_ALPHA) x = times(x, alpha);
      if constexpr (C_IS_FACTOR) return times(activate(x), c_at(row, column));
      if constexpr (HAS_C)
        if (reads_c) x = plus(x, times(beta, c_at(row, column)));
      if constexpr (HAS_BIAS) x = plus(x, column_terms.bias);
      if constexpr (GATED) return times(activate(scaled(remove_steps(gate), row_terms.scale, column_terms.gate_scale)), x);
      else return activate(x);
    }
  }
};
