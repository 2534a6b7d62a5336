"""Where a search computes, and the copies between there and the caller's arrays."""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm import cuda, staging
from anygemm.arrays.library import HOST, Allocator, Buffer, Library
from anygemm.arrays.numpy_arrays import NUMPY
from anygemm.arrays.results import Result, scratch_allocator
from anygemm.devices import gpu_memory, ordered
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_BIT_REVERSALS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


class DriverMemory(Library):
    """GPU memory that no array library owns. Freeing it waits for the GPU, so it needs no place in a stream."""

    name = "the CUDA driver"

    def adopt(self, array: Any, name: str) -> Buffer:
        raise InvalidProblem(f"{name} is the private memory of a search; pass an array")

    def has_dtype(self, format: Format) -> bool:
        return True

    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            block = gpu_memory().DeviceMemory(device, math.prod(shape) * format.bits // 8)
            return block, block.pointer

        return allocate


DRIVER = DriverMemory()


class Site(NamedTuple):
    """A device, and the library whose allocator and stream serve it."""

    library: Library
    device: int

    @classmethod
    def beside(cls, lead: Buffer, device: int) -> Site:
        """The site on `device` for a call whose results go with `lead`."""
        return cls(NUMPY if device == HOST else lead.library if lead.device == device else DRIVER, device)

    def new(self, storage: Storage) -> Buffer:
        """Scratch memory, which the caller never sees."""
        owner, pointer = scratch_allocator(self.library, max(storage.extent[1], 1), self.device)()
        return Buffer(self.library, self.device, storage, pointer, owner, owner, True)

    def dense(self, format: Format, *shape: int) -> Buffer:
        """Scratch memory in C order."""
        return self.new(Storage.dense(format, shape))

    def working(self, *buffers: Buffer) -> AbstractContextManager[tuple[int, list[Any]]]:
        """Order a launch on these buffers among their libraries' streams. Yields the stream first."""
        parts = [part for buffer in buffers for part in buffer.with_scales if part.library is not DRIVER]
        return ordered(parts, buffers[0]._replace(library=self.library, device=self.device))

    def bring(self, buffer: Buffer, packs_bools: bool = False) -> Buffer:
        """A buffer that is here, or a copy of one on the host, with its scales."""
        if buffer.device != self.device:
            copy = self.new(staging.compact(buffer.storage))
            with self.working(copy) as (stream, _):
                staging.upload(buffer, self.device, copy.pointer, stream)
            if scales := buffer.scales:
                scales = scales._replace(parts=tuple(part and self.bring(part) for part in scales.parts))
            buffer = copy._replace(scales=scales)
        if packs_bools and buffer.storage.format is Format.bool:
            bools, buffer = buffer, self.dense(Format.bin, *buffer.storage.shape)
            self.copy(bools, buffer)
        return buffer

    def copy(self, source: Buffer, destination: Buffer) -> None:
        """Copy into another layout or format. The source may be on the host; so may a dense copy of a dense one."""
        if 0 in source.storage.shape:
            return
        if destination.device != source.device == self.device:
            self._download(source, destination)
            return
        source = self.bring(source._replace(scales=None))
        origin, target = staging.as_plain_codes(source.storage, destination.storage)
        if self.device != HOST:
            with self.working(source, destination) as (stream, _):
                cuda.convert(origin, source.pointer, target, destination.pointer, self.device, stream)
        elif origin.bitorder != target.bitorder and staging.is_byte_rows(origin) and staging.is_byte_rows(target):
            reversed_bytes = _BIT_REVERSALS[codec.slots_at(origin, source.pointer)]  # Far faster than unpacking.
            codec.slots_at(target, destination.pointer)[...] = reversed_bytes
        elif target.format.is_packed or target.format is not origin.format:
            codec.write(codec.read(origin, source.pointer), target, destination.pointer)
        else:
            codec.slots_at(target, destination.pointer)[...] = codec.slots_at(origin, source.pointer)

    def fetch(self, buffer: Buffer) -> NDArray[Any]:
        """A dense buffer as a new NumPy array. It waits for a GPU."""
        array = np.empty(buffer.storage.shape, codec.code_dtype(buffer.storage.format))
        self.copy(buffer, host_buffer(array))
        return array

    def deliver(self, buffer: Buffer, lead: Buffer) -> Any:
        """A dense buffer as a new array of the library and device of `lead`."""
        result = Result(lead.library, buffer.storage, lead.device)
        array, pointer = result.allocate()
        self.copy(buffer, Buffer(lead.library, lead.device, buffer.storage, pointer, array, array, True))
        return result.deliver(array, lead.array)

    def wait(self) -> None:
        """Return once the work that was queued here is done."""
        if self.device != HOST:
            self.fetch(self.dense(Format.uint8, 1))

    def _download(self, source: Buffer, destination: Buffer) -> None:
        with self.working(source) as (stream, _):
            gpu_memory().download(self.device, destination.pointer, source.pointer, source.storage.extent[1], stream)


def host_buffer(array: NDArray[Any]) -> Buffer:
    """The buffer of a NumPy array."""
    return NUMPY.adopt(array, "the result")


def index_format(library: Library) -> Format:
    """int64, unless JAX is set to cut that to 32 bits."""
    return Format.int32 if library.name == "jax" and not sys.modules["jax"].config.jax_enable_x64 else Format.int64
