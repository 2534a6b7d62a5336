// Packing: from an operand as the caller has it to the panels that a kernel reads.
#pragma once

#include "scales.h"

namespace anygemm {

// A line is a row of a or a column of b. A panel is [depth / group][width][group] numbers, padded with zeros.
struct PanelShape {
    Number number;
    Index width, group, depth;

    Index bytes() const { return width * depth * size_of(number); }
};

struct PackTask {
    const ScaledMatrix& source;  // [lines, k]
    Index k;
    Index first_line, lines;  // At most `lines_per_task`.
    bool flip;  // Flips the top bit of bytes, which moves them by 128 into the range that the kernel takes.
    Byte* panels;
    std::int64_t* line_sums;  // If not null, receives the sum of each line of bytes, before the flip.
};

constexpr Index most_task_lines = 128;

// Enough lines to use whole cache lines of an operand that lies across K.
constexpr Index lines_per_task(Index width) { return round_up(64, width); }

void pack(const PanelShape& shape, const PackTask& task);

// A rectangle of an operand. Each of its numbers holds at least one element.
struct Patch {
    Index line, lines;
    Index first, count;  // In numbers.
};

// Reads a patch of a matrix whose lines have `k` elements. The lines land `stride` bytes apart.
void read_patch(Number number, const ScaledMatrix& source, Index k, Patch patch, Byte* to, Index stride);

}  // namespace anygemm
