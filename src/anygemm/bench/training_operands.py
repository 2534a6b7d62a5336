"""The operands and calls of the cases that time a trainable layer and `fake_quantize`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import anygemm as ag
from anygemm.bench.cases import Case
from anygemm.bench.check import Samples, WrongResult
from anygemm.bench.torch_operands import Contender
from anygemm.bench.training_cases import FakeQuantizeCase, TrainingCase
from anygemm.formats.quantizing import RECIPES
from anygemm.formats.table import Format
from anygemm.torch import quantize_training_


class _Products(NamedTuple):
    """A layer's result and the gradients of its input and its weight. The last is what a timer clears."""

    result: Any
    for_x: Any
    data: Any


class TrainingWork:
    """Two layers with no bias and the same bfloat16 weight, which ours quantizes in every step."""

    def __init__(self, case: TrainingCase, device: str) -> None:
        source = {"generator": torch.Generator(device).manual_seed(0), "device": device, "dtype": torch.bfloat16}
        self._case, self._plain = case, torch.nn.Linear(case.k, case.n, False, device, torch.bfloat16)
        self._inputs = torch.randn(case.m, case.k, **source), torch.randn(case.m, case.n, **source)

    def ours(self) -> Contender:
        """The trainable layer."""
        format = self._case.format
        model = torch.nn.Sequential(copy.deepcopy(self._plain))
        quantize_training_(model, weights=format, activations=format, gradients=format)
        return self._contender("anygemm", model[0], partial(_rounded_by_rows, format=format))

    def sku(self) -> None:
        """A layer is no single product."""

    def peer(self) -> Contender:
        """PyTorch's."""
        return self._contender("nn.Linear bfloat16", self._plain, lambda matrix: matrix)

    def _contender(self, name: str, layer: Any, rounded: Callable[[Any], Any]) -> Contender:
        (x, gradient), weight = self._inputs, layer.weight.detach()
        samples = [
            Samples(Case(Format.bfloat16, len(a), *b.shape), rounded(a), rounded(b), torch.Tensor.double)
            for a, b in ((x, weight), (gradient, weight.T), (gradient.T, x.T))
        ]

        def step(x: Any, gradient: Any) -> _Products:
            result = layer(x := x.detach().requires_grad_())
            return _Products(result.detach(), *torch.autograd.grad(result, (x, layer.weight), gradient))

        def check(products: _Products) -> None:
            for each, product in zip(samples, products, strict=True):
                each.check(product, Format.bfloat16)

        return Contender(name, self._inputs, partial(partial, step), check)


def _rounded_by_rows(matrix: Any, format: Format) -> Any:
    scale = matrix.abs().amax(1, keepdim=True).float() / matrix.new_tensor([format.largest], dtype=torch.float32)
    return (matrix / scale).to(getattr(torch, str(format.dtype_name))).float() * scale


class FakeQuantizeWork:
    """A matrix to round."""

    def __init__(self, case: FakeQuantizeCase, device: str) -> None:
        source, dtype = torch.Generator(device).manual_seed(0), getattr(torch, str(case.format.dtype_name))
        self._x = torch.randn(case.m, case.k, dtype=dtype, generator=source, device=device)
        self._options: dict[str, Any] = {"format": case.narrow, "block": None if case.narrow in RECIPES else (1, -1)}

    def ours(self) -> Contender:
        """The public call."""
        expected = ag.dequantize(ag.quantize(self._x, **self._options), self._x.dtype)
        bind = partial(partial, ag.fake_quantize, **self._options)
        return Contender("anygemm", (self._x,), bind, partial(_check_equal, expected))

    def sku(self) -> None:
        """There is no product."""

    def peer(self) -> Contender:
        """A copy."""
        return Contender("copy", (self._x,), lambda source: source.clone, partial(_check_equal, self._x))


def _check_equal(expected: Any, result: Any) -> None:
    if wrong := int((result != expected).sum()):
        raise WrongResult(f"{wrong} of {expected.numel()} elements differ")
