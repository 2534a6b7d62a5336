"""An RMS norm that a module spells out in eight operations, as most of transformers' do, runs as PyTorch's one."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from anygemm.torch.fusing.trust import Trust

_CASTS = {"to", "float", "type_as"}
_OPERATIONS = {*_CASTS, "getattr", "mul", "rsqrt", "add", "mean", "pow"}
_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_INPUT = ("placeholder", "x")


class Normalized:
    """`weight * x * rsqrt(mean(x ** 2) + eps)`, with any casts between. Gemma's has `1 + weight`."""

    def __init__(self, weight: str, eps: float, adds_one: bool) -> None:
        self._weight, self._eps, self._adds_one = weight, eps, adds_one
        self._trusts = collections.defaultdict[Any, Trust](Trust)  # By type, which decides what the casts do.

    def run(self, module: Any, forward: Callable[..., Any], x: Any) -> Any:
        """None if the module must run as it is written."""
        if torch.jit.is_tracing() or torch._C._is_any_autocast_enabled():
            return None
        weight = getattr(module, self._weight)
        is_usual = x.dtype == weight.dtype in _TYPES and x.device == weight.device and x.shape[-1:] == weight.shape
        if not (is_usual and x.ndim and x.numel() and x.is_contiguous()) or x.is_meta:
            return None
        trust = self._trusts[x.dtype]
        if trust.verdict is None:  # Apart from the call, since checkpointing needs it to save the same tensors twice.
            with torch.no_grad():
                row = torch.arange(1, len(weight) + 1, device=x.device).sin().to(x.dtype)[None]
                trust.run(row, lambda: self._fused(row, weight), lambda: forward(module, row))
        return self._fused(x, weight) if trust.verdict else None

    def _fused(self, x: Any, weight: Any) -> Any:
        if self._adds_one:  # In 16 bits, that sum would lose most of the weight.
            return torch.rms_norm(x.float(), weight.shape, 1 + weight.float(), self._eps).to(x.dtype)
        return torch.rms_norm(x, weight.shape, weight, self._eps)


def norm_in(graph: fx.Graph) -> Normalized | None:
    """The norm that is all of a graph."""
    *nodes, output = graph.nodes
    if len(nodes) > 2 * len(_OPERATIONS) or any(_name(each) not in _OPERATIONS for each in nodes if each.args):
        return None
    match _expression(output.args[0]):
        case ("mul", first, second):
            return _product(first, second) or _product(second, first)
    return None


def _product(factor: Any, scaled: Any) -> Normalized | None:
    match scaled:
        case ("mul", x, ("rsqrt", ("add", ("mean", ("pow", y, 2), -1, True), float(eps)))) if x == y == _INPUT:
            match factor:
                case ("get_attr", weight) | ("add", 1, ("get_attr", weight)):
                    return Normalized(weight, eps, adds_one=factor[0] == "add")
    return None


def _expression(node: Any) -> Any:
    """What a node computes, as nested tuples with no casts."""
    if not isinstance(node, fx.Node):
        return node
    if not node.args:
        return node.op, node.target
    if _name(node) in _CASTS:
        return _expression(node.args[0])
    return _name(node), *map(_expression, (*node.args, *node.kwargs.values()))


def _name(node: Any) -> Any:
    return getattr(node.target, "__name__", node.target)
