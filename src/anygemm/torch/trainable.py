"""The linear layer that trains in narrow formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from anygemm.errors import InvalidProblem, Unsupported
from anygemm.torch.holder import FLOATS, autocast
from anygemm.torch.recipe import options_of, write_recipe
from anygemm.torch.three_products import three_products


class TrainableLinear(nn.Linear):
    """An `nn.Linear` whose result and gradients are products of narrow formats. Its weight stays in floats.

    Each product quantizes both its operands along its own K. A result has the type of its input.

    Args:
        weights: A format or a recipe, as for `ag.quantize`.
        activations: The same for the layer's inputs. None leaves them in floats.
        gradients: The same for the gradient of its result.
        block: The lines and the elements along K that share one of the weight's scales. Activations and gradients
            have a scale for each line, or for each of the weight's 2-D blocks along it. A recipe has its own.
        gradient_rounding: "nearest", or "stochastic", which follows `torch.manual_seed`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weights: Any = "e4m3",
        activations: Any = "e4m3",
        gradients: Any = "e4m3",
        block: Sequence[int] | None = (1, -1),
        gradient_rounding: str = "nearest",
    ) -> None:
        recipe = write_recipe(weights, activations, gradients, block, gradient_rounding)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._recipe = recipe

    def forward(self, x: Any) -> Any:
        weight, bias = self.weight, self.bias
        _check(x, weight, bias)
        x = x if x.is_meta else autocast(x)
        result = three_products(x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2), weight, bias, self._recipe)
        return result if x.ndim == 2 else result.view(*x.shape[:-1], weight.shape[0])

    def extra_repr(self) -> str:
        options = (f"{name}={value}" for name, value in options_of(self._recipe).items())
        return ", ".join([super().extra_repr(), *options])


def _check(x: Any, weight: Any, bias: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise InvalidProblem(f"x is a {type(x).__name__}; use a torch.Tensor")
    if x.is_nested or x.layout is not torch.strided:
        raise InvalidProblem("x is a nested or sparse tensor; make it dense first")
    if x.dtype not in FLOATS or not x.ndim or x.shape[-1] != weight.shape[1]:
        raise InvalidProblem(f"x is {x.dtype} of shape {tuple(x.shape)}; use torch floats, [..., {weight.shape[1]}]")
    if weight.dtype not in FLOATS:
        raise InvalidProblem(f"the layer's weight is {weight.dtype}; a master weight needs floats of 16 bits or more")
    if x.device != weight.device:
        raise InvalidProblem(f"x is on {x.device}, but the layer's weight is on {weight.device}; move one of them")
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        raise Unsupported("a trainable layer does not run under torch.func's transforms; use backward(), or skip it")
    if forward_ad._current_level >= 0:  # Tangents exist only inside `dual_level()`.
        tangents = [forward_ad.unpack_dual(each).tangent for each in (x, weight, bias) if each is not None]
        if any(each is not None for each in tangents):
            raise Unsupported("a trainable layer has no forward-mode derivative; use backward(), or skip the layer")
