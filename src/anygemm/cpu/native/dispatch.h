// Which kernels this processor can run.
#pragma once

#include <vector>

#include "kernel.h"

namespace anygemm {

// Best first. Each set can borrow a kernel that it lacks from those after it.
std::vector<const KernelSet*> usable_kernel_sets();

}  // namespace anygemm
