// The terms of groups along K, from the caller's arrays to those that a narrow kernel reads.
#pragma once

#include "scales.h"

namespace anygemm {

constexpr Index most_terms = 4096;  // Of one kind that are decoded at once. They must cover 16 lines, or a panel's 64.

// Runs a kernel on lines of b from `line` on. `k` starts a group, unless one group covers all of K.
void multiply_groups(const Kernel& kernel, Block block, const std::optional<Scales>& scales, Index group, Index line,
                     Index k);

// The terms of lines of bytes. Each line has all its starts, then its sums, and then its scales.
class ByteGroups {
public:
    ByteGroups(const Kernel& kernel, Index k, Index group, int sign)
        : group_(group), count_(divide_up(k, group)), sign_(sign), has_sums_(kernel.most_group) {}

    Index line_bytes() const { return 3 * count_ * sizeof(float); }

    // `codes` are those lines of `source`, padded to `depth`.
    void write(const ScaledMatrix& source, Index line, Index lines, const Byte* codes, Index depth, Byte* terms) const;

    void point(Block& block, const Byte* terms, Index k, bool has_scales) const;

private:
    Index group_, count_;
    int sign_;
    bool has_sums_;
};

}  // namespace anygemm
