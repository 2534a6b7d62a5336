"""The arithmetic of each operation, and the bound on its error."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.ops import host
from anygemm.ops.descriptor import OpDescriptor
from anygemm.product.guarantee import PrecisionGuarantee, exact_values
from anygemm.runtime.following import untraced

Bound = NDArray[np.float64]

_SCAN_DEPTH = 128  # No value passes through more joins than this on the GPU.
_LOG_SUM_EXP_ROUNDINGS = 8  # In one join: a difference, exp, log1p and a sum.
_FFT_ROUNDINGS = 8  # For each halving of the length.
_JUDGE = 2.0**-53  # Room for an "exact" result that was itself computed in float64.


@dataclass(frozen=True, slots=True, kw_only=True)
class OperationGuarantee(PrecisionGuarantee):
    """The guarantee of an element operation, whose bound takes that operation's arrays."""

    _descriptor: Any = field(default=None, repr=False)
    _relative_sum_error: float = field(default=0.0, repr=False)
    _shapes: tuple[tuple[int, ...], ...] = field(repr=False)
    _bound_of: Callable[..., Bound] = field(repr=False, compare=False)

    @untraced
    def error_bound(self, *arrays: Any, **options: Any) -> Bound:
        """The most that each element can differ from the exact result; infinite where a step may overflow.

        Takes the operation's array arguments, of any library and device, and computes on the host.
        """
        values = [exact_values(each, "an array", False) for each in arrays]
        if (shapes := tuple(each.shape for each in values)) != self._shapes or options:
            raise InvalidProblem(f"the arrays have shapes {shapes}; pass the plan's, {self._shapes}, and no options")
        with np.errstate(all="ignore"):
            bound = self._bound_of(*values)
        return np.where(np.isnan(bound), np.inf, bound)


def arithmetic(op: OpDescriptor) -> Format:
    """The format in which a kernel combines values. For two integers, uint64 may stand for its union with int64."""
    category = op.operation.category
    if category in ("bitwise", "logical", "popcount", "atomic"):
        return op.out.format
    formats = [Format.float32 if each.format is Format.tf32 else each.format for each in op.inputs]
    choices = [Format.float32, Format.float64]
    if all(each.is_integer for each in formats):
        choices = [Format.int32, Format.uint32, Format.int64, Format.uint64]
    return next((choice for choice in choices if all(choice.holds(each) for each in formats)), choices[-1])


def guarantee_of(op: OpDescriptor, shapes: tuple[tuple[int, ...], ...], on_host: bool) -> PrecisionGuarantee:
    """What an operation promises, for arguments of these shapes."""
    category, name = op.operation.category, op.operation.name
    format = host.accumulator(op) if on_host and category in ("scan", "atomic") else arithmetic(op)
    rounds = not op.out.format.is_integer
    bound: Callable[..., Bound] = lambda *_: np.zeros(op.out.shape)  # noqa: E731
    if rounds and category == "scan":
        bound = functools.partial(_scan_bound, op, format, math.inf if on_host else _SCAN_DEPTH)
    elif rounds:
        bound = functools.partial(_scatter_bound, op, format)
    operand = Format.bin if category == "popcount" else format
    return OperationGuarantee(
        math_precision=(operand, operand),
        accumulator=format,
        deterministic=not (rounds and category == "atomic"),
        bit_stable_on_same_hardware=not rounds or name in ("cummax", "cummin"),
        _shapes=shapes,
        _bound_of=bound,
    )


def fft_guarantee(
    name: str, format: Format, shape: tuple[int, ...], out_shape: tuple[int, ...], lengths: dict[int, int]
) -> PrecisionGuarantee:
    """What a library's transform promises. `lengths` gives that of each transformed axis; a shift has none."""

    def bound(x: NDArray[Any]) -> Bound:
        # The classic bound is on the 2-norm of the error, which no single element's can pass.
        norm = np.sqrt((np.abs(x.astype(np.complex128)) ** 2).sum(axis=tuple(lengths), keepdims=True))
        size = math.prod(lengths.values())
        gain = math.sqrt(2 / size) if name.startswith("i") else math.sqrt(size)
        error = _FFT_ROUNDINGS * math.log2(2 * size) * (_unit(format) * gain * norm + size * _smallest_normal(format))
        return np.broadcast_to(np.where(size * norm > format.largest, np.inf, error), out_shape)

    return OperationGuarantee(
        math_precision=(format, format),
        accumulator=format,
        deterministic=True,
        bit_stable_on_same_hardware=not lengths,
        _shapes=(shape,),
        _bound_of=bound if lengths else lambda _: np.zeros(out_shape),
    )


def _scan_bound(op: OpDescriptor, format: Format, depth: float, x: NDArray[Any]) -> Bound:
    def scan(ufunc: str, values: NDArray[Any]) -> Bound:
        return host.scanned(ufunc, values.astype(np.float64), op.axis, op.reverse)

    name, out = op.operation.name, op.out.format
    value, joins = scan(op.operation.ufunc, x), scan("add", np.ones(x.shape)) - 1
    share = np.minimum(joins, depth) * _unit(format) + joins * _JUDGE
    if name == "cumsum":
        size = scan("add", np.abs(x.astype(np.float64)))
        error = np.where(size * (1 + share) > format.largest, np.inf, np.expm1(share) * size)
    elif name == "cumprod":
        # Once a running product in float64 has lost its range, it never comes back.
        is_lost = (np.abs(value) < _smallest_normal(Format.float64)) & (scan("minimum", x != 0) > 0)
        error = np.expm1(joins * (_unit(format) + _JUDGE)) * np.abs(value) + format.smallest_step
        error = np.where(scan("maximum", is_lost) > 0, np.inf, error)
    elif name == "logcumsumexp":
        error = _LOG_SUM_EXP_ROUNDINGS * share * (np.abs(value) + 1 + np.log1p(joins))
    elif out is not Format.tf32:  # Which may have bits that the result drops.
        return np.zeros(op.out.shape)
    else:
        error = np.zeros_like(value)
    return _rounded(value, error, out)


def _scatter_bound(
    op: OpDescriptor, format: Format, target: NDArray[Any], index: NDArray[Any], values: NDArray[Any]
) -> Bound:
    axis, shape = op.axis or 0, op.inputs[1].shape
    index = index.reshape(-1, *[1] * (len(shape) - 1 - axis)) if index.ndim == 1 else index
    is_inside = np.broadcast_to((index >= -target.shape[axis]) & (index < target.shape[axis]), shape)
    places = tuple(np.broadcast_to(each, shape)[is_inside] for each in host.places(index, axis, shape))
    size, additions = np.abs(target.astype(np.float64)), np.zeros(target.shape)
    np.add.at(size, places, np.broadcast_to(np.abs(values.astype(np.float64)), shape)[is_inside])
    np.add.at(additions, places, 1)
    # A float32 atomic flushes subnormal operands and sums to zero.
    error = np.expm1(additions * (_unit(format) + _JUDGE)) * size + 3 * additions * _smallest_normal(format)
    return np.where(additions > 0, _rounded(size, error, op.out.format), 0.0)


def _rounded(value: Bound, error: Bound, format: Format) -> Bound:
    reach = np.abs(value) + error
    rounding = np.maximum(reach * _unit(format), format.smallest_step / 2)
    return np.where(reach <= format.largest, error + rounding, np.inf)


def _unit(format: Format) -> float:
    """The largest relative error of one rounding."""
    return 2.0**-format.precision


def _smallest_normal(format: Format) -> float:
    return 2.0 ** (1 - format.exponent_bias)
