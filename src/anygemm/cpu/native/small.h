// A batch of products that are too small for the loop nest.
#pragma once

#include "batch.h"
#include "epilogue.h"
#include "pool.h"

namespace anygemm {

constexpr Index small_bytes = 32 << 10;  // The most of one matrix, in the kernel's numbers.

struct SmallProducts {
    Kernel kernel;
    Matrix a, b;  // [m, k] and [k, n]
    Epilogue epilogue;
    Number sum;
    Index m, n, k;
    std::array<bool, 3> own_format;  // Whether a and b hold the kernel's numbers, and `out` takes its sums as they are.
    Batch<5> batch;                  // Of a, b, out, c and bias, as are the addresses.
    Index products_per_task;

    // False if it was interrupted.
    bool run(const std::array<Byte*, 5>& addresses, std::complex<double> alpha, std::complex<double> beta,
             Team& team) const;
};

}  // namespace anygemm
