// Sorts the tokens' choices by expert, and keeps their order within each. A block reads them all, for one expert: it
// counts those that come earlier, and then places its own. One more block takes the numbers that name no expert.
#include "config.cuh"
#include "common/ptx.cuh"

struct Parameters {
  const ExpertNumber* chosen;  // [tokens, choices]
  i64 token_stride, choice_stride, choices, count, experts;
  int* offsets;  // The end of each expert's rows.
  int* tokens;   // The token of each row.
  int* places;   // The row of each choice, or -1.
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  __shared__ int earlier_by_plane[32], own_by_plane[32];
  const u32 expert = blockIdx.x, experts = parameters.experts, choices = parameters.choices, planes = blockDim.x / 32, plane = plane_index();
  const u32 share = ceil_div<u32>(parameters.count, blockDim.x) * 32, begin = plane * share + lane_index();
  const auto choice = [&](u32 i) -> u32 {
    if (i >= parameters.count) return experts + 1;
    return smaller<u64>(parameters.chosen[i / choices * parameters.token_stride + i % choices * parameters.choice_stride], experts);
  };
  await_earlier_kernels();

  // Count.
  int earlier = 0, own = 0;
  _Pragma("unroll 8") for (u32 i = 0; i < share; i += 32) {
    const u32 found = choice(begin + i);
    earlier += found < expert, own += found == expert;
  }
  earlier = __reduce_add_sync(~0u, earlier), own = __reduce_add_sync(~0u, own);
  if (lane_index() == 0) earlier_by_plane[plane] = earlier, own_by_plane[plane] = own;
  __syncthreads();
  int row = 0;
  for (u32 i = 0; i < planes; ++i) row += earlier_by_plane[i] + (i < plane) * own_by_plane[i];
  if (threadIdx.x == blockDim.x - 1 && expert < experts) parameters.offsets[expert] = row + own;

  // Place.
  if (own == 0) return;
  _Pragma("unroll 8") for (u32 i = 0; i < share; i += 32) {
    const bool is_own = choice(begin + i) == expert;
    const u32 owners = __ballot_sync(~0u, is_own), place = row + __popc(owners & ((1u << lane_index()) - 1));
    if (is_own) parameters.tokens[place] = (begin + i) / choices, parameters.places[begin + i] = expert < experts ? place : -1;
    row += __popc(owners);
  }
}
