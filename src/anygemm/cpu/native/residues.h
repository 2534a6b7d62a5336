// The loops that split wide numbers into planes of bytes, and rebuild sums from the planes' products.
// `contract/residues.py` has their tables, and `reference.py` states what they give. They touch one line at a time.
#pragma once

#include <array>
#include <complex>
#include <vector>

#include "kernel.h"

namespace anygemm {

// A row of a, or a column of b. `slack` and `size` count in the unit of its plane of magnitudes.
struct LineFacts {
    float size;           // At least the sum of its magnitudes. NaN if it is not finite.
    std::uint16_t slack;  // In bfloat16: the step that it was rounded to, or 0 if that changed nothing.
    std::int16_t shift;   // It was multiplied by 2 to this power.
};

struct Splitter {
    std::vector<std::array<int, 3>> planes;  // Each one's modulus, root and byte.
    int squares_bits;
    bool is_signed;
    bool uses_avx2;

    // The planes lie `stride` apart.
    template <class T>
    LineFacts split(const T* line, Index k, Byte* first_plane, Index stride, Byte* magnitudes) const;
    void split_integers(const std::uint64_t* line, Index k, Byte* first_plane, Index stride) const;
};

// Some neighbours in a row of the result, and what is known of them.
struct Stretch {
    const Byte* sums;  // The first plane's.
    Index plane_stride, count;
    // The rest is for floats.
    const std::uint16_t* sizes;
    const LineFacts *row, *columns;
    const Byte *a, *b;  // The lines themselves, in the sum's format.
    Index b_stride, k;
};

struct Rebuilder {
    static constexpr Index longest_stretch = 128;

    std::vector<int> moduli;  // None if the planes are whole bytes.
    std::vector<int> weights, fractions, period;
    int fraction_bits;
    bool has_long_sums;  // int64, and not int32.
    float tolerance;
    bool uses_avx2;

    template <class T>
    void rebuild(const Stretch& stretch, T* totals) const;
};

}  // namespace anygemm
