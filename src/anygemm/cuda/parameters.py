"""The kernels' parameter structs, as lists of fields. Each function here mirrors one struct in `kernels/`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, overload

from anygemm.contract.operand import Operand
from anygemm.contract.rows import Count, Formula
from anygemm.contract.scaling import PARTS
from anygemm.cuda.runtime.launch import Address, Field, Scalar, TensorMap
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage, round_up


class Placed(NamedTuple):
    """A stack of matrices and where it lies. `alignment` divides its pointer.

    With `open_rows`, the storage has the most rows that there may be, and a run has that many.
    """

    storage: Storage
    address: Address
    alignment: int
    open_rows: Formula | None = None

    @property
    def rows(self) -> Count:
        """The rows of each matrix in a run."""
        return self.storage.shape[-2] if self.open_rows is None else self.open_rows

    @property
    def mT(self) -> Placed:
        """The same memory with its last two axes swapped."""
        assert self.open_rows is None
        return self._replace(storage=self.storage.mT)

    @property
    def strides(self) -> list[int]:
        """The strides, with 0 for an axis of one slot, whose own is arbitrary."""
        return [
            stride if slots > 1 else 0 for slots, stride in zip(self.storage.slots, self.storage.strides, strict=True)
        ]

    @property
    def row_bytes(self) -> int:
        """The bytes that one row's elements fill."""
        return ceil_div(self.storage.shape[-1] * self.storage.format.bits, 8)

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether each row is one dense bit stream."""
        packed_axis = -1 if self.storage.format.is_packed else None
        return self.storage.packed_axis == packed_axis and self.strides[-1] in (
            self.storage.slot_bytes,
            *([0] if self.storage.slots[-1] == 1 else []),
        )

    @property
    def unit(self) -> int:
        """The widest access, in bytes, at the start of every contiguous row, or else of every element."""
        return math.gcd(self.alignment, *self.strides[: -1 if self.has_contiguous_rows else None])

    @property
    def element_alignment(self) -> int:
        """The widest access to one element."""
        return math.gcd(self.unit, self.storage.slot_bytes)

    def run_constants(self) -> dict[str, int]:
        """Those with which `Matrix::store_run` writes a result."""
        return {"OUT_ALIGNMENT": self.element_alignment, "OUT_RUN_ALIGNMENT": self.has_contiguous_rows * self.unit}

    def repeated(self, batch: tuple[int, ...]) -> Placed:
        """Broadcast along the batch axes of size one."""
        strides = (*self.strides[:-2], *self.storage.strides[-2:])
        return self._replace(storage=self.storage._replace(shape=(*batch, *self.storage.shape[-2:]), strides=strides))


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Count, divisor: int) -> Count: ...
def ceil_div(dividend: Count, divisor: int) -> Count:
    """The quotient, rounded up."""
    return (dividend + (divisor - 1)) // divisor


def power_of_two(at_least: int) -> int:
    """The next power of two."""
    return 1 << (at_least - 1).bit_length()


def batch_rank(batch: tuple[int, ...]) -> int:
    """A kernel has at least one batch axis."""
    return max(len(batch), 1)


def batch_fields(batch: tuple[int, ...]) -> list[Field]:
    """`struct Batch`."""
    return list(batch or (1,))


def matrix_fields(matrix: Placed | None, batch: tuple[int, ...], batch_unit: int = 1) -> list[Field]:
    """`struct Matrix`, with its batch strides counted in `batch_unit` bytes."""
    if matrix is None:
        return [0] * (6 + batch_rank(batch))
    storage, strides = matrix.storage, matrix.strides
    packing = [storage.packed_axis or 0, storage.slot_bytes.bit_length() - 1, storage.bitorder == "big"]
    return [matrix.address, *strides[-2:], *packing, *(stride // batch_unit for stride in strides[:-2] or [0])]


def scales_fields(operand: Operand | None, slot: str, batch: tuple[int, ...]) -> list[Field]:
    """`struct Scales`, for the parts of the operand in this slot."""
    parts = operand.parts if operand else {}
    placed = {name: Placed(storage, Address(f"{slot}.{name}"), 1) for name, storage in parts.items()}
    stacked = (name for name, kind in PARTS.items() if kind != "line")
    fields = [field for name in stacked for field in matrix_fields(placed.get(name), batch)]
    index, blocks = placed.get("group_index"), operand and operand.blocks
    if operand and operand.scaling and operand.scaling.group_axis and index and blocks:
        return [*fields, index.address, index.strides[0], blocks.shape[operand.scaling.group_axis]]
    return [*fields, 0, 0, 0]


def dice_fields(indices: Storage | None, batch: tuple[int, ...]) -> list[Field]:
    """`struct Dice`. Where a call has the slot "seed", the number there replaces its scalars."""
    if indices is None:
        return [*matrix_fields(None, batch), 0, 0, 0, 0]
    return [*matrix_fields(Placed(indices, Address("seed"), 1), batch), Scalar(0), Scalar(1)]


def tensor_map(matrix: Placed, box: tuple[int, Count], splits: int = 1, split_stride: int = 0) -> TensorMap:
    """A map whose last coordinate reaches every matrix of the stack: it steps by the strides' common divisor."""
    *batch_strides, row_stride, _ = matrix.strides
    reach = sum((size - 1) * stride for size, stride in zip(matrix.storage.shape, batch_strides, strict=False))
    rows = matrix.storage.shape[-2]
    row_stride = row_stride or round_up(matrix.row_bytes, 16)
    step = math.gcd(split_stride, *batch_strides) or row_stride * rows
    matrices = (reach + (splits - 1) * split_stride) // step + 1
    if matrices > 2**31:
        raise Unsupported(
            f"a stack of matrices spans {reach:,} bytes in steps of {step:,}, which is more steps than TMA counts; "
            "make it contiguous, or pass Preference(pipeline='mma_sync')"
        )
    return TensorMap(matrix.address, (matrix.row_bytes, matrix.rows, matrices), (row_stride, step), box)


def operand_maps(matrix: Placed, row_bytes: int, rows: int) -> list[TensorMap]:
    """`struct OperandMaps`, for boxes of this size."""
    return [tensor_map(matrix, (row_bytes, height)) for height in (rows, (matrix.rows - 1) % rows + 1)]


def problem_traits(is_gated: bool = False, indexes_a: bool = False) -> dict[str, int]:
    """The constants of `gemm/problem.cuh`, for a launch of one product."""
    return {"GATED": is_gated, "INDEXES_A": indexes_a, "PRODUCTS": 1}


class Problem(NamedTuple):
    """`struct Problem`: the arguments of a GEMM kernel, or of the kernel that finishes its sums."""

    m: Count
    n: int
    k: int
    k_bytes: int
    batch: tuple[int, ...]
    splits: int
    split_steps: int
    split_stride: int
    a: Placed | None
    b: Placed | None
    out: Placed
    c: Placed | None
    bias: Placed | None
    a_counts: Placed | None
    b_counts: Placed | None
    offsets: Placed | None
    a_scales: Operand | None = None  # As they were given, with b transposed.
    b_scales: Operand | None = None
    gate: Placed | None = None
    gate_scales: Operand | None = None
    band_rows: int = 2048
    b_streams: bool = False
    out_streams: bool = False
    a_rows: Address | None = None
    blocks: range = range(0)  # Its part of a joint launch.

    @property
    def weights(self) -> list[Placed]:
        """b, and any gate."""
        return [each for each in (self.b, self.gate) if each]

    def fields(self, maps: Sequence[TensorMap] = (), out_unit: int = 1) -> list[Field]:
        """`maps` is `OperandMaps` for each operand. Where a matrix has a map, its batch strides count that one's."""
        operands = [self.a, self.b, *self.weights[1:]]
        units = [each.strides[1] for each in maps[::2]] or [1] * len(operands)
        matrices = [*zip(operands, units, strict=True), (self.out, out_unit)]
        matrices += [(each, 1) for each in (self.c, self.bias, self.a_counts, self.b_counts)]
        fields = [field for matrix, unit in matrices for field in matrix_fields(matrix, self.batch, unit)]
        fields += [*scales_fields(self.a_scales, "a", self.batch), *scales_fields(self.b_scales, "b", self.batch)]
        fields += scales_fields(self.gate_scales, "gate", self.batch) if self.gate else []
        offsets: list[Field] = [0] * 4
        if self.offsets:
            storage = self.offsets.storage
            offsets = [self.offsets.address, storage.strides[0], storage.slot_bytes, storage.format.lowest < 0]
        sizes = [self.m, self.n, self.k, self.k_bytes, math.prod(self.batch)]
        splits = [self.splits, self.split_steps, self.split_stride // out_unit, out_unit]
        order = [self.band_rows, self.b_streams, self.out_streams, self.blocks.start, len(self.blocks)]
        fields += [*batch_fields(self.batch), self.a_rows or 0]
        return [*fields, *offsets, *sizes, *splits, *order, Scalar(0), Scalar(1)]
