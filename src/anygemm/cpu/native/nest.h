// The one loop nest. Python chooses every size in it.
#pragma once

#include "epilogue.h"
#include "groups.h"
#include "pool.h"

namespace anygemm {

// The bytes of sums that each thread owns, and of gathered weights on its stack.
constexpr Index sums_bytes = 512 << 10, gather_bytes = 16 << 10;

// A rectangle of one product of the batch, small enough for its operands to fit the workspace.
struct Piece {
    std::int64_t a, b, out, c, bias;  // The byte offset of each matrix of that product.
    std::int64_t row, rows, column, columns;
    std::array<std::int64_t, part_count> scales[2];  // The same for the parts of each of the caller's operands.
};

// How the kernel gets at b: in packed panels, in place (with its groups' terms decoded, if `scaled`), or through a
// small buffer of decoded lines.
enum class Access { packed, in_place, scaled, gathered };

struct Operand {
    ScaledMatrix matrix;  // [lines, k]
    int position;         // Which of the caller's operands it is: a transposed product exchanges them.
    bool flip;
    std::int64_t sum_factor;  // What each line's sum is multiplied by and added to the results; see `Nest::scale`.
    // Piece i is packed into slot i % slots, unless the slot holds those lines already. Line sums, or the terms
    // of groups, follow the panels.
    Index offset, slots, slot_bytes, panel_bytes;
};

struct Arguments {
    Byte *a, *b, *out, *c, *bias, *workspace;
    std::complex<double> alpha, beta;
    ScaleAddresses scales[2];
    const Search* search;

    ScaleAddresses scales_of(const Piece& piece, int position) const {
        ScaleAddresses addresses = scales[position];
        for (int i = 0; i < part_count; ++i) addresses[i] += piece.scales[position][i];
        return addresses;
    }
};

struct Nest {
    Kernel kernel;
    Operand a, b;
    Epilogue epilogue;
    Index k;
    Index depth;  // The numbers in a packed line, with its padding.
    Index group;  // The elements that share their terms, for `Access::scaled`.
    int sign;     // See `Block`.
    Access access;
    bool across;     // The kernel is an "axpy".
    Number weights;  // What gathered lines are decoded to.
    Number sum;      // What the epilogue receives.
    bool widens;     // The kernel's int32 sums move to int64 after each depth block.
    // An integer result is scale * sum + constant + the two operands' line sums, each times its factor.
    std::int64_t scale, constant;
    Index block_rows, strip_columns;  // The sums that a thread holds at once.
    Index depth_block;                // The numbers of K in one call of the kernel.
    Index task_columns;               // The most in one task.
    bool keeps_b;  // A task's columns of b stay in the cache for the next task, so it is a that is prefetched.
    Index tasks_per_thread;
    Index pieces_per_round;
    bool mirrors;  // If a and b turn out to be the same lines, only the upper triangle of sums is computed.

    // False if it was interrupted.
    bool run(const Piece* pieces, Index count, const Arguments& call, Team& team) const;
};

}  // namespace anygemm
