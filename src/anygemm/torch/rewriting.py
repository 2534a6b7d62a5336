"""New values for a quantized weight, as when an adapter is merged into it."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from anygemm.contract.scaling import WHOLE
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.quantizing import Scheme
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, cast, dequantize
from anygemm.tensors.fitting import fit
from anygemm.torch.weights import Weight, hold, operand_of


def round_again(held: Weight, values: Any) -> Weight:
    """The values in the weight's own scheme. Each block keeps its scale unless the search finds a better one."""
    if tuple(values.shape) != held.shape or not torch.isfinite(values).all():
        raise InvalidProblem(f"a quantized weight takes finite values of shape {held.shape}, and is unchanged")
    old = Tensor._of(operand_of(held.layout, held.arrays))
    if old.group_index is not None or (old._parts and old.scale is None):
        raise Unsupported("a weight with uneven groups, or no scale, cannot be changed; use ag.torch.dequantize_ first")
    warnings.warn(
        "a quantized weight was changed, as by merging an adapter, and is rounded again, which loses changes smaller "
        "than its steps; to keep them exactly, call ag.torch.dequantize_ first",
        stacklevel=1,
    )
    values = values.detach().to(held.arrays[0].device, torch.float32)
    values = values if held.order is None else values.index_select(-1, held.order)
    if not old._parts:
        return hold(cast(values, old.format), values.ndim)
    if old.offset is not None:  # It stays, and the codes cover the rest.
        values = values - dequantize(Tensor(old.data, old._reading, False, _offsets_alone(old)))
    if old.global_scale is not None:  # Narrow scales may have no room to grow.
        growth = (values.abs().max() / dequantize(old).abs().max().clamp(min=1e-30)).clamp(min=1)
        old = Tensor(old.data, old._reading, False, old._parts | {"global_scale": old.global_scale * growth})
    scheme = Scheme(old.format, old._reading.block or WHOLE, Format(old.scale.dtype))
    return hold(fit(values, old, scheme, searches=True), values.ndim)._replace(order=held.order)


def _offsets_alone(tensor: Tensor) -> dict[str, Any]:
    return {"scale": torch.zeros_like(dequantize(tensor.scale)), "offset": tensor.offset}
