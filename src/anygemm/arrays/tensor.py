"""An array of any library, read as any format."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anygemm.arrays.library import HOST, Buffer, device_name
from anygemm.arrays.reading import Reading
from anygemm.arrays.registry import SIGNERS, library_of
from anygemm.arrays.services import services
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats import codec
from anygemm.formats.table import Format


class Tensor:
    """An array together with the format of its bits. Make one with `view` or `cast`.

    A Tensor is immutable, but shares memory with `data`: it sees any change made there.
    `numpy.asarray(tensor)` gives its values on the host.
    """

    __slots__ = ("_array", "_reading", "_transposed")
    __array_ufunc__ = None  # Makes NumPy and CuPy leave `array @ tensor` to us.

    def __init__(self, array: Any, reading: Reading, transposed: bool = False) -> None:
        if not isinstance(reading, Reading):
            raise InvalidProblem("a Tensor is not built directly; use ag.view(data, format) or ag.cast(x, format)")
        self._array = array
        self._reading = reading
        # The array itself is never turned: that costs microseconds in torch, and a copy in JAX.
        self._transposed = transposed

    @property
    def data(self) -> Any:
        """The stored bits, as an array of the caller's library."""
        return library_of(self._array).swap_last_axes(self._array) if self._transposed else self._array

    @property
    def format(self) -> Format:
        """What the bits mean."""
        return self._reading.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, in elements."""
        shape = self._reading.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed else shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._reading.shape)

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix, with no copy."""
        if len(self._reading.shape) != 2:
            raise InvalidProblem(f".T needs 2 axes, but the shape is {self.shape}; use .mT for a stack of matrices")
        return Tensor(self._array, self._reading, not self._transposed)

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped, with no copy."""
        if len(self._reading.shape) < 2:
            raise InvalidProblem(f".mT needs at least 2 axes, but the shape is {self.shape}")
        return Tensor(self._array, self._reading, not self._transposed)

    def __matmul__(self, other: Any) -> Any:
        return services.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return services.matmul(other, self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: SupportsIndex | slice) -> Tensor:
        """One entry of the first axis, or a slice of it."""
        axis = 1 if self._transposed and self.ndim == 2 else 0
        reading, count = self._reading, len(self)
        shape = list(reading.shape)
        packed = reading.axis == axis - self.ndim
        index: int | slice
        if isinstance(rows, slice):
            chosen = range(count)[rows] or range(0)
            shape[axis] = len(chosen)
            stop = chosen.stop if chosen.stop >= 0 else None
            index = self._items_holding(chosen) if packed else slice(chosen.start, stop, chosen.step)
        elif not hasattr(rows, "__index__") or getattr(rows, "ndim", 0) != 0:
            raise InvalidProblem(f"a Tensor takes an integer or a slice of its first axis, not {rows!r}")
        elif packed:
            raise InvalidProblem(f"row {rows} is packed with its neighbours; slice, or use ag.dequantize")
        elif not -count <= operator.index(rows) < count:
            raise IndexError(f"row {rows} is outside a Tensor of shape {self.shape}")
        else:
            index = operator.index(rows) % count
            del shape[axis]
            if axis == 1 and reading.axis is not None:
                reading = reading._replace(axis=-1)
        if not hasattr(self._array, "__getitem__"):
            raise Unsupported(f"the data is a {type(self._array).__name__}, which cannot be sliced; convert it first")
        array = self._array[(slice(None),) * axis + (index, ...)]
        return Tensor(array, reading._replace(shape=tuple(shape)), self._transposed and len(shape) > 1)

    def _items_holding(self, rows: range) -> slice:
        """The items of the array that hold these rows of the packed axis."""
        bits = self.format.bits
        item_bits = 8 * library_of(self._array).adopt(self._array, "tensor").storage.slot_bytes
        if (rows.step != 1 and len(rows) > 1) or rows.start * bits % item_bits:
            raise InvalidProblem(
                f"rows {rows.start}:{rows.stop}:{rows.step} cut through the packed axis; use a step of 1 and start "
                f"on a multiple of {np.lcm(bits, item_bits) // bits}, or repack with ag.cast"
            )
        return slice(rows.start * bits // item_bits, -(-(rows.start + len(rows)) * bits // item_bits))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidProblem("copy is False, but a Tensor's values must be decoded; use .data for its bits")
        buffer = adopt(self, "tensor")
        pointer = buffer.pointer
        if buffer.device != HOST:
            low, high = buffer.storage.extent
            host = np.empty(high - low, np.uint8)
            if host.size:
                stream = buffer.library.current_stream(buffer.device)
                services.gpu_memory().download(buffer.device, host.ctypes.data, pointer + low, host.size, stream)
            pointer = host.ctypes.data - low
        if dtype is None and self.format is Format.bool:
            dtype = np.bool_
        return np.array(codec.read(buffer.storage, pointer), dtype)  # A copy, which outlives the buffer.

    def __repr__(self) -> str:
        buffer = _describe(self, "tensor")
        storage = buffer.storage
        packing = "" if storage.packed_axis is None else f", packed along axis {storage.packed_axis}"
        order = ", highest bit first" if storage.bitorder == "big" else ""
        place = f"{buffer.library.name} on {device_name(buffer.device)}"
        return f"Tensor({self.format}, shape={self.shape}{packing}{order}, {place})"


def adopt(value: Any, name: str) -> Buffer:
    """Describe the argument `name`: a Tensor, an array of any library, or nested lists."""
    buffer = _describe(value, name)
    if buffer.library.needs_gradient(buffer.array):
        raise Unsupported(
            f"{name} needs a gradient, which anygemm would drop; pass {name}.detach() or call under torch.no_grad()"
        )
    return buffer


def array_of(value: Any) -> Any:
    """The library's array behind an argument."""
    return value._array if type(value) is Tensor else value


def _describe(value: Any, name: str) -> Buffer:
    if not isinstance(value, Tensor):
        return library_of(value).adopt(value, name)
    buffer = library_of(value._array).adopt(value._array, name)
    storage = value._reading.apply(buffer.storage)
    return buffer._replace(storage=storage.mT if value._transposed else storage)


def _sign(tensor: Tensor) -> tuple[Hashable, int]:
    array = tensor._array
    signature, pointer = SIGNERS[type(array)](array)
    return (signature, tensor._reading, tensor._transposed), pointer


SIGNERS[Tensor] = _sign
