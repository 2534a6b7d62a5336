// The centre of some rows: in each column, the median of the means of GROUPS samples. A plane takes one of those.
#include "search/vectors.cuh"

struct Parameters {
  Vectors<RowFormat, RowScaling, ROW_HAS_RUNS, ROW_ALIGNMENT> rows;
  float* centre;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(32 * GROUPS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  __shared__ float means[GROUPS][32];
  const auto& [rows, centre, count] = parameters;
  const int group = plane_index(), lane = lane_index(), column = smaller<int>(blockIdx.x * 32 + lane, rows.length - 1);
  await_earlier_kernels();
  float mean = 0;
  _Pragma("unroll 8") for (int i = 0; i < GROUP_ROWS; ++i) {
    const float value = rows.at<float>((i * GROUPS + group) * count / (GROUPS * GROUP_ROWS), column);
    mean += fabsf(value) < 0x1p100f ? value / GROUP_ROWS : 0;
  }
  means[group][lane] = mean;
  __syncthreads();
  int below = 0;
  for (int other = 0; other < GROUPS; ++other) below += means[other][lane] < mean || (means[other][lane] == mean && other < group);
  if (below == GROUPS / 2) centre[column] = mean;
}
