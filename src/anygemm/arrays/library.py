"""What anygemm needs from an array library."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from anygemm.errors import InvalidProblem
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

HOST = -1  # Any other device is the index of a GPU.

# Returns a new C-ordered array and its address, which is a multiple of 16.
Allocator = Callable[[], tuple[Any, int]]
# Returns an array's signature and address. Arrays with equal signatures differ only in address and contents.
Signer = Callable[[Any], tuple[Hashable, int]]


class Buffer(NamedTuple):
    """An argument, ready for a kernel."""

    library: Library
    device: int
    storage: Storage
    pointer: int
    array: Any  # The library's array, as the caller gave it.
    owner: Any  # Keeps `pointer` valid.
    writable: bool
    is_copy: bool = False  # `pointer` is a copy of `array`, whose own bytes no kernel could read.
    scales: ScaleBuffers | None = None

    @property
    def signature(self) -> Hashable:
        """All that a plan depends on, except the arrays of the scales."""
        return (
            self.library,
            self.device,
            self.storage,
            self.pointer & 15,
            self.writable,
            self.scales and self.scales[:2],
        )

    @property
    def mT(self) -> Buffer:
        """The same memory with its last two axes swapped."""
        return self._replace(storage=self.storage.mT, scales=self.scales and self.scales.mT)

    def finish_write(self) -> None:
        """Bring the caller's array, and its library, up to date with what a kernel wrote."""
        if self.is_copy:
            self.array[...] = self.owner
        self.library.note_write(self.array)

    @property
    def with_scales(self) -> list[Buffer]:
        """This buffer, and those of its scales."""
        return [self, *filter(None, self.scales.parts)] if self.scales else [self]


class ScaleBuffers(NamedTuple):
    """An operand's scales, in its own axes. A vector counts as one row."""

    block: tuple[int, int]
    group_axis: int | None
    # The scale, zero, global scale and group index. The first three have the operand's batch axes and two more.
    parts: tuple[Buffer | None, ...]

    @property
    def mT(self) -> ScaleBuffers:
        """The scales of the transposed operand."""
        parts = (*(part and part.mT for part in self.parts[:2]), *self.parts[2:])
        return ScaleBuffers((self.block[1], self.block[0]), self.group_axis and -3 - self.group_axis, parts)


class Library(abc.ABC):
    """One array library."""

    name: str
    # Whether the library runs on a stream that we can join, and reuses memory in that stream's order.
    shares_stream = True
    # For libraries whose arrays can be used as they are, with no handshake before or after.
    signer: Signer | None = None
    # Whether a signed array is still plain and at this address. None where nothing can change either.
    stays: Callable[[Any, int], bool] | None = None

    @abc.abstractmethod
    def adopt(self, array: Any, name: str) -> Buffer:
        """Describe the argument `name`. On a GPU, its contents are ready in the order of `current_stream`."""

    @abc.abstractmethod
    def has_dtype(self, format: Format) -> bool:
        """Whether a plain array can hold this format, which is of 8 bits or more."""

    @abc.abstractmethod
    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        """A maker of results, which go through `deliver` once the work that fills them is queued."""

    def deliver(self, result: Any, like: Any) -> Any:
        """The array that the caller gets for a filled result, computed from the operand `like`."""
        return result

    def current_stream(self, device: int) -> int:
        """The stream to launch on; 0 is the legacy default stream."""
        return 0

    def needs_gradient(self, array: Any) -> bool:
        """Whether using the array's bytes would silently cut it from automatic differentiation."""
        return False

    def note_write(self, array: Any) -> None:  # noqa: B027 (most libraries keep no record)
        """Record that a kernel wrote to the caller's array."""

    def reinterpret(self, array: Any, format: Format) -> Any:
        """The same bytes in the dtype of a format, which `has_dtype`; None if the library cannot do that."""
        return None

    def swap_last_axes(self, array: Any) -> Any:
        """The array with its last two axes exchanged."""
        return array.swapaxes(-1, -2)


def device_name(device: int) -> str:
    """The device as `device=` spells it."""
    return "cpu" if device == HOST else f"cuda:{device}"


def format_of(dtype: object, name: str) -> Format:
    """The format of the argument `name`."""
    if (format := _formats.get(dtype)) is None:
        try:
            format = _formats[dtype] = Format(dtype)
        except InvalidProblem:
            raise InvalidProblem(f"{name} has dtype {dtype}; convert it to one of {', '.join(Format)}") from None
    return format


_formats: dict[object, Format] = {}
