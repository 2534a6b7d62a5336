// The leading axes of some arrays of one shape, walked without a table.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernel.h"

namespace anygemm {

template <std::size_t Arrays>
struct Batch {
    using Offsets = std::array<Index, Arrays>;
    using BatchAxis = std::pair<Index, Offsets>;  // Its size, and each array's stride in bytes.

    std::vector<BatchAxis> axes;  // One or more.

    Index size() const {
        Index size = 1;
        for (const BatchAxis& axis : axes) size *= axis.first;
        return size;
    }

    // Calls `visit` with the offsets of `count` matrices in turn.
    template <class Visitor>
    void walk(Index first, Index count, const Visitor& visit) const {
        const Offsets steps = axes.back().second;
        while (count > 0) {
            Offsets offsets = {};
            Index rest = first;
            for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= axis++->first) {
                for (std::size_t i = 0; i < Arrays; ++i) offsets[i] += rest % axis->first * axis->second[i];
            }
            const Index run = std::min(count, axes.back().first - first % axes.back().first);
            for (Index done = 0; done < run; ++done) {
                visit(offsets);
                for (std::size_t i = 0; i < Arrays; ++i) offsets[i] += steps[i];
            }
            first += run, count -= run;
        }
    }
};

}  // namespace anygemm
