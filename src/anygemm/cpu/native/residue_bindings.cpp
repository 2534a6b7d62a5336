// The passes of a wide product over whole matrices. Addresses and sizes are trusted: Python has checked them.
#include <nanobind/stl/array.h>

#include <algorithm>

#include "../../native/launcher/steps.h"
#include "epilogue.h"
#include "pool.h"
#include "residues.h"

namespace anygemm {
namespace {

using namespace nb::literals;

// A matrix's address, and the bytes from row to row.
using Rows = std::pair<Pointer, Index>;

constexpr Index lines_together = 16;  // Neighbouring lines of a transposed operand share their cache lines.
constexpr Index read_at_once = 256;
constexpr Index elements_per_thread = 1 << 14;

template <class T = Byte>
T* row_of(Rows rows, Index row) {
    return reinterpret_cast<T*>(rows.first + row * rows.second);
}

template <class Work>
void for_tasks(Index count, Index elements, const Work& work) {
    with_team(int(std::min<Index>(elements / elements_per_thread + 1, 1024)),
              [&](Team& team) { return team.for_each(count, work); });
}

template <class Visitor>
void with_wide_type(Number number, const Visitor& visit) {
    with_operand_type(number == Number::int64 ? Number::uint64 : number, [&](auto zero) {
        if constexpr (sizeof zero >= 4) visit(zero);
    });
}

// Floats are split from `values`. Unless that is the source itself, they are read into it first.
void split(const Splitter& splitter, Matrix source, Pointer address, Number number, std::array<Index, 2> shape,
           Rows values, Rows planes, Index plane_stride, Rows magnitudes, Pointer facts) {
    const Index lines = shape[0], k = shape[1];
    source.data = reinterpret_cast<Byte*>(address);
    with_wide_type(number, [&](auto zero) {
        using T = decltype(zero);
        for_tasks(divide_up(lines, lines_together), lines * k, [&](Index task) {
            const Index begin = task * lines_together, end = std::min(begin + lines_together, lines);
            for (Index first = 0; first < k && values.first != address; first += read_at_once) {
                const Index count = std::min(read_at_once, k - first);
                for (Index line = begin; line < end; ++line) {
                    if constexpr (std::is_integral_v<T>) {
                        T numbers[read_at_once];
                        read_row(source, line, first, count, numbers);
                        splitter.split_integers(numbers, count, row_of(planes, line) + first, plane_stride);
                    } else {
                        read_row(source, line, first, count, row_of<T>(values, line) + first);
                    }
                }
            }
            if constexpr (!std::is_integral_v<T>) {
                for (Index line = begin; line < end; ++line) {
                    reinterpret_cast<LineFacts*>(facts)[line] = splitter.split(
                        row_of<T>(values, line), k, row_of(planes, line), plane_stride, row_of(magnitudes, line));
                }
            }
        });
    });
}

void rebuild(const Rebuilder& rebuilder, const Epilogue& steps, Number number, std::array<Index, 3> shape, Rows sums,
             Index plane_stride, Rows sizes, std::array<Pointer, 2> facts, std::array<Rows, 2> values,
             std::array<Pointer, 3> out_c_bias, Scalar alpha, Scalar beta) {
    constexpr Index width = Rebuilder::longest_stretch;
    const Index m = shape[0], n = shape[1], k = shape[2], across = divide_up(n, width * 4);
    const auto result = [&](int i) { return reinterpret_cast<Byte*>(out_c_bias[i]); };
    const Epilogue epilogue = steps.at(result(0), result(1), result(2), alpha, beta);
    const auto line = [&](int side, Index index) {
        return reinterpret_cast<const LineFacts*>(facts[side] + index * sizeof(LineFacts));
    };
    with_wide_type(number, [&](auto zero) {
        for_tasks(m * across, m * n, [&](Index task) {
            // Neighbouring tasks have the same columns, whose lines the sums in order read.
            const Index row = task % m, begin = task / m * width * 4;
            for (Index column = begin; column < std::min(begin + width * 4, n); column += width) {
                const Index count = std::min(width, n - column);
                decltype(zero) totals[width];
                rebuilder.rebuild(
                    {row_of(sums, row) + column * (rebuilder.has_long_sums ? 8 : 4), plane_stride, count,
                     row_of<std::uint16_t>({sizes.first + 2 * column, sizes.second}, row), line(0, row),
                     line(1, column), row_of(values[0], row), row_of(values[1], column), values[1].second, k},
                    totals);
                epilogue.apply({totals, number, width, row, 1, column, count});
            }
        });
    });
}

}  // namespace

void bind_residues(nb::module_& module) {
    using Numbers = std::vector<int>;
    nb::class_<Splitter>(module, "Splitter")
        .def(nb::init<std::vector<std::array<int, 3>>, int, bool, bool>(), nb::kw_only(), "planes"_a, "squares_bits"_a,
             "is_signed"_a, "uses_avx2"_a)
        .def("split", split);
    nb::class_<Rebuilder>(module, "Rebuilder")
        .def(nb::init<Numbers, Numbers, Numbers, Numbers, int, bool, float, bool>(), nb::kw_only(), "moduli"_a,
             "weights"_a, "fractions"_a, "period"_a, "fraction_bits"_a, "has_long_sums"_a, "tolerance"_a, "uses_avx2"_a)
        .def("rebuild", rebuild);
}

}  // namespace anygemm
