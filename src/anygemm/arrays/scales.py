"""The arrays that turn a Tensor's codes into values, and how they follow its slices and transposes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays.library import HOST, Buffer, ScaleBuffers
from anygemm.arrays.registry import SIGNERS, library_of
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.scaling import scaled_values, scaling_format
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

PART_NAMES = ("scale", "zero", "global_scale", "group_index")
WHOLE = (-1, -1)


class ScaleArrays:
    """The scales of one array, in that array's own axes. A vector counts as one row.

    `parts` follows `PART_NAMES`. Each is None, an array, or a Tensor with no scales. The first three broadcast to
    `[*batch, *block_counts]`.
    """

    __slots__ = ("_signature", "_watched", "block", "group_axis", "parts", "pointers")

    def __init__(self, parts: tuple[Any, ...], block: tuple[int, int] | None, group_axis: int | None) -> None:
        self.parts, self.block, self.group_axis = parts, block, group_axis
        self.pointers: tuple[int, ...] = ()  # As of the last `sign`.
        self._signature: Hashable = None
        self._watched: list[tuple[Callable[[Any, int], bool], Any, int]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ScaleArrays, (self.parts, self.block, self.group_axis)  # A copy has other addresses.

    def sign(self) -> Hashable:
        """All that a plan depends on. It is worked out again only if an array has left its memory."""
        signature = self._signature
        for stays, array, pointer in self._watched:
            if not stays(array, pointer):
                return self._sign_again()
        return signature or self._sign_again()

    def _sign_again(self) -> Hashable:
        signed = [(None, 0) if part is None else SIGNERS[type(part)](part) for part in self.parts]
        self.pointers = tuple(pointer for _, pointer in signed)
        arrays = [getattr(part, "_array", part) for part in self.parts]
        watched = [
            (stays, array, pointer)
            for array, pointer in zip(arrays, self.pointers, strict=True)
            if array is not None and (stays := library_of(array).stays)
        ]
        # A frozenset keeps its hash, which a tuple works out at every lookup.
        signature = frozenset([(self.block, self.group_axis, *(each for each, _ in signed))])
        self._signature = signature if all(stays(array, pointer) for stays, array, pointer in watched) else None
        self._watched = watched
        return signature

    def select(self, shape: tuple[int, ...], axis: int, rows: int | range) -> ScaleArrays:
        """The scales of some entries of an axis, which is negative. An integer removes the axis."""
        block, group_axis = self.block or WHOLE, self.group_axis
        if rows == range(shape[axis]):
            return self
        if axis == group_axis:
            raise InvalidProblem("these rows lie along the axis that group_index describes; use ag.dequantize first")
        size = block[axis] if axis >= -2 else 1
        index = _blocks_holding(rows, size)

        def take(part: Any, repeats: bool) -> Any:
            if part is None or len(part.shape) < -axis:
                return part
            chosen = index
            if repeats or (part.shape[axis] == 1 and (axis < -2 or block_counts(shape, block)[axis] != 1)):
                if isinstance(rows, range):
                    return part
                chosen = 0
            if not hasattr(part, "_array"):
                return part[(slice(None),) * (len(part.shape) + axis) + (chosen, ...)]
            return part[chosen] if len(part.shape) == -axis else _slice_columns(part, chosen)

        scale, zero, global_scale, group_index = self.parts
        parts = (take(scale, size == -1), take(zero, size == -1), take(global_scale, axis >= -2), group_index)
        if isinstance(rows, range) or axis < -2:
            return ScaleArrays(parts, self.block, group_axis)
        kept = self.block and (1, block[-3 - axis]) if len(shape) == 2 else None
        return ScaleArrays(parts, kept, group_axis and -1)

    def describe(self, shape: tuple[int, ...], name: str, adopt: Callable[..., Buffer]) -> ScaleBuffers:
        """The buffers for an array of this shape."""
        block, group_axis = self.block or WHOLE, self.group_axis
        blocks = (*shape[:-2], *block_counts(shape, block))
        shapes = (blocks, blocks, (*shape[:-2], 1, 1), (shape[group_axis],) if group_axis else ())
        parts: list[Buffer | None] = []
        for part, part_name, full in zip(self.parts, PART_NAMES, shapes, strict=True):
            if part is None:
                parts.append(None)
                continue
            buffer = _aligned(adopt(part, f"{name}.{part_name}"), f"{name}.{part_name}")
            storage = _repeated(buffer.storage, full, f"{name}.{part_name}")
            parts.append(buffer._replace(storage=storage))
        return ScaleBuffers(block, group_axis, tuple(parts))


def block_counts(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """How many blocks lie down and across each matrix."""
    rows, columns = (1, 1, *shape)[-2:]
    return 1 if block[0] == -1 else -(-rows // block[0]), 1 if block[1] == -1 else -(-columns // block[1])


def values_of(
    buffer: Buffer, destination: Format, read: Callable[[Buffer], NDArray[Any]] | None = None
) -> NDArray[Any]:
    """An operand's values on their way to a format. `read` gets one array's, by default from host memory."""
    read = read or (lambda each: codec.read(each.storage, each.pointer))
    codes, scales = read(buffer), buffer.scales
    if scales is None:
        return codes
    formats = (part.storage.format if part else None for part in scales.parts[:3])
    values = scaled_values(
        np.atleast_2d(codes),
        *(read(part) if part else None for part in scales.parts),
        block=scales.block,
        group_axis=scales.group_axis,
        dtype=np.dtype(str(scaling_format(destination, buffer.storage.format, *formats))),
    )
    return values.reshape(codes.shape)


def _blocks_holding(rows: int | range, size: int) -> int | slice:
    if isinstance(rows, int):
        return rows // size
    if size in (1, -1) or not rows:
        return slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step)
    first, last = rows[0] // size, rows[-1] // size
    if first != last and (rows.step != 1 or rows.start % size):
        raise InvalidProblem(
            f"rows {rows.start}:{rows.stop}:{rows.step} cut through blocks of {size} that share a scale; use a step "
            f"of 1 and start on a multiple of {size}, or use ag.dequantize first"
        )
    return slice(first, last + 1)


def _slice_columns(part: Any, index: int | slice) -> Any:
    """A Tensor takes an index on its first axis alone."""
    return part.T[index].T if isinstance(index, slice) else part.T[index]


def _repeated(storage: Storage, shape: tuple[int, ...], name: str) -> Storage:
    added = len(shape) - len(storage.shape)
    sizes, strides = (1,) * added + storage.shape, (0,) * added + storage.strides
    if added < 0 or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise InvalidProblem(f"{name} has been reshaped to {storage.shape} from {shape}; make the view again")
    return storage._replace(
        shape=shape,
        strides=tuple(stride if size == full else 0 for size, full, stride in zip(sizes, shape, strides, strict=True)),
    )


def _aligned(buffer: Buffer, name: str) -> Buffer:
    """Kernels load a scale in one access. A mapped file may hold it at any address."""
    storage = buffer.storage
    steps = (stride for size, stride in zip(storage.shape, storage.strides, strict=True) if size > 1)
    if not any(offset % storage.slot_bytes for offset in (buffer.pointer, *steps)):
        return buffer
    if buffer.device != HOST:
        raise InvalidProblem(f"{name} is not aligned to its {storage.slot_bytes}-byte elements; copy it")
    copy = codec.slots_at(storage, buffer.pointer).copy()
    storage = storage._replace(strides=copy.strides)
    return buffer._replace(storage=storage, pointer=copy.ctypes.data, owner=copy, is_copy=True)
