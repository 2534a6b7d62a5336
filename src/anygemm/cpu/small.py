"""The engine for a batch of tiny products, or of float32 dot products, which packs nothing."""

from __future__ import annotations

import math

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.operand import Operands
from anygemm.contract.program import Step
from anygemm.cpu import matrices
from anygemm.cpu.engine import Summary
from anygemm.cpu.kernels import find_kernel
from anygemm.cpu.steps import SlotStep, batch_axes, useful_threads
from anygemm.formats.table import Format
from anygemm.native import native

# Up to so many multiplications in each product. Only float32 and float64 have vector kernels.
_MOST_PRODUCTS = {Format.float32: 1 << 18, Format.float64: 1 << 18}
_MOST_SCALAR_PRODUCTS = 1 << 9
_CYCLES_PER_TASK = 20_000


def is_small(descriptor: GemmDescriptor) -> bool:
    """Whether `SmallEngine` takes it, and is the fastest."""
    d, total = descriptor, descriptor.sum_format
    if d.grouped or d.scaled or d.bit_op == "xor" or 0 in (d.m, d.n, d.k):
        return False
    if d.m == d.n == 1 and d.a_format is d.b_format is Format.float32 and d.k > 8:  # Both are read where they lie.
        return (d.a_layout.order, d.b_layout.order) == ("row", "column")
    fits = max(d.m * d.k, d.k * d.n, d.m * d.n) * total.bits // 8 <= native.SMALL_BYTES
    # Vectors lie along N, so long sums against few lines are the few-row kernels' work.
    is_short = d.k <= 64 or (min(d.m, d.n) > 4 and d.k <= 32 * d.n)
    is_light = d.m * d.n * d.k <= _MOST_PRODUCTS.get(total, _MOST_SCALAR_PRODUCTS)
    return math.prod(d.batch) > 1 and fits and is_short and is_light


class SmallEngine:
    """Each matrix is read where it lies, or else decoded on the stack."""

    def __init__(self, descriptor: GemmDescriptor, instruction_set: str) -> None:
        self._descriptor, total = descriptor, descriptor.sum_format
        self._found = found = find_kernel(instruction_set, f"small {'int64' if total.is_integer else total}")
        self.summary = Summary(
            architecture=found.instruction_set,
            kernel=found.name,
            instruction=found.kernel.instruction,
            passes=(),
            math_precision=(total, total),
            accumulator=total,
            bit_stable=total.is_integer or descriptor.n > 1,
            workspace_size=0,
            notes=("the matrices are multiplied without packing",),
        )

    def step(self, operands: Operands) -> Step:
        """The whole batch."""
        d, total = self._descriptor, self._descriptor.sum_format
        slots = ("a", "b", "out", "c", "bias")
        storages = [operands[slot].storage if slot in operands else None for slot in slots]
        a, b = (matrices.matrix(operands[slot].storage, signs=d.bit_op == "sign") for slot in "ab")
        is_direct = not d.epilogue and d.out_layout.order == "row" and d.out_layout.alignment >= total.bits // 8
        cycles = d.m * d.n * d.k // (16 if total in _MOST_PRODUCTS else 1) + 40
        job = native.SmallProducts(
            kernel=self._found.kernel,
            a=a,
            b=b,
            epilogue=matrices.epilogue(d, operands, uncached_bytes=math.inf),
            sum=native.Number[total],
            m=d.m,
            n=d.n,
            k=d.k,
            own_format=(d.a_format is total, d.b_format is total, d.out_format is total and is_direct),
            batch=batch_axes(d.batch, storages),
            products_per_task=_CYCLES_PER_TASK // cycles + 1,
        )
        return SlotStep(job, slots, useful_threads(cycles * math.prod(d.batch)))
