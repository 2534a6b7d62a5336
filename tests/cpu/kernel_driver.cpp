// Runs the best usable set's micro-kernels on bytes from a test, for processors
// that only an emulator provides.
//
// It prints the set's name and a line for each kernel, then an empty line. Each
// request is eleven int64 values followed by the bytes of a, b, the sums, and
// the scales with the zero points; the reply is the sums.
#include <cstdio>
#include <vector>

#include "dispatch.h"

using namespace anygemm;

struct Request {
  std::int64_t kernel, rows, columns, depth, a_bytes, b_bytes, b_stride,
      sums_bytes, sums_stride, scales_bytes, group;
};

int main() {
  const KernelSet &set = *usable_kernel_sets().front();
  std::printf("%s\n", set.name);
  for (const Kernel *each = set.kernels; each < set.kernels + set.count;
       ++each) {
    std::printf("%s,%d,%d,%d\n", each->name, each->rows, each->columns,
                each->a_group);
  }
  std::printf("\n");
  std::fflush(stdout);

  for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;
       std::fflush(stdout)) {
    std::vector<Byte> a(request.a_bytes), b(request.b_bytes),
        sums(request.sums_bytes), scales(request.scales_bytes);
    for (std::vector<Byte> *bytes : {&a, &b, &sums, &scales}) {
      if (std::fread(bytes->data(), 1, bytes->size(), stdin) != bytes->size())
        return 1;
    }
    const auto *const floats = reinterpret_cast<const float *>(scales.data());
    const Index groups =
        request.scales_bytes / (2 * sizeof(float)) / request.columns;
    set.kernels[request.kernel].multiply(
        {a.data(), b.data(), sums.data(), request.sums_stride, request.depth,
         true, b.data(), request.rows, request.columns,
         request.a_bytes / request.rows, request.b_stride, floats,
         floats + groups * request.columns, groups, request.group});
    std::fwrite(sums.data(), 1, sums.size(), stdout);
  }
}
