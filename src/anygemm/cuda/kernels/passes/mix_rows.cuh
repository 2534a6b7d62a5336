// Each row of the result is a weighted sum of some rows of the source, taken in the order of its list.
// With one row in each list and no shares, that is a gather.
#include "common/codec.cuh"
#include "config.cuh"
#include "common/ptx.cuh"

struct Parameters {
  const char *source, *shares;
  const int* places;  // [rows, CHOICES]. A negative one adds nothing.
  char* out;
  i64 source_stride, out_stride, share_strides[2], rows, runs;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  using Values = Run<RowFormat, WIDTH>;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 row = index / u32(parameters.runs), byte = (index - row * parameters.runs) * Values::bytes;
  await_earlier_kernels();
  if (row >= parameters.rows) return;

  Real sums[WIDTH] = {};
  _Pragma("unroll 8") for (int choice = 0; choice < CHOICES; ++choice) {
    const int place = parameters.places[row * CHOICES + choice];
    const Values values = Values::load<Values::bytes>(parameters.source + larger(place, 0) * parameters.source_stride + byte);
    Real share = 1;
    if constexpr (HAS_SHARES) {
      const char* at = parameters.shares + row * parameters.share_strides[0] + choice * parameters.share_strides[1];
      share = decode<ShareFormat>(Run<ShareFormat, 1>::load<ShareFormat::bytes>(at).get(0));
    }
    UNROLL for (int i = 0; i < WIDTH; ++i)
      if (place >= 0) sums[i] = multiply_add(Real(decode<RowFormat>(values.get(i))), share, sums[i]);
  }
  Values result = {};
  UNROLL for (int i = 0; i < WIDTH; ++i) result.put(i, encode<RowFormat>(sums[i]));
  result.store<Values::bytes>(parameters.out + row * parameters.out_stride + byte);
}
