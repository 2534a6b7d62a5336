"""The quantized linear layer."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from anygemm.errors import InvalidProblem
from anygemm.tensors import quantize
from anygemm.torch import operators, products
from anygemm.torch.holder import BUFFERS, Holder, autocast
from anygemm.torch.weights import from_numpy, hold

# Looked up once, because each tenth of a microsecond shows in `forward`.
_repeat, _arrays_in = products.LAYERS.repeat, operator.itemgetter(*BUFFERS)
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))


class _Caller(threading.local):
    """What the module whose `forward` is running has arranged for its layers; see `fusing/`."""

    def __init__(self) -> None:
        self.siblings: dict[Any, Any] = {}


CALLER = _Caller()


class Linear(Holder, nn.Linear):
    """`x @ weight.T + bias` with a frozen, quantized weight. Gradients reach `x` and the bias.

    Args:
        weight: `[outputs, inputs]`: a Tensor or a prepared weight of any library. The layer keeps its own copy.
        bias: `[outputs]`. A `Parameter` is shared, not copied.
        activations: A format or recipe, such as "int8", to which each input is quantized before the product.
        dtype: The type in which `.weight` is read; by default the bias's. A result has the type of its input.
    """

    _replaces: type = nn.Linear  # What `dequantize_` makes of it.

    def __init__(self, weight: Any, bias: Any = None, *, activations: Any = None, dtype: Any = None) -> None:
        nn.Module.__init__(self)  # Adapter libraries look for nn.Linear, whose own weight is not wanted.
        held = hold(weight)
        self.out_features, self.in_features = held.shape
        device = held.arrays[0].device
        self.register_parameter("bias", None if bias is None else _as_bias(bias, self.out_features, device))
        dtype = read_dtype(dtype) or (None if bias is None else self.bias.dtype)
        self._start(held, dtype, read_activations(activations))
        if dtype is not None:
            self._foresee()

    def forward(self, x: Any) -> Any:
        # `Module.__getattr__` is slow, and a hook such as pruning's may have taken the bias from the parameters.
        buffers, bias = self._buffers, self._parameters.get("bias", self)
        bias = self.bias if bias is self else bias
        is_traced = _is_compiling() or _is_tracing()
        if (shared := CALLER.siblings.get(self)) is not None and (result := shared.result_of(self, x)) is not None:
            return result
        if not (is_traced or _is_any_autocast_enabled()) and buffers["weight_order"] is None:
            result = _repeat(((self._layout,), self._activations, None), (x, bias, *_arrays_in(buffers)), None, None)
            if result is not None:
                return result

        if not self._takes(x):
            raise InvalidProblem(
                f"x is {x.dtype} of shape {tuple(x.shape)}; use torch floats, [..., {self.in_features}]"
            )
        x = autocast(x)
        arrays, order = self._arrays_beside(x)
        if order is not None:
            x = x.index_select(-1, order)
        if is_traced or x.is_meta:
            return operators.linear(x, bias, self._activations, self._layout, *arrays)
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return operators.DifferentiableProduct.apply(x, bias, self._activations, self._layout, arrays)
        return products.product(x, bias, self._activations, self._layout, arrays)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._details()}, activations={self.activations}"

    def _takes(self, x: Any) -> bool:
        return bool(x.dtype in _FLOATS and x.ndim and x.shape[-1] == self.in_features)

    def _foresee(self) -> None:
        if self._like.is_cuda and self.weight_codes.is_cuda:
            form = products.LayerForm((self._layout,), self._activations)
            products.foresee(form, self._like, self.bias, *self._held().arrays)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._foresee()
        return self


def read_activations(activations: Any) -> str | None:
    """The canonical name of a format or recipe that inputs can be quantized to."""
    if activations is None:
        return None
    try:
        sample = quantize(np.zeros((1, 1), np.float32), activations)
    except InvalidProblem as error:
        raise InvalidProblem(f"activations is {activations!r}: {error}") from None
    return str(activations).lower() if sample.block else str(sample.format)


def read_dtype(dtype: Any) -> Any:
    """The `dtype=` argument, which may be None."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidProblem(f"dtype is {dtype!r}; use one of torch's floats, such as torch.bfloat16")
    return dtype


def _as_bias(bias: Any, outputs: int, device: Any) -> Any:
    if not isinstance(bias, nn.Parameter):
        values = from_numpy(bias) if isinstance(bias, np.ndarray) else torch.as_tensor(bias)
        bias = nn.Parameter(values.detach().to(device, copy=True), requires_grad=False)
    if bias.shape != (outputs,) or bias.dtype not in _FLOATS or bias.device != device:
        raise InvalidProblem(
            f"bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}; use {outputs} floats on {device}"
        )
    return bias
