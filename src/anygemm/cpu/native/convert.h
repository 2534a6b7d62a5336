// Passes that take whole arrays to another format, a few thousand elements at a time.
#pragma once

#include "batch.h"
#include "pool.h"
#include "scales.h"

namespace anygemm {

// A window of each matrix of `source` becomes a whole matrix of `target`.
struct Conversion {
    ScaledMatrix source;
    Matrix target;
    Number number;  // What the values pass through.
    Index row, rows, column, columns;
    Batch<2 + part_count> batch;  // Of the source, the target and the parts, as are the addresses.

    // False if it was interrupted.
    bool run(const std::array<Byte*, 2 + part_count>& addresses, Team& team) const;
};

// To int8, with a float32 scale, or an e8m0 one, for each `group` of a row.
// It takes the steps of formats/quantizing.py, bit for bit.
struct Quantizer {
    Matrix source;  // One row.
    Index columns, group;
    float span;
    bool is_microscaled;
    Batch<3> rows;  // Of the source, the codes and the scales.

    bool run(const std::array<Byte*, 3>& addresses, Team& team) const;
};

}  // namespace anygemm
