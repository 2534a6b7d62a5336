"""The options that `quantize_` and `Config` share, and the rounding of one weight by them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from anygemm.errors import InvalidProblem
from anygemm.formats.quantizing import RECIPES
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, quantize
from anygemm.tensors.fitting import check_method
from anygemm.torch.linear import read_activations
from anygemm.torch.places import Place
from anygemm.torch.weights import Weight, hold

_GROUPS = (1, 32)  # For embeddings, where the weights follow a recipe.


class Rounding(NamedTuple):
    """Checked options, as JSON can hold them."""

    weights: str
    block: tuple[int, ...] | None
    activations: str | None
    zero_point: bool
    scale_format: str | None
    skip: tuple[str, ...]
    method: str
    embeddings: str | None

    def round(self, place: Place, values: Any, hessian: Any = None) -> Weight:
        """Quantize the values of a parameter, on their device."""
        values, name = values.detach(), place.name
        if values.is_meta:
            raise InvalidProblem(f"{name!r} is on the meta device, so it has no values; load the model first")
        if not values.is_floating_point() or values.itemsize == 1:
            raise InvalidProblem(f"{name!r} is {values.dtype}; quantize_ takes floats of 16 bits or more")
        if values.numel() and not torch.stack([values.amin(), values.amax()]).isfinite().all():
            at, owner = (~values.isfinite()).nonzero()[0].tolist(), name.rpartition(".")[0]
            raise InvalidProblem(f"{name!r} holds {values[*at].item()} at {at}; mend it, or pass skip={owner!r}")
        values = values.mT if place.is_turned else values
        return hold(self._quantize(values, place.kind == "embedding", hessian), values.ndim)

    def _quantize(self, values: Any, is_table: bool, hessian: Any = None) -> Tensor:
        format, block, zero_point, scale_format = self.weights, self.block, self.zero_point, self.scale_format
        if is_table:
            format = str(self.embeddings)
            if format in RECIPES:
                block, zero_point, scale_format = None, False, None
            else:
                block, scale_format = (_GROUPS, "auto") if self.weights in RECIPES else (block, scale_format)
                zero_point = Format(format).is_integer and (zero_point or not Format(format).lowest)
        if scale_format == "auto":  # Eight bits can tell a 16-bit scale from a wider one; fewer cannot.
            is_narrow = format not in RECIPES and Format(format).bits < 8
            scale_format = None if not is_narrow else "bfloat16" if values.dtype is torch.bfloat16 else "float16"
        options: dict[str, Any] = {"block": block, "zero_point": zero_point, "scale_format": scale_format}
        return quantize(values, format, **options, method=self.method, hessian=hessian)


def read_rounding(default_block: Any, **given: Any) -> Rounding:
    """Refuse bad options before any weight is touched."""
    check_method(given["method"])
    skip, block, scale_format = given["skip"], given["block"], given["scale_format"]
    if not isinstance(skip, Iterable):
        raise InvalidProblem(f"skip is {skip!r}; use a pattern such as 'lm_head', or a list of them")
    block = tuple(block) if isinstance(block, Iterable) else block
    weights = _format_name(given["weights"])
    is_named = scale_format is None or (isinstance(scale_format, str) and scale_format == "auto")
    rounding = Rounding(
        weights,
        None if weights in RECIPES and block == default_block else block,
        read_activations(given["activations"]),
        given["zero_point"],
        scale_format if is_named else str(Format(scale_format)),
        (skip,) if isinstance(skip, str) else tuple(skip),
        given["method"],
        None if given["embeddings"] is None else _format_name(given["embeddings"]),
    )
    for is_table in (False, True)[: 1 + bool(rounding.embeddings)]:
        rounding._replace(method="absmax")._quantize(np.zeros((1, 1), np.float32), is_table)
    return rounding._replace(block=rounding.block and tuple(map(int, rounding.block)))


def read_batches(calibration: Any) -> list[Any] | None:
    """The `calibration=` argument."""
    if calibration is None:
        return None
    remedy = "use an iterable of batches, each a tensor or a dict of the model's keyword arguments"
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise InvalidProblem(f"calibration is a {type(calibration).__name__}; {remedy}, such as [batch]")
    batches = []
    for number, batch in enumerate(calibration):
        if not isinstance(batch, torch.Tensor | Mapping):
            raise InvalidProblem(f"calibration[{number}] is a {type(batch).__name__}; {remedy}")
        values = batch.values() if isinstance(batch, Mapping) else [batch]
        if any(each.numel() for each in values if isinstance(each, torch.Tensor)):
            batches.append(batch)
    if not batches:
        raise InvalidProblem("calibration is empty, or its batches hold no tensor with values; pass data, or None")
    return batches


def _format_name(format: Any) -> str:
    if isinstance(format, str) and format.lower() in RECIPES:
        return format.lower()
    try:
        return str(Format(format))
    except InvalidProblem as error:
        raise InvalidProblem(f"{error} (the recipes are {', '.join(RECIPES)})") from None
