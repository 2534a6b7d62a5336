"""An array with a reading of its bytes, and the buffer of any argument."""

from __future__ import annotations

from typing import Any, ClassVar

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.base import NeedsFramework
from anygemm.arrays.libraries.registry import library_of, meet_jax
from anygemm.arrays.reading import Reading
from anygemm.contract.scaling import WHOLE, part_shape, scaling_of
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.strides import broadcast, broadcasts
from anygemm.formats.table import Format
from anygemm.native import native

FIELDS = ("_array", "_parts", "_reading", "_transposed")


class Coded:
    """What a `Tensor` and a prepared weight hold. The launcher reads its `FIELDS`, at every call.

    `_parts` follows `PARTS`. Each is an array, or a Tensor with no parts, that broadcasts to its full shape.
    """

    __slots__ = (*FIELDS, "_node")
    _node: Any  # What JAX's pytree keeps of it, once that has been asked for.
    __array_ufunc__ = None  # Makes NumPy and CuPy leave `array @ tensor` to us.

    _is_private: ClassVar[bool] = False  # Its layout is the kernels' own.

    def __init__(
        self, array: Any, reading: Reading, transposed: bool = False, parts: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(reading, Reading):
            raise InvalidProblem("a Tensor is not built directly; use ag.view(data, format) or ag.cast(x, format)")
        self._array = array
        self._reading = reading
        # The array itself is never turned: that costs microseconds in torch, and a copy in JAX.
        self._transposed = transposed
        self._parts = parts or {}

    @property
    def format(self) -> Format:
        """What the bits mean."""
        return self._reading.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, in elements."""
        shape = self._reading.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed and shape else shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._reading.shape)


native.read_as_coded(Coded)


def adopt(value: Any, name: str) -> Buffer:
    """Describe the argument `name`: a Tensor with no scales, an array of any library, or nested lists."""
    if isinstance(value, Coded) and value._is_private:
        raise InvalidProblem(f"{name} is a prepared weight, which is only an operand; use ag.dequantize for its values")
    buffer = adopt_operand(value, name)
    if buffer.scaling:
        raise InvalidProblem(f"{name} has scales, which it cannot have here; use ag.dequantize for its values")
    return buffer


def adopt_operand(value: Any, name: str) -> Buffer:
    """Like `adopt`, for an argument that may have scales or be prepared."""
    buffer = describe(value, name)
    for each in buffer.with_parts:
        if each.library.needs_gradient(each.array):
            what, remedy = (name, f"pass {name}.detach()") if each is buffer else (f"a scale of {name}", "detach it")
            raise NeedsFramework(
                f"{what} needs a gradient, which this call would drop; {remedy} or call under torch.no_grad()",
                each.library.name,
            )
    return buffer


def describe(value: Any, name: str) -> Buffer:
    """The buffer of any argument, with no check that it may be used."""
    meet_jax()
    if not isinstance(value, Coded):
        if isinstance(value, list | tuple) and any(isinstance(each, Coded) for each in value):
            # NumPy would decode them to floats on the host, even from a GPU.
            raise InvalidProblem(
                f"{name} is a list of Tensors; stack the arrays first, then view, cast or quantize them"
            )
        return library_of(value).adopt(value, name)
    reading, buffer = value._reading, library_of(value._array).adopt(value._array, name)
    block, parts, scaling = reading.block or WHOLE, {}, None
    for part, array in value._parts.items():
        parts[part] = _part(array, f"{name}.{part}", part_shape(part, reading.shape, block, reading.group_axis))
    if parts:
        scaling = scaling_of(block, reading.group_axis, *((part, each.storage.format) for part, each in parts.items()))
    buffer = buffer._replace(storage=reading.apply(buffer.storage), scaling=scaling, parts=parts)
    return buffer.mT if value._transposed else buffer


def _part(array: Any, name: str, shape: tuple[int, ...]) -> Buffer:
    buffer = _aligned(describe(array, name), name)
    if not broadcasts(buffer.storage.shape, shape):
        raise InvalidProblem(f"{name} has been reshaped to {buffer.storage.shape} from {shape}; make the view again")
    return buffer._replace(storage=broadcast(buffer.storage, shape))


def _aligned(buffer: Buffer, name: str) -> Buffer:
    """Kernels load a scale in one access. A mapped file may hold it at any address."""
    storage = buffer.storage
    steps = (stride for size, stride in zip(storage.shape, storage.strides, strict=True) if size > 1)
    if not any(offset % storage.slot_bytes for offset in (buffer.pointer, *steps)):
        return buffer
    if buffer.device != HOST:
        raise InvalidProblem(f"{name} is not aligned to its {storage.slot_bytes}-byte elements; copy it")
    copy = codec.slots_at(storage, buffer.pointer).copy()
    storage = storage._replace(strides=copy.strides)
    return buffer._replace(storage=storage, pointer=copy.ctypes.data, owner=copy, is_copy=True)
