"""A quantized weight made of the rows of others, with the same values: experts stacked, or layers joined or split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.checkpoints.layer import Array, blocks
from anygemm.contract.scaling import PARTS
from anygemm.files.parts import take_apart, tensor_of
from anygemm.tensors import Tensor


def row_count(tensor: Tensor) -> int:
    """The rows of all its matrices."""
    return math.prod(tensor.shape[:-1])


def take_rows(sources: Sequence[Tensor], rows: Array) -> Tensor | None:
    """The Tensor of shape `[*rows.shape, K]`, where `rows` numbers the sources' rows end to end.

    It is None if the sources differ in something that a Tensor has only one of, such as a format or an order of groups.
    """
    if len(sources) == 1 and rows.shape == sources[0].shape[:-1] and (rows.ravel() == np.arange(rows.size)).all():
        return sources[0]
    pieces = [_by_row(source) for source in sources]
    arrays, kind = pieces[0]
    if kind is None or any(other != kind for _, other in pieces):
        return None
    parts = {name: np.concatenate([each[name] for each, _ in pieces])[rows] for name in arrays}
    if (factors := parts.pop("global_scale", None)) is not None:
        if (factors == factors[..., :1, :]).all():
            parts["global_scale"] = factors[..., :1, :].copy()
        else:  # Rows of one matrix bring different ones, as a gate's and an up-projection's do.
            parts["scale"] = factors.astype(np.float32) * parts.get("scale", np.float32(1)).astype(np.float32)
    format, columns, (height, width), *_ = kind
    scales = [name for name in parts if PARTS.get(name) == "block"]
    height = rows.shape[-1] if height == -1 else height
    firsts = np.arange(rows.shape[-1]) // height * height
    if not all((parts[name] == parts[name][..., firsts, :]).all() for name in scales):
        height = 1
    parts |= {name: np.ascontiguousarray(parts[name][..., ::height, :]) for name in scales}
    if sources[0].group_index is not None:
        parts["group_index"] = sources[0].group_index
    block = (height, width) if scales else None
    return tensor_of(parts, {"format": format, "shape": (*rows.shape, columns), "block": block})


def _by_row(tensor: Tensor) -> tuple[dict[str, Array], tuple[Any, ...] | None]:
    """Each part with one row for each of the Tensor's, and all that must agree between Tensors that are joined."""
    parts, description = take_apart(tensor, "tensor")
    assert description is not None
    if description["transposed"]:
        return {}, None
    *batch, height, columns = tensor.shape
    block, groups = tuple(description["block"] or (-1, -1)), parts.pop("group_index", None)
    arrays = {"codes": parts.pop("codes").reshape(row_count(tensor), -1)}
    for name, part in parts.items():
        down, across = block if PARTS[name] == "block" else (-1, -1)
        whole = np.broadcast_to(part, (*batch, blocks(height, down), blocks(columns, across)))
        spread = whole[..., np.arange(height) // (height if down == -1 else down), :]
        arrays[name] = spread.reshape(row_count(tensor), -1)
    dtypes = {name: array.dtype for name, array in arrays.items()}
    return arrays, (tensor.format, columns, block, dtypes, None if groups is None else groups.tolist())
