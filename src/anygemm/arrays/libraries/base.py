"""What anygemm needs from an array library."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from anygemm.arrays.buffer import Buffer
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.table import Format

# Returns a new C-ordered array and its address, which is a multiple of 16.
Allocator = Callable[[], tuple[Any, int]]


class NeedsFramework(Unsupported):
    """An argument needs a gradient, or is being traced. A call that frameworks can follow catches this."""

    def __init__(self, message: str, framework: str) -> None:
        super().__init__(message, framework)  # Both, so that the error survives pickling.
        self.framework = framework


class Library(abc.ABC):
    """One array library."""

    name: str
    # Whether the library runs on a stream that we can join, and reuses memory in that stream's order.
    shares_stream = True
    # Whether its arrays need no handshake before or after, so that the launcher can read and make them by itself.
    is_direct = False
    # Whether its arrays can be read and written. Calls on any others are only rehearsed.
    has_memory = True
    # DLPack's table of C functions, if the launcher can use the library's.
    exchange: Any = None
    # Records that a kernel wrote to the caller's array.
    note_write: Callable[[Any], None] | None = None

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

    def index_format(self) -> Format:
        """That of the row numbers that a search gives."""
        return Format.int64

    def check_seed(self, seed: Any) -> None:  # noqa: B027 (only JAX has keys)
        """Raise `NeedsFramework` for an array that is a seed only to the library's own framework."""

    def needs_gradient(self, array: Any) -> bool:
        """Whether using the array's bytes would silently cut it from automatic differentiation."""
        return False

    def teach_launcher(self, kind: type) -> None:  # noqa: B027 (only a direct library has anything to say)
        """Have the launcher read the arrays of this type."""

    def maker(self, format: Format, sizes: tuple[int, ...], device: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """What the launcher calls for a new array, and with what. On a GPU, the sizes of other axes may come first."""
        raise NotImplementedError

    def shortcut(self, format: Format, device: int) -> Any:
        """The launcher's `Shortcut`, if there is a quicker way than `maker`'s."""
        return None

    def reinterpret(self, array: Any, format: Format) -> Any:
        """The same bytes in the dtype of a format, which `has_dtype`; None if the library cannot do that."""
        return None

    def swap_last_axes(self, array: Any) -> Any:
        """The array with its last two axes exchanged."""
        return array.swapaxes(-1, -2)


def format_of(dtype: object, name: str) -> Format:
    """The format of the argument `name`."""
    if (format := _formats.get(dtype)) is None:
        try:
            format = _formats[dtype] = Format(dtype)
        except InvalidProblem:
            raise InvalidProblem(f"{name} has dtype {dtype}; convert it to one of {', '.join(Format)}") from None
    return format


_formats: dict[object, Format] = {}
