"""CuPy arrays. This module is loaded when the first one is seen."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import cupy

from anygemm.arrays.library import Allocator, Buffer, Library, format_of
from anygemm.arrays.numpy_arrays import numpy_dtype
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_get_current_stream = cupy.cuda.get_current_stream
_get_device = cupy.cuda.runtime.getDevice
_HAS_BFLOAT16 = int(cupy.__version__.split(".")[0]) >= 14


def _sign(array: cupy.ndarray) -> tuple[Hashable, int]:
    memory = array.data
    pointer = memory.ptr
    return (array.dtype, array.shape, array.strides, memory.device_id, pointer & 15, "cupy"), pointer


class CupyLibrary(Library):
    """Arrays on a CUDA device."""

    name = "cupy"
    signer = staticmethod(_sign)

    def adopt(self, array: Any, name: str) -> Buffer:
        if cupy.cuda.runtime.is_hip:
            raise Unsupported(f"{name} is on an AMD GPU; move it to the CPU or to an NVIDIA GPU")
        if not array.dtype.isnative:
            raise InvalidProblem(f"{name} has dtype {array.dtype}; convert it to the native byte order")
        storage = Storage(format_of(array.dtype, name), array.shape, array.strides, array.itemsize)
        index = array.data.device_id  # An empty array may have none.
        return Buffer(self, index if index >= 0 else _get_device(), storage, array.data.ptr, array, array, True)

    def has_dtype(self, format: Format) -> bool:
        if format is Format.bfloat16:
            return _HAS_BFLOAT16
        return format.dtype_name is not None and (format.is_integer or format.bits > 8)

    def reinterpret(self, array: Any, format: Format) -> Any:
        return array.view(numpy_dtype(format))

    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        dtype, ndarray = numpy_dtype(format), cupy.ndarray

        def allocate() -> tuple[Any, int]:
            if _get_device() == device:
                array = ndarray(shape, dtype)
            else:
                with cupy.cuda.Device(device):
                    array = ndarray(shape, dtype)
            return array, array.data.ptr

        return allocate

    def current_stream(self, device: int) -> int:
        handle: int = _get_current_stream(device).ptr
        return handle


LIBRARY = CupyLibrary()
