"""A Tensor as host arrays in the public layout with a description, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays.library import Buffer
from anygemm.arrays.numpy_arrays import numpy_dtype
from anygemm.arrays.scales import PART_NAMES
from anygemm.arrays.tensor import Opaque, Tensor, describe, downloaded
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.packing import pack, unpack
from anygemm.formats.table import Format
from anygemm.operands import view

Array = NDArray[Any]


def take_apart(value: Any, name: str) -> tuple[dict[str, Array], dict[str, Any] | None]:
    """The arrays of an argument, by part. The description is None where "codes" is all there is to know."""
    buffer = describe(value, name)
    storage = buffer.storage
    is_plain = not isinstance(value, Tensor | Opaque) and storage.packed_axis is None
    if is_plain and not storage.format.is_packed and storage.format is not Format.complex128:
        return {"codes": _host_array(buffer)}, None
    if storage.format.is_packed and not storage.shape:
        raise InvalidProblem(f"{name} is one {storage.format} value, with no axis to pack along; give it shape (1,)")
    axis = storage.packed_axis or (buffer.scales and buffer.scales.group_axis) or -1
    description: dict[str, Any] = {"format": str(storage.format), "array": is_plain, "transposed": axis == -2}
    if axis == -2:  # Stored so that each bit stream is one run of bytes, which is how kernels read it.
        buffer, axis = buffer.mT, -1
    shape = buffer.storage.shape
    parts = {"codes": _codes(buffer, axis)}
    block = None
    if buffer.scales:
        for part_name, part in zip(PART_NAMES, buffer.scales.parts, strict=True):
            if part:
                array = _host_array(part)
                is_one_number = not shape or (part_name == "global_scale" and len(shape) <= 2)
                parts[part_name] = array.reshape(() if is_one_number else array.shape[-len(shape) :])
        if buffer.scales.block != (-1, -1) or "group_index" in parts:
            block = list(buffer.scales.block)
    return parts, description | {"shape": list(shape), "axis": axis, "block": block, "parts": list(parts)}


def put_together(parts: Mapping[str, Any], description: Mapping[str, Any]) -> Any:
    """The inverse of `take_apart`, on the host."""
    format, scales = Format(description["format"]), dict(parts)
    codes, shape = scales.pop("codes"), description["shape"]
    stored = _stored_dtype(format)
    if codes.dtype != stored:
        raise InvalidProblem(f"its codes are {codes.dtype}, but {format} is stored as {stored}")
    if format is Format.complex128:
        codes = codes.view(np.complex128)[..., 0]
    tensor = view(codes, format, shape=shape, axis=description["axis"], block=description["block"], **scales)
    if description["array"]:
        return np.asarray(tensor).astype(numpy_dtype(format))
    return tensor.mT if description["transposed"] else tensor


def _stored_dtype(format: Format) -> np.dtype[Any]:
    wider = {Format.tf32: Format.float32, Format.complex128: Format.float64}
    return numpy_dtype(Format.uint8 if format.is_packed else wider.get(format, format))


def _codes(buffer: Buffer, axis: int) -> Array:
    storage = buffer.storage
    format, bits = storage.format, storage.format.bits
    if not format.is_packed:
        array = _host_array(buffer)
        return array[..., None].view(np.float64) if format is Format.complex128 else array
    slots, count = _host_slots(buffer).swapaxes(axis, -1), storage.shape[axis]
    stream = np.ascontiguousarray(slots).view(np.uint8)
    if storage.packed_axis is None:
        stream = pack(stream & np.uint8(2**bits - 1), bits)
    elif storage.bitorder == "big" or count * bits != 8 * stream.shape[-1]:  # Padding bits are stored as zeros.
        stream = pack(unpack(stream, bits, count, storage.bitorder), bits)
    return stream.swapaxes(axis, -1)


def _host_array(buffer: Buffer) -> Array:
    format = buffer.storage.format
    return _host_slots(buffer).view(numpy_dtype(Format.float32 if format is Format.tf32 else format))


def _host_slots(buffer: Buffer) -> Array:
    """The slots, in memory that the result keeps alive."""
    buffer = downloaded(buffer)
    slots = codec.slots_at(buffer.storage, buffer.pointer)
    if slots.size:
        slots.base.owner = buffer  # type: ignore[union-attr]
    return slots
