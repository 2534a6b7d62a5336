"""New arrays: results and scratch memory, from the allocator of the caller's library."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from typing import Any

import numpy as np

from anygemm.arrays.library import HOST, Allocator, Buffer, Library, device_name
from anygemm.arrays.numpy_arrays import aligned_empty
from anygemm.arrays.reading import Reading
from anygemm.arrays.services import services
from anygemm.arrays.tensor import Tensor
from anygemm.errors import DeviceError, Unsupported
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_ADDRESSABLE_BYTES = 1 << 57
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Libraries report exhaustion with general exception types, so only the text tells it from other failures.
_EXHAUSTED = re.compile("out.of.memory|allocate|exhausted", re.IGNORECASE)


class OutOfMemory(Unsupported, MemoryError):
    """A result or a workspace does not fit on the device."""


def result_storage(format: Format, shape: tuple[int, ...], packed_axis: int = -1) -> Storage:
    """The storage of a new result. A scalar has no axis to pack along."""
    return Storage.dense(format, shape, packed_axis) if shape else Storage(format, (), (), max(format.bits // 8, 1))


class Result:
    """Makes the results of one storage: plain arrays, or Tensors where the library has no dtype."""

    __slots__ = ("allocate", "is_plain", "library", "reading")

    def __init__(self, library: Library, storage: Storage, device: int, as_tensor: bool = False) -> None:
        format = storage.format
        has_dtype = not format.is_packed and library.has_dtype(format)
        bits = Format.float32 if format is Format.tf32 else Format(f"uint{min(8 * storage.slot_bytes, 64)}")
        size = math.prod(storage.slots) * storage.slot_bytes
        purpose = f"the {format} result of shape {storage.shape}"
        if size > _ADDRESSABLE_BYTES:
            raise _too_large(purpose, size, device)
        allocator = library.allocator(format if has_dtype else bits, storage.slots, device)
        self.library = library
        self.allocate = _explained(allocator, purpose, size, device)
        self.reading = None if has_dtype and not as_tensor else Reading(format, storage.shape, storage.packed_axis)
        # Whether a library that needs no handshake can return the allocated array as it is.
        self.is_plain = self.reading is None and bool(storage.shape)

    def deliver(self, array: Any, like: Any = None) -> Any:
        """What the caller gets for a filled array."""
        array = self.library.deliver(array, like)
        return array if self.reading is None else Tensor(_with_memory(array), self.reading)

    def deliver_part(self, array: Any, like: Any) -> Any:
        """The same for an array that a Tensor will hold."""
        return _with_memory(self.deliver(array, like))


def _with_memory(array: Any) -> Any:
    """NumPy delivers a scalar for an array with no axes, and a scalar has no address."""
    return np.asarray(array) if isinstance(array, np.generic) else array


def from_host(values: Any, format: Format, beside: Buffer) -> Any:
    """A new array of these values, in the library and on the device of another."""
    library, device, storage = beside.library, beside.device, result_storage(format, values.shape)
    result = Result(library, storage, device)
    array, pointer = result.allocate()
    if device == HOST:
        codec.write(values, storage, pointer)
    elif size := storage.extent[1]:
        host = np.empty(size, np.uint8)
        codec.write(values, storage, host.ctypes.data)
        services.gpu_memory().upload(device, pointer, host.ctypes.data, size, library.current_stream(device))
    return result.deliver_part(array, beside.array)


def scratch_allocator(library: Library, size: int, device: int) -> Allocator:
    """A maker of workspaces, which the caller never sees."""
    if device == HOST:
        byte = np.dtype(np.uint8)
        return _explained(lambda: aligned_empty((size,), byte), "the workspace", size, device)
    return _explained(library.allocator(Format.uint8, (size,), device), "the workspace", size, device)


def _explained(allocator: Allocator, purpose: str, size: int, device: int) -> Allocator:
    def allocate() -> tuple[Any, int]:
        try:
            return allocator()
        except (MemoryError, RuntimeError, DeviceError) as error:
            if isinstance(error, MemoryError) or _EXHAUSTED.search(str(error)):
                raise _too_large(purpose, size, device) from error
            raise

    def refuse() -> tuple[Any, int]:
        raise _too_large(purpose, size, device)

    return refuse if device == HOST and size > _host_bytes() else allocate


@functools.cache
def _host_bytes() -> int:
    """The memory of this machine or container. A system may promise more, and kill the process that uses it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # With no limit, it says "max".
            limits.append(int(file.read()))
    return min(limits)


def _too_large(purpose: str, size: int, device: int) -> OutOfMemory:
    return OutOfMemory(
        f"{purpose} needs {size:,} bytes ({size / 2**30:,.1f} GiB), more than is free on {device_name(device)}; "
        "work on fewer rows at a time"
    )
