// Runs the usable sets' micro-kernels on bytes from a test, for processors that
// only an emulator provides.
//
// It prints a line for each kernel, best set first, and then an empty line. A
// request is a `Request` and then its arrays, each after its size in bytes; the
// reply is the sums.
#include <array>
#include <cstdio>
#include <vector>

#include "dispatch.h"

using namespace anygemm;

struct Request {
    std::int64_t kernel, rows, columns, depth, a_stride, b_stride, sums_stride, groups, group, sign;
};

enum Array { a, b, sums, values, scales, zeros, offsets, a_scales, a_sums, a_starts, array_count };

using Arrays = std::array<std::vector<Byte>, array_count>;

void multiply(const Kernel& kernel, const Request& request, Arrays& arrays) {
    const auto floats = [&](Array which) {
        return arrays[which].empty() ? nullptr : reinterpret_cast<const float*>(arrays[which].data());
    };
    if (kernel.arrange_a) kernel.arrange_a(arrays[a].data(), arrays[a].size());
    kernel.multiply({arrays[a].data(),    arrays[b].data(), arrays[sums].data(),
                     request.sums_stride, request.depth,    true,
                     arrays[b].data(),    request.rows,     request.columns,
                     request.a_stride,    request.b_stride, floats(values),
                     int(request.sign),   floats(scales),   floats(zeros),
                     floats(offsets),     request.groups,   request.group,
                     floats(a_scales),    floats(a_sums),   reinterpret_cast<const std::int32_t*>(floats(a_starts)),
                     request.groups});
}

// Each of the row kernels in turn, from `values` and `b`, into rows of `sums`.
void convert(const Request& request, Arrays& arrays) {
    const RowKernels& kernels = row_kernels();
    const auto* const floats = reinterpret_cast<const float*>(arrays[values].data());
    const auto row = [&](int index) {
        return reinterpret_cast<float*>(arrays[sums].data()) + index * request.sums_stride;
    };
    kernels.read_float16(arrays[b].data(), request.columns, row(0));
    kernels.read_bfloat16(arrays[b].data(), request.columns, row(1));
    kernels.write_float16(floats, request.columns, reinterpret_cast<Byte*>(row(2)));
    kernels.write_bfloat16(floats, request.columns, reinterpret_cast<Byte*>(row(3)));
    kernels.write_int8(floats, request.columns, 2, reinterpret_cast<Byte*>(row(4)));
    *row(5) = kernels.largest_magnitude(floats, request.depth);
}

int main() {
    std::vector<const Kernel*> kernels;
    for (const KernelSet* set : usable_kernel_sets()) {
        for (const Kernel* each = set->kernels; each < set->kernels + set->count; ++each) {
            std::printf("%s %s,%d,%d,%d\n", set->name, each->name, each->rows, each->columns, each->a_group);
            kernels.push_back(each);
        }
    }
    std::printf("\n");
    std::fflush(stdout);

    for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1; std::fflush(stdout)) {
        Arrays arrays;
        for (std::vector<Byte>& bytes : arrays) {
            std::int64_t size;
            if (std::fread(&size, sizeof size, 1, stdin) != 1) return 1;
            bytes.resize(size);
            if (std::fread(bytes.data(), 1, size, stdin) != bytes.size()) return 1;
        }
        request.kernel < 0 ? convert(request, arrays) : multiply(*kernels[request.kernel], request, arrays);
        std::fwrite(arrays[sums].data(), 1, arrays[sums].size(), stdout);
    }
}
