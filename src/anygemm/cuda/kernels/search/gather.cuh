// Row i of the destination is row `places[i]` of the source, or bytes of `fill` where that is negative.
#include "config.cuh"
#include "common/ptx.cuh"

struct Parameters {
  const char* source;
  char* destination;
  const Place* places;
  i64 count, units, source_stride, destination_stride, fill;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const auto& [source, destination, places, count, units, source_stride, destination_stride, fill] = parameters;
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, row = thread / units, byte = thread % units * UNIT;
  await_earlier_kernels();
  if (row >= count) return;
  const i64 place = places ? places[row] : -1;
  Unit<UNIT> unit;
  memset(&unit, fill, UNIT);
  if (place >= 0) unit = *reinterpret_cast<const Unit<UNIT>*>(source + place * source_stride + byte);
  *reinterpret_cast<Unit<UNIT>*>(destination + row * destination_stride + byte) = unit;
}
