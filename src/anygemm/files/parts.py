"""A Tensor as host arrays in the public layout with a description, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays.buffer import Buffer
from anygemm.arrays.coded import Coded, describe
from anygemm.arrays.libraries.numpy import NUMPY, numpy_dtype
from anygemm.contract.scaling import PARTS, WHOLE
from anygemm.errors import InvalidProblem
from anygemm.formats.packing import pack, unpack
from anygemm.formats.table import Format
from anygemm.runtime.site import host_slots, to_host
from anygemm.tensors import Tensor, view

Array = NDArray[Any]


def take_apart(value: Any, name: str) -> tuple[dict[str, Array], dict[str, Any] | None]:
    """The arrays of an argument, by part. The description is None where "codes" is all there is to know."""
    buffer = describe(value, name)
    storage = buffer.storage
    is_plain = not isinstance(value, Coded) and storage.packed_axis is None
    if is_plain and stored_format(storage.format) is storage.format:
        return {"codes": _host_array(buffer)}, None
    if storage.format.is_packed and not storage.shape:
        raise InvalidProblem(f"{name} is one {storage.format} value, with no axis to pack along; give it shape (1,)")
    axis = storage.packed_axis or (buffer.scaling and buffer.scaling.group_axis) or -1
    description: dict[str, Any] = {"format": str(storage.format), "array": is_plain, "transposed": axis == -2}
    if axis == -2:  # Stored so that each bit stream is one run of bytes, which is how kernels read it.
        buffer, axis = buffer.mT, -1
    shape = buffer.storage.shape
    parts = {"codes": _codes(buffer, axis)}
    for part_name, part in buffer.parts.items():
        array = _host_array(part) if stored_format(part.storage.format) is part.storage.format else to_host(part)
        is_one_number = not shape or (PARTS[part_name] == "matrix" and len(shape) <= 2)
        parts[part_name] = array.reshape(() if is_one_number else array.shape[-len(shape) :])
    scaling = buffer.scaling
    block = list(scaling.block) if scaling and (scaling.block != WHOLE or scaling.group_axis) else None
    return parts, description | {"shape": list(shape), "axis": axis, "block": block, "parts": list(parts)}


def put_together(parts: Mapping[str, Any], description: Mapping[str, Any]) -> Any:
    """The inverse of `take_apart`, on the host."""
    format, codes = Format(description["format"]), parts["codes"]
    stored = numpy_dtype(stored_format(format))
    if codes.dtype != stored:
        raise InvalidProblem(f"its codes are {codes.dtype}, but {format} is stored as {stored}")
    if format is Format.complex128:
        codes = codes.view(np.complex128)[..., 0]
    tensor = tensor_of({**parts, "codes": codes}, description)
    if not description["array"] or not NUMPY.has_dtype(format):
        return tensor
    return np.asarray(tensor).astype(numpy_dtype(format)) if format.is_packed else codes.view(numpy_dtype(format))


def tensor_of(parts: Mapping[str, Any], description: Mapping[str, Any]) -> Tensor:
    """The Tensor of stored arrays of any library. A layer's state has the fields that it needs of a file's."""
    options = {name: description[name] for name in ("shape", "axis", "block", "scale_format") if name in description}
    scales = {name: part for name, part in parts.items() if name != "codes"}
    tensor = view(parts["codes"], description["format"], **options, **scales)
    return tensor.mT if description.get("transposed") else tensor


def stored_format(format: Format) -> Format:
    """The items that hold a format's codes. Few serializers know more than three floats of 8 bits."""
    if format.bits > 8:
        return {Format.tf32: Format.float32, Format.complex128: Format.float64}.get(format, format)
    is_known = (format.is_integer and not format.is_packed) or format in (Format.e4m3, Format.e5m2, Format.e8m0)
    return format if is_known else Format.uint8


def least_version(format: Format, parts: Iterable[str]) -> int:
    """The oldest format version with all the fields that a Tensor needs: 2 adds offsets, and definitions as names."""
    return 1 if format.is_named and "offset" not in parts else 2


def _codes(buffer: Buffer, axis: int) -> Array:
    storage = buffer.storage
    format, bits = storage.format, storage.format.bits
    if not format.is_packed:
        array = _host_array(buffer)
        return array[..., None].view(np.float64) if format is Format.complex128 else array
    slots, count = host_slots(buffer).swapaxes(axis, -1), storage.shape[axis]
    stream = np.ascontiguousarray(slots).view(np.uint8)
    if storage.packed_axis is None:
        stream = pack(stream & np.uint8(2**bits - 1), bits)
    elif storage.bitorder == "big" or count * bits != 8 * stream.shape[-1]:  # Padding bits are stored as zeros.
        stream = pack(unpack(stream, bits, count, storage.bitorder), bits)
    return stream.swapaxes(axis, -1)


def _host_array(buffer: Buffer) -> Array:
    format = buffer.storage.format
    return host_slots(buffer).view(numpy_dtype(format if format is Format.complex128 else stored_format(format)))
