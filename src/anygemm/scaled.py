"""An operand's scales in the terms of the contract, from the buffers that hold them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from anygemm.arrays.library import Buffer
from anygemm.contract.scaling import WHOLE_AXIS, Scales, Scaling
from anygemm.formats.storage import Storage

NO_POINTERS = (0,) * len(Scales._fields)


class Scaled(NamedTuple):
    """What the scales of one operand mean, and their strides."""

    scaling: Scaling
    scales: Scales

    @property
    def mT(self) -> Scaled:
        """The scales of the transposed operand."""
        return Scaled(self.scaling.mT, self.scales.mT)

    @property
    def stacked(self) -> list[Storage]:
        """The arrays that have the operand's batch axes."""
        return [storage for storage in self.scales[:3] if storage]

    def each(self, change: Callable[[Storage], Storage]) -> Scaled:
        """Change the arrays that have the operand's batch axes."""
        scale, zero, global_scale = (storage and change(storage) for storage in self.scales[:3])
        return self._replace(scales=Scales(scale, zero, global_scale, self.scales.group_index))

    def with_block(self, rows: int, columns: int) -> Scaled:
        """The same arrays, for blocks of another size."""
        return self._replace(scaling=dataclasses.replace(self.scaling, block=(rows, columns)))

    def simplest(self, shape: tuple[int, ...], k_axis: int | None = None) -> Scaled:
        """Call a block that covers its axis -1. One of a single row stays so, or kernels would depend on M."""
        block = self.scaling.block
        covers = [0 < shape[axis] <= block[axis] and (block[axis] > 1 or axis == k_axis) for axis in (-2, -1)]
        return self.with_block(*(WHOLE_AXIS if whole else size for whole, size in zip(covers, block, strict=True)))


def scaled_of(buffer: Buffer) -> Scaled | None:
    """The scales of an operand, if it has any."""
    if buffer.scales is None:
        return None
    scales = Scales._make(part and part.storage for part in buffer.scales.parts)
    scale, zero, global_scale, group_index = (storage and storage.format for storage in scales)
    scaling = Scaling(
        block=buffer.scales.block,
        scale_format=scale,
        zero_format=zero,
        global_scale_format=global_scale,
        group_index_format=group_index,
        group_axis=buffer.scales.group_axis,
    )
    return Scaled(scaling, scales)


def scale_pointers(buffer: Buffer) -> tuple[int, ...]:
    """One address for each field of `Scales`, with 0 for an array that is absent."""
    return tuple(part.pointer if part else 0 for part in buffer.scales.parts) if buffer.scales else NO_POINTERS
