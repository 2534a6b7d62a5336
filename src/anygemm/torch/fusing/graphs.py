"""What a short `forward` computes, as a graph. It runs on a stand-in for its module, so nothing is changed."""

from __future__ import annotations

import dis
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from anygemm.contract.descriptor import Activation

_ACTIVATIONS: dict[Any, Activation] = {
    **dict.fromkeys((functional.relu, torch.relu, "relu"), "relu"),
    functional.gelu: "gelu",
    functional.silu: "silu",
}
# Through anything else, a function could read or change what no graph shows.
_PURE = (torch, nn, functional, math)
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor")


class Trace(NamedTuple):
    """A graph of one input, which holds while each attribute that it read keeps its value."""

    graph: fx.Graph
    reads: list[tuple[str, str, Any]]  # The child, or "" for the module itself; the attribute; its value or function.


class _Value(fx.Proxy):
    """A plain proxy would record `x += y` as `x + y`."""


for _name in _IN_PLACE:
    setattr(
        _Value,
        f"__{_name}__",
        lambda self, other, name=_name: self.tracer.create_proxy(
            "call_function", getattr(operator, name), (self, other), {}
        ),
    )


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)


def trace(module: Any, forward: Callable[..., Any]) -> Trace | None:
    """None if the function needs more than one tensor, branches on it, or could have effects of its own."""
    tracer, reads = _Tracer(fx.Graph()), list[tuple[str, str, Any]]()

    def child(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = tracer.create_proxy("call_module", name, args, kwargs)
            if found := _activation_in(module._modules[name]):
                value.node.meta["activation"] = found[0]
                reads.extend((name, *read[1:]) for read in found[1])
            return value

        return call

    class ModuleStandIn:
        __slots__ = ()

        def __getattr__(self, name: str) -> Any:
            if isinstance(value := getattr(module, name), nn.Module):
                return child(name)
            if isinstance(value, torch.Tensor):
                return tracer.create_proxy("get_attr", name, (), {})
            if inspect.ismethod(value) and value.__self__ is module and _is_self_contained(value.__func__):
                reads.append(("", name, value.__func__))
                return functools.partial(value.__func__, self)
            is_torchs = inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("torch")
            if not (isinstance(value, bool | int | float | str | None) or (is_torchs and not inspect.ismethod(value))):
                raise TypeError(name)
            reads.append(("", name, value))
            return value

        def __iter__(self) -> Iterator[Any]:
            if type(module).__iter__ is not nn.Sequential.__iter__:
                raise TypeError
            return map(child, module._modules)

    try:
        if not _is_self_contained(forward):
            return None
        result = forward(ModuleStandIn(), tracer.create_proxy("placeholder", "x", (), {}))
        tracer.graph.output(tracer.create_arg(result))
    except Exception:  # Whatever the reason, the module then runs as it is written.
        return None
    return Trace(tracer.graph, reads) if isinstance(result, fx.Proxy) else None


def _is_self_contained(function: Any) -> bool:
    code = function.__code__
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    has_inner_code = any(map(inspect.iscode, code.co_consts))
    return not (code.co_freevars or has_inner_code) and all(function.__globals__.get(each) in _PURE for each in names)


def activation_at(node: Any) -> Activation | None:
    """The activation that a node applies to its one argument, if an epilogue has it."""
    if not isinstance(node, fx.Node) or len(node.args) != 1 or not node.op.startswith("call_"):
        return None
    if node.kwargs.keys() - {"inplace", "approximate"} or node.kwargs.get("approximate", "none") != "none":
        return None
    return node.meta.get("activation") if node.op == "call_module" else _ACTIVATIONS.get(node.target)


def activation_of(function: Any) -> Activation | None:
    """The same for a function or a module."""
    if not isinstance(function, nn.Module):
        return _ACTIVATIONS.get(function)
    found = _activation_in(function)
    return found and found[0]


def _activation_in(module: Any) -> tuple[Activation, list[tuple[str, str, Any]]] | None:
    traced = None if module._modules or module._buffers else trace(module, type(module).forward)
    nodes = list(traced.graph.nodes) if traced else []
    if traced and len(nodes) == 3 and nodes[2].args == (nodes[1],) and (name := activation_at(nodes[1])):
        return name, traced.reads
    return None
