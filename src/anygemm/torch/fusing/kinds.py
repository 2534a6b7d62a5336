"""The ways in which a module's layers run in one call. Each names them, and holds neither them nor their arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anygemm.contract.descriptor import Activation
from anygemm.torch import operators, products
from anygemm.torch.fusing.trust import Trust, is_inference
from anygemm.torch.holder import autocast, is_bare
from anygemm.torch.linear import Linear
from anygemm.torch.products import LayerForm
from anygemm.torch.weights import half_layout, halves_of


class Fusion:
    """Layers that take one input. They may get hooks or other weights at any time, so each call looks again."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.trust = tuple(names), Trust()

    def weights_in(self, module: Any) -> tuple[LayerForm, list[Any]] | None:
        """The form and the arguments after the input, or None if the layers must run by themselves."""
        layouts, first = [], module._modules[self.names[0]]
        arguments: list[Any] = []
        for name in self.names:
            layer = module._modules[name]
            arrays = layer._bare_arrays() if type(layer) is Linear else None
            if arrays is None or "bias" not in layer._parameters or layer._activations != first._activations:
                return None
            layouts.append(layer._layout)
            arguments += layer._parameters["bias"], *arrays
        return LayerForm(tuple(layouts), first._activations), arguments

    def takes(self, module: Any, x: Any, weights: Sequence[Any]) -> bool:
        """Whether the input suits. Any other goes to the layers, which say what is wrong with it."""
        return is_inference(x) and module._modules[self.names[0]]._takes(x) and x.device == weights[1].device

    def foresee(self, module: Any) -> None:
        """See `products.foresee`."""
        if (found := self.weights_in(module)) and (like := module._modules[self.names[0]]._like).is_cuda:
            products.foresee(found[0], like, *found[1])


class Siblings(Fusion):
    """Layers such as q, k and v, each with a result of its own."""

    def weights_in(self, module: Any) -> tuple[LayerForm, list[Any]] | None:
        found = super().weights_in(module)
        return found if found and _is_quantized_alike(found[0]) else None


class Shared:
    """The results of siblings during one call of their parent. The first to be called computes them all."""

    def __init__(self, siblings: Siblings, module: Any) -> None:
        self._siblings, self._module = siblings, module
        self._input, self._version = None, 0
        self._results: dict[Any, Any] = {}

    def result_of(self, layer: Any, x: Any) -> Any:
        """None if the layer has to compute its own."""
        if self._input is None:
            self._input = x
            self._compute(x)
        return (
            self._results.pop(layer, None)
            if self._results and x is self._input and _version(x) == self._version
            else None
        )

    def _compute(self, x: Any) -> None:
        siblings, module = self._siblings, self._module
        found = None if siblings.trust.verdict is False else siblings.weights_in(module)
        if found and siblings.takes(module, x, found[1]):
            layers, cast = [module._modules[name] for name in siblings.names], autocast(x)
            results = siblings.trust.run(
                cast, lambda: operators.multiply(found[0], cast, *found[1]), lambda: tuple(each(x) for each in layers)
            )
            self._version, self._results = _version(x), dict(zip(layers, results, strict=True))


class Activated(Fusion):
    """`activation(layer(x))`; or with two layers, `activation(second(x)) * first(x)`.

    `applies` is the name of the child that is the activation, or else the function. With `gate_half`, the one layer's
    outputs are the gate's and the other's, and that says which half is the gate.
    """

    def __init__(
        self, names: Sequence[str], activation: Activation, applies: Any, gate_half: int | None = None
    ) -> None:
        super().__init__(names)
        self._activation, self._applies, self._gate_half = activation, applies, gate_half

    def weights_in(self, module: Any) -> tuple[LayerForm, list[Any]] | None:
        found = None if self.trust.verdict is False else super().weights_in(module)
        if not found or (isinstance(self._applies, str) and not is_bare(module._modules[self._applies])):
            return None
        (layouts, activations, _), arguments = found
        if self._gate_half is not None:
            return as_gated(layouts[0], activations, self._activation, arguments, self._gate_half)
        if len(layouts) == 2 and (layouts[0] != layouts[1] or arguments[len(arguments) // 2] is not None):
            return None  # A gate has no bias.
        return LayerForm(layouts, activations, self._activation), arguments

    def run(self, module: Any, found: tuple[LayerForm, list[Any]], x: Any) -> Any:
        """The result, given what `weights_in` found."""
        form, weights = found
        if not self.takes(module, x, weights):
            return self._plain(module, x)
        cast = autocast(x)
        return self.trust.run(cast, lambda: operators.multiply(form, cast, *weights), lambda: self._plain(module, x))

    def _plain(self, module: Any, x: Any) -> Any:
        activate = module._modules[self._applies] if isinstance(self._applies, str) else self._applies
        results = [module._modules[name](x) for name in self.names]
        if self._gate_half is not None:
            results = list(results[0].chunk(2, -1))[:: 1 if self._gate_half else -1]
        return activate(results[0]) if len(results) == 1 else activate(results[1]) * results[0]


def as_gated(
    layout: str, activations: str | None, activation: Activation, arguments: Sequence[Any], gate_half: int
) -> tuple[LayerForm, list[Any]] | None:
    """The form and the arguments for one weight that holds both a gate and what it multiplies."""
    (bias, *arrays), half = arguments, _half_layout(layout)
    if half is None or bias is not None:
        return None
    halves = halves_of(arrays)
    return LayerForm((half, half), activations, activation), [None, *halves[1 - gate_half], None, *halves[gate_half]]


@torch.compiler.assume_constant_result
def _half_layout(layout: str) -> str | None:
    return half_layout(layout)


def _is_quantized_alike(form: LayerForm) -> bool:
    return form.activations is None or _have_one_block(form.activations, *form.layouts)


@torch.compiler.assume_constant_result
def _have_one_block(activations: str, *layouts: str) -> bool:
    return len({products.activation_block(activations, layout) for layout in layouts}) == 1


def _version(x: Any) -> int:
    """What changes when a tensor is written, where PyTorch keeps count."""
    return 0 if torch.compiler.is_compiling() or x.is_inference() else int(x._version)
