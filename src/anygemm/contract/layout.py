"""The class of strides that a plan is selected for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from anygemm.contract.fields import whole_numbers
from anygemm.errors import InvalidProblem
from anygemm.formats.storage import BitOrder, Storage
from anygemm.formats.table import Format

Order = Literal["row", "column", "strided"]
FULL_ALIGNMENT = 16  # No kernel gains from more.


@dataclass(frozen=True, slots=True)
class Layout:
    """How a matrix lies in memory, without its pointer and leading dimension.

    `order` is "row" if rows are contiguous, "column" if columns are, and otherwise "strided" (as is any matrix
    with a negative stride, or packed across its contiguous axis). `alignment` is a power of two, in bytes, that
    divides the pointer and the strides between those runs and between batches. `packed_axis` is -1 or -2 for a
    bit stream. `broadcast` lists the batch axes along which the matrix repeats.
    """

    order: Order = "row"
    alignment: int = 1
    packed_axis: int | None = None
    bitorder: BitOrder = "little"
    broadcast: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.order not in ("row", "column", "strided"):
            raise InvalidProblem(f"a layout's order is {self.order!r}; use 'row', 'column' or 'strided'")
        if (
            not isinstance(self.alignment, int | np.integer)
            or self.alignment < 1
            or self.alignment & (self.alignment - 1)
        ):
            raise InvalidProblem(f"a layout's alignment is {self.alignment!r}; use a power of two")
        if self.packed_axis is not None and not (isinstance(self.packed_axis, int) and self.packed_axis < 0):
            raise InvalidProblem(f"a layout's packed_axis is {self.packed_axis!r}; count from the end, as -1 or -2")
        if self.bitorder not in ("little", "big"):
            raise InvalidProblem(f"a layout's bitorder is {self.bitorder!r}; use 'little' or 'big'")
        object.__setattr__(self, "broadcast", whole_numbers("a layout's broadcast", self.broadcast))

    @classmethod
    def of(cls, storage: Storage, pointer: int, prefer: Order = "row") -> Layout:
        """Classify a stack of matrices. `prefer` settles a vector, which is both row- and column-major."""
        steps = [stride if slots > 1 else None for slots, stride in zip(storage.slots, storage.strides, strict=True)]
        broadcast = tuple(axis for axis, step in enumerate(steps[:-2]) if step == 0)
        forwards = all(step is None or step >= 0 for step in steps)
        runs: list[tuple[Order, int]] = [("row", -1), ("column", -2)]
        order: Order = "strided"
        for candidate, axis in runs if prefer == "row" else reversed(runs):
            contiguous = steps[axis] in (None, storage.slot_bytes) and storage.packed_axis in (None, axis)
            if contiguous and forwards and steps[-3 - axis] != 0:
                order, steps[axis] = candidate, None
                break
        alignment = math.gcd(FULL_ALIGNMENT, pointer, *(step for step in steps if step))
        return cls(order, alignment, storage.packed_axis, storage.bitorder, broadcast)

    @classmethod
    def dense(cls, order: Order, format: Format, shape: tuple[int, ...]) -> Layout:
        """The layout of a newly allocated stack of matrices with no padding."""
        if order == "column":
            return cls.of(Storage.dense(format, (*shape[:-2], shape[-1], shape[-2])).mT, 0, order)
        if order == "row":
            return cls.of(Storage.dense(format, shape), 0, order)
        return cls(order, packed_axis=-1 if format.is_packed else None)

    def admits(self, other: Layout) -> bool:
        """Whether a kernel selected for this layout can read a matrix in the other."""
        return (
            self.order in (other.order, "strided")
            and self.alignment <= other.alignment
            and (self.packed_axis, self.bitorder) == (other.packed_axis, other.bitorder)
            and set(self.broadcast) <= set(other.broadcast)
        )

    def distinct(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The batch shape with its repeated axes cut to one."""
        return tuple(min(size, 1) if axis in self.broadcast else size for axis, size in enumerate(batch))
