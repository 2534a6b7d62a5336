// Which kernels this processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernel.h"

namespace anygemm {

// Best first. Each set can borrow a kernel that it lacks from those after it.
std::vector<const KernelSet*> usable_kernel_sets();

// Those that reading, writing and quantizing use: at first the best, and then those of the set that Python names.
const RowKernels& row_kernels();
void use_row_kernels(std::string_view instruction_set);

}  // namespace anygemm
