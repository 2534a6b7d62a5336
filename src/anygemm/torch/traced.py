"""A quantized weight on its way through transformers' converters, which stack, join, split, permute and turn tensors.

Only the numbers of its rows go through them. Any operation that does more than move whole rows gets the values.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.rows import row_count, take_rows
from anygemm.tensors import Tensor, dequantize
from anygemm.torch.weights import from_numpy

_aten = torch.ops.aten
_VIEWS = (_aten.view, _aten._unsafe_view)
_MOVES = (
    *_VIEWS,
    *(_aten.alias, _aten.clone, _aten.detach, _aten.cat, _aten.stack, _aten.split, _aten.split_with_sizes),
    *(_aten.unbind, _aten.slice, _aten.select, _aten.index, _aten.index_select, _aten.squeeze, _aten.unsqueeze),
    *(_aten.permute, _aten.transpose, _aten.t),
)
_STRIDE = 4  # Row r stands as the two numbers 4r and 4r + 1, whose places show what happened to its axis.


class Traced(torch.Tensor):
    """Rows of some quantized `sources`. `marks` has this tensor's shape, but with 2 for the length of a row."""

    sources: tuple[Tensor, ...]
    marks: Any
    axis: int  # Along which a row lies, counted from the end.
    entry: Entry  # That of the first source.

    def __new__(cls, sources: tuple[Tensor, ...], marks: Any, axis: int, like: Any, entry: Entry) -> Traced:
        shape = list(marks.shape)
        shape[axis] = sources[0].shape[-1]
        self: Traced = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.sources, self.marks, self.axis, self.entry = sources, marks, axis, entry
        return self

    @classmethod
    def of(cls, tensor: Tensor, like: Any, entry: Entry) -> Traced:
        """A host Tensor, posing as one with the type and the device of `like`."""
        is_turned = tensor._transposed and not entry.is_outputs_first
        source = tensor.mT if is_turned else tensor
        rows = torch.arange(row_count(source), device="cpu").reshape(*source.shape[:-1], 1) * _STRIDE
        marks = torch.cat([rows, rows + 1], -1)
        return cls((source,), marks.mT if is_turned else marks, -2 if is_turned else -1, like, entry)

    def gathered(self) -> Tensor | None:
        """The quantized weight with this tensor's shape and values, if one can hold them."""
        if self.axis < -2 or self.ndim < 2:
            return None
        tensor = take_rows(self.sources, self._rows())
        return tensor.mT if tensor is not None and self.axis == -2 else tensor

    def widened(self) -> Any:
        """The values, as a plain tensor."""
        matrices = [from_numpy(dequantize(each)).to(self.dtype).reshape(-1, each.shape[-1]) for each in self.sources]
        return torch.cat(matrices)[torch.as_tensor(self._rows())].movedim(-1, self.axis).contiguous().to(self.device)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.widened().float().cpu(), dtype)

    def _rows(self) -> Any:
        return self.marks.select(self.axis, 0).numpy() // _STRIDE

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if operator is _aten._to_copy.default and kwargs.get("dtype", first.dtype).is_floating_point:
            like = torch.empty(0, dtype=kwargs.get("dtype", first.dtype), device=kwargs.get("device", first.device))
            return cls(first.sources, first.marks, first.axis, like, first.entry)
        if operator.overloadpacket in _MOVES and (moved := _move(operator, args, kwargs)) is not None:
            return moved
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs))
        return operator(*args, **kwargs)


def _move(operator: Any, args: Any, kwargs: Any) -> Any:
    """The operator's results, or None if it would change or cut a row."""
    inputs, rest = tree_leaves(args[0]), args[1:]
    if not all(
        isinstance(each, Traced) and each.shape[each.axis] == inputs[0].shape[inputs[0].axis] for each in inputs
    ):
        return None
    first = inputs[0]
    on_meta = tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), args)
    shapes = operator(*on_meta, **kwargs)
    sources, marks, count = [], [], 0
    for each in inputs:
        marks.append(each.marks.contiguous() + count * _STRIDE)
        sources += each.sources
        count += sum(map(row_count, each.sources))
    length = first.shape[first.axis]
    if operator.overloadpacket in _VIEWS:
        sizes, after = list(shapes.shape), math.prod(first.shape[first.ndim + first.axis + 1 :])
        places = [at for at, size in enumerate(sizes) if size == length and math.prod(sizes[at + 1 :]) == after]
        if not places:
            return None
        sizes[places[0]], rest = 2, (sizes,)
    try:
        rest = tree_map_only(torch.Tensor, torch.Tensor.cpu, rest)
        moved = operator(marks if isinstance(args[0], list | tuple) else marks[0], *rest, **kwargs)
    except (IndexError, RuntimeError):  # It reaches into a row.
        return None
    if len(tree_leaves(moved)) != len(tree_leaves(shapes)):
        return None
    axes = [_row_axis(*pair, length) for pair in zip(tree_leaves(moved), tree_leaves(shapes), strict=True)]
    if None in axes:
        return None
    return tree_map(lambda each: Traced(tuple(sources), each, axes.pop(0), first, first.entry), moved)


def _row_axis(marks: Any, result: Any, length: int) -> Any:
    for axis in range(-marks.ndim, 0):
        sizes = list(marks.shape)
        sizes[axis] = length
        if marks.shape[axis] == 2 and sizes == list(result.shape) and (marks.diff(dim=axis) == 1).all():
            return axis
    return None
