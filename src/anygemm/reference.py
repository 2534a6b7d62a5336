"""The contract in float64 and int64: slow, obvious, and sharing no code with the kernels or the codec.

It works on values, never on bits. Integers are int64 or uint64 arrays, and the rest are float64 or complex128.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.scaling import Scaling
from anygemm.formats.table import Format

Values = NDArray[Any]

_GOLDEN = 0x9E3779B97F4A7C15


class Result(NamedTuple):
    """Two answers for one product.

    Attributes:
        exact: The real result, as nearly as float64 holds it, before any rounding or clamping.
        stepwise: The sum taken through the contract's roundings, as values of the result format. Where the sum is
            exact and the activation is `relu` or none, every back end gives exactly this.
    """

    exact: Values
    stepwise: Values


def matmul(
    descriptor: GemmDescriptor,
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: complex | None = None,
    beta: complex | None = None,
    c: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    reproducible: bool = False,
) -> Result:
    """The product of `[..., M, K]` and `[..., K, N]`, in the descriptor's formats. `offsets` makes it grouped.

    A scaled operand is given as its values, which `apply_scales` makes. With `reproducible`, `stepwise` starts from
    the sums of `reproducible_sums`, so that it is what every back end gives for any data.
    """
    a, weights = widen(a), [widen(b), *([] if gate is None else [widen(gate)])]
    beta = 1 if beta is None else beta
    c = None if c is None or beta == 0 else widen(c)
    bias = None if bias is None else widen(bias)
    with np.errstate(all="ignore"):
        if offsets is None:
            result = _finish(descriptor, [_sum(descriptor, a, each) for each in weights], alpha, beta, c, bias)
            if reproducible and not descriptor.sum_format.is_integer:
                totals = [reproducible_sums(a, each, descriptor.sum_format) for each in weights]
                result = result._replace(stepwise=_finish(descriptor, totals, alpha, beta, c, bias).stepwise)
            return result

        shape = (len(a), weights[0].shape[-1])
        zeros = np.zeros(shape, descriptor.sum_format.dtype_name)
        exact = np.zeros(shape, np.float64 if descriptor.epilogue and zeros.dtype.kind != "c" else widen(zeros).dtype)
        stepwise, start = convert(zeros, descriptor.out_format), 0
        for group, end in enumerate(np.asarray(offsets).tolist()):
            rows, start = slice(start, end), end
            group_c = None if c is None else np.broadcast_to(c, shape)[rows]
            group_bias = bias[group] if bias is not None and bias.ndim == 2 else bias
            totals = [_sum(descriptor, a[rows], each[group]) for each in weights]
            exact[rows], stepwise[rows] = _finish(descriptor, totals, alpha, beta, group_c, group_bias)
        return Result(exact, stepwise)


def reproducible_sums(a: Values, b: Values, format: Format) -> Values:
    """The sums of `Preference(reproducible=True)`, each from its own row and column alone.

    A row and a column are rounded to whole numbers of a step, and their exact product is rounded to the format. Where
    the first rounding might cost more than the ordinary bound allows, the sum is taken in order instead.
    """
    part = Format.float32 if format.precision == Format.float32.precision else Format.float64
    batch, k = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    a, b = (np.broadcast_to(convert(x, format), (*batch, *x.shape[-2:])) for x in (a, b.mT))
    sums = np.zeros((*batch, a.shape[-2], b.shape[-2]), np.complex128)
    tolerance = np.float32(max(k - 3, 0) * 2.0**-part.precision)
    for matrix in np.ndindex(batch):
        rows, columns = ([_Line.of(line, part, format) for line in x[matrix]] for x in (a, b))
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            size = convert(row.magnitudes @ column.magnitudes[:, None], Format.bfloat16).astype(np.float32)[0]
            if row.slack * column.size + column.slack * row.size <= size * tolerance:
                whole = row.real @ column.real - row.imag @ column.imag, row.real @ column.imag + row.imag @ column.real
                parts = [np.ldexp(_round_integer(each, part), -row.shift - column.shift) for each in map(int, whole)]
            else:
                parts = _sum_in_order(a[matrix][i].tolist(), b[matrix][j].tolist(), part)
            sums[matrix][i, j] = complex(*parts)
    return convert(sums if format.family == "complex" else sums.real, format)


class _Line(NamedTuple):
    """A row or a column, times 2 to the `shift`, in whole numbers. `slack` and `size` are in its magnitudes' unit."""

    real: Values
    imag: Values
    shift: int
    magnitudes: Values
    slack: np.float32
    size: np.float32

    @classmethod
    def of(cls, line: Values, part: Format, format: Format) -> _Line:
        parts = np.array([line.real, line.imag]) if (is_finite := np.isfinite(line).all()) else np.zeros((2, len(line)))
        exponent = max(math.frexp(np.abs(parts).max(initial=part.smallest_step))[1], 2 - part.exponent_bias)
        fine = np.ldexp(np.abs(parts), 15 - exponent)
        above = fine.astype(np.int64) + (parts != 0)
        squares_bits = {"float32": 62, "float64": 116, "complex64": 60, "complex128": 114}[format]
        to_whole = (squares_bits - int((above**2).sum()).bit_length()) // 2
        to_magnitude = 4 + len(line).bit_length() - int(above.sum()).bit_length()
        shift = 15 - exponent + to_whole
        scaled = np.ldexp(parts, shift)
        is_rounded = ((np.rint(scaled) != scaled) | ((scaled == 0) & (parts != 0))).any()
        real, imag = np.rint(scaled).astype(np.int64).astype(object)
        sampled = fine.max(0)[np.arange(len(line)) % 16 % 5 == 0]  # One of each four bounds `|a| @ |b|` from below.
        magnitudes = np.minimum(np.ldexp(sampled, to_magnitude), 127).astype(np.int64)
        size = np.float32(int(above.sum()) * 2.0**to_magnitude if is_finite else np.nan)
        return cls(real, imag, shift, magnitudes, np.float32(is_rounded * 2.0 ** (to_magnitude - to_whole)), size)


def _sum_in_order(row: list[complex], column: list[complex], part: Format) -> list[float]:
    def fused(x: float, y: float, total: float) -> float:
        if not (math.isfinite(x) and math.isfinite(y) and math.isfinite(total)):
            return total if math.isfinite(x) and math.isfinite(y) else x * y + total
        exact = Fraction(x) * Fraction(y) + Fraction(total)
        binade = exact.numerator.bit_length() - exact.denominator.bit_length() + 1
        step = max(Fraction(2) ** (binade - part.precision), Fraction(part.smallest_step))
        rounded = round(exact / step) * step
        return float(rounded) if abs(rounded) <= part.largest else math.inf if rounded > 0 else -math.inf

    real = imag = 0.0
    for x, y in zip(row, column, strict=True):
        real = fused(x.real, y.real, real)
        if isinstance(x, complex):
            real, imag = fused(-x.imag, y.imag, real), fused(x.imag, y.real, fused(x.real, y.imag, imag))
    return [real, imag]


def apply_scales(
    scaling: Scaling,
    codes: ArrayLike,
    *,
    scale: ArrayLike = 1,
    zero: ArrayLike = 0,
    global_scale: ArrayLike = 1,
    group_index: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Values:
    """The values of a stack of matrices of codes, in float64. Bits that stand for signs are given as -1 and 1."""
    codes = widen(codes) * 1.0
    *batch, rows, columns = codes.shape
    down, across = (
        widen(group_index)
        if axis == scaling.group_axis and group_index is not None
        else np.arange(codes.shape[axis]) // (codes.shape[axis] if scaling.block[axis] == -1 else scaling.block[axis])
        for axis in (-2, -1)
    )

    def of_each_element(blocks: ArrayLike) -> Values:
        return np.broadcast_to(widen(blocks), (*batch, *scaling.blocks(rows, columns)))[..., down[:, None], across]

    with np.errstate(all="ignore"):
        values = (codes - of_each_element(zero)) * of_each_element(scale) * widen(global_scale)
        return np.asarray(values if offset is None else values + of_each_element(offset))


def scores(queries: ArrayLike, rows: ArrayLike, metric: str) -> Values:
    """A search's score of each query with each row, in float64. Bits are zeros and ones."""
    a, b = np.asarray(queries, np.float64), np.asarray(rows, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        if metric in ("l2", "hamming"):
            return np.array([np.square(b - query).sum(axis=1) for query in a]).reshape(len(a), len(b))
        both, left, right = a @ b.T, np.square(a).sum(axis=1)[:, None], np.square(b).sum(axis=1)
        if metric == "dot":
            return np.asarray(both)
        divisors = {"cosine": np.sqrt(left * right), "tanimoto": left + right - both, "dice": (left + right) / 2}
        return np.asarray(both / np.where(divisors[metric] == 0, 1, divisors[metric]))


def widen(values: ArrayLike) -> Values:
    """The same numbers as int64, uint64, float64 or complex128."""
    array = np.asarray(values)
    if array.dtype == np.uint64:
        return array.copy()
    if array.dtype.kind == "b" or "int" in array.dtype.name:
        return array.astype(np.int64)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def convert(values: ArrayLike, format: Format) -> Values:
    """The value of `format` that each value becomes."""
    values = widen(values)
    with np.errstate(all="ignore"):
        if format.family == "complex":
            part = Format.float32 if format is Format.complex64 else Format.float64
            return _complex(convert(values.real, part), convert(values.imag, part))
        if format is Format.bin:
            return np.where(values > 0, 1, 0)
        if format is Format.bool:
            return np.where(values != 0, 1, 0)
        if format.family == "book" or (format.family == "float" and not format.mantissa_bits and format.lowest <= 0):
            return np.asarray(np.vectorize(_nearest_in(format), otypes=[np.float64])(values.astype(object)))
        return _to_integer(values, format) if format.is_integer else _to_float(values, format)


def round_stochastically(values: ArrayLike, format: Format, seed: int) -> Values:
    """What `convert` gives once each value has moved to one of its two neighbours. Element i takes draw i."""

    def mixed(state: int) -> int:  # SplitMix64.
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    def moved(index: int, x: float) -> float:
        start = mixed((seed + _GOLDEN) % 2**64)
        draw = Fraction(mixed((start + (index + 1) * _GOLDEN) % 2**64) >> 40 | 1, 2**24)
        if not math.isfinite(x):
            return x
        if format.family == "book":
            low = max((each for each in format.values if each <= x), default=x)
            high = min((each for each in format.values if each > x), default=x)
            return x if x in (low, high) else high if draw * (high - low) < x - low else low
        binade = 0.0 if format.is_integer or not x else 2.0 ** (math.frexp(x)[1] - format.precision)
        step = max(binade, format.smallest_step)
        steps, rest = divmod(abs(x), step)
        return math.copysign((steps + (draw * Fraction(step) < rest)) * step, x)

    array = widen(values) * 1.0
    return convert(np.reshape([moved(*each) for each in enumerate(array.ravel().tolist())], array.shape), format)


def _nearest_in(format: Format) -> Callable[[float], float]:
    """On a tie, a code book takes the lower code, and a float with no mantissa the even one."""
    finite = [(code, value) for code, value in enumerate(format.values) if math.isfinite(value)]
    is_book = format.family == "book"

    @functools.cache
    def nearest(x: float) -> float:
        x = min(max(x, format.lowest), format.largest)
        least = min(abs(x - value) for _, value in finite)
        close = [(code, value) for code, value in finite if abs(x - value) <= least * (1 + 2.0**-40)]
        ranked = ((abs(Fraction(x) - Fraction(value)), code if is_book else code % 2, value) for code, value in close)
        return min(ranked, key=lambda each: each[:2])[2]

    def convert_one(x: float) -> float:
        if x != x:
            return nearest(0.0) if format.specials == "none" else x
        return nearest(x) if is_book else math.copysign(nearest(x), x) + (0.0 if format.specials == "fnuz" else -0.0)

    return convert_one


def _sum(descriptor: GemmDescriptor, a: Values, b: Values) -> Values:
    if descriptor.bit_op == "sign":
        a = 2 * a - 1 if descriptor.a_format is Format.bin and not descriptor.a_scaling else a
        b = 2 * b - 1 if descriptor.b_format is Format.bin and not descriptor.b_scaling else b
    if descriptor.bit_op == "xor":
        return np.asarray(_integer_sum(a, 1 - b) + _integer_sum(1 - a, b))
    if descriptor.sum_format.is_integer:
        return _integer_sum(a, b).astype(str(descriptor.sum_format))
    return np.asarray((a * 1.0) @ (b * 1.0))


def _integer_sum(a: Values, b: Values) -> Values:
    """The sum modulo 2^64."""
    real_a, real_b = a.astype(np.float64), b.astype(np.float64)
    if np.abs(real_a).max(initial=0) * np.abs(real_b).max(initial=0) * a.shape[-1] < 2**53:
        return np.asarray(real_a @ real_b).astype(np.int64)  # Exact, and far faster than NumPy's integer loop.
    columns = b.mT.astype(np.uint64, order="C").mT  # That loop runs down each column.
    return np.asarray(a.astype(np.uint64, order="C") @ columns).astype(np.int64)


def _finish(
    descriptor: GemmDescriptor,
    totals: list[Values],
    alpha: complex | None,
    beta: complex,
    c: Values | None,
    bias: Values | None,
) -> Result:
    total, *gated = totals
    if not descriptor.epilogue:
        rounded = total if descriptor.sum_format.is_integer else convert(total, descriptor.sum_format)
        return Result(total, convert(rounded, descriptor.out_format))

    def epilogue(rounded: Callable[[ArrayLike], Values]) -> Values:
        def times(x: Values, y: Values) -> Values:
            if descriptor.sum_format.family != "complex":
                return rounded(x * y)
            real = rounded(x.real * y.real).real - rounded(x.imag * y.imag).real
            imaginary = rounded(x.real * y.imag).real + rounded(x.imag * y.real).real
            return rounded(_complex(real, imaginary))

        x = rounded(total)
        if alpha is not None:
            x = times(x, rounded(alpha))
        if c is not None:
            x = rounded(x + times(rounded(c), rounded(beta)))
        if bias is not None:
            x = rounded(x + rounded(bias))
        if gated:
            return times(rounded(_activate(rounded(gated[0]), descriptor.epilogue.activation)), x)
        return rounded(_activate(x, descriptor.epilogue.activation))

    # One float64 operation on float32 values, rounded again to float32, is the correctly rounded float32 operation.
    stepwise = epilogue(lambda x: convert(x, descriptor.epilogue_format))
    return Result(epilogue(lambda x: np.asarray(widen(x) * 1.0)), convert(stepwise, descriptor.out_format))


def _activate(x: Values, activation: str | None) -> Values:
    if activation == "relu":
        return np.where(x < 0, 0.0, x)
    if activation == "gelu":
        return np.asarray(x / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)))
    if activation == "silu":
        return np.asarray(x / (1 + np.exp(-x)))
    return x


def _complex(real: Values, imaginary: Values) -> Values:
    joined = np.array(real, np.complex128)
    joined.imag = imaginary  # Multiplying by 1j would turn an infinity into NaN.
    return joined


def _to_integer(values: Values, format: Format) -> Values:
    whole = np.where(np.isnan(values), 0, np.rint(values)) if values.dtype.kind == "f" else values
    low, high = whole <= int(format.lowest), whole >= int(format.largest)
    integers = np.where(low | high, 0, whole).astype(np.uint64 if format is Format.uint64 else np.int64)
    integers[low], integers[high] = format.lowest, format.largest
    return integers


def _to_float(values: Values, format: Format) -> Values:
    x = values.astype(np.float64)
    if values.dtype.kind != "f":  # A long integer must not be rounded to float64 first.
        long = np.abs(x) >= 2**53
        x[long] = [_round_integer(value, format) for value in values[long].tolist()]
    if format.bits <= 8:
        x = np.clip(x, format.lowest, format.largest)
    step = np.maximum(np.ldexp(1.0, np.frexp(x)[1] - format.precision), format.smallest_step)
    x = np.rint(x / step) * step  # For e8m0 a tie is 1.5 steps, which goes up to 2.
    x = np.where(np.abs(x) > format.largest, x * np.inf, x)
    if format.specials == "fnuz" or format.lowest == 0:  # It has no -0.
        x = x + 0.0
    return np.where(np.isnan(x), 0.0, x) if format.specials == "none" else x


def _round_integer(value: int, format: Format) -> float:
    step = 1 << max(value.bit_length() - format.precision, 0)
    return float(round(Fraction(value, step)) * step)
