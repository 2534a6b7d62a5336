"""The operations on the host, through NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.packing import pack
from anygemm.formats.slabs import SLAB_ELEMENTS, Slab, cut_out, slabs
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.ops.descriptor import OpDescriptor

_SORTING_COST = 8  # Of finding one update's place, in elements of the target that could be converted instead.


def run(op: OpDescriptor, at: Mapping[str, int]) -> None:
    """Fill the op's `out`."""
    runners: dict[str, Callable[..., None]] = {"popcount": _popcount, "scan": _scan, "atomic": _scatter}
    with np.errstate(all="ignore"):  # Overflow and NaN have defined results, and a GPU warns of neither.
        runners.get(op.operation.category, _elementwise)(op, *(at[str(i)] for i in range(len(op.inputs))), at["out"])


def accumulator(op: OpDescriptor) -> Format:
    """The format of a scan's or a scatter's running values. NumPy adds in one chain, which float32 cannot bear."""
    return op.out.format if op.out.format.is_integer else Format.float64


def scanned(ufunc: str, values: NDArray[Any], axis: int | None, reverse: bool) -> NDArray[Any]:
    """A scan in the type of `values`."""
    values, axis = (values.ravel(), 0) if axis is None else (np.atleast_1d(values), axis)
    out = np.empty_like(values)
    order = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    getattr(np, ufunc).accumulate(values[order], axis, values.dtype, out[order])
    return np.asarray(out)


def places(index: NDArray[Any], axis: int, shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    """What `numpy.add.at` takes for updates of a shape, to which `index` broadcasts."""
    grid = np.indices(shape, sparse=True)
    return (*grid[:axis], np.broadcast_to(index.astype(np.intp, copy=False), shape), *grid[axis + 1 :])


def _elementwise(op: OpDescriptor, a_pointer: int, b_pointer: int, out_pointer: int) -> None:
    (a, b), out, ufunc = op.inputs, op.out, getattr(np, op.operation.ufunc)
    if op.operation.category == "bitwise" and _is_plain_bits(out):
        stream = codec.slots_at(out, out_pointer)
        ufunc(_bit_rows(a, a_pointer), _bit_rows(b, b_pointer), out=stream)
        stream[..., -1] &= _last_byte_mask(out)
    elif out.format is Format.bin:
        codec.write(ufunc(_values(a, a_pointer), _values(b, b_pointer)), out, out_pointer)
    else:
        slots = codec.slots_at(out, out_pointer)
        destination = slots.view(np.bool_) if out.format is Format.bool else slots
        ufunc(_values(a, a_pointer), _values(b, b_pointer), out=destination)


def _popcount(op: OpDescriptor, x_pointer: int, out_pointer: int) -> None:
    rows = _bit_rows(op.inputs[0], x_pointer)
    counts = np.bitwise_count(rows)
    counts[..., -1:] = np.bitwise_count(rows[..., -1:] & _last_byte_mask(op.inputs[0]))
    codec.slots_at(op.out, out_pointer)[...] = counts.sum(axis=-1, dtype=np.int32)


def _scan(op: OpDescriptor, x_pointer: int, out_pointer: int) -> None:
    """A slab at a time. Each goes on from the last values of the one before it, so the chain is that of one pass."""
    ufunc, dtype = getattr(np, op.operation.ufunc), codec.code_dtype(accumulator(op))
    axis = op.axis or 0
    first, last = ((*[slice(None)] * axis, end) for end in (slice(0, 1), slice(-1, None))[:: -1 if op.reverse else 1])
    for chain in _chains(op) if 0 not in op.out.shape else ():
        carried = None
        for read, written in chain[:: -1 if op.reverse else 1]:
            (source, source_offset), (out, out_offset) = cut_out(op.inputs[0], read), cut_out(op.out, written)
            values = codec.read(source, x_pointer + source_offset).astype(dtype, order="C").reshape(out.shape)
            if carried is not None:
                ufunc(carried, values[first], out=values[first])
            values = scanned(op.operation.ufunc, values, axis, op.reverse)
            carried = values[last]
            codec.write(values, out, out_pointer + out_offset)


def _chains(op: OpDescriptor) -> Iterator[list[tuple[Slab, Slab]]]:
    """The slabs that follow each other along a scan, each as it lies in the input and in the result."""
    shape, axis = op.inputs[0].shape, op.axis
    if axis is None:
        cuts = list(slabs(shape))
        ends = itertools.accumulate((math.prod(cut.stop - cut.start for cut in each) for each in cuts), initial=0)
        yield [(each, (slice(*edges),)) for each, edges in zip(cuts, itertools.pairwise(ends), strict=True)]
        return
    size = shape[axis]
    step = max(min(size, SLAB_ELEMENTS // math.prod(shape[axis + 1 :])), 1)
    for head in slabs((*shape[:axis], step, *shape[axis + 1 :])):
        cuts = [(*head[:axis], slice(at, min(at + step, size)), *head[axis + 1 :]) for at in range(0, size, step)]
        yield [(each, each) for each in cuts]


def _scatter(op: OpDescriptor, target_pointer: int, index_pointer: int, values_pointer: int, out_pointer: int) -> None:
    (target, index, values), axis = op.inputs, op.axis or 0
    rows, size = _values(index, index_pointer), target.shape[axis]
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -size <= row < size:
            remedy = f"use indices from {-size} to {size - 1}" if size else "give it at least one"
            raise InvalidProblem(f"index holds {row}, but target has {size} entries along axis {axis}; {remedy}")
    dtype = codec.code_dtype(accumulator(op))
    where, addends = places(rows, axis, index.shape), _values(values, values_pointer).astype(dtype, copy=False)
    if target_pointer == out_pointer and _SORTING_COST * math.prod(index.shape) < math.prod(target.shape):
        touched, which = np.unique(np.ravel_multi_index(where, target.shape, mode="wrap"), return_inverse=True)
        slots, where = codec.slots_at(op.out, out_pointer), np.unravel_index(touched, target.shape)
        sums = codec.decode(slots[where], target.format).astype(dtype)
        np.add.at(sums, which.reshape(index.shape), addends)
        slots[where] = codec.encode(sums, op.out.format)
    else:
        sums = codec.read(target, target_pointer).astype(dtype)
        np.add.at(sums, where, addends)
        codec.write(sums, op.out, out_pointer)


def _values(storage: Storage, pointer: int) -> NDArray[Any]:
    """The values, with each repeated axis cut to one so that nothing is decoded twice."""
    packed = storage.packed_axis and storage.packed_axis + len(storage.shape)
    shape = tuple(
        size if stride or axis == packed else min(size, 1)
        for axis, (size, stride) in enumerate(zip(storage.shape, storage.strides, strict=True))
    )
    if storage.bitorder == "big" and packed is None:  # The one element that is left of a stream.
        return np.asarray(codec.slots_at(storage._replace(shape=shape), pointer) >> 7 & 1).astype(np.uint8)
    if storage.format is Format.bool:
        return np.asarray(codec.slots_at(storage._replace(shape=shape), pointer) != 0)
    return codec.read(storage._replace(shape=shape), pointer)


def _is_plain_bits(storage: Storage) -> bool:
    return (storage.packed_axis, storage.slot_bytes, storage.bitorder) == (-1, 1, "little")


def _bit_rows(storage: Storage, pointer: int) -> NDArray[np.uint8]:
    """Each row as bytes, lowest bits first. Padding bits may be set."""
    if storage.packed_axis == -1 and storage.bitorder == "little":
        slots = codec.slots_at(storage, pointer)
        stream = slots if storage.slot_bytes == 1 else np.ascontiguousarray(slots).view(np.uint8)
        return stream[..., : -(-storage.shape[-1] // 8)]
    return pack(np.broadcast_to(_values(storage, pointer), storage.shape), 1)


def _last_byte_mask(bits: Storage) -> np.uint8:
    return np.uint8(0xFF >> -bits.shape[-1] % 8)
