#include "small.h"

namespace anygemm {
namespace {

// Gives the kernel the rows of one operand: where they lie if it can read them there, and otherwise from a copy.
template <class T>
class Lines {
public:
    Lines(const Matrix& matrix, Index rows, Index columns, bool own_format)
        : matrix_(matrix),
          rows_(rows),
          columns_(columns),
          own_format_(own_format),
          in_place_(own_format && (columns == 1 || matrix.column_stride == sizeof(T))),
          is_run_(matrix.packing == Packing::none && matrix.row_stride == columns * matrix.column_stride) {}

    Index stride() const { return in_place_ ? matrix_.row_stride : columns_ * sizeof(T); }

    const Byte* at(Byte* address) {
        if (in_place_) return address;
        if (address != matrix_.data) matrix_.data = address, copy();
        return copy_;
    }

private:
    static constexpr int side = 16 / sizeof(T);

    // Transposes a square whose lines have 16 bytes.
    static void turn(const Byte* from, Index from_stride, T* to, Index to_stride) {
        using Word = std::conditional_t<side == 4, std::uint32_t, std::uint64_t>;
        typedef Word Line __attribute__((vector_size(16)));
        Line lines[side];
        for (int i = 0; i < side; ++i) std::memcpy(&lines[i], from + i * from_stride, 16);
        for (int i = 0; i < side; ++i) {
            Line turned = lines[0];
            if constexpr (side == 4) turned = Line{lines[0][i], lines[1][i], lines[2][i], lines[3][i]};
            if constexpr (side == 2) turned = Line{lines[0][i], lines[1][i]};
            std::memcpy(static_cast<void*>(to + i * to_stride), &turned, 16);
        }
    }

    void copy() {
        T* const values = reinterpret_cast<T*>(copy_);
        if (is_run_) return read_row(matrix_, 0, 0, rows_ * columns_, values);
        const Index columns = columns_, step = matrix_.column_stride;
        Index i = 0;
        if (sizeof(T) >= 4 && own_format_ && matrix_.row_stride == sizeof(T) && columns % side == 0) {
            for (; i + side <= rows_; i += side) {
                for (Index j = 0; j < columns; j += side)
                    turn(matrix_.data + i * sizeof(T) + j * step, step, values + i * columns + j, columns);
            }
        }
        for (; i < rows_; ++i) {
            const Byte* const line = matrix_.data + i * matrix_.row_stride;
            if (!own_format_)
                read_row(matrix_, i, 0, columns, values + i * columns);
            else
                for (Index j = 0; j < columns; ++j) std::memcpy(values + i * columns + j, line + j * step, sizeof(T));
        }
    }

    Matrix matrix_;
    const Index rows_, columns_;
    const bool own_format_, in_place_, is_run_;
    alignas(64) Byte copy_[small_bytes];
};

}  // namespace

bool SmallProducts::run(const std::array<Byte*, 5>& addresses, std::complex<double> alpha, std::complex<double> beta,
                        Team& team) const {
    const Index count = batch.size();
    return team.for_each(divide_up(count, products_per_task), [&](Index task) {
        with_operand_type(kernel.number, [&](auto zero) {
            using T = decltype(zero);
            Lines<T> left(a, m, k, own_format[0]), right(b, k, n, own_format[1]);
            Epilogue steps = epilogue.at(nullptr, nullptr, nullptr, alpha, beta);
            alignas(64) Byte sums[small_bytes];
            Block block{};
            block.rows = m, block.columns = n, block.depth = k;
            block.a_stride = left.stride(), block.b_stride = right.stride();
            block.sums_stride = own_format[2] ? steps.out.row_stride / Index(sizeof(T)) : n;

            const Index first = task * products_per_task;
            batch.walk(first, std::min(products_per_task, count - first), [&](const Batch<5>::Offsets& offsets) {
                block.a = left.at(addresses[0] + offsets[0]), block.b = right.at(addresses[1] + offsets[1]);
                block.sums = own_format[2] ? addresses[2] + offsets[2] : sums;
                kernel.multiply(block);
                if (own_format[2]) return;
                steps.out.data = addresses[2] + offsets[2];
                if (steps.c) steps.c->data = addresses[3] + offsets[3];
                if (steps.bias) steps.bias->data = addresses[4] + offsets[4];
                steps.apply({sums, sum, n, 0, m, 0, n});
            });
        });
    });
}

}  // namespace anygemm
