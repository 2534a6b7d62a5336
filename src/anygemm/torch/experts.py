"""Stacked experts, through `grouped_matmul`. Their module stays, with its own gate, biases and hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anygemm.torch import operators
from anygemm.torch.fusing.routing import whole_layer
from anygemm.torch.holder import Holder, autocast
from anygemm.torch.weights import Weight

IMPLEMENTATION = "anygemm"  # Its name in transformers' `ALL_EXPERTS_FUNCTIONS`.

# Takes a weight's name, rows that are sorted by expert, and the end row of each expert.
Multiply = Callable[[str, Any, Any], Any]


class Stack(Holder):
    """The quantized weights of all experts, `[experts, N, K]`, in the place of their parameter."""

    def __init__(self, held: Weight, dtype: Any, activations: str | None) -> None:
        super().__init__()
        self._start(held, dtype, activations)

    @property
    def dtype(self) -> Any:
        """That of the parameter, for which models ask."""
        return self._like.dtype

    @property
    def device(self) -> Any:
        """Likewise."""
        return self._like.device

    def forward(self, rows: Any, offsets: Any) -> Any:
        arrays, order = self._arrays_beside(rows)
        rows = autocast(rows if order is None else rows.index_select(-1, order))
        return operators.multiply_groups(rows, offsets, self._activations, self._layout, arrays)

    def extra_repr(self) -> str:
        return f"shape={self._held().shape}, {self._details()}, activations={self.activations}"


class ExpertKind(NamedTuple):
    """A kind of module that holds stacked experts."""

    weights: tuple[str, ...]
    is_turned: bool  # Its weights are `[experts, K, N]`.
    run: Callable[..., Any]


def kind_of(module: Any) -> ExpertKind | None:
    """How a module runs its experts, if it has any that can be quantized."""
    name = type(module).__name__
    if all(hasattr(module, each) for each in ("_apply_gate", "has_gate", "has_bias", "is_transposed", "config")):
        return ExpertKind(
            ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"), module.is_transposed, _routed
        )
    if not type(module).__module__.startswith("transformers.models."):
        return None
    if name == "Llama4TextExperts":
        return ExpertKind(("gate_up_proj", "down_proj"), True, _all_tokens)
    return ExpertKind(("weight",), False, _counted) if name.endswith("ParallelExperts") else None


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`, for quantized weights."""
    kind = kind_of(module)
    assert kind is not None
    return kind.run(module, partial(multiply, module, kind.is_turned), *args, **kwargs)


def multiply(module: Any, is_turned: bool, name: str, rows: Any, offsets: Any) -> Any:
    """A `Multiply`. A checkpoint may have left one of a module's weights at full size."""
    weight = getattr(module, name)
    if isinstance(weight, Stack):
        return weight(rows, offsets)
    groups = rows.tensor_split(offsets.tolist())
    products = [group @ (matrix if is_turned else matrix.T) for group, matrix in zip(groups, weight, strict=False)]
    return nn.functional.pad(torch.cat(products), (0, 0, 0, len(groups[-1])))


def route_through_stacks(module: Any) -> None:
    """Make the module call `forward`."""
    kind = kind_of(module)
    if "_plain_config" in vars(module) or kind is None:
        return
    module._plain_config = getattr(module, "config", None)
    if kind.run is _routed:
        # A config of its own, so that neither `generate` nor the layers that were left change its choice.
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = IMPLEMENTATION
    else:
        module.forward = partial(forward, module)


def route_as_before(module: Any) -> None:
    """Undo `route_through_stacks`."""
    if (config := vars(module).pop("_plain_config", None)) is not None:
        module.config = config
    vars(module).pop("forward", None)


def _routed(module: Any, multiply: Multiply, *args: Any, **kwargs: Any) -> Any:
    """Each token's weighted sum over its chosen experts. No step waits for the GPU."""
    if kwargs:  # Models name them differently.
        args = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
    x, chosen, shares = args
    if (result := whole_layer(module, x, chosen, shares)) is not None:
        return result
    count, (tokens, choices) = module.num_experts, chosen.shape
    experts, order = chosen.reshape(-1).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
    owners = experts.clamp(max=count - 1)  # A number past the last stands for no expert.

    def layer(name: str, rows: Any) -> Any:
        product = multiply(name, rows, offsets)
        return product + getattr(module, f"{name}_bias")[owners] if module.has_bias else product

    rows = x.index_select(0, order // choices)
    rows = module._apply_gate(layer("gate_up_proj", rows)) if module.has_gate else module.act_fn(layer("up_proj", rows))
    rows = layer("down_proj", rows)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, owners)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, choices, rows.shape[-1])
    return (rows * shares.masked_fill(chosen >= count, 0)[..., None]).sum(1).to(x.dtype)


def _all_tokens(module: Any, multiply: Multiply, hidden_states: Any) -> Any:
    """Llama 4 gives every expert every token, times its share."""
    rows, count = hidden_states.reshape(-1, module.hidden_size), module.num_experts
    offsets = torch.arange(1, count + 1, dtype=torch.int32, device=rows.device) * (len(rows) // count)
    gate, up = multiply("gate_up_proj", rows, offsets).chunk(2, dim=-1)
    return multiply("down_proj", up * module.act_fn(gate), offsets)


def _counted(module: Any, multiply: Multiply, inputs: Any, expert_size: Any) -> Any:
    """JetMoE and Granite sort the rows themselves, and count them on the host."""
    return multiply("weight", inputs, torch.tensor(expert_size).cumsum(0).to(inputs.device, torch.int32))
