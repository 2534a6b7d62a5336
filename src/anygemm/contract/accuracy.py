"""How far each element of a product can be from the exact result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.contract.descriptor import Activation, GemmDescriptor
from anygemm.formats.grid import grid_of, keys_of
from anygemm.formats.table import Format

Values = NDArray[Any]

_FLOAT64_EPSILON = 2.0**-52
_STEEPEST_ACTIVATION = 1.13  # gelu's greatest slope is 1.129, and silu's is 1.100.
_ACTIVATION_ULPS = 4  # Of the argument, since 1 + erf(x) cancels where x is negative.
_UNDERFLOW_STEPS = 16  # A scale that is rounded first has its error multiplied by the code.
_TAIL_START, _TAIL_HEIGHT = -100, 1e-40  # Below the first, both activations are within the second of 0.

_SHIFT_ROUNDINGS = 4


class Exact(NamedTuple):
    """An operand's values. `shifts` has the size of what was added to each one's scaled code, which may cancel it."""

    values: Values
    shifts: Values | None = None

    def at(self, index: int | slice) -> Exact:
        """Some rows, or one matrix of a stack."""
        return Exact(self.values[index], None if self.shifts is None else self.shifts[index])


@dataclass(frozen=True, slots=True, kw_only=True)
class Accuracy:
    """The arithmetic of a product's program."""

    descriptor: GemmDescriptor
    math_precision: tuple[Format, Format]
    accumulator: Format
    bit_stable: bool
    # The error of the sum, operand rounding included, as a share of the sum of |a| * |b|. 0 for integer sums.
    relative_sum_error: float
    flushes_subnormals: bool = False  # The instruction reads a subnormal operand as zero.

    def bound(
        self,
        a: Exact,
        b: Exact,
        alpha: complex | None,
        beta: complex,
        c: Values | None,
        bias: Values | None,
        offsets: Values | None,
        gate: Exact | None,
    ) -> NDArray[np.float64]:
        """`PrecisionGuarantee.error_bound`, for the values of checked arguments."""
        with np.errstate(all="ignore"):
            if offsets is None:
                return self._bound(a, b, alpha, beta, c, bias, gate)
            # Rows past the last group are 0, as nearly as the result's format has it.
            left_over = _Estimate.of(0.0).converted(self.descriptor.out_format).error
            bound, start = np.full((len(a.values), b.values.shape[-1]), left_over), 0
            for group, end in enumerate(offsets.tolist()):
                rows, start = slice(start, end), end
                group_c = None if c is None else np.broadcast_to(c, bound.shape)[rows]
                group_bias = bias[group] if bias is not None and bias.ndim == 2 else bias
                bound[rows] = self._bound(
                    a.at(rows), b.at(group), alpha, beta, group_c, group_bias, gate and gate.at(group)
                )
            return bound

    def _bound(
        self,
        a: Exact,
        b: Exact,
        alpha: complex | None,
        beta: complex,
        c: Values | None,
        bias: Values | None,
        gate: Exact | None,
    ) -> NDArray[np.float64]:
        descriptor = self.descriptor
        out, arithmetic = descriptor.out_format, descriptor.epilogue_format
        x = self._sum(a, b)
        shape = x.value.shape
        if descriptor.epilogue:
            x = x.rounded(arithmetic)
            if alpha is not None:
                x = x.times(_Estimate.of(alpha).rounded(arithmetic), arithmetic)
            if c is not None:
                scaled = _Estimate.of(c).rounded(arithmetic).times(_Estimate.of(beta).rounded(arithmetic), arithmetic)
                x = x.plus(scaled, arithmetic)
            if bias is not None:
                x = x.plus(_Estimate.of(bias).rounded(arithmetic), arithmetic)
            activated = self._sum(a, gate).rounded(arithmetic) if gate else x
            if descriptor.epilogue.activation:
                activated = activated.activated(descriptor.epilogue.activation, arithmetic)
            x = activated.times(x, arithmetic) if gate else activated
        elif descriptor.sum_format.is_integer and out.is_integer:
            return np.zeros(shape)
        already_rounded = out.holds(arithmetic) and (descriptor.epilogue or not descriptor.sum_format.is_integer)
        error = x.error if already_rounded else x.converted(out).error
        return np.where(np.isfinite(x.value) & np.isfinite(x.error), error, np.inf).reshape(shape)

    def _sum(self, first: Exact, second: Exact) -> _Estimate:
        descriptor, a, b = self.descriptor, first.values, second.values
        if descriptor.bit_op == "sign":
            a = np.where(a, 1, -1) if descriptor.a_format is Format.bin and not descriptor.a_scaling else a
            b = np.where(b, 1, -1) if descriptor.b_format is Format.bin and not descriptor.b_scaling else b
        wide_a, wide_b = _widen(a), _widen(b)
        if descriptor.bit_op == "xor":
            return _Estimate.of(wide_a @ (1 - wide_b) + (1 - wide_a) @ wide_b)
        size_a, size_b = np.abs(wide_a), np.abs(wide_b)
        if descriptor.sum_format.is_integer:
            if size_a.max(initial=0) * size_b.max(initial=0) * descriptor.k < 2**53:
                return _Estimate.of(wide_a @ wide_b)
            # NumPy's integer loop is slow unless both operands are contiguous along K.
            columns = b.mT.astype(np.uint64, order="C").mT if b.ndim > 1 else b.astype(np.uint64)
            wrapped = np.asarray(a.astype(np.uint64, order="C") @ columns)
            return _Estimate.of(wrapped.astype(str(descriptor.sum_format)))

        total = descriptor.sum_format
        size = size_a @ size_b
        terms = descriptor.k * (2 if total.family == "complex" else 1)
        error = (self.relative_sum_error + terms * _FLOAT64_EPSILON / 2) * size
        share = _SHIFT_ROUNDINGS * self.relative_sum_error
        if first.shifts is not None:
            error = error + share * first.shifts @ (size_b if second.shifts is None else size_b + share * second.shifts)
        if second.shifts is not None:
            error = error + share * size_a @ second.shifts
        # A term under the smallest normal number may be lost, as may the last bits of a subnormal tf32 operand.
        error = error + np.minimum(terms * 2.0 ** (1 - total.exponent_bias), 2 * size)
        if Format.tf32 in self.math_precision or self.flushes_subnormals:
            subnormal_a, subnormal_b = ((x > 0) & (x < np.finfo(np.float32).tiny) for x in (size_a, size_b))
            if subnormal_a.any() or subnormal_b.any():
                lost = float(np.finfo(np.float32).tiny) if self.flushes_subnormals else Format.tf32.smallest_step
                error = error + lost * (subnormal_a @ size_b + size_a @ subnormal_b)
        if descriptor.scaled:
            error = error + self._range_error(size_a, size_b)
        return _Estimate(np.asarray(wide_a @ wide_b), np.where(size + error > total.largest, np.inf, error))

    def _range_error(self, size_a: Values, size_b: Values) -> Values:
        """Unlike a code, a scaled value may lie outside the range of the format that it is rounded to."""
        descriptor, total = self.descriptor, self.descriptor.sum_format
        slack, beyond = [], []
        scalings = (descriptor.a_scaling, descriptor.b_scaling)
        for size, scaling, format in zip((size_a, size_b), scalings, self.math_precision, strict=True):
            if format.is_integer or format.bits <= 8:  # The codes are multiplied, and their sums scaled.
                format = total
            floor = max(_UNDERFLOW_STEPS * format.smallest_step, 2.0 ** (1 - total.exponent_bias))
            slack.append(np.full_like(size, floor if scaling else 0.0))
            beyond.append((size * (1 + self.relative_sum_error) > format.largest) * float(bool(scaling)))
        error = slack[0] @ (size_b + slack[1]) + size_a @ slack[1]
        if beyond[0].any() or beyond[1].any():
            overflows = beyond[0] @ np.ones_like(size_b) + np.ones_like(size_a) @ beyond[1]
            error = np.where(overflows > 0, np.inf, error)
        return np.asarray(error)


def rounded_sum_error(descriptor: GemmDescriptor, other_roundings: int = 0) -> float:
    """In any order, a term is rounded at most K times, and once more for each operand that the sum's format lacks."""
    total = descriptor.sum_format
    if total.is_integer:
        return 0.0
    parts = 2 if total.family == "complex" else 1
    roundings = parts * descriptor.k + sum(not total.holds(each) for each in (descriptor.a_format, descriptor.b_format))
    return math.sqrt(parts) * math.expm1(min((roundings + other_roundings) * 2.0**-total.precision, 700))


class _Estimate(NamedTuple):
    """An exact quantity, and how far from it a kernel's may be. An error of 0 means that both equal `value`."""

    value: Values
    error: Values

    @classmethod
    def of(cls, numbers: ArrayLike) -> _Estimate:
        source = np.asarray(numbers)
        value = _widen(source)
        too_long = (np.abs(value) >= 2**53) & (source.dtype.kind in "iu")
        return cls(value, np.where(too_long, _FLOAT64_EPSILON * np.abs(value), 0.0))

    def rounded(self, format: Format) -> _Estimate:
        """After rounding to the nearest value, where the range ends in infinity or is known to be kept."""
        reach = np.abs(self.value) + self.error
        step = _step(reach, format)
        on_grid = np.rint(self.value / step) * step == self.value
        rounding = step * (math.sqrt(0.5) if format.family == "complex" else 0.5)
        error = np.where((self.error == 0) & on_grid, 0.0, self.error + rounding)
        overflows = not _saturates(format) and reach >= format.largest + step / 2
        return _Estimate(self.value, np.where(overflows, np.inf, error))

    def times(self, other: _Estimate, format: Format) -> _Estimate:
        value = self.value * other.value
        error = self.error * (np.abs(other.value) + other.error) + np.abs(self.value) * other.error
        if format.family == "complex":  # The four real products are rounded before they are added.
            error = error + np.where(np.abs(value) + error > 0, 2 * _step(np.abs(value) + error, format), 0.0)
        exact = (error == 0) & (format is Format.float32)  # float64 holds the product of two float32 values.
        return _Estimate(value, error + np.where(exact, 0.0, _FLOAT64_EPSILON * np.abs(value))).rounded(format)

    def plus(self, other: _Estimate, format: Format) -> _Estimate:
        value, error = self.value + other.value, self.error + other.error
        exact = (error == 0) & (value - self.value == other.value) & (value - other.value == self.value)
        return _Estimate(value, error + np.where(exact, 0.0, _FLOAT64_EPSILON * np.abs(value))).rounded(format)

    def activated(self, activation: Activation, format: Format) -> _Estimate:
        x = self.value
        if activation == "relu":
            return _Estimate(np.where(x < 0, 0.0, x), np.where(x + self.error < 0, 0.0, self.error))
        if activation == "gelu":
            value = x / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
        else:
            value = x / (1 + np.exp(-x))
        reach = np.abs(x) + self.error
        own_error = _ACTIVATION_ULPS * (2.0**-format.mantissa_bits * reach + np.minimum(format.smallest_step, reach))
        error = _STEEPEST_ACTIVATION * self.error + own_error
        return _Estimate(value, np.where(x + self.error < _TAIL_START, np.minimum(error, _TAIL_HEIGHT), error))

    def converted(self, format: Format) -> _Estimate:
        """After the one conversion to a result format."""
        value, error = self
        if format.family in ("bit", "bool"):
            return _Estimate(value, np.where((error > 0) & (np.abs(value) <= error), 1.0, 0.0))
        if format.family == "book":
            grid, clamped = grid_of(format), np.clip(value, format.lowest, format.largest)
            low, high = (
                grid.values[np.searchsorted(grid.limits, keys_of(end), "right")]
                for end in (value - error, value + error)
            )
            # Measured from the ends, since the caller's exact result may have been rounded otherwise than `value`.
            least, most = (np.clip(end, format.lowest, format.largest) for end in (value - error, value + error))
            return _Estimate(clamped, np.maximum(most - low, high - least))
        if _saturates(format):
            lowest, largest = float(format.lowest), float(format.largest)
            pinned = (value - error > largest) | (value + error < lowest)
            value, error = np.clip(value, lowest, largest), np.where(pinned, 0.0, error)
        return _Estimate(value, error).rounded(format)


def _widen(values: Values) -> Values:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _saturates(format: Format) -> bool:
    return format.is_integer or format.bits <= 8


def _step(magnitude: Values, format: Format) -> Values:
    """The gap between the format's values at this magnitude."""
    if format.is_integer:
        return np.ones_like(magnitude)
    exponent = np.frexp(np.clip(magnitude, format.smallest_step, format.largest))[1]
    return np.asarray(np.maximum(np.ldexp(1.0, exponent - format.precision), format.smallest_step))
