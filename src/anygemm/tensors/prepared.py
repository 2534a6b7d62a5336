"""`prepare`: a weight copied once into the layout that kernels read fastest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anygemm.arrays.buffer import Buffer
from anygemm.arrays.coded import adopt_operand, describe
from anygemm.arrays.reading import Reading
from anygemm.arrays.results import Output
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.scaling import PARTS, WHOLE
from anygemm.errors import InvalidProblem
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.strides import broadcast
from anygemm.formats.table import Format
from anygemm.runtime.following import untraced
from anygemm.runtime.site import Site, host_buffer, to_host
from anygemm.tensors.casting import copy_beside, from_host
from anygemm.tensors.tensor import Matrices


class Prepared(Matrices):
    """A weight in a private layout, which holds the only copy of its codes and scales. Make one with `prepare`."""

    __slots__ = ()
    _is_private = True

    @property
    def nbytes(self) -> int:
        """The memory that it holds, scales and padding included."""
        return sum(describe(array, "tensor").storage.extent[1] for array in (self._array, *self._parts.values()))


@untraced
def prepare(tensor: Any) -> Prepared:
    """Copy a weight `[..., N, K]`, a Tensor or a plain array, into the kernels' own layout.

    Use the result as `x @ prepared.mT`. It keeps nothing of `tensor`, which may be freed. This may wait for the GPU.
    """
    if isinstance(tensor, Prepared) and not tensor._transposed:
        return tensor
    source = adopt_operand(tensor, "tensor")
    format, shape = source.storage.format, source.storage.shape
    if len(shape) < 2:
        raise InvalidProblem(f"tensor has shape {shape}; a weight is [..., N, K], so reshape a vector to [1, K]")
    parts, block = _prepared_parts(source, tensor), source.scaling.block if source.scaling else None

    step = math.lcm(8 * FULL_ALIGNMENT, format.bits) // format.bits
    padded = Storage.dense(format, (*shape[:-1], round_up(shape[-1], step)))
    site, result = Site.beside(source), Output(source.library, padded, source.device, part=True)
    codes = result.new()
    if padded.shape != shape:  # Saved files would otherwise hold whatever was in that memory.
        zero, every_byte = host_buffer(np.zeros(1, np.uint8)), Storage.dense(Format.uint8, (padded.extent[1],))
        site.copy(zero._replace(storage=broadcast(zero.storage, every_byte.shape)), codes._replace(storage=every_byte))
    site.copy(source, codes._replace(storage=padded._replace(shape=shape)))
    group_axis = -1 if "group_index" in parts else None
    reading = Reading(format, shape, padded.packed_axis, block=None if block == WHOLE else block, group_axis=group_axis)
    return Prepared(result.deliver(codes.array, source.array), reading, parts=parts)


def _prepared_parts(source: Buffer, tensor: Any) -> dict[str, Any]:
    parts = {}
    for name, part in source.parts.items():
        if name == "zero":
            parts[name] = _zero_points(part, source)
        elif name != "group_index":  # A global scale is not repeated for each matrix.
            parts[name] = copy_beside(part if PARTS[name] == "block" else describe(tensor._parts[name], name), source)
        elif (groups := _irregular_groups(part, source)) is not None:
            parts[name] = from_host(groups, Format.int32, source)
    return parts


def _irregular_groups(group_index: Buffer, codes: Buffer) -> Any:
    """The clamped index, or None where the groups are runs of neighbours after all."""
    assert codes.scaling is not None
    if codes.scaling.group_axis != -1:
        raise InvalidProblem("tensor has a group_index along N; prepare takes [..., N, K], so pass tensor.mT")
    index, length = to_host(group_index), codes.scaling.block[1]
    count = 1 if length == -1 else -(-len(index) // length)
    index = np.clip(index, 0, min(max(count - 1, 0), np.iinfo(index.dtype).max))
    return index if count > 1 and not np.array_equal(index, np.arange(len(index)) // length) else None


def _zero_points(zero: Buffer, codes: Buffer) -> Any:
    """The kernels that decode in registers take zero points of one byte."""
    formats = (Format.int8, Format.uint8)
    if zero.storage.format not in formats:
        values = to_host(zero)
        for format in formats if codes.storage.format.lowest else reversed(formats):
            if np.all((values >= format.lowest) & (values <= format.largest) & (values == np.round(values))):
                return from_host(values, format, codes)
    return copy_beside(zero, codes)
