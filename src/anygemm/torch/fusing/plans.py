"""The fusions of one module, and the `forward` that has them in place of the nodes that they stand for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from anygemm.contract.descriptor import Activation
from anygemm.torch.fusing.graphs import activation_at, trace
from anygemm.torch.fusing.kinds import Activated, Fusion, Siblings
from anygemm.torch.fusing.norms import norm_in
from anygemm.torch.fusing.readers import common_readers
from anygemm.torch.linear import Linear
from anygemm.torch.products import MOST_WEIGHTS


class FusionPlan:
    """It serves while the module keeps its `forward`, its kinds of children and the attributes that were read."""

    def __init__(self, module: Any, forward: Callable[..., Any]) -> None:
        self._forward, self._children = forward, _children_of(module)
        self.siblings = list(_siblings_in(module, forward))
        self.activated, self._reads = list[Activated](), list[tuple[str, str, Any]]()
        traced = trace(module, forward)
        self.norm = norm_in(traced.graph) if traced and not self._children else None
        if traced:
            self._reads, self.activated = traced.reads, _fuse_nodes(module, traced.graph)
            if self.activated:
                self._rewritten = _as_function(traced.graph)

    @property
    def fusions(self) -> list[Fusion]:
        """Those that run unless a hook is in the way."""
        taken = {name for each in self.activated for name in each.names}
        return [*self.activated, *(each for each in self.siblings if taken.isdisjoint(each.names))]

    def serves(self, module: Any, forward: Callable[..., Any]) -> bool:
        """Whether nothing that it rests on has changed."""
        if forward is not self._forward or _children_of(module) != self._children:
            return False
        for child, name, value in self._reads:
            found = getattr(module._modules[child] if child else module, name, self)
            if found != value and getattr(found, "__func__", self) is not value:
                return False
        return True

    def run_rewritten(self, module: Any, x: Any) -> Any:
        """The module's result, or None if it must run as it is written."""
        if self.norm:
            return self.norm.run(module, self._forward, x)
        found: list[Any] = [each.weights_in(module) for each in self.activated]
        if not found or not all(found):
            return None
        return self._rewritten(module, x, lambda index, value: self.activated[index].run(module, found[index], value))


def _children_of(module: Any) -> list[tuple[str, type]]:
    return [(name, type(child)) for name, child in module._modules.items()]


def _siblings_in(module: Any, forward: Callable[..., Any]) -> Iterator[Siblings]:
    layers = {name: child for name, child in module._modules.items() if type(child) is Linear}
    for readers in common_readers(forward) if len(layers) > 1 else ():
        names = list({layers[name]: name for name in readers if name in layers}.values())
        for start in range(0, len(names) - 1, MOST_WEIGHTS):
            if len({layers[name].in_features for name in names}) == 1:
                yield Siblings(names[start : start + MOST_WEIGHTS])


def _fuse_nodes(module: Any, graph: fx.Graph) -> list[Activated]:
    """Replace each run of nodes that a fusion computes by a call of the graph's second argument."""
    fusions: list[Activated] = []
    with graph.inserting_after(next(iter(graph.nodes))):
        run = graph.placeholder("run")
    for node, name in [(each, name) for each in graph.nodes if (name := activation_at(each))]:
        for fusion, x, nodes in _matches(module, node, name):
            places = {each: place for place, each in enumerate(graph.nodes)}
            *inner, last = nodes = sorted(nodes, key=places.__getitem__)
            # Nothing else may see what they pass each other, or write to the input between them.
            is_closed = all(each.users.keys() <= set(nodes) for each in inner)
            if is_closed and places[last] - places[nodes[0]] == len(inner):
                with graph.inserting_after(last):
                    last.replace_all_uses_with(graph.call_function(_call, (run, len(fusions), x)))
                for each in reversed(nodes):
                    graph.erase_node(each)
                fusions.append(fusion)
                break
    return fusions


def _call(run: Callable[[int, Any], Any], index: int, x: Any) -> Any:
    return run(index, x)


def _matches(module: Any, node: Any, name: Activation) -> Iterator[tuple[Activated, Any, list[Any]]]:
    """The fusions around an activation, best first, each with its input and its nodes."""

    def is_layer(each: Any) -> bool:
        is_call = isinstance(each, fx.Node) and each.op == "call_module" and len(each.args) == 1
        return is_call and type(module._modules[each.target]) is Linear

    def fusion(*layers: Any, gate_half: int | None = None) -> Activated:
        return Activated([each.target for each in layers], name, applies, gate_half)

    (source,) = node.args
    applies = getattr(torch, node.target) if node.op == "call_method" else node.target
    for product in node.users:
        others = [each for each in product.args if each is not node]
        if product.target not in (operator.mul, torch.mul, "mul") or product.kwargs or len(others) != 1:
            continue
        nodes = [source, node, other := others[0], product]
        if is_layer(source) and is_layer(other) and source.args == other.args and source is not other:
            if module._modules[source.target].bias is not None:
                return  # A gate has no bias. The two layers are still siblings.
            yield fusion(other, source), source.args[0], nodes
        elif (halves := _halved(source, other)) and is_layer(layer := halves.args[0]):
            yield fusion(layer, gate_half=source.args[1]), layer.args[0], [layer, halves, *nodes]
    if is_layer(source):
        yield fusion(source), source.args[0], [source, node]


def _halved(first: Any, second: Any) -> Any:
    """The node `x.chunk(2, -1)`, if these are its two results."""
    if not all(isinstance(each, fx.Node) and each.target is operator.getitem for each in (first, second)):
        return None
    halves = first.args[0]
    is_chunk = halves.target in ("chunk", torch.chunk) and (*halves.args[1:], *halves.kwargs.values()) == (2, -1)
    return halves if is_chunk and halves is second.args[0] and {first.args[1], second.args[1]} == {0, 1} else None


def _as_function(graph: fx.Graph) -> Any:
    """A function of any module that has the graph's children."""
    named = {each.target: nn.Identity() for each in graph.nodes if each.op in ("call_module", "get_attr")}
    return type(fx.GraphModule(named, graph)).forward
