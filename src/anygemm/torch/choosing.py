"""Which of a model's weights are quantized, and why the others are not."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.checkpoints.patterns import skipped
from anygemm.errors import InvalidProblem
from anygemm.torch.places import Place, find_places, find_ties
from anygemm.torch.pretrained import is_pretrained

_LARGE = 0.02  # Of the model's parameters, for all the weights whose names differ only in their numbers.
_ROUTERS = ("gate", "wg", "shared_expert_gate", "gating", "coefficient")
_HEADS = ("classifier", "score", "qa_outputs", "seq_relationship", "classification_head")
_SMALL_TABLES = re.compile(r"(^|[._])(pos|wpe|relative|rel_|token_type)")
_ON_PURPOSE = "is skipped, or an adapter"


class Choice(NamedTuple):
    """The weights to quantize, each with all its places, and a warning of the large ones that stay."""

    groups: list[tuple[Place, ...]]
    warning: str | None

    def warn(self) -> None:
        """Give the warning, if there is one."""
        if self.warning:
            warnings.warn(self.warning, stacklevel=3)


def choose(model: Any, skip: Sequence[str], with_embeddings: bool, *, is_loaded: bool = True) -> Choice:
    """A weight is quantized only if every module that shares it allows that."""
    (places, reasons), ties = find_places(model), find_ties(model, is_loaded=is_loaded)
    left = skipped([name.removesuffix(".weight") for name in places], skip) if places else set()
    for name, place in places.items():
        if reason := _ON_PURPOSE if name.removesuffix(".weight") in left else _role(model, place, with_embeddings):
            reasons[name] = reason
    groups, sizes = [], Counter[tuple[str, str]]()
    parameters = {names: model.get_parameter(names[0]) for names in dict.fromkeys(ties.values())}
    for names, parameter in parameters.items():
        staying = [name for name in names if name in reasons or name not in places]
        if not staying:
            groups.append(tuple(sorted((places[name] for name in names), key=lambda each: each.kind != "embedding")))
        elif parameter.ndim > 1 and not names[0].endswith("bias"):
            reason = reasons.get(staying[0], "is not the weight of a linear layer, of experts or of embeddings")
            reason += ", and is tied to " + repr(tied[0]) if (tied := [n for n in names if n not in staying]) else ""
            if not reason.startswith(_ON_PURPOSE):
                sizes[re.sub(r"(?<![^.])\d+(?![^.])", "*", staying[0]), reason] += parameter.numel()
    if not groups:
        raise InvalidProblem("model has no nn.Linear left to quantize; any are skipped, tied or already quantized")
    total = sum(parameter.numel() for parameter in parameters.values())
    large = [
        f"{name!r} ({size / total:.0%}) {why}" for (name, why), size in sizes.most_common() if size >= _LARGE * total
    ]
    return Choice(groups, "these weights stay at full size: " + "; ".join(large) if large else None)


def _role(model: Any, place: Place, with_embeddings: bool) -> str | None:
    """What a layer does that calls for its full precision, or for training."""
    path = place.name.split(".")[:-1]
    around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    for parent, child in zip(around, path, strict=True):
        if hasattr(parent, "adapter_layer_names") and child not in ("base_layer", "original_module"):
            return _ON_PURPOSE
        if child in ("modules_to_save", "original_module", "prompt_encoder"):
            return _ON_PURPOSE
    if place.kind == "embedding":
        if any(map(is_pretrained, around)) and _SMALL_TABLES.search(path[-1]):
            return "holds positions"
        return None if with_embeddings else "holds embeddings, which embeddings='int8' would quantize"
    if place.kind == "stack":
        return None
    for parent, child in zip(around, path, strict=True):
        has_experts = any("expert" in name or "router" in name for name in parent._modules)
        if has_experts and (child in _ROUTERS or "router" in child):
            return "belongs to a router"
    outermost = next((depth for depth, module in enumerate(around) if is_pretrained(module)), None)
    if outermost is not None and not any(map(is_pretrained, around[outermost + 1 :])):
        owner, inside = around[outermost], path[outermost:]
        is_outside = owner.base_model is not owner and inside[0] != owner.base_model_prefix
        if set(inside) & set(_HEADS) or (is_outside and not owner.can_generate() and not owner.get_output_embeddings()):
            return "belongs to a task head"
    return None
