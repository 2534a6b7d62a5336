"""Rounding all the chosen weights of a model; with data, one block of layers at a time."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import nn

from anygemm.errors import InvalidProblem
from anygemm.torch import experts
from anygemm.torch.lockstep import in_lockstep, wrapped
from anygemm.torch.options import Rounding
from anygemm.torch.places import Place
from anygemm.torch.pretrained import is_pretrained
from anygemm.torch.swapping import Replacement

Group = tuple[Place, ...]
# Gives a place its values for a while, if the model does not hold them.
Fetch = Callable[[Place], contextlib.AbstractContextManager[Any]]

_BORROWED_TOKENS = 16  # Each expert also gets this many of all experts' average token, since some see few or none.
# A sample overstates how far inputs are correlated. Raising the diagonal takes a third off the loss on other text.
_SHRINKAGE = 0.3


def round_all(
    model: Any, groups: Sequence[Group], rounding: Rounding, batches: Sequence[Any] | None, fetch: Fetch | None = None
) -> list[Replacement]:
    """Quantize each group's weight. The model stays as it is."""
    pending, done = {group[0].name: group for group in groups}, []
    fetch = fetch or (lambda place: contextlib.nullcontext())
    columns, is_quick = (
        (*Progress.get_default_columns(), MofNCompleteColumn()),
        rounding.method == "absmax" and not batches,
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=is_quick) as progress:
        task = progress.add_task("Calibrating" if batches else "Quantizing", total=len(groups))

        def finish(name: str, hessian: Any) -> None:
            group = pending.pop(name)
            with fetch(group[0]):
                held = rounding.round(group[0], group[0].parameter, hessian)
            done.append(Replacement(group, held, rounding.activations))
            progress.advance(task)

        # A table's rows are looked up one by one, so a tied head's inputs say nothing of their errors.
        measured = [group for group in groups if group[0].kind != "embedding"]
        if batches and measured:
            _calibrate(model, measured, batches, finish, fetch)
            if unreached := [group[0].name for group in measured if group[0].name in pending]:
                warnings.warn(
                    f"the calibration never called the layers of {len(unreached)} weights, such as {unreached[0]!r}, "
                    "so those are rounded without it",
                    stacklevel=3,
                )
        for name in list(pending):
            finish(name, None)
    return done


def block_of(model: Any, place: Place) -> Any:
    """The outermost entry of a list of modules that the place lies in, if any."""
    parent = model
    for name in place.name.split(".")[:-1]:
        child = parent._modules[name]
        if isinstance(parent, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            return child
        parent = child
    return None


class _Hessians:
    """Sums `X.T @ X` over the inputs of the weights that are still `wanted`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.wanted, self.mask = set(names), None
        self._sums: dict[str, Any] = {}
        self._rows: dict[str, int] = {}
        self._last: tuple[Any, int, Any] = None, 0, None

    def see_layer(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a linear layer."""
        x, *_ = *args, *kwargs.values()
        if name in self.wanted and x.numel():
            version = 0 if x.is_inference() else x._version
            if x is not self._last[0] or version != self._last[1]:  # q, k and v share theirs.
                is_padded = self.mask is not None and self.mask.shape == x.shape[:-1]
                rows = (x[self.mask.to(x.device) != 0] if is_padded else x).reshape(-1, x.shape[-1]).float()  # type: ignore[attr-defined]
                self._last = x, version, _gram(rows)
            self._sums[name] = self._sums[name].add_(self._last[2]) if name in self._sums else self._last[2].clone()
        return forward(*args, **kwargs)

    def see_experts(self, module: Any, names: Mapping[str, str], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module of experts."""
        kind = experts.kind_of(module)
        assert kind is not None

        def multiply(attribute: str, rows: Any, offsets: Any) -> Any:
            if (name := names.get(attribute, "")) in self.wanted:
                if name not in self._sums:
                    self._sums[name] = rows.new_zeros((len(offsets), rows.shape[1], rows.shape[1]), dtype=torch.float32)
                for total, own in zip(self._sums[name], rows.float().tensor_split(offsets.tolist()), strict=False):
                    total.addmm_(own.T, own)
                self._rows[name] = self._rows.get(name, 0) + len(rows)
            return experts.multiply(module, kind.is_turned, attribute, rows, offsets)

        return kind.run(module, multiply, *args, **kwargs)

    def take(self) -> tuple[str, Any] | None:
        """A weight that has been reached, and its Hessian."""
        self._last = None, 0, None
        if not self._sums:
            return None
        name, total = self._sums.popitem()
        self.wanted.remove(name)
        if not total.diagonal(dim1=-2, dim2=-1).isfinite().all():
            raise InvalidProblem(f"the calibration gave NaN or infinity at {name!r}; check its batches and the dtype")
        if total.ndim == 3:
            total += total.sum(0) * (_BORROWED_TOKENS / max(self._rows[name], 1))
        total.diagonal(dim1=-2, dim2=-1).mul_(1 + _SHRINKAGE)
        return name, total


def _gram(rows: Any) -> Any:
    with torch.autocast(rows.device.type, enabled=False):
        return rows.T @ rows


def _calibrate(
    model: Any, groups: Sequence[Group], batches: Sequence[Any], finish: Callable[[str, Any], None], fetch: Fetch
) -> None:
    """Every layer sees the original model's inputs, so each block runs once for each batch."""
    hessians, members, stacks = _Hessians([group[0].name for group in groups]), {}, {}  # type: ignore[var-annotated]
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as fetched:
        for group in groups:
            for place in {each.module: each for each in group}.values():
                block = block_of(model, place)
                members.setdefault(place.module if block is None else block, []).append(place)
                if place.kind == "stack":
                    stacks.setdefault(place.module, {})[place.attribute] = group[0].name
                else:
                    stack.enter_context(wrapped(place.module, partial(hessians.see_layer, group[0].name)))
        for module, names in stacks.items():
            stack.enter_context(wrapped(module, partial(hessians.see_experts, module, names)))

        def with_values(block: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            if block not in present:
                present.add(block)
                for place in members[block]:
                    fetched.enter_context(fetch(place))
            return forward(*args, **kwargs)

        present: set[Any] = set()
        for block in members:
            stack.enter_context(wrapped(block, partial(with_values, block)))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        order = {module: number for number, module in enumerate(model.modules())}
        runs = [partial(_run, model, batch) for batch in batches]
        passes = dict(zip(stack.enter_context(in_lockstep(runs, list(members))), batches, strict=True))
        while hessians.wanted and (waiting := [each.block for each in passes if each.block is not None]):
            block = min(waiting, key=order.__getitem__)
            for each, batch in passes.items():
                if each.block is block:
                    hessians.mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
                    each.advance()
            while reached := hessians.take():
                finish(*reached)
            fetched.close()
            present.clear()


def _run(model: Any, batch: Any) -> None:
    first = next(model.parameters())
    args, kwargs = ((), dict(batch)) if isinstance(batch, Mapping) else ((batch,), {})
    if is_pretrained(model) and "use_cache" in inspect.signature(model.forward).parameters:
        kwargs.setdefault("use_cache", False)

    def moved(value: Any) -> Any:
        return value.to(first.device) if isinstance(value, torch.Tensor) else value

    model(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
