"""Reading and writing the values that a `Storage` describes in host memory.

Views made here do not keep that memory alive: the caller does.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.formats.decoding import code_dtype, decode, value_table
from anygemm.formats.encoding import encode
from anygemm.formats.packing import pack, unpack
from anygemm.formats.storage import Storage

__all__ = ["code_dtype", "decode", "encode", "read", "slots_at", "value_table", "write"]


def slots_at(storage: Storage, pointer: int) -> NDArray[Any]:
    """A writable view of the slots: in the format's own dtype where NumPy has it, else as unsigned integers."""
    dtype = code_dtype(storage.format)
    if dtype.itemsize != storage.slot_bytes:
        dtype = np.dtype(f"u{storage.slot_bytes}")
    if 0 in storage.shape:  # An empty array may have a null pointer, which NumPy refuses.
        return np.empty(storage.slots, dtype)
    interface = {
        "version": 3,
        "data": (pointer, False),
        "shape": storage.slots,
        "strides": storage.strides,
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def read(storage: Storage, pointer: int) -> NDArray[Any]:
    """The exact values: a view where NumPy has the format (tf32 is float32), else a new int8, uint8 or float32 array.

    `bool` and `bin` are uint8 zeros and ones.
    """
    codes, axis = slots_at(storage, pointer), storage.packed_axis
    if axis is not None:
        slots = codes.swapaxes(axis, -1)
        stream = slots if storage.slot_bytes == 1 else np.ascontiguousarray(slots).view(np.uint8)
        codes = unpack(stream, storage.format.bits, storage.shape[axis], storage.bitorder).swapaxes(axis, -1)
    return decode(codes, storage.format)


def write(values: ArrayLike, storage: Storage, pointer: int) -> None:
    """Convert `values`, which broadcast to the storage's shape, and store them.

    Padding bits in a row's last byte become zero; no other memory is touched.
    """
    codes, slots, axis = encode(values, storage.format), slots_at(storage, pointer), storage.packed_axis
    if axis is None:
        slots[...] = codes
        return
    stream = pack(np.broadcast_to(codes, storage.shape).swapaxes(axis, -1), storage.format.bits, storage.bitorder)
    slot_bytes = slots.swapaxes(axis, -1)[..., None].view(np.uint8)
    for byte in range(storage.slot_bytes):
        lane = stream[..., byte :: storage.slot_bytes]
        slot_bytes[..., : lane.shape[-1], byte] = lane
