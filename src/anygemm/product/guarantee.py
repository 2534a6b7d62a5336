"""What a plan promises about its results."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays.buffer import Buffer
from anygemm.arrays.coded import describe
from anygemm.contract.accuracy import Accuracy, Exact
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.fields import grown
from anygemm.contract.scaling import Scaling
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.runtime.following import untraced
from anygemm.runtime.site import to_host


@grown
@dataclass(frozen=True, slots=True, kw_only=True)
class PrecisionGuarantee:
    """The arithmetic of a plan, and a bound on each element's error.

    Attributes:
        math_precision: The formats in which the two operands are multiplied.
        accumulator: The format of the running sums.
        deterministic: The same call, hardware and thread count give the same bits.
        bit_stable_on_same_hardware: The bits do not depend on the tiling either.
    """

    math_precision: tuple[Format, Format]
    accumulator: Format
    deterministic: bool
    bit_stable_on_same_hardware: bool
    _descriptor: GemmDescriptor = field(repr=False)
    _relative_sum_error: float = field(repr=False)
    _flushes_subnormals: bool = field(default=False, repr=False)

    @untraced
    def error_bound(
        self,
        a: Any,
        b: Any,
        *,
        alpha: complex | None = None,
        beta: complex | None = None,
        c: Any = None,
        bias: Any = None,
        offsets: Any = None,
        gate: Any = None,
    ) -> NDArray[np.float64]:
        """The most that each element can differ from the exact result, clamped to the result format's range.

        Takes the arguments of the product as `matmul` does, on any device, and computes on the host. The
        bound is 0 where the result is exact, and infinite where a step may overflow or meet a NaN. It leaves room
        for an "exact" result that was itself computed in float64. For a `bool` or `bin` result it is 1 where the
        truth value is in doubt, and otherwise 0. A scaled operand is its Tensor, or an array of its values. The
        bound grows with an operand's `offset`; in an array, the largest magnitude along K stands in for that.
        """
        descriptor = self._descriptor
        signs, beta = descriptor.bit_op == "sign", 1 if beta is None else beta
        first = _operand(a, "a", signs, descriptor.a_scaling)
        second = _operand(b, "b", signs, descriptor.b_scaling)
        gate = None if gate is None else _operand(gate, "gate", signs, descriptor.b_scaling)
        a, b = first.values, second.values
        if gate and gate.values.shape != b.shape:
            raise InvalidProblem(f"gate has shape {gate.values.shape}, but b has shape {b.shape}; they must be equal")
        c = None if c is None or beta == 0 else exact_values(c, "c", False)
        bias = None if bias is None else exact_values(bias, "bias", False)
        offsets = None if offsets is None else exact_values(offsets, "offsets", False)
        if a.ndim == 0 or b.ndim == 0 or not a.shape[-1] == b.shape[-min(b.ndim, 2)] == descriptor.k:
            raise InvalidProblem(f"a is {a.shape} and b is {b.shape}; pass the plan's operands, with K={descriptor.k}")
        for name, missing in (
            ("c", descriptor.epilogue.c_format and beta != 0 and c is None),
            ("bias", descriptor.epilogue.bias_format and bias is None),
            ("offsets", descriptor.grouped and offsets is None),
            ("gate", descriptor.epilogue.gate and gate is None),
        ):
            if missing:
                raise InvalidProblem(f"the plan takes {name}, so its error bound depends on it; pass {name}=")
        for name, unplanned in (
            ("alpha", alpha is not None and not descriptor.epilogue.alpha),
            ("c", c is not None and not descriptor.epilogue.c_format),
            ("bias", bias is not None and not descriptor.epilogue.bias_format),
            ("offsets", offsets is not None and not descriptor.grouped),
            ("gate", gate is not None and not descriptor.epilogue.gate),
        ):
            if unplanned:
                raise InvalidProblem(f"{name} is given, but the plan has no {name}; pass it to ag.plan as well")

        accuracy = Accuracy(
            descriptor=descriptor,
            math_precision=self.math_precision,
            accumulator=self.accumulator,
            bit_stable=self.bit_stable_on_same_hardware,
            relative_sum_error=self._relative_sum_error,
            flushes_subnormals=self._flushes_subnormals,
        )
        return accuracy.bound(first, second, alpha, beta, c, bias, offsets, gate)


def guarantee_of(accuracy: Accuracy) -> PrecisionGuarantee:
    """The public form of a program's accuracy. Every product is deterministic."""
    return PrecisionGuarantee(
        math_precision=accuracy.math_precision,
        accumulator=accuracy.accumulator,
        deterministic=True,
        bit_stable_on_same_hardware=accuracy.bit_stable,
        _descriptor=accuracy.descriptor,
        _relative_sum_error=accuracy.relative_sum_error,
        _flushes_subnormals=accuracy.flushes_subnormals,
    )


def _operand(value: Any, name: str, signs: bool, planned: Scaling | None) -> Exact:
    values = exact_values(value, name, signs)
    if planned is None or not planned.offset_format or not values.size:
        return Exact(values)
    buffer = describe(value, name)
    if "offset" not in buffer.parts:
        largest = np.abs(values.astype(np.float64)).max(-1 if name == "a" else -min(values.ndim, 2), keepdims=True)
        return Exact(values, np.broadcast_to(largest, values.shape))
    # With codes of 0 and no zero point, what is left of a value is its offset.
    alone = buffer._replace(parts={name: part for name, part in buffer.parts.items() if name != "zero"})
    offsets = alone.values(Format.float64, lambda each: np.zeros(values.shape) if each is alone else to_host(each))
    return Exact(values, np.abs(offsets))


def exact_values(value: Any, name: str, signs: bool) -> NDArray[Any]:
    """Any argument on the host, in float64 if scaled. `signs` makes scaled bits -1 and 1."""
    if type(value) is np.ndarray:
        return value
    buffer = describe(value, name)

    def read(each: Buffer) -> NDArray[Any]:
        is_sign = each is buffer and signs and buffer.storage.format is Format.bin and buffer.scaling
        return np.where(to_host(each), 1, -1) if is_sign else to_host(each)

    return buffer.values(Format.float64, read)
