// What happens to finished sums.
#pragma once

#include "scales.h"
#include "search.h"

namespace anygemm {

enum class Activation { none, relu, gelu, silu };

// A block of finished sums, and where it belongs in the result. `column` is a multiple of 8.
struct Sums {
    const void* values;
    Number number;
    Index stride;
    Index row, rows, column, columns;
};

struct Epilogue {
    Matrix out;
    std::optional<Matrix> c, bias;
    bool c_is_factor = false;  // It multiplies the activation's result, and beta has no part.
    bool has_alpha = false;
    Activation activation = Activation::none;
    bool bypass_cache = false;  // For a result that is too large to stay there.
    std::array<std::optional<Scales>, 2>
        scales;  // Those of a and of b that are constant along K, in the result's axes.
    std::complex<double> alpha, beta;
    const Search* search = nullptr;  // If not null, it receives the results instead of `out`.

    // The same steps, with the arguments of one call.
    Epilogue at(Byte* out_data, Byte* c_data, Byte* bias_data, std::complex<double> alpha_value,
                std::complex<double> beta_value) const {
        Epilogue bound = *this;
        bound.out.data = out_data;
        if (c) bound.c->data = c_data;
        if (bias) bound.bias->data = bias_data;
        bound.alpha = alpha_value, bound.beta = beta_value;
        return bound;
    }

    void apply(const Sums& sums) const;
    // For symmetric sums, in a result that is not packed: those on and above the diagonal, and their mirror images.
    void apply_mirrored(const Sums& sums) const;
};

}  // namespace anygemm
