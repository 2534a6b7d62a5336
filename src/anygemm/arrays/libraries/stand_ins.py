"""Arrays with no memory, on which a call is rehearsed: it is checked and planned, but only noted down."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anygemm.arrays.buffer import Buffer
from anygemm.arrays.libraries.base import Allocator, Library
from anygemm.arrays.libraries.registry import add_library
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

ADDRESS_BITS = 64  # Above these, a stand-in's pointer holds its number.


@dataclass(frozen=True, eq=False)
class StandIn:
    """An array of a framework, or one that the call makes. Each element has its own item, even under 8 bits."""

    storage: Storage
    device: int
    number: int
    original: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.storage.shape

    @property
    def ndim(self) -> int:
        return len(self.storage.shape)

    @property
    def dtype(self) -> Format:
        return self.storage.format

    # `view` does these to its arguments.

    def reshape(self, shape: tuple[int, ...]) -> StandIn:
        return replace(self, storage=items_of(self.dtype, shape), original=self.original.reshape(shape))

    def swapaxes(self, first: int, second: int) -> StandIn:
        return replace(self, storage=self.storage.mT, original=self.original.swapaxes(first, second))

    def __xor__(self, number: int) -> StandIn:
        return replace(self, original=self.original ^ number)


class NotedRun(NamedTuple):
    """A `Call`, with the pointer of each of its slots, and its two scalars."""

    call: Any
    pointers: Mapping[str, int]
    scalars: tuple[complex, complex]


@dataclass
class Notes:
    """All the arrays of a rehearsal, by their numbers, and the runs in order."""

    arrays: list[StandIn] = field(default_factory=list)
    runs: list[NotedRun] = field(default_factory=list)


NOTES = contextvars.ContextVar[Notes]("notes")


class StandIns(Library):
    """Those for one library, whose dtypes they have."""

    has_memory = False

    def __init__(self, real: Library) -> None:
        self.name, self._real, self._kind = real.name, real, type("StandIn", (StandIn,), {})
        add_library(self._kind, self)

    def new(self, storage: Storage, device: int, original: Any = None) -> StandIn:
        """The next array of the present rehearsal."""
        arrays = NOTES.get().arrays
        arrays.append(self._kind(storage, device, len(arrays), original))
        return arrays[-1]

    def adopt(self, array: Any, name: str) -> Buffer:
        return Buffer(self, array.device, array.storage, array.number << ADDRESS_BITS, array, array, True)

    def has_dtype(self, format: Format) -> bool:
        return self._real.has_dtype(format)

    def index_format(self) -> Format:
        return self._real.index_format()

    def reinterpret(self, array: Any, format: Format) -> Any:
        original = None if array.original is None else self._real.reinterpret(array.original, format)
        slots = array.storage.shape and (*array.shape[:-1], array.shape[-1] * array.dtype.bits // format.bits)
        return replace(array, storage=items_of(format, slots), original=original)

    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            array = self.new(items_of(format, shape), device)
            return array, array.number << ADDRESS_BITS

        return allocate

    def current_stream(self, device: int) -> int:
        """Only a copy to or from the host asks, since runs are noted down."""
        raise Unsupported(
            f"this call needs the host between its kernels, which a {self.name} computation on a GPU cannot wait for; "
            "make it outside any transform"
        )


@functools.cache
def stand_ins_for(library: Library) -> StandIns:
    """The one that the cache of calls knows."""
    return StandIns(library)


def items_of(format: Format, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Storage:
    """The storage of a framework's array, whose axes lie in `order`, outermost first."""
    strides, stride = [0] * len(shape), max(format.bits // 8, 1)
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return Storage(format, shape, tuple(strides), max(format.bits // 8, 1))
