"""Where a call computes, and the one way in which arrays are copied to there, within it and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer, by_slot
from anygemm.arrays.libraries.base import Library
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.arrays.results import Output, scratch_allocator
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.program import Binding
from anygemm.cuda.runtime import memory
from anygemm.formats import codec
from anygemm.formats.stochastic import Dice, choose_neighbours
from anygemm.formats.storage import Storage
from anygemm.formats.strides import as_plain_codes, compact, is_byte_rows, with_rank
from anygemm.formats.table import Format
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.devices import ordered

_BIT_REVERSALS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


class Site(NamedTuple):
    """A device, and the library whose allocator and stream serve it."""

    library: Library
    device: int

    @classmethod
    def beside(cls, lead: Buffer, device: int | None = None) -> Site:
        """The site for a call whose results go with `lead`: on `device`, or else on the same one."""
        device = lead.device if device is None else device
        return cls(NUMPY if device == HOST else lead.library if lead.device == device else DRIVER, device)

    def new(self, storage: Storage) -> Buffer:
        """Scratch memory, which the caller never sees."""
        owner, pointer = scratch_allocator(self.library, max(storage.extent[1], 1), self.device)()
        return Buffer(self.library, self.device, storage, pointer, owner, owner, True)

    def dense(self, format: Format, *shape: int) -> Buffer:
        """Scratch memory in C order."""
        return self.new(Storage.dense(format, shape))

    def run(self, key: Hashable, bind: Callable[[], Binding], buffers: Mapping[str, Buffer], *scalars: complex) -> None:
        """Queue some steps on buffers that are here. `key` has all that they depend on."""
        slots = by_slot(buffers)
        names = tuple(slots)
        cached((key, self, names), lambda: Call(self.library, self.device, names, bind)).run(slots, *scalars)

    def bring(self, buffer: Buffer) -> Buffer:
        """A buffer that is here, or a compact copy of one on the host, with its parts."""
        if buffer.device == self.device:
            return buffer
        copy = self.new(compact(buffer.storage))
        self._upload(buffer, copy)
        return copy._replace(
            scaling=buffer.scaling, parts={name: self.bring(part) for name, part in buffer.parts.items()}
        )

    def take_back(self, copy: Buffer, destination: Buffer) -> None:
        """Fill a host array from its compact copy here, leaving the gaps between its elements alone. It waits."""
        if size := copy.storage.extent[1]:
            is_compact = compact(destination.storage) == destination.storage
            gathered = destination if is_compact else _ON_HOST.new(copy.storage)
            with ordered([copy], self.library, self.device) as stream:
                memory.download(self.device, gathered.pointer, copy.pointer, size, stream)
            if not is_compact:
                _moved(gathered, destination)

    def convert(self, source: Buffer, destination: Buffer, dice: Dice | None = None) -> None:
        """Write the values of a buffer that is here, scales applied, in the format and layout of another."""
        if 0 in source.storage.shape:
            return
        rank = 2 if source.scaling and self.device != HOST else 1  # Even a scalar needs an axis to pack along.
        place = with_rank(destination.storage, rank) if destination.storage.shape else _one(destination, rank)
        if self.device == HOST:
            values = source.values(place.format)
            values = choose_neighbours(values, place.format, dice.draws()) if dice else values
            codec.write(values, place, destination.pointer)
            return
        operand, device = source.operand._replace(storage=with_rank(source.storage, rank)), self.device
        alignments = math.gcd(FULL_ALIGNMENT, source.pointer), math.gcd(FULL_ALIGNMENT, destination.pointer)
        indices = dice and with_rank(dice.indices, rank)
        self.run(
            ("convert", operand, place, alignments, indices),
            lambda: cuda.convert(operand, place, alignments, cuda.target_of(device), indices),
            {"source": source, "destination": destination},
            *(dice.scalars if dice else ()),
        )

    def copy(self, source: Buffer, destination: Buffer) -> None:
        """Copy codes to another layout or format. The source may be on the host; so may a dense copy of a dense one."""
        if 0 in source.storage.shape:
            return
        if destination.device != source.device == self.device:
            self.take_back(source, destination)
            return
        if destination.device != source.device and destination.storage == compact(source.storage):
            self._upload(source, destination)
            return
        source = self.bring(source.codes)
        origin, target = as_plain_codes(source.storage, destination.storage)
        source, destination = source._replace(storage=origin), destination._replace(storage=target)
        if self.device == HOST and origin.bitorder != target.bitorder and is_byte_rows(origin) and is_byte_rows(target):
            _slots(destination)[...] = _BIT_REVERSALS[_slots(source)]  # Far faster than unpacking.
        elif self.device == HOST and target.format is origin.format and not target.format.is_packed:
            _moved(source, destination)
        else:
            self.convert(source, destination)

    def fetch(self, buffer: Buffer) -> NDArray[Any]:
        """A dense buffer as a new NumPy array. It waits for a GPU."""
        array = np.empty(buffer.storage.shape, codec.code_dtype(buffer.storage.format))
        self.copy(buffer, host_buffer(array))
        return array

    def deliver(self, buffer: Buffer, lead: Buffer) -> Any:
        """A dense buffer as a new array of the library and device of `lead`."""
        result = Output(lead.library, buffer.storage, lead.device)
        self.copy(buffer, copy := result.new())
        return result.deliver(copy.array, lead.array)

    def wait(self) -> None:
        """Return once the work that was queued here is done."""
        if self.device != HOST:
            self.fetch(self.dense(Format.uint8, 1))

    def _upload(self, source: Buffer, copy: Buffer) -> None:
        if size := copy.storage.extent[1]:
            gathered = source if copy.storage == source.storage else _moved(source, _ON_HOST.new(copy.storage))
            with ordered([copy], self.library, self.device) as stream:
                memory.upload(self.device, copy.pointer, gathered.pointer, size, stream)


_ON_HOST = Site(NUMPY, HOST)


def host_buffer(array: NDArray[Any]) -> Buffer:
    """The buffer of a NumPy array."""
    return NUMPY.adopt(array, "the result")


def downloaded(buffer: Buffer) -> Buffer:
    """One array that is on the host, or else a copy of it there with the same strides. It waits for a GPU."""
    if buffer.device == HOST:
        return buffer
    low, high = buffer.storage.extent
    host = _ON_HOST.dense(Format.uint8, high - low)
    Site.beside(buffer).take_back(buffer._replace(storage=host.storage, pointer=buffer.pointer + low), host)
    return buffer._replace(device=HOST, pointer=host.pointer - low, owner=host.owner)


def to_host(buffer: Buffer) -> NDArray[Any]:
    """A copy of what one array holds, before any scales. It waits for a GPU."""
    buffer = downloaded(buffer)
    return np.array(codec.read(buffer.storage, buffer.pointer))


def host_slots(buffer: Buffer) -> NDArray[Any]:
    """An array's slots on the host, in memory that the result keeps alive. It waits for a GPU."""
    slots = _slots(buffer := downloaded(buffer))
    if slots.size:
        slots.base.owner = buffer  # type: ignore[union-attr]
    return slots


def _slots(buffer: Buffer) -> NDArray[Any]:
    return codec.slots_at(buffer.storage, buffer.pointer)


def _moved(source: Buffer, destination: Buffer) -> Buffer:
    _slots(destination)[...] = _slots(source)
    return destination


def _one(scalar: Buffer, rank: int) -> Storage:
    return with_rank(Storage.dense(scalar.storage.format, (1,)), rank)
