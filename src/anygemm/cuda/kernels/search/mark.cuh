// Allows the live rows whose ids are wanted. A thread finds one id by a binary search.
#include "common/matrix.cuh"
#include "common/ptx.cuh"

struct Parameters {
  Matrix wanted;
  const i64 *ids, *rows;  // Null if each id is its row.
  const u8* alive;
  u8* allowed;
  i64 count, size;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const auto& [wanted, ids, rows, alive, allowed, count, size] = parameters;
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  await_earlier_kernels();
  if (thread >= count) return;
  const i64 id = decode<IdFormat>(wanted.load<IdFormat, IdFormat::bytes>(wanted.data, 0, thread));
  if (IdFormat::family == Family::UNSIGNED && id < 0) return;

  i64 row = id < size ? id : -1;
  if (ids) {
    i64 low = 0, high = size;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (ids[middle] < id) low = middle + 1;
      else high = middle;
    }
    row = low < size && ids[low] == id ? rows[low] : -1;
  }
  if (row >= 0 && (!alive || alive[row])) allowed[row] = 1;
}
