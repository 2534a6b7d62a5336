#include "pack.h"

#include <algorithm>
#include <cstdlib>

namespace anygemm {
namespace {

constexpr Index chunk_bytes = 1024;  // A multiple of every kernel's group.

// Adds bytes to a line's sum, and flips them.
void sum_and_flip(const PackTask& task, Byte* __restrict bytes, Index count, Index line) {
    if (task.line_sums) {
        const Byte bias = task.source.coding == Coding::uint8 ? 0 : 128;  // Unsigned sums vectorise best.
        std::uint32_t sum = 0;
        for (Index i = 0; i < count; ++i) sum += Byte(bytes[i] ^ bias);
        task.line_sums[line] += sum - bias * count;
    }
    if (task.flip) {
        for (Index i = 0; i < count; ++i) bytes[i] ^= 0x80;
    }
}

// Gives each of `count` nibbles a byte, in place. Only packing asks for nibbles, a chunk at a time.
void spread_nibbles(Byte* bytes, Index count) {
    Byte packed[chunk_bytes / 2];
    std::memcpy(packed, bytes, divide_up(count, 2));
    for (Index i = 0; i < divide_up(count, 2); ++i) bytes[2 * i] = packed[i] & 15, bytes[2 * i + 1] = packed[i] >> 4;
}

// Transposes two squares of 8 x 8 bytes, side by side, by exchanging the off-diagonal quarters of ever larger squares.
void transpose_bytes(const Byte* from, Byte* to, Index width) {
    typedef std::uint64_t Two __attribute__((vector_size(16)));
    Two rows[8];
    for (int i = 0; i < 8; ++i) std::memcpy(&rows[i], from + i * chunk_bytes, 16);
    const auto exchange = [&](int distance, std::uint64_t mask) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
            if (i & distance) continue;
            const Two differences = (rows[i] >> 8 * distance ^ rows[i + distance]) & mask;
            rows[i] ^= differences << 8 * distance, rows[i + distance] ^= differences;
        }
    };
    exchange(1, 0x00FF00FF00FF00FF), exchange(2, 0x0000FFFF0000FFFF), exchange(4, 0x00000000FFFFFFFF);
    for (int i = 0; i < 8; ++i) {
        const std::uint64_t first = rows[i][0], second = rows[i][1];
        std::memcpy(to + i * width, &first, 8);
        std::memcpy(to + (i + 8) * width, &second, 8);
    }
}

// Moves groups of `Bytes` from `lines` buffers to their places in a panel.
template <int Bytes>
void interleave(const Byte (*__restrict buffers)[chunk_bytes], Index lines, Index groups, Byte* __restrict to,
                Index width) {
    Index line = 0, first_group = 0;
    if constexpr (Bytes == 1) {
        for (; lines == 8 && first_group + 16 <= groups; first_group += 16)
            transpose_bytes(buffers[0] + first_group, to + first_group * width, width);
    } else if constexpr (Bytes == 4) {
        typedef std::uint32_t Four __attribute__((vector_size(16)));
        for (; groups % 4 == 0 && line + 4 <= lines; line += 4) {
            for (Index group = 0; group < groups; group += 4) {
                Four in[4];
                for (int i = 0; i < 4; ++i) std::memcpy(&in[i], buffers[line + i] + 4 * group, 16);
                const Four a = {in[0][0], in[1][0], in[0][1], in[1][1]}, b = {in[2][0], in[3][0], in[2][1], in[3][1]};
                const Four c = {in[0][2], in[1][2], in[0][3], in[1][3]}, d = {in[2][2], in[3][2], in[2][3], in[3][3]};
                const Four out[4] = {{a[0], a[1], b[0], b[1]},
                                     {a[2], a[3], b[2], b[3]},
                                     {c[0], c[1], d[0], d[1]},
                                     {c[2], c[3], d[2], d[3]}};
                for (int i = 0; i < 4; ++i) std::memcpy(to + ((group + i) * width + line) * 4, &out[i], 16);
            }
        }
    }
    for (; line < lines; ++line) {
#pragma GCC unroll 4
        for (Index group = first_group; group < groups; ++group) {
            std::memcpy(to + (group * width + line) * Bytes, buffers[line] + group * Bytes, Bytes);
        }
    }
}

auto interleaver(Index group_bytes) {
    switch (group_bytes) {
        case 1: return interleave<1>;
        case 4: return interleave<4>;
        case 8: return interleave<8>;
        case 16: return interleave<16>;
        case 64: return interleave<64>;
        default: return interleave<128>;
    }
}

// The source runs along K: read a piece of a few lines, and interleave them.
void pack_along(const PanelShape& shape, const PackTask& task) {
    constexpr Index together = 8;
    const Index size = size_of(shape.number), filled = divide_up(task.k, elements_in(shape.number));
    const Index chunk = chunk_bytes / size;
    alignas(64) Byte buffers[together][chunk_bytes];

    for (Index panel_line = 0; panel_line < task.lines; panel_line += shape.width) {
        Byte* const panel = task.panels + panel_line / shape.width * shape.bytes();
        if (shape.width == 1) {
            read_patch(shape.number, task.source, task.k, {task.first_line + panel_line, 1, 0, filled}, panel, 0);
            for (Index first = 0; task.line_sums && first < filled; first += chunk)
                sum_and_flip(task, panel + first, std::min(chunk, filled - first), panel_line);
            std::memset(panel + filled * size, 0, (shape.depth - filled) * size);
            continue;
        }
        for (Index first = 0; first < shape.depth; first += chunk) {
            const Index padded = std::min(chunk, shape.depth - first);
            for (Index lane = 0; lane < shape.width; lane += together) {
                const Index lines = std::min(together, shape.width - lane);
                const Index line = panel_line + lane, count = std::clamp<Index>(filled - first, 0, padded);
                const Index present = count ? std::clamp<Index>(task.lines - line, 0, lines) : 0;
                read_patch(shape.number, task.source, task.k, {task.first_line + line, present, first, count},
                           buffers[0], chunk_bytes);
                for (Index i = 0; i < lines; ++i) {
                    const Index used = i < present ? count : 0;
                    if (used) sum_and_flip(task, buffers[i], used, line + i);
                    std::memset(buffers[i] + used * size, 0, (padded - used) * size);
                }
                Byte* const to = panel + (first * shape.width + lane * shape.group) * size;
                interleaver(shape.group * size)(buffers, lines, padded / shape.group, to, shape.width);
            }
        }
    }
}

// The source runs across K: read `Run` rows of it, which are one word of each line.
template <class T, int Run>
void pack_across(const PanelShape& shape, const PackTask& task) {
    constexpr Index prefetch_rows = 16;
    const ScaledMatrix source = task.source.transposed();
    const Index lines = task.lines, padded_lines = round_up(lines, shape.width), width = shape.width,
                group = shape.group;
    T rows[Run][most_task_lines] = {}, words[most_task_lines][Run];

    for (Index k = 0; k < shape.depth; k += Run) {
        for (int i = 0; i < Run; ++i) {
            if (k + i >= task.k) {
                std::fill_n(rows[i], lines, T{});
                continue;
            }
            if (source.packing == Packing::none) {
                const Byte* const ahead =
                    source.data + (k + i + prefetch_rows) * source.row_stride + task.first_line * source.column_stride;
                __builtin_prefetch(ahead);
                __builtin_prefetch(ahead + (lines - 1) * source.column_stride);
            }
            read_values(source, k + i, task.first_line, lines, rows[i]);
        }
        if constexpr (std::is_same_v<T, Byte>) {
            if (std::int64_t* const __restrict sums = task.line_sums) {
                const Byte bias = source.coding == Coding::uint8 ? 0 : 128;
                for (Index line = 0; line < lines; ++line) {
                    std::int16_t sum = -Run * bias;
                    for (int i = 0; i < Run; ++i) sum += Byte(rows[i][line] ^ bias);
                    sums[line] += sum;
                }
            }
            for (int i = 0; task.flip && i < Run && k + i < task.k; ++i) {
                for (Index line = 0; line < lines; ++line) rows[i][line] ^= 0x80;
            }
        }
        for (Index line = 0; line < padded_lines; ++line) {
            for (int i = 0; i < Run; ++i) words[line][i] = rows[i][line];
        }
        Byte* to = task.panels + (k / group * group * width + k % group) * sizeof(T);
        for (Index first = 0; first < padded_lines; first += width, to += shape.bytes()) {
            if (group == Run) {
                std::memcpy(to, words[first], width * sizeof words[0]);
            } else {
                for (Index line = 0; line < width; ++line)
                    std::memcpy(to + line * group * sizeof(T), words[first + line], sizeof words[0]);
            }
        }
    }
}

bool runs_across(const PanelShape& shape, const PackTask& task) {
    return elements_in(shape.number) == 1 && task.lines >= 8 &&
           std::abs(task.source.row_stride) < std::abs(task.source.column_stride);
}

}  // namespace

void read_patch(Number number, const ScaledMatrix& source, Index k, Patch patch, Byte* to, Index stride) {
    const Index each = elements_in(number), first = each * patch.first, count = std::min(each * patch.count, k - first);
    if (each == 1) {
        return with_operand_type(number, [&](auto zero) {
            for (Index i = 0; i < patch.lines; ++i)
                read_values(source, patch.line + i, first, count, reinterpret_cast<decltype(zero)*>(to + i * stride));
        });
    }
    for (Index i = 0; i < patch.lines;) {
        const bool eight =
            source.packing == Packing::along_columns && (patch.line + i) % 8 == 0 && i + 8 <= patch.lines;
        if (eight)
            read_eight_bit_rows(source, patch.line + i, first, count, to + i * stride, stride);
        else
            read_bits(source, patch.line + i, first, count, to + i * stride);
        i += eight ? 8 : 1;
    }
    for (Index i = 0; number == Number::nibbles && i < patch.lines; ++i) spread_nibbles(to + i * stride, patch.count);
}

void pack(const PanelShape& shape, const PackTask& task) {
    if (task.line_sums) std::fill_n(task.line_sums, task.lines, 0);
    if (!runs_across(shape, task)) return pack_along(shape, task);
    with_operand_type(shape.number, [&](auto zero) {
        pack_across<decltype(zero), (sizeof zero < 4 ? 4 / sizeof zero : 1)>(shape, task);
    });
}

}  // namespace anygemm
