// Each row's sum of squares, which for bits is their count, or as a float its inverse root. One plane takes a row.
#include "search/vectors.cuh"

struct Parameters {
  Vectors<RowFormat, RowScaling, ROW_HAS_RUNS, ROW_ALIGNMENT> rows;
  Norm* norms;
  i64 first_row, count;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const auto& [rows, norms, first_row, count] = parameters;
  const i64 row = i64(blockIdx.x) * (THREADS / 32) + plane_index();
  await_earlier_kernels();
  if (row >= count) return;
  using Total = Choose<is_same<Norm, int>, int, double>;
  Total squares = 0;
  for (int column = 8 * lane_index(); column < rows.length; column += 8 * 32) {
    Norm values[8];
    rows.read(first_row + row, column, values);
    UNROLL for (const Total value : values) squares += value * value;
  }
  squares = sum_of_lanes<32>(squares);
  if constexpr (is_same<Norm, int>) norms[row] = squares;
  else norms[row] = is_same<Norm, float> ? fmin(inverse_norm(squares), 0x1p127) : inverse_norm(squares);
}
