"""A layer of transformers' experts in two calls, on a GPU: see `tensors/routed.py`."""

from __future__ import annotations

from typing import Any

import torch

from anygemm.contract.descriptor import Activation
from anygemm.torch import operators
from anygemm.torch.fusing.graphs import activation_of
from anygemm.torch.fusing.kinds import as_gated
from anygemm.torch.fusing.trust import Trust, is_inference
from anygemm.torch.holder import Holder, autocast, is_bare
from anygemm.torch.products import LayerForm


class _FirstProduct:
    """Whether what a module does between its two products can be the first one's epilogue."""

    def __init__(self, module: Any) -> None:
        self.functions, self.trust = _functions_of(module), Trust()
        is_usual = not module.has_gate or getattr(self.functions[1], "__name__", None) == "_default_apply_gate"
        self.activation: Activation | None = activation_of(self.functions[0]) if is_usual else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy finds out for itself.


def whole_layer(module: Any, x: Any, chosen: Any, shares: Any) -> Any:
    """Each token's weighted sum over its chosen experts, or None if these need PyTorch's operations."""
    first, last = _weight(module, "gate_up_proj" if module.has_gate else "up_proj"), _weight(module, "down_proj")
    if not (first and last and is_inference(x) and x.is_cuda and first[1][1].is_cuda and _are_usual(x, chosen, shares)):
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    (form, weights), tokens = first, autocast(x).contiguous()

    def apart() -> tuple[Any, ...]:
        rows, *places = operators.to_experts(form, tokens, chosen, *weights)
        return module._apply_gate(rows) if module.has_gate else module.act_fn(rows), *places

    fused, epilogue = None, _first_product(module)
    if epilogue and (name := epilogue.activation):
        plain = LayerForm(form.layouts, form.activations, name), weights
        fused = as_gated(form.layouts[0], form.activations, name, weights, 0) if module.has_gate else plain
    if epilogue and fused:
        together = fused
        sorted_rows = epilogue.trust.run(
            tokens, lambda: operators.to_experts(together[0], tokens, chosen, *together[1]), apart
        )
    else:
        sorted_rows = apart()
    return operators.from_experts(last[0], *sorted_rows, shares, *last[1]).to(x.dtype)


def _weight(module: Any, name: str) -> tuple[LayerForm, list[Any]] | None:
    stack = module._modules.get(name)
    if not isinstance(stack, Holder) or (arrays := stack._bare_arrays()) is None:
        return None
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return LayerForm((stack._layout,), stack._activations), [bias, *arrays]


def _are_usual(x: Any, chosen: Any, shares: Any) -> bool:
    are_typed = chosen.dtype in (torch.int64, torch.int32) and x.is_floating_point() and shares.is_floating_point()
    are_shaped = x.ndim == chosen.ndim == 2 and chosen.shape == shares.shape and x.shape[0] == chosen.shape[0]
    return bool(are_typed and are_shaped and chosen.numel())


def _functions_of(module: Any) -> tuple[Any, Any]:
    gate = module.__dict__["_apply_gate"] if "_apply_gate" in module.__dict__ else type(module)._apply_gate
    return getattr(module, "act_fn", None), gate


def _first_product(module: Any) -> _FirstProduct | None:
    stack, (activation, gate) = module._modules["down_proj"], _functions_of(module)
    known: _FirstProduct | None = getattr(stack, "_first_product", None)
    if known is None or known.functions[0] is not activation or known.functions[1] is not gate:
        if torch.compiler.is_compiling():
            return None
        known = stack._first_product = _FirstProduct(module)
    return None if isinstance(activation, torch.nn.Module) and not is_bare(activation) else known
