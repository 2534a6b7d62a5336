"""Putting quantized modules into a model, and taking them out."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from anygemm.errors import InvalidProblem, Unsupported
from anygemm.torch import experts, fusing
from anygemm.torch.embedding import Embedding, plain_class, quantize_embedding
from anygemm.torch.holder import Holder
from anygemm.torch.linear import Linear
from anygemm.torch.offloading import attach_hook, detach_hook
from anygemm.torch.places import Place
from anygemm.torch.weights import Weight

_MODULE_STATE = frozenset(vars(nn.Module()))


class Replacement(NamedTuple):
    """A quantized weight, and the places that share it."""

    places: Sequence[Place]
    held: Weight
    activations: str | None


def check_model(model: Any) -> None:
    """Refuse what has no layers that could be replaced in place."""
    if not isinstance(model, nn.Module):
        raise InvalidProblem(f"model is a {type(model).__name__}; use a torch.nn.Module")
    if isinstance(model, nn.Linear):
        raise InvalidProblem("model is one layer, which cannot replace itself; wrap it in nn.Sequential")


def install(model: Any, replacements: Iterable[Replacement]) -> None:
    """Put each weight in its places, on the devices of the parameters that are there."""
    layers = {}
    for places, held, activations in replacements:
        holders, copies = [], {}
        for place in {(each.module, each.attribute): each for each in places}.values():
            module, old, hook = place.module, place.parameter, detach_hook(place.module)
            if old.device not in copies:  # An offloaded parameter is on the meta device.
                copies[old.device] = held if old.is_meta else held.map(lambda each, old=old: each.to(old.device))  # type: ignore[misc]
            own = copies[old.device]
            if place.kind == "embedding":
                quantize_embedding(holder := module, own)
            elif place.kind == "linear":
                holder = layers[module] = _linear_for(place, own, activations)
            else:
                del module._parameters[place.attribute]
                holder = experts.Stack(own, old.dtype, activations).train(module.training)
                module.add_module(place.attribute, holder)
                experts.route_through_stacks(module)
                attach_hook(module, hook)
            attach_hook(holder, copy.copy(hook))
            holders.append(holder)
        if len(holders) > 1:
            for holder in holders:
                holder._twins = tuple(holders)
    _swap(model, layers)
    fusing.fuse(model, set(layers.values()))


def uninstall(model: Any) -> Any:
    """Give every quantized module a plain parameter again. Returns the model, or its replacement if it is a layer."""
    holders = [module for module in model.modules() if isinstance(module, Holder)]
    if any(holder._offloaded is not None for holder in holders):
        raise Unsupported("an offloaded model cannot be dequantized; load it on one device first")
    owners = {child: (parent, name) for parent in model.modules() for name, child in parent._modules.items()}
    layers, made = {}, dict[Any, Any]()
    for holder in holders:
        kind = experts.kind_of(owners[holder][0]) if isinstance(holder, experts.Stack) else None
        is_turned = kind.is_turned if kind else getattr(holder, "_replaces", nn.Linear) is not nn.Linear
        if (key := (holder._twins or holder, is_turned)) not in made:
            values = holder._values()
            made[key] = nn.Parameter(values.mT.contiguous() if is_turned else values)
        if isinstance(holder, experts.Stack):
            parent, name = owners[holder]
            hook = detach_hook(parent)
            del parent._modules[name]
            parent.register_parameter(name, made[key])
            experts.route_as_before(parent)
            attach_hook(parent, hook)
        else:
            hook = detach_hook(holder)
            layers[holder] = _plain_module(holder, made[key])
            attach_hook(layers[holder], hook)
    _swap(model, layers)
    fusing.unfuse(model)
    return layers.get(model, model)


def _linear_for(place: Place, held: Weight, activations: str | None) -> Linear:
    old, new = place.module, Linear(held, activations=activations)
    new.bias, new._like = old.bias, new._like.to(place.parameter.dtype)
    if place.is_turned:
        new._replaces = type(old)
    elif type(old) is not nn.Linear:
        new._is_from_subclass = True
    for name, value in vars(old).items():
        if name[0] != "_" and not hasattr(new, name):
            setattr(new, name, value)
    new._foresee()
    return new


def _plain_module(holder: Any, weight: Any) -> Any:
    plain: Any = object.__new__(plain_class(holder) if isinstance(holder, Embedding) else holder._replaces)
    nn.Module.__init__(plain)
    for name in vars(holder).keys() - _MODULE_STATE - {*Holder.FIELDS}:
        setattr(plain, name, getattr(holder, name))
    plain.weight = weight
    plain._parameters.update(holder._parameters)
    plain._modules.update(holder._modules)
    for name, buffer in holder._buffers.items():
        if name not in Holder.FIELDS:
            plain.register_buffer(name, buffer, persistent=name not in holder._non_persistent_buffers_set)
    return plain


def _swap(model: Any, replacements: Mapping[Any, Any]) -> None:
    """Put each new layer wherever the old one was, with its mode and its hooks."""
    for old, new in replacements.items():
        new.train(old.training)
        for name in _MODULE_STATE:
            if "hook" in name and ("forward" in name or "backward" in name):
                setattr(new, name, getattr(old, name))
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = replacements.get(child, child)
