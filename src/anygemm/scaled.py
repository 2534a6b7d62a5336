"""An operand's scales in the terms of the contract, from the buffers that hold them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from anygemm.arrays.library import Buffer
from anygemm.contract.scaling import Scales, Scaling
from anygemm.formats.storage import Storage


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

    def with_row_block(self, rows: int) -> Scaled:
        """The same arrays, for blocks of another height."""
        return self._replace(scaling=dataclasses.replace(self.scaling, block=(rows, self.scaling.block[1])))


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


def with_scale_buffers(buffers: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """The arguments, and the arrays of their scales under names such as "a.scale"."""
    flat = dict(buffers)
    for name, buffer in buffers.items():
        for field, part in zip(Scales._fields, buffer.scales.parts if buffer.scales else (), strict=False):
            if part:
                flat[f"{name}.{field}"] = part
    return flat
