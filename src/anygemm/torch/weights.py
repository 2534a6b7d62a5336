"""A layer's weight as plain tensors and a line of text, which is all that modules, graphs and state dicts can hold."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anygemm.arrays.buffer import device_name
from anygemm.arrays.coded import describe
from anygemm.arrays.reading import Reading
from anygemm.contract.scaling import PARTS
from anygemm.errors import InvalidProblem
from anygemm.files.parts import least_version, stored_format, take_apart, tensor_of
from anygemm.files.state import ARRAYS, from_state
from anygemm.formats.table import Format
from anygemm.tensors import Prepared, Tensor, cast, dequantize, prepare, view

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weight(NamedTuple):
    """A prepared weight. Its arrays follow `ARRAYS` and are integer views, which no cast of a model's floats touches.

    With an `order`, column i is the original's column `order[i]`.
    """

    layout: str
    arrays: Sequence[Any]
    order: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        """`[N, K]`, or `[experts, N, K]`."""
        return read_layout(self.layout)[0].shape

    @property
    def tensors(self) -> tuple[Any, ...]:
        """The arrays and the order."""
        return (*self.arrays, self.order)

    def map(self, change: Callable[[Any], Any]) -> Weight:
        """The same weight, with each tensor that it has put through a function."""
        *arrays, order = (None if each is None else change(each) for each in self.tensors)
        return Weight(self.layout, arrays, order)


@functools.cache
def read_layout(text: str) -> tuple[Reading, tuple[Any, ...]]:
    """What a `Weight.layout` says: how its arrays are read, and their true dtypes. Pickled layers hold this text."""
    format, shape, axis, block, names = json.loads(text)
    dtypes = tuple(name and getattr(torch, name) for name in names)
    dtypes += (None,) * (len(ARRAYS) - len(dtypes))  # Format version 1 has fewer parts.
    group_axis = -1 if dtypes[ARRAYS.index("group_index")] else None
    return Reading(Format(format), tuple(shape), axis, block=block and tuple(block), group_axis=group_axis), dtypes


def hold(weight: Any, rank: int = 2) -> Weight:
    """Prepare a weight of any library, on the device where it is."""
    if isinstance(weight, Weight):
        return weight
    buffer = describe(weight, "weight")
    if len(buffer.storage.shape) != rank or buffer.storage.format.family == "complex":
        raise InvalidProblem(
            f"weight is {buffer.storage.format} of shape {buffer.storage.shape}; use a real matrix, [outputs, inputs]"
        )
    if buffer.library.name != "torch":
        weight = _in_torch(weight, device_name(buffer.device))
    with torch.no_grad():
        tensor, order = _sorted_by_group(Tensor._of(prepare(weight)))
    arrays = [tensor.data, *(_plain_part(getattr(tensor, part)) for part in PARTS)]
    dtypes = [None if array is None else str(array.dtype).removeprefix("torch.") for array in arrays]
    layout = json.dumps([tensor.format, tensor.shape, tensor._reading.axis, tensor.block, dtypes])
    return Weight(layout, [None if array is None else array.view(_INTEGERS[array.itemsize]) for array in arrays], order)


def operand_of(layout: str, arrays: Sequence[Any]) -> Prepared:
    """The `[N, K]` operand. Its arrays are checked when it is used."""
    reading, dtypes = read_layout(layout)
    parts = {}
    # PyTorch leaves out an operator's last argument where it is None.
    for name, array, dtype in itertools.zip_longest(ARRAYS, arrays, dtypes):
        if (array is None) != (dtype is None) or (dtype and array.itemsize != dtype.itemsize):
            found, wanted = (None if array is None else array.dtype), dtype and f"the bits of {dtype}"
            raise InvalidProblem(f"weight_{name} is {found}, but the layer holds {wanted}; make a new ag.torch.Linear")
        if dtype:
            parts[name] = array.view(dtype)
    return Prepared(parts.pop("codes"), reading, parts=parts)


@functools.cache
def half_layout(layout: str) -> str | None:
    """The layout of either half of a weight's rows, if no block spans both but those that span all."""
    format, (*stack, rows, columns), axis, block, dtypes = json.loads(layout)
    if rows % 2 or (block and 0 < block[0] < rows and rows // 2 % block[0]):
        return None
    return json.dumps([format, [*stack, rows // 2, columns], axis, block, dtypes])


def halves_of(arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Views of a weight's arrays, for a `half_layout`."""
    pairs = [each.chunk(2, -2) if each is not None and each.ndim > 1 else (each,) for each in arrays]
    return [pair[0] for pair in pairs], [pair[-1] for pair in pairs]


def to_state(weight: Weight, activations: str | None = None) -> dict[str, Any]:
    """The entries of a state dict, in the public layout."""
    reading, dtypes = read_layout(weight.layout)
    parts = {part: array.view(dtype) for part, array, dtype in zip(ARRAYS, weight.arrays, dtypes, strict=True) if dtype}
    format, inputs, block = reading.format, reading.shape[-1], reading.block
    if weight.order is not None and block:
        places = weight.order.argsort()
        parts |= {"codes": _take_columns(Tensor(parts["codes"], reading), places), "group_index": places // block[1]}
    parts["codes"] = parts["codes"][..., : -(-inputs * format.bits // 8) if format.is_packed else inputs].contiguous()
    if stored_format(format) is Format.uint8:
        parts["codes"] = parts["codes"].view(torch.uint8)
    description: dict[str, Any] = {"format": format, "shape": reading.shape, "block": block, "parts": list(parts)}
    if dtypes[1] and dtypes[1].itemsize == 1:  # Not every serializer knows e8m0.
        parts["scale"], description["scale_format"] = weight.arrays[1], Format(dtypes[1])
    if activations:
        description["activations"] = activations
    text = json.dumps({"version": least_version(format, parts), **description})
    parts["description"] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    return {f"weight_{part}": array for part, array in parts.items()}


def is_as_stored(weight: Weight) -> bool:
    """Whether its arrays have the very bytes of its state's entries."""
    reading, _ = read_layout(weight.layout)
    codes = weight.arrays[0]
    return weight.order is None and codes.shape[-1] * codes.itemsize * 8 == reading.shape[-1] * reading.format.bits


def tensor_in(weight: Weight) -> Tensor:
    """The weight in the public layout, with its columns in their own order."""
    return from_state(to_state(weight), "")


def from_numpy(array: Any) -> Any:
    """A host array of 8 bits or more as a torch tensor, with no copy if it is dense."""
    bits = np.require(array, requirements=["C", "W"]).view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _plain_part(part: Any) -> Any:
    """A part in a format that not every serializer knows is held as its values."""
    format = part is not None and (part.format if isinstance(part, Tensor) else Format(part.dtype))
    return dequantize(part) if format and stored_format(format) is not format else part


def _in_torch(weight: Any, device: str) -> Any:
    arrays, description = take_apart(weight, "weight")
    parts = {part: from_numpy(array).to(device) for part, array in arrays.items()}
    return parts["codes"] if description is None else tensor_of(parts, description)


def _sorted_by_group(tensor: Tensor) -> tuple[Tensor, Any]:
    """Put the columns of an act-order weight in runs, since only then are its codes decoded in registers."""
    if tensor.group_index is None or not tensor.block or not tensor.format.is_integer or tensor.format.bits > 8:
        return tensor, None
    groups, order = tensor.group_index.sort(stable=True)
    if (groups != torch.arange(len(groups), device=groups.device) // tensor.block[1]).any():
        return tensor, None
    scales = {part: getattr(tensor, part) for part in ("scale", "zero", "global_scale", "offset", "block")}
    codes = _take_columns(Tensor(tensor.data, tensor._reading), order)
    return Tensor._of(prepare(view(codes, tensor.format, shape=tensor.shape, **scales))), order


def _take_columns(codes: Tensor, columns: Any) -> Any:
    unpacked = dequantize(codes, Format.int8 if codes.format.lowest else Format.uint8)
    return cast(unpacked.index_select(-1, columns), codes.format).data
