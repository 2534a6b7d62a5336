#include "groups.h"

#include <algorithm>
#include <utility>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace anygemm {
namespace {

constexpr Index slack = 16;  // A kernel reads whole vectors of terms.

// Some lines' terms, for groups that may be shorter than the caller's blocks.
struct Window {
    const Scales& from;
    Index group, line, lines, first_group, groups;

    void read(const Matrix& numbers, float* to) const {
        const Index size = from.across.size, first = first_group * group / size;
        const Index blocks = ((first_group + groups) * group - 1) / size - first + 1,
                    repeats = std::max<Index>(size / group, 1);
        if (from.down.size == 1 && blocks == groups && numbers.row_stride == groups * numbers.column_stride)
            return read_row(numbers, line, first, lines * groups, to);  // The lines are one run.
        for (Index j = 0; j < lines; ++j, to += groups) {
            read_row(numbers, from.down.size == 1 ? line + j : (line + j) / from.down.size, first, blocks, to);
            for (Index block = blocks - 1, end = groups; blocks < groups && block >= 0; --block) {
                const Index start = std::max<Index>((first + block) * repeats - first_group, 0);
                std::fill(to + start, to + std::exchange(end, start), float(to[block]));
            }
        }
    }

    void read_scales(float* to) const {
        from.scale ? read(*from.scale, to) : void(std::fill_n(to, lines * groups, 1.0f));
        if (!from.global_scale) return;
        float global_scale;
        read_row(*from.global_scale, 0, 0, 1, &global_scale);
        for (Index i = 0; i < lines * groups; ++i) to[i] *= global_scale;
    }
};

std::int32_t sum_of_16(const Byte* codes) {
#if defined(__SSE2__)
    const __m128i flipped = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)) ^ _mm_set1_epi8(-128);
    const __m128i halves = _mm_sad_epu8(flipped, _mm_setzero_si128());
    return std::int32_t(halves[0] + halves[1]) - 16 * 128;
#else
    std::int32_t sum = 0;
    for (int i = 0; i < 16; ++i) sum += std::int8_t(codes[i]);
    return sum;
#endif
}

// How many lines have scales that a kernel can read where they lie.
Index lines_in_place(const Scales& from, Index group) {
    if (!from.scale || from.zero || from.offset || from.global_scale) return 0;
    const Matrix& scale = *from.scale;
    const bool fits = scale.coding == Coding::float32 && scale.column_stride == sizeof(float) && scale.row_stride > 0;
    if (!fits || from.down.size != 1 || from.across.size != group) return 0;
    return from.down.count - divide_up(slack * sizeof(float), scale.row_stride);
}

}  // namespace

void multiply_groups(const Kernel& kernel, Block block, const std::optional<Scales>& scales, Index group, Index line,
                     Index k) {
    alignas(64) float terms[3][most_terms + slack];
    const Index groups = divide_up(block.depth, group), step = kernel.row_step > 1 ? 64 : 16,
                end = line + block.columns;
    const Index in_place = scales ? lines_in_place(*scales, group) : 0;
    block.group = group;
    while (line < end) {
        block.columns = in_place >= end ? end - line : std::max<Index>(in_place - line, 0) / step * step;
        if (block.columns) {
            const Matrix& scale = *scales->scale;
            block.scales = reinterpret_cast<const float*>(scale.data + line * scale.row_stride) + k / group;
            block.scales_stride = scale.row_stride / sizeof(float);
        } else {
            block.columns = std::min(most_terms / groups / step * step, end - line);
            block.scales = terms[0], block.scales_stride = scales ? groups : 0;
            if (scales) {
                const Window window{*scales, group, line, block.columns, k / group, groups};
                window.read_scales(terms[0]);
                if (scales->zero) window.read(*scales->zero, terms[1]), block.zeros = terms[1];
                if (scales->offset) window.read(*scales->offset, terms[2]), block.offsets = terms[2];
            } else {
                std::fill_n(terms[0], groups, 1.0f);
            }
        }
        kernel.multiply(block);
        line += block.columns, block.b += block.columns * block.b_stride;
        block.sums = static_cast<float*>(block.sums) + block.columns;
    }
}

void ByteGroups::write(const ScaledMatrix& source, Index line, Index lines, const Byte* codes, Index depth,
                       Byte* terms) const {
    for (Index i = 0; i < lines; ++i, codes += depth, terms += line_bytes()) {
        auto* const starts = reinterpret_cast<std::int32_t*>(terms);
        float* const sums = reinterpret_cast<float*>(terms) + count_;
        if (source.scales) Window{*source.scales, group_, line + i, 1, 0, count_}.read_scales(sums + count_);
        if (!has_sums_) continue;
        for (Index each = 0; each < count_; ++each) {
            std::int32_t sum = 0;
            for (Index first = 0; first < group_; first += 16) sum += sum_of_16(codes + each * group_ + first);
            starts[each] = -sign_ * sum, sums[each] = float(sum);
        }
    }
}

void ByteGroups::point(Block& block, const Byte* terms, Index k, bool has_scales) const {
    block.a_starts = reinterpret_cast<const std::int32_t*>(terms) + k / group_;
    block.a_sums = reinterpret_cast<const float*>(block.a_starts) + count_;
    block.a_scales = has_scales ? block.a_sums + count_ : nullptr;
    block.a_groups_stride = 3 * count_;
}

}  // namespace anygemm
