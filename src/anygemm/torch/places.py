"""The parameters of a model that a quantized weight can stand in for."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from anygemm.torch.experts import kind_of
from anygemm.torch.holder import Holder
from anygemm.torch.offloading import offloading_hook
from anygemm.torch.trainable import TrainableLinear

_aten = torch.ops.aten
_PRODUCT_STEPS = {_aten.t, _aten.transpose, _aten.permute, _aten.view, _aten._unsafe_view, _aten.expand, _aten.detach}
_PRODUCT_STEPS |= {_aten.mm, _aten.addmm, _aten.bmm, _aten.add, _aten.add_, _aten.linear, _aten.matmul, _aten.unsqueeze}
_ORDINARY_METHODS = ("__init__", "forward", "reset_parameters", "extra_repr", "__repr__", "__annotate_func__")


class Place(NamedTuple):
    """A parameter, and the kind of module that multiplies by it or looks it up."""

    name: str
    module: Any
    attribute: str
    kind: Literal["linear", "stack", "embedding"]
    is_turned: bool = False  # It is `[..., K, N]`.

    @property
    def parameter(self) -> Any:
        """What is there now."""
        return self.module._parameters[self.attribute]


def find_places(model: Any) -> tuple[dict[str, Place], dict[str, str]]:
    """The places by their parameters' names; and for other layers' weights, why they are none."""
    places, reasons = dict[str, Place](), dict[str, str]()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, found = f"{path}." if path else "", []
        if isinstance(module, Holder):
            continue
        if experts := kind_of(module):
            found = [Place(prefix + each, module, each, "stack", experts.is_turned) for each in experts.weights]
        elif isinstance(module, nn.Linear) or is_transposed(module):
            found = [Place(f"{prefix}weight", module, "weight", "linear", is_transposed(module))]
        elif isinstance(module, nn.Embedding):
            found = [Place(f"{prefix}weight", module, "weight", "embedding")]
        for place in found:
            if reason := _obstacle(place):
                reasons |= dict.fromkeys((place.name, f"{place.name}_orig"), reason)
            else:
                places[place.name] = place
    return places, reasons


def find_ties(model: Any, *, is_loaded: bool = True) -> dict[str, tuple[str, ...]]:
    """For each parameter's name, all its names. transformers ties a model only after loading it."""
    owners = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    if not is_loaded:
        for target, source in getattr(model, "all_tied_weights_keys", {}).items():
            if target in owners and source in owners:
                owners = {name: owners[source] if each == owners[target] else each for name, each in owners.items()}
    groups: dict[int, list[str]] = {}
    for name, owner in owners.items():
        groups.setdefault(owner, []).append(name)
    return {name: tuple(groups[owner]) for name, owner in owners.items()}


def is_transposed(module: Any) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `[inputs, outputs]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _obstacle(place: Place) -> str | None:
    module, kind = place.module, type(place.module)
    if module._parameters.get(place.attribute) is None:
        return "is pruned or computed by its layer"
    if offloading_hook(vars(module).get("_hf_hook")):
        return "is offloaded; quantize while loading, with ag.torch.Config"
    forward = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    if (
        forward is not None
        and getattr(forward, "__func__", None) is not kind.forward
        and "_plain_config" not in vars(module)
    ):
        return "belongs to a layer whose forward has been replaced"
    if place.kind == "stack":
        return None if place.parameter.ndim == 3 else "is not a stack of matrices"
    if place.kind == "embedding":
        return None if module.max_norm is None else "belongs to embeddings with a max_norm"
    if kind is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "is read by nn.MultiheadAttention, which never calls its layer"
    if kind not in (nn.Linear, TrainableLinear) and not place.is_turned and not _only_multiplies(module):
        return f"belongs to a {kind.__name__}, which does more than multiply"
    return None


class _Steps(TorchDispatchMode):
    """Notes the operators that run."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(operator.overloadpacket)
        return operator(*args, **(kwargs or {}))


def _only_multiplies(layer: Any) -> bool:
    """Run a small copy of a subclass's layer, which must give the product, and use no other operator."""
    classes = type(layer).__mro__[: type(layer).__mro__.index(nn.Linear)]
    members = (name for each in classes for name, member in vars(each).items() if hasattr(member, "__get__"))
    if any(name not in (*_ORDINARY_METHODS, "__dict__", "__weakref__") for name in members):
        return False
    if layer._modules or layer._buffers or layer._parameters.keys() - {"weight", "bias"}:
        return False
    if len(inspect.signature(type(layer).forward).parameters) != 2:
        return False
    numbers = torch.arange(64, dtype=torch.float64, device="cpu").sin()
    x, weight, bias = (
        numbers[:30].view(2, 3, 5),
        numbers[30:50].view(4, 5),
        None if layer.bias is None else numbers[60:],
    )
    small, expected = copy.copy(layer), nn.functional.linear(x, weight, bias)
    vars(small).update(_parameters={"weight": weight, "bias": bias}, in_features=5, out_features=4)
    for small.training in (False, True):
        try:
            with _Steps() as steps, torch.random.fork_rng(devices=[]):
                result = type(layer).forward(small, x)
            if not (steps.seen <= _PRODUCT_STEPS and result.shape == expected.shape and result.allclose(expected)):
                return False
        except Exception:  # It is the subclass's own code, which may depend on its true sizes.
            return False
    return True
