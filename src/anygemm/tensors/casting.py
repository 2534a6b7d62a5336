"""Values in another format: `cast` and `dequantize`, and host values beside an array."""

from __future__ import annotations

import functools
import operator
from typing import Any

from anygemm import cpu
from anygemm.arrays.buffer import HOST, Buffer, by_slot
from anygemm.arrays.coded import adopt_operand
from anygemm.arrays.results import Output, result_storage
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.stochastic import Dice, element_indices
from anygemm.formats.table import Format
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.paths import Path
from anygemm.runtime.site import Site
from anygemm.tensors.rounding import check_neighbours, read_seed
from anygemm.tensors.tensor import Tensor

_PATH = Path("cast")


def cast(x: Any, format: Any, *, axis: int = -1, rounding: str = "nearest", seed: int | None = None) -> Tensor:
    """Round the values of an array or a Tensor to a format, with no scale, and pack it along `axis`.

    Rounding is to nearest, ties to even, or to the lower code of a code book. Integers and formats of up to 8 bits
    saturate. `bin` is set where x > 0. `rounding="stochastic"` picks either neighbour, with no bias; the choice depends
    only on `seed` and the element's index, and None draws a new seed.
    """
    scalars = () if seed is None and rounding == "nearest" else read_seed(rounding, seed)
    options = (format, axis, type(axis))
    tensor: Tensor | None = None if scalars else _PATH.repeat(options, (x,), None, None)
    if tensor is None:
        buffer, format = adopt_operand(x, "x"), Format(format)
        packed_axis, dice = negative_axis(axis, len(buffer.storage.shape)), None
        if scalars:
            check_neighbours(format)
            dice = Dice(scalars, element_indices(buffer.storage.shape))
        if format.is_packed and packed_axis == -2:
            # Kernels read a bit stream fastest when its bytes are adjacent, so it is stored as the transpose.
            turned: Tensor = _convert(buffer.mT, format, -1, True, dice and dice._replace(indices=dice.indices.mT))
            return turned.mT
        tensor = _convert(buffer, format, packed_axis, True, dice, None if dice else (options, (x,)))
    return tensor


def dequantize(tensor: Any, dtype: Any = "float32") -> Any:
    """The values of a Tensor, as a plain array of its library and device. `dtype="bool"` unpacks bits."""
    if (values := _PATH.repeat((dtype,), (tensor,), None, None)) is not None:
        return values
    buffer, format = adopt_operand(tensor, "tensor"), Format(dtype)
    if format.is_packed or not buffer.library.has_dtype(format):
        raise InvalidProblem(
            f"dtype is {format}, which has no plain {buffer.library.name} array; use a wider one, or ag.cast"
        )
    return _convert(buffer, format, -1, False, None, ((dtype,), (tensor,)))


def _convert(
    source: Buffer,
    format: Format,
    packed_axis: int,
    as_tensor: bool,
    dice: Dice | None,
    repeatable: tuple[Any, tuple[Any]] | None = None,
) -> Any:
    """`repeatable` has the options and the argument under which the launcher may repeat a call on the host."""
    if source.storage.format.family == "complex" and format.family != "complex":
        raise InvalidProblem(
            f"{source.storage.format} to {format} would drop the imaginary part; take .real, or use a complex format"
        )
    storage = result_storage(format, source.storage.shape, packed_axis)
    result = Output(source.library, storage, source.device, Tensor, always=as_tensor)
    if source.device != HOST:
        Site.beside(source).convert(source, converted := result.new(), dice)
        return result.deliver(converted.array, source.array)

    slots, indices = by_slot({"source": source}), dice and dice.indices
    bind = functools.partial(cpu.bind_conversion, source.operand, storage, indices)
    key = ("cast", source.signature, storage, as_tensor, indices)
    call = cached(key, lambda: Call(source.library, HOST, tuple(slots), bind, results={"target": result}))
    delivered = call.run(slots, *(dice.scalars if dice else ()), like=source.array)
    if repeatable:
        _PATH.remember(*repeatable, slots, call)
    return delivered


def copy_beside(source: Buffer, beside: Buffer, format: Format | None = None) -> Any:
    """A dense copy of one array, for a Tensor to hold, in the library and on the device of another."""
    storage = result_storage(format or source.storage.format, source.storage.shape)
    result = Output(beside.library, storage, beside.device, Tensor, part=True)
    Site.beside(beside).copy(source, copy := result.new())
    return result.deliver(copy.array, beside.array)


def from_host(values: Any, format: Format, beside: Buffer) -> Any:
    """The same for values on the host, which are rounded to a format."""
    rounded = Site.beside(beside, HOST).new(result_storage(format, values.shape))
    codec.write(values, rounded.storage, rounded.pointer)
    return copy_beside(rounded, beside)


def negative_axis(axis: int, rank: int) -> int:
    """An `axis=` argument, counted from the end."""
    rank = max(rank, 1)
    if not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise InvalidProblem(f"axis is {axis!r}; use a whole number from {-rank} to {rank - 1}")
    return operator.index(axis) % rank - rank
