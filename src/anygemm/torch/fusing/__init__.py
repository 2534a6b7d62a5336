"""Fewer launches in an unchanged model: a module whose layers can run together becomes a subclass that runs them so.

It keeps its children, and its own `forward` serves whenever a hook, an adapter or a gradient could tell. The norms
beside them become one operation each in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from anygemm.torch.fusing.kinds import Shared
from anygemm.torch.fusing.plans import FusionPlan
from anygemm.torch.holder import Holder
from anygemm.torch.linear import CALLER


class Fused:
    """The first base of such a subclass."""

    _plain_class: Any
    _fusion_plan: FusionPlan | None = None

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward = self._plain_class.forward
        is_norm = not self._modules  # It has gradients, but a compiler does better with its parts.
        is_left = torch.compiler.is_compiling() if is_norm else torch.is_grad_enabled()
        plan = None if is_left else self._fusion_plan_for(forward)
        if plan is None:
            return forward(self, *args, **kwargs)
        is_one_tensor = len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor
        if is_one_tensor and (result := plan.run_rewritten(self, args[0])) is not None:
            return result
        siblings, outer = {}, CALLER.siblings
        for each in plan.siblings:
            shared = Shared(each, self)
            for name in each.names:
                siblings[self._modules[name]] = shared
        CALLER.siblings = siblings
        try:
            return forward(self, *args, **kwargs)
        finally:
            CALLER.siblings = outer

    def _fusion_plan_for(self: Any, forward: Callable[..., Any]) -> FusionPlan | None:
        plan: FusionPlan | None = self._fusion_plan
        if plan is None or not plan.serves(self, forward):
            if torch.compiler.is_compiling():
                return None
            plan = self._fusion_plan = FusionPlan(self, forward)
        return plan

    def _foresee_fusions(self: Any) -> None:
        for each in self._fusion_plan_for(self._plain_class.forward).fusions:
            each.foresee(self)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        self._foresee_fusions()
        return self

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_fusion_plan"}
        return new_module, (self._plain_class,), state


def fuse(model: Any, layers: Any) -> None:
    """Change the class of each parent of these layers that has anything to fuse, and of the norms around them."""
    for module in filter(_may_subclass, _candidates(model, layers)):
        if not isinstance(module, Fused):
            plan = FusionPlan(module, type(module).forward)
            if not (plan.fusions or plan.norm):
                continue
            module.__class__, module._fusion_plan = _fused_class(module.__class__), plan
        module._foresee_fusions()


def _candidates(model: Any, layers: Any) -> Iterator[Any]:
    """A block that holds none of the layers keeps its norms, so what is skipped keeps its bits."""
    for module in model.modules():
        if any(child in layers for child in module.children()):
            yield module
        leaves = [each for each in module.children() if len(each._parameters) == 1 and not each._modules]
        if leaves and any(each in layers for each in module.modules()):
            yield from (each for each in leaves if not isinstance(each, Holder))


def unfuse(model: Any) -> None:
    """Give each module its own class again."""
    for module in model.modules():
        if isinstance(module, Fused) and type(module).__bases__[0] is Fused:
            vars(module).pop("_fusion_plan", None)
            module.__class__ = module._plain_class


def new_module(plain: type) -> Any:
    """An empty module. Pickles name this function."""
    return object.__new__(_fused_class(plain))


def _may_subclass(module: Any) -> bool:
    """Libraries look up a whole model's class in their tables, and a class may have its own way to be pickled."""
    kind = type(module)
    pickles_itself = kind.__reduce_ex__ is not nn.Module.__reduce_ex__ or kind.__reduce__ is not nn.Module.__reduce__
    return isinstance(module, Fused) or not (pickles_itself or hasattr(module, "save_pretrained"))


@functools.cache
def _fused_class(plain: Any) -> type:
    @functools.wraps(plain.forward)
    def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
        return self._fused_forward(*args, **kwargs)

    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    return type(plain.__name__, (Fused, plain), {**names, "_plain_class": plain, "forward": forward})
