#include "convert.h"

#include <cmath>

#include "dispatch.h"

namespace anygemm {
namespace {

constexpr Index chunk = 2048, elements_per_task = 1 << 16;
constexpr Index turned_width = 256;  // The cache lines that a row across a column-major matrix may hold at once.

// Floats that lie side by side need no copy.
template <class T>
T* in_place(const Matrix& matrix, Index row, Index column) {
    constexpr Coding own = is_complex<T> ? (sizeof(T) == 8 ? Coding::complex64 : Coding::complex128)
                                         : (sizeof(T) == 4 ? Coding::float32 : Coding::float64);
    if (std::is_integral_v<T> || matrix.coding != own || matrix.column_stride != sizeof(T)) return nullptr;
    Byte* const first = matrix.data + row * matrix.row_stride + column * sizeof(T);
    return reinterpret_cast<std::uintptr_t>(first) % alignof(T) ? nullptr : reinterpret_cast<T*>(first);
}

template <class Read, class Written>
bool convert(const Conversion& job, const std::array<Byte*, 2 + part_count>& at, Team& team) {
    const bool is_turned = job.rows > 1 && std::abs(job.source.row_stride) < std::abs(job.source.column_stride);
    const Index width = std::min(job.columns, is_turned ? turned_width : elements_per_task);
    const Index height = std::min(job.rows, elements_per_task / width), matrices = job.batch.size();
    const Index together = elements_per_task / (width * height), across = divide_up(job.columns, width);
    const Index each = across * divide_up(job.rows, height);
    return team.for_each(divide_up(matrices, together) * each, [&](Index task) {
        const Index first = task / each * together, top = task % each / across * height, left = task % across * width;
        const Index bottom = std::min(top + height, job.rows), right = std::min(left + width, job.columns);
        alignas(64) Byte buffer[chunk * sizeof(Read)];
        job.batch.walk(first, std::min(together, matrices - first), [&](const auto& offsets) {
            ScaleAddresses addresses;
            for (int i = 0; i < part_count; ++i) addresses[i] = at[2 + i] + offsets[2 + i];
            const ScaledMatrix source = job.source.at(at[0] + offsets[0], addresses);
            const Matrix target = job.target.at(at[1] + offsets[1]);
            for (Index i = top; i < bottom; ++i) {
                for (Index j = left; j < right; j += chunk) {
                    const Index count = std::min(chunk, right - j), row = job.row + i, column = job.column + j;
                    Read* const last_place = in_place<Read>(target, i, j);
                    Read* values = last_place || source.scales ? nullptr : in_place<Read>(source, row, column);
                    if (!values)
                        read_values(source, row, column, count,
                                    values = last_place ? last_place : reinterpret_cast<Read*>(buffer));
                    if (!last_place) write_row(target, i, j, count, reinterpret_cast<const Written*>(values));
                }
            }
        });
    });
}

void quantize_row(const Quantizer& job, const Matrix& source, Byte* codes, Byte* scales) {
    const RowKernels& kernels = row_kernels();
    alignas(64) float buffer[chunk];
    Index held = -chunk;  // The first column in the buffer.
    const auto for_chunks = [&](Index first, Index end, const auto& visit) {
        if (const float* const values = in_place<float>(source, 0, first)) return visit(values, first, end - first);
        for (Index count; first < end; first += count) {
            if (first < held || first >= held + chunk) {
                held = first / chunk * chunk;
                read_row(source, 0, held, std::min(chunk, job.columns - held), buffer);
            }
            visit(buffer + (first - held), first, count = std::min(end, held + chunk) - first);
        }
    };
    for (Index first = 0, group = 0; first < job.columns; first += job.group, ++group) {
        const Index end = std::min(first + job.group, job.columns);
        std::uint32_t bits = 0;
        for_chunks(first, end, [&](const float* values, Index, Index count) {
            bits = std::max(bits, bit_cast<std::uint32_t>(kernels.largest_magnitude(values, count)));
        });
        const float size = bit_cast<float>(job.is_microscaled ? bits & 0x7F800000 : bits);
        float scale = std::isfinite(size) ? std::max(size / job.span, job.is_microscaled ? 0 : 0x1p-126f) : NAN;
        if (job.is_microscaled) {
            // e8m0 is an exponent field. Its least value is subnormal, which a processor may read as zero.
            const std::uint32_t code = std::isfinite(size) ? bit_cast<std::uint32_t>(scale) >> 23 : 255;
            scales[group] = Byte(code);
            if (code == 0) {
                for_chunks(first, end, [&](const float* values, Index at, Index count) {
                    for (Index i = 0; i < count; ++i)
                        codes[at + i] = Byte(std::clamp(int(std::rint(values[i] * 0x1p127f)), -128, 127));
                });
                continue;
            }
        } else {
            std::memcpy(scales + group * sizeof scale, &scale, sizeof scale);
        }
        for_chunks(first, end, [&](const float* values, Index at, Index count) {
            kernels.write_int8(values, count, scale, codes + at);
        });
    }
}

}  // namespace

bool Conversion::run(const std::array<Byte*, 2 + part_count>& addresses, Team& team) const {
    using std::complex, std::uint64_t;
    switch (number) {
        case Number::int64: return convert<uint64_t, std::int64_t>(*this, addresses, team);
        case Number::uint64: return convert<uint64_t, uint64_t>(*this, addresses, team);
        case Number::float32: return convert<float, float>(*this, addresses, team);
        case Number::float64: return convert<double, double>(*this, addresses, team);
        case Number::complex64: return convert<complex<float>, complex<float>>(*this, addresses, team);
        default: return convert<complex<double>, complex<double>>(*this, addresses, team);
    }
}

bool Quantizer::run(const std::array<Byte*, 3>& addresses, Team& team) const {
    const Index count = rows.size(), together = divide_up(elements_per_task / 8, columns);
    return team.for_each(divide_up(count, together), [&](Index task) {
        rows.walk(task * together, std::min(together, count - task * together), [&](const auto& offsets) {
            quantize_row(*this, source.at(addresses[0] + offsets[0]), addresses[1] + offsets[1],
                         addresses[2] + offsets[2]);
        });
    });
}

}  // namespace anygemm
