"""The kernels' parameter structs, as lists of fields. Each function here mirrors one struct in `kernels/`."""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.contract.scaling import Scales, Scaling
from anygemm.cuda.runtime.launch import Address, Field, Scalar, TensorMap
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage, round_up


class Placed(NamedTuple):
    """A stack of matrices and where it lies. `alignment` divides its pointer."""

    storage: Storage
    address: Address
    alignment: int

    @property
    def mT(self) -> Placed:
        """The same memory with its last two axes swapped."""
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

    def repeated(self, batch: tuple[int, ...]) -> Placed:
        """Broadcast along the batch axes of size one."""
        strides = (*self.strides[:-2], *self.storage.strides[-2:])
        return self._replace(storage=self.storage._replace(shape=(*batch, *self.storage.shape[-2:]), strides=strides))


class PlacedScales(NamedTuple):
    """An operand's scale arrays, of which the first pointer has the index `first_pointer`."""

    scaling: Scaling
    scales: Scales
    first_pointer: int

    @property
    def mT(self) -> PlacedScales:
        """Those of the transposed operand."""
        return self._replace(scaling=self.scaling.mT, scales=self.scales.mT)


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)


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


def scales_fields(placed: PlacedScales | None, batch: tuple[int, ...]) -> list[Field]:
    """`struct Scales`."""
    scaling, scales, first = placed or (Scaling(), Scales(), 0)
    *matrices, index = (storage and Placed(storage, Address(first + i), 1) for i, storage in enumerate(scales))
    fields = [field for matrix in matrices for field in matrix_fields(matrix, batch)]
    blocks = scales.scale or scales.zero
    if index and blocks and scaling.group_axis:
        return [*fields, index.address, index.strides[0], blocks.shape[scaling.group_axis]]
    return [*fields, 0, 0, 0]


def tensor_map(matrix: Placed, box: tuple[int, int], splits: int = 1, split_stride: int = 0) -> TensorMap:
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
    return TensorMap(matrix.address, (matrix.row_bytes, rows, matrices), (row_stride, step), box)


def operand_maps(matrix: Placed, row_bytes: int, rows: int) -> list[TensorMap]:
    """`struct OperandMaps`, for boxes of this size."""
    return [tensor_map(matrix, (row_bytes, height)) for height in (rows, matrix.storage.shape[-2] % rows or rows)]


class Problem(NamedTuple):
    """`struct Problem`: the arguments of a GEMM kernel, or of the kernel that finishes its sums."""

    m: int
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
    a_scales: PlacedScales | None = None
    b_scales: PlacedScales | None = None
    band_rows: int = 2048
    b_streams: bool = False
    out_streams: bool = False

    def fields(self, a_unit: int = 1, b_unit: int = 1, out_unit: int = 1) -> list[Field]:
        """The units are the strides of tensor maps, for the matrices that have one."""
        matrices = [(self.a, a_unit), (self.b, b_unit), (self.out, out_unit)]
        matrices += [(each, 1) for each in (self.c, self.bias, self.a_counts, self.b_counts)]
        fields = [field for matrix, unit in matrices for field in matrix_fields(matrix, self.batch, unit)]
        fields += [*scales_fields(self.a_scales, self.batch), *scales_fields(self.b_scales, self.batch)]
        offsets: list[Field] = [0] * 4
        if self.offsets:
            storage = self.offsets.storage
            offsets = [self.offsets.address, storage.strides[0], storage.slot_bytes, storage.format.lowest < 0]
        sizes = [self.m, self.n, self.k, self.k_bytes, math.prod(self.batch)]
        splits = [self.splits, self.split_steps, self.split_stride // out_unit, out_unit]
        order = [self.band_rows, self.b_streams, self.out_streams]
        return [*fields, *batch_fields(self.batch), *offsets, *sizes, *splits, *order, Scalar(0), Scalar(1)]
