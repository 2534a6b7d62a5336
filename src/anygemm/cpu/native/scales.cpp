#include "scales.h"

#include <algorithm>
#include <functional>

namespace anygemm {
namespace {

constexpr Index chunk = 512;

// Clamped, because another thread may have changed the index since it was checked.
void read_groups(const Matrix& index, Index first, Index count, Index blocks, std::uint64_t* groups) {
    read_row(index, 0, first, count, groups);
    for (Index i = 0; i < count; ++i) groups[i] = std::clamp<std::int64_t>(groups[i], 0, blocks - 1);
}

// Combines each value with the number of its block, where blocks are runs of `size` columns.
template <class Real, class Combine>
void combine_runs(const Matrix& numbers, Index row, Index size, Index column, Index count, Real* __restrict values,
                  Combine combine) {
    if (column + count <= size) {  // As for the scale of a row, which the epilogue meets once for every few sums.
        Real read;
        read_row(numbers, row, 0, 1, &read);
        const Real only = read;  // Its address is nobody's, so the loop vectorises.
        for (Index j = 0; j < count; ++j) values[j] = combine(values[j], only);
        return;
    }
    const Index first = column / size, blocks = (column + count - 1) / size - first + 1;
    Real each[chunk];
    read_row(numbers, row, first, blocks, each);
    if (size == 1) {
        for (Index j = 0; j < count; ++j) values[j] = combine(values[j], each[j]);
        return;
    }
    for (Index block = 0, start = 0; block < blocks; ++block) {
        const Index end = std::min((first + block + 1) * size - column, count);
        for (Index j = start; j < end; ++j) values[j] = combine(values[j], each[block]);
        start = end;
    }
}

// The same where `groups` names the block of each value.
template <class Real, class Combine>
void combine_groups(const Matrix& numbers, Index row, Index blocks, const std::uint64_t* groups, Index count,
                    Real* values, Combine combine) {
    Real each[chunk];
    if (blocks <= chunk) {
        read_row(numbers, row, 0, blocks, each);
        for (Index j = 0; j < count; ++j) values[j] = combine(values[j], each[groups[j]]);
    } else {
        for (Index j = 0; j < count; ++j) read_row(numbers, row, groups[j], 1, each + j);
        for (Index j = 0; j < count; ++j) values[j] = combine(values[j], each[j]);
    }
}

}  // namespace

Scales Scales::at(const ScaleAddresses& addresses) const {
    Scales moved = *this;
    if (scale) moved.scale->data = addresses[0];
    if (zero) moved.zero->data = addresses[1];
    if (global_scale) moved.global_scale->data = addresses[2];
    if (group_index) moved.group_index->data = addresses[3];
    if (offset) moved.offset->data = addresses[4];
    return moved;
}

Scales Scales::transposed() const {
    Scales turned = *this;
    if (scale) turned.scale = scale->transposed();
    if (zero) turned.zero = zero->transposed();
    if (offset) turned.offset = offset->transposed();
    if (group_index) turned.group_axis = group_axis == Axis::rows ? Axis::columns : Axis::rows;
    std::swap(turned.down, turned.across);
    return turned;
}

template <class Real>
void Scales::apply(Index row, Index column, Index count, Real* values) const {
    std::uint64_t block_row = down.size == 1 ? row : row / down.size, groups[chunk];
    if (group_axis == Axis::rows) read_groups(*group_index, row, 1, down.count, &block_row);
    for (Index done = 0; done < count; done += chunk) {
        const Index size = std::min(chunk, count - done);
        if (group_axis == Axis::columns) read_groups(*group_index, column + done, size, across.count, groups);
        const auto step = [&](const Matrix& numbers, auto combine) {
            if (group_axis == Axis::columns)
                combine_groups(numbers, block_row, across.count, groups, size, values + done, combine);
            else
                combine_runs(numbers, block_row, across.size, column + done, size, values + done, combine);
        };
        if (zero) step(*zero, std::minus<Real>());
        if (scale) step(*scale, std::multiplies<Real>());
        if (global_scale) combine_runs(*global_scale, 0, chunk, 0, size, values + done, std::multiplies<Real>());
        if (offset) step(*offset, std::plus<Real>());
    }
}

template <class Real>
void read_scaled_row(const ScaledMatrix& matrix, Index row, Index column, Index count, Real* values) {
    if (sizeof(Real) == sizeof(double) || !matrix.scales->needs_float64) {
        read_row(matrix, row, column, count, values);
        return matrix.scales->apply(row, column, count, values);
    }
    double wide[chunk];
    for (Index done = 0; done < count; done += chunk) {
        const Index size = std::min(chunk, count - done);
        read_scaled_row(matrix, row, column + done, size, wide);
        std::copy_n(wide, size, values + done);
    }
}

template void Scales::apply(Index, Index, Index, float*) const;
template void Scales::apply(Index, Index, Index, double*) const;
template void read_scaled_row(const ScaledMatrix&, Index, Index, Index, float*);
template void read_scaled_row(const ScaledMatrix&, Index, Index, Index, double*);

}  // namespace anygemm
