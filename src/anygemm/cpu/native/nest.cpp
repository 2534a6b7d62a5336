// Pieces run in rounds. A round packs its operands, then multiplies; each phase is a set of independent tasks.
// A task takes a block of rows across a span of columns, one strip at a time, and each strip ends in the epilogue.
// No sum is ever split between threads, so the thread count changes no bit.
#include "nest.h"

#include <algorithm>
#include <memory>

#include "pack.h"

namespace anygemm {
namespace {

constexpr Index column_step = 64;  // A multiple of every tile's width, and whole bytes of a packed result.
constexpr Index copied_bytes = 16 << 10;
constexpr Index unpacking_rows = 32;  // Unpacking a panel takes about as long as multiplying so many rows by it.

// Too large for some systems' stacks. Only the pages that a thread touches take memory.
Byte* own_sums() {
    struct alignas(64) Room {
        Byte bytes[sums_bytes];
    };
    thread_local const std::unique_ptr<Room> room(new Room);
    return room->bytes;
}

struct Lines {
    std::int64_t offset, first, count;
    bool operator==(const Lines& other) const {
        return offset == other.offset && first == other.first && count == other.count;
    }
};

Lines rows_of(const Piece& piece) { return {piece.a, piece.row, piece.rows}; }
Lines columns_of(const Piece& piece) { return {piece.b, piece.column, piece.columns}; }

// One operand during one call.
struct Side {
    const Operand& operand;
    PanelShape shape;
    Byte* data;
    const Arguments& call;
    Lines (*lines_of)(const Piece&);
    void (*arrange)(Byte*, Index);
    std::optional<ByteGroups> groups;

    Byte* panels(Index piece) const {
        return call.workspace + operand.offset + piece % operand.slots * operand.slot_bytes;
    }

    ScaledMatrix matrix(const Piece& piece) const {
        return operand.matrix.at(data + lines_of(piece).offset, call.scales_of(piece, operand.position));
    }

    std::int64_t* line_sums(Index piece) const {
        return operand.sum_factor ? reinterpret_cast<std::int64_t*>(panels(piece) + operand.panel_bytes) : nullptr;
    }

    Byte* terms(Index piece, Index line) const {
        return panels(piece) + operand.panel_bytes + line * groups->line_bytes();
    }

    // Long lines that are only copied are shared out more finely.
    Index task_lines() const {
        const bool is_copy =
            shape.width == 1 && std::abs(operand.matrix.row_stride) >= std::abs(operand.matrix.column_stride);
        return is_copy ? std::clamp<Index>(copied_bytes / shape.bytes(), 4, 64) : lines_per_task(shape.width);
    }

    // How many tasks the largest of these pieces needs.
    Index pack_tasks(const Piece* pieces, Index first, Index end) const {
        Index most = 0;
        for (Index piece = first; piece < end; ++piece) {
            if (!is_packed(pieces, piece)) most = std::max<Index>(most, lines_of(pieces[piece]).count);
        }
        return divide_up(most, task_lines());
    }

    bool is_packed(const Piece* pieces, Index piece) const {
        if (operand.slots == 0 || piece < operand.slots) return operand.slots == 0;
        const Piece &now = pieces[piece], &before = pieces[piece - operand.slots];
        return lines_of(now) == lines_of(before) &&
               (!operand.matrix.scales || now.scales[operand.position] == before.scales[operand.position]);
    }

    void run_pack_task(const Piece* pieces, Index piece, Index task, Index k) const {
        const Lines lines = lines_of(pieces[piece]);
        const Index first = task * task_lines(), count = std::min<Index>(task_lines(), lines.count - first);
        if (count <= 0 || is_packed(pieces, piece)) return;
        Byte* const to = panels(piece) + first / shape.width * shape.bytes();
        std::int64_t* const sums = operand.sum_factor ? line_sums(piece) + first : nullptr;
        pack(shape, {matrix(pieces[piece]), k, lines.first + first, count, operand.flip, to, sums});
        if (groups)
            groups->write(matrix(pieces[piece]), lines.first + first, count, to, shape.depth, terms(piece, first));
        if (arrange) arrange(to, divide_up(count, shape.width) * shape.bytes());
    }
};

// The sums that a thread holds. `row` and `column` count from the corner of the piece.
struct Strip {
    Index piece, row, rows, column, columns;
    Index stride;
    Byte* sums;
    std::int64_t* totals;  // Where sums widen.
};

class Walk {
public:
    Walk(const Nest& nest, const Piece* pieces, const Arguments& call)
        : nest_(nest),
          kernel_(nest.kernel),
          pieces_(pieces),
          call_(call),
          filled_(divide_up(nest.k, elements_in(kernel_.number))),
          depth_(nest.depth),
          size_(size_of(kernel_.number)),
          sum_size_(nest.widens ? 4 : size_of(nest.sum)),
          a_{nest.a,           {kernel_.number, kernel_.rows, kernel_.a_group, depth_},
             call.a,           call,
             rows_of,          kernel_.arrange_a,
             byte_groups(nest)},
          b_{nest.b, {kernel_.number, kernel_.columns, kernel_.b_group, depth_}, call.b, call, columns_of, nullptr,
             {}} {}

    bool pack_round(Index first, Index end, Team& team) const {
        if (nest_.k == 0) return true;
        const Index a_tasks = a_.pack_tasks(pieces_, first, end), each = a_tasks + b_.pack_tasks(pieces_, first, end);
        return team.for_each((end - first) * each, [&](Index index) {
            const Index piece = first + index / each, task = index % each;
            if (task < a_tasks)
                a_.run_pack_task(pieces_, piece, task, nest_.k);
            else
                b_.run_pack_task(pieces_, piece, task - a_tasks, nest_.k);
        });
    }

    bool multiply_round(Index first, Index end, Team& team) const {
        Index rows = 1, columns = 1;
        for (Index piece = first; piece < end; ++piece) {
            rows = std::max<Index>(rows, pieces_[piece].rows);
            columns = std::max<Index>(columns, pieces_[piece].columns);
        }
        const Index wanted = team.size() == 1 ? 1 : divide_up(team.size() * nest_.tasks_per_thread, end - first);
        // Blocks are of even height, and shorter than the cache allows where there are too few columns to share out.
        Index blocks = divide_up(rows, nest_.block_rows);
        if (kernel_.row_step > 1)
            blocks = panel_blocks(rows, blocks, divide_up(columns, column_step) * (end - first), team.size());
        if (nest_.access == Access::packed)
            blocks = std::max(blocks, divide_up(wanted, divide_up(columns, column_step)));
        const Index height = round_up(divide_up(rows, blocks), row_step());
        blocks = divide_up(rows, height);
        const Index span =
            std::min(nest_.task_columns, round_up(divide_up(columns, divide_up(wanted, blocks)), column_step));
        const Index each = blocks * divide_up(columns, span);
        // Neighbouring tasks share their columns of b.
        return team.for_each((end - first) * each, [&](Index index) {
            const Index task = index % each;
            run_task(first + index / each, task % blocks * height, height, task / blocks * span, span);
        });
    }

private:
    Index row_step() const { return std::max(kernel_.rows, kernel_.row_step); }

    // Each block of rows unpacks the panels again, so rows are cut further only if that lets the threads finish sooner.
    Index panel_blocks(Index rows, Index fewest, Index panels, int threads) const {
        const auto time = [&](Index blocks) {
            return divide_up(blocks * panels, threads) *
                   (round_up(divide_up(rows, blocks), row_step()) + unpacking_rows);
        };
        Index best = fewest;
        for (Index blocks = fewest + 1; blocks < fewest + threads; ++blocks)
            best = time(blocks) < time(best) ? blocks : best;
        return best;
    }

    static std::optional<ByteGroups> byte_groups(const Nest& nest) {
        const Kernel& kernel = nest.kernel;
        const bool has_terms =
            nest.group && kernel.number == Number::byte && (kernel.most_group || nest.a.matrix.scales);
        return has_terms ? std::optional(ByteGroups(kernel, nest.k, nest.group, nest.sign)) : std::nullopt;
    }

    void run_task(Index index, Index row, Index height, Index column, Index span) const {
        const Piece& piece = pieces_[index];
        const Index most_rows = std::min<Index>(height, piece.rows - row),
                    end = std::min<Index>(column + span, piece.columns);
        if (most_rows <= 0) return;
        const bool mirrors = nest_.mirrors && !call_.search && call_.a + piece.a == call_.b + piece.b;
        Epilogue epilogue = nest_.epilogue.at(call_.out + piece.out, call_.c + piece.c, call_.bias + piece.bias,
                                              call_.alpha, call_.beta);
        epilogue.search = call_.search;
        for (int position = 0; position < 2; ++position) {
            if (auto& scales = epilogue.scales[position]) scales = scales->at(call_.scales_of(piece, position));
        }

        Byte* const sums = own_sums();
        if (kernel_.enter) kernel_.enter();
        for (; column < end; column += nest_.strip_columns) {
            const Index columns = std::min(nest_.strip_columns, end - column), stride = round_up(columns, column_step);
            const Index above =
                piece.column + column + columns - (piece.row + row);  // The rows that reach the triangle.
            const Index rows = mirrors ? std::min(most_rows, above) : most_rows;
            if (rows <= 0) continue;
            const Index kernel_bytes = round_up(rows, row_step()) * stride * sum_size_;
            const Strip strip{index,   row,    rows, column,
                              columns, stride, sums, reinterpret_cast<std::int64_t*>(sums + kernel_bytes)};
            if (nest_.widens) std::fill_n(strip.totals, rows * stride, 0);

            if (nest_.k == 0)
                std::memset(sums, 0, kernel_bytes);
            else if (nest_.access == Access::packed)
                multiply_panels(strip);
            else
                multiply_stream(strip);

            if (nest_.widens)
                correct(strip, reinterpret_cast<std::uint64_t*>(strip.totals));
            else if (nest_.sum == Number::int32 && nest_.k)
                correct(strip, reinterpret_cast<std::uint32_t*>(sums));
            const void* const values = nest_.widens ? static_cast<void*>(strip.totals) : sums;
            const Sums finished{values, nest_.sum, stride, piece.row + row, rows, piece.column + column, columns};
            mirrors ? epilogue.apply_mirrored(finished) : epilogue.apply(finished);
        }
        if (kernel_.leave) kernel_.leave();
    }

    // A piece of one panel of b stays in the first-level cache while the block of a streams from the second.
    void multiply_panels(const Strip& strip) const {
        const Index height = kernel_.rows, width = kernel_.columns, line_bytes = depth_ * size_;
        const Byte* const a = a_.panels(strip.piece) + strip.row * line_bytes;
        const Byte* const b = b_.panels(strip.piece) + strip.column * line_bytes;
        Block block{};
        block.sums_stride = strip.stride;
        block.upcoming = a + strip.rows * line_bytes;
        for (Index j = 0; j < strip.columns; j += width) {
            for (Index k = 0; k < depth_; k += nest_.depth_block) {
                block.depth = std::min(nest_.depth_block, depth_ - k);
                block.accumulate = k > 0 && !nest_.widens;
                block.b = b + j * line_bytes + k * width * size_;
                const Index b_bytes = block.depth * width * size_;
                if (!nest_.keeps_b) block.upcoming = block.b + b_bytes;
                for (Index i = 0; i < strip.rows; i += height, block.upcoming += b_bytes / 8) {
                    block.a = a + i * line_bytes + k * height * size_;
                    block.sums = strip.sums + (i * strip.stride + j) * sum_size_;
                    kernel_.multiply(block);
                }
                if (nest_.widens) widen(strip, j, std::min(j + width, strip.columns));
            }
        }
    }

    void multiply_stream(const Strip& strip) const {
        const Piece& piece = pieces_[strip.piece];
        const ScaledMatrix b = b_.matrix(piece);
        const Index column = piece.column + strip.column;
        Block block{};
        block.sums = strip.sums, block.sums_stride = strip.stride;
        block.rows = strip.rows, block.columns = strip.columns;
        block.a_stride = depth_ * size_, block.values = b.floats, block.sign = nest_.sign;
        for (Index k = 0; k < filled_; k += nest_.depth_block) {
            block.depth = std::min(nest_.depth_block, filled_ - k);
            block.accumulate = k > 0 && !nest_.widens;
            block.a = a_.panels(strip.piece) + strip.row * block.a_stride + k * size_;
            if (nest_.access == Access::gathered) {
                nest_.across ? gather_across(block, b.transposed(), column, k) : gather_along(block, b, column, k);
            } else {
                const Index element = k * elements_in(kernel_.number);
                block.b_stride = nest_.across ? b.column_stride : b.row_stride;
                block.b = b.data + (nest_.across ? element : column) * block.b_stride +
                          (nest_.across ? column : element) * b.bits / 8;
                if (a_.groups)
                    a_.groups->point(block, a_.terms(strip.piece, strip.row), k, bool(nest_.a.matrix.scales));
                nest_.access == Access::scaled ? multiply_groups(kernel_, block, b.scales, nest_.group, column, k)
                                               : kernel_.multiply(block);
            }
            if (nest_.widens) widen(strip, 0, strip.columns);
        }
    }

    void gather_along(Block block, const ScaledMatrix& b, Index column, Index k) const {
        alignas(64) Byte buffer[gather_bytes];
        block.b = buffer, block.b_stride = block.depth * size_of(nest_.weights);
        const Index columns = block.columns, together = gather_bytes / block.b_stride / 8 * 8;
        Byte* const sums = static_cast<Byte*>(block.sums);
        for (Index first = 0; first < columns; first += together) {
            block.columns = std::min(together, columns - first), block.sums = sums + first * sum_size_;
            read_patch(nest_.weights, b, nest_.k, {column + first, block.columns, k, block.depth}, buffer,
                       block.b_stride);
            kernel_.multiply(block);
        }
    }

    void gather_across(Block block, const ScaledMatrix& b, Index column, Index k) const {
        alignas(64) Byte buffer[gather_bytes];
        block.b = buffer, block.b_stride = block.columns * size_of(nest_.weights);
        const Index depth = block.depth, together = gather_bytes / block.b_stride / 4 * 4;
        for (Index first = 0; first < depth; first += together) {
            block.depth = std::min(together, depth - first);
            read_patch(nest_.weights, b, column + block.columns, {k + first, block.depth, column, block.columns},
                       buffer, block.b_stride);
            kernel_.multiply(block);
            block.a += block.depth * size_, block.accumulate = true;
        }
    }

    static void widen(const Strip& strip, Index first, Index end) {
        const auto* const sums = reinterpret_cast<const std::int32_t*>(strip.sums);
        for (Index line = 0; line < strip.rows * strip.stride; line += strip.stride) {
            for (Index j = first; j < end; ++j) strip.totals[line + j] += sums[line + j];
        }
    }

    // Unsigned, because the steps may wrap even though the result fits.
    template <class Unsigned>
    void correct(const Strip& strip, Unsigned* sums) const {
        const std::int64_t *const row_sums = a_.line_sums(strip.piece), *const column_sums = b_.line_sums(strip.piece);
        if (nest_.scale == 1 && !row_sums && !column_sums) return;
        const Unsigned scale = Unsigned(nest_.scale);
        for (Index first = 0; first < strip.columns; first += column_step) {
            const Index count = std::min(column_step, strip.columns - first);
            Unsigned column_terms[column_step];
            for (Index j = 0; j < count; ++j) {
                column_terms[j] = Unsigned(
                    nest_.constant + (column_sums ? nest_.b.sum_factor * column_sums[strip.column + first + j] : 0));
            }
            for (Index i = 0; i < strip.rows; ++i) {
                const Unsigned row_term = Unsigned(row_sums ? nest_.a.sum_factor * row_sums[strip.row + i] : 0);
                Unsigned* const line = sums + i * strip.stride + first;
                if (scale != 1) {
                    for (Index j = 0; j < count; ++j) line[j] *= scale;
                }
                for (Index j = 0; j < count; ++j) line[j] += row_term + column_terms[j];
            }
        }
    }

    const Nest& nest_;
    const Kernel& kernel_;
    const Piece* const pieces_;
    const Arguments& call_;
    const Index filled_, depth_;  // The numbers in a line, without and with padding.
    const Index size_, sum_size_;
    const Side a_, b_;
};

}  // namespace

bool Nest::run(const Piece* pieces, Index count, const Arguments& call, Team& team) const {
    Arguments aligned = call;
    aligned.workspace += -reinterpret_cast<std::uintptr_t>(call.workspace) % 64;
    const Walk walk(*this, pieces, aligned);
    for (Index first = 0; first < count; first += pieces_per_round) {
        const Index end = std::min(first + pieces_per_round, count);
        if (!walk.pack_round(first, end, team) || !walk.multiply_round(first, end, team)) return false;
    }
    return true;
}

}  // namespace anygemm
