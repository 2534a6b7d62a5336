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
from anygemm.arrays.scales import ScaleArrays, values_of
from anygemm.arrays.services import services
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats import codec
from anygemm.formats.table import Format


class Tensor:
    """An array together with the format of its bits, and any scales. Make one with `view`, `cast` or `quantize`.

    A value is `(code - zero) * scale * global_scale`.
    A Tensor is immutable, but shares memory with `data` and its scales: it sees any change made there.
    `numpy.asarray(tensor)` gives its values on the host.
    """

    __slots__ = ("_array", "_reading", "_scales", "_transposed")
    __array_ufunc__ = None  # Makes NumPy and CuPy leave `array @ tensor` to us.

    def __init__(
        self, array: Any, reading: Reading, transposed: bool = False, scales: ScaleArrays | None = None
    ) -> None:
        if not isinstance(reading, Reading):
            raise InvalidProblem("a Tensor is not built directly; use ag.view(data, format) or ag.cast(x, format)")
        self._array = array
        self._reading = reading
        # The array itself is never turned: that costs microseconds in torch, and a copy in JAX.
        self._transposed = transposed
        self._scales = scales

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
    def scale(self) -> Any:
        """One scale for each block, or None. It is a Tensor where the library has no dtype for its format."""
        return self._for_each_block(0)

    @property
    def zero(self) -> Any:
        """One zero point for each block, or None."""
        return self._for_each_block(1)

    @property
    def global_scale(self) -> Any:
        """The factor of the whole Tensor or of each matrix, or None."""
        return self._scales and self._scales.parts[2]

    @property
    def group_index(self) -> Any:
        """The block of each element along the packed axis, or None where blocks are runs of neighbours."""
        return self._scales and self._scales.parts[3]

    @property
    def block(self) -> tuple[int, ...] | None:
        """The rows and columns that share a scale, with -1 for a whole axis; None for the whole matrix."""
        block = self._scales.block if self._scales else None
        return block and (block[::-1] if self._transposed else block[-self.ndim :])

    def _for_each_block(self, index: int) -> Any:
        part = self._scales.parts[index] if self._scales else None
        if part is None or not self._transposed or not part.shape:
            return part
        if isinstance(part, Tensor):
            return part.mT if part.ndim > 1 else part
        return library_of(part).swap_last_axes(part) if len(part.shape) > 1 else part

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix, with no copy."""
        if len(self._reading.shape) != 2:
            raise InvalidProblem(f".T needs 2 axes, but the shape is {self.shape}; use .mT for a stack of matrices")
        return Tensor(self._array, self._reading, not self._transposed, self._scales)

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped, with no copy."""
        if len(self._reading.shape) < 2:
            raise InvalidProblem(f".mT needs at least 2 axes, but the shape is {self.shape}")
        return Tensor(self._array, self._reading, not self._transposed, self._scales)

    def __matmul__(self, other: Any) -> Any:
        return services.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return services.matmul(other, self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: SupportsIndex | slice | tuple[Any, ...]) -> Tensor:
        """One entry of the first axis, or a slice of it."""
        rows = _first_axis_index(rows, self.ndim)
        axis = 1 if self._transposed and self.ndim == 2 else 0
        reading, count = self._reading, len(self)
        shape = list(reading.shape)
        packed = reading.axis == axis - self.ndim
        index: int | slice
        if isinstance(rows, slice):
            chosen = range(count)[rows] or range(0)
            if chosen.step < 0 and (library := library_of(self._array).name) == "torch":
                raise Unsupported(f"the step is {chosen.step}, but {library} cannot step backwards; flip the data")
            shape[axis] = len(chosen)
            stop = chosen.stop if chosen.stop >= 0 else None
            index = self._items_holding(chosen) if packed else slice(chosen.start, stop, chosen.step)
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
        scales = self._scales and self._scales.select(
            reading.shape, axis - self.ndim, chosen if isinstance(index, slice) else index
        )
        return Tensor(array, reading._replace(shape=tuple(shape)), self._transposed and len(shape) > 1, scales)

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
        if dtype is None and self.format is Format.bool and not self._scales:
            dtype = np.bool_
        destination = Format.float64 if dtype is not None and np.dtype(dtype) == np.float64 else Format.float32
        return np.asarray(values_of(adopt_operand(self, "tensor"), destination, to_host), dtype)

    def __repr__(self) -> str:
        buffer = describe(self, "tensor")
        storage = buffer.storage
        packing = "" if storage.packed_axis is None else f", packed along axis {storage.packed_axis}"
        order = ", highest bit first" if storage.bitorder == "big" else ""
        place = f"{buffer.library.name} on {device_name(buffer.device)}"
        return f"Tensor({self.format}, shape={self.shape}{packing}{order}{self._scales_text(buffer)}, {place})"

    def _scales_text(self, buffer: Buffer) -> str:
        if buffer.scales is None:
            return ""
        scale, zero, global_scale, group_index = (part and part.storage.format for part in buffer.scales.parts)
        words = [
            scale and f"{scale} scale",
            zero and f"{zero} zero",
            self.block and f"block={self.block}",
            global_scale and f"{global_scale} global scale",
            group_index and "group index",
        ]
        return "".join(f", {word}" for word in words if word)


def _first_axis_index(index: Any, rank: int) -> SupportsIndex | slice:
    """An integer or a slice, which `:` or `...` may follow for the other axes."""
    first, *others = index if isinstance(index, tuple) and index else (index,)
    sliced = [each for each in others if each is not ...]
    is_valid = len(sliced) < max(rank, 1) and all(isinstance(each, slice) and each == slice(None) for each in sliced)
    if isinstance(first, slice):
        bounds = (first.start, first.stop, first.step)
        if is_valid and all(each is None or _is_integer(each) for each in bounds) and first.step != 0:
            return first
    elif is_valid and _is_integer(first):
        return operator.index(first)
    raise InvalidProblem(
        f"a Tensor takes an integer or a slice of its first axis, not {index!r}; slice .T for columns, "
        "or index the result of ag.dequantize"
    )


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return getattr(value, "ndim", 0) == 0 and not isinstance(value, bool)


class Opaque:
    """An operand that keeps its Tensor to itself."""

    __slots__ = ("_scales", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._scales = tensor, tensor._scales


def adopt(value: Any, name: str) -> Buffer:
    """Describe the argument `name`: a Tensor with no scales, an array of any library, or nested lists."""
    if isinstance(value, Opaque):
        raise InvalidProblem(f"{name} is a prepared weight, which is only an operand; use ag.dequantize for its values")
    buffer = adopt_operand(value, name)
    if buffer.scales:
        raise InvalidProblem(f"{name} has scales, which it cannot have here; use ag.dequantize for its values")
    return buffer


def adopt_operand(value: Any, name: str) -> Buffer:
    """Like `adopt`, for an argument that may have scales or be prepared."""
    buffer = describe(value, name)
    for each in buffer.with_scales:
        if each.library.needs_gradient(each.array):
            what, remedy = (name, f"pass {name}.detach()") if each is buffer else (f"a scale of {name}", "detach it")
            raise Unsupported(
                f"{what} needs a gradient, which anygemm would drop; {remedy} or call under torch.no_grad()"
            )
    return buffer


def to_host(buffer: Buffer) -> NDArray[Any]:
    """A copy of what one array holds, before any scales. It waits for a GPU."""
    buffer = downloaded(buffer)
    return np.array(codec.read(buffer.storage, buffer.pointer))


def downloaded(buffer: Buffer) -> Buffer:
    """A buffer that is on the host, or else a copy of it there with the same strides. It waits for a GPU."""
    if buffer.device == HOST:
        return buffer
    low, high = buffer.storage.extent
    host = np.empty(high - low, np.uint8)
    if host.size:
        stream = buffer.library.current_stream(buffer.device)
        services.gpu_memory().download(buffer.device, host.ctypes.data, buffer.pointer + low, host.size, stream)
    return buffer._replace(device=HOST, pointer=host.ctypes.data - low, owner=host)


def exact_values(value: Any, name: str, signs: bool) -> NDArray[Any]:
    """For error bounds: any argument on the host, in float64 if scaled. `signs` makes scaled bits -1 and 1."""
    if type(value) is np.ndarray:
        return value
    buffer = describe(value, name)

    def read(each: Buffer) -> NDArray[Any]:
        is_sign = each is buffer and signs and buffer.storage.format is Format.bin and buffer.scales
        return np.where(to_host(each), 1, -1) if is_sign else to_host(each)

    return values_of(buffer, Format.float64, read)


def array_of(value: Any) -> Any:
    """The library's array behind an argument."""
    return value._array if type(value) is Tensor else value


def describe(value: Any, name: str) -> Buffer:
    """The buffer of any argument, with no check that it may be used."""
    if isinstance(value, Opaque):
        value = value._tensor
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor | Opaque) for each in value):
        # NumPy would decode them to floats on the host, even from a GPU.
        raise InvalidProblem(f"{name} is a list of Tensors; stack the arrays first, then view, cast or quantize them")
    if not isinstance(value, Tensor):
        return library_of(value).adopt(value, name)
    buffer = library_of(value._array).adopt(value._array, name)
    storage = value._reading.apply(buffer.storage)
    scales = value._scales.describe(storage.shape, name, describe) if value._scales else None
    buffer = buffer._replace(storage=storage, scales=scales)
    return buffer.mT if value._transposed else buffer


def _sign(tensor: Tensor) -> tuple[Hashable, int]:
    array, scales = tensor._array, tensor._scales
    signature, pointer = SIGNERS[type(array)](array)
    return (signature, tensor._reading, tensor._transposed, scales and scales.sign()), pointer


SIGNERS[Tensor] = _sign
