"""Matching a checkpoint's tensors with a model's: first the names, so that nothing is dropped, then each weight."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.loading import TELLTALES
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.tensors import Tensor, dequantize
from anygemm.torch.places import find_places, find_ties
from anygemm.torch.swapping import Replacement
from anygemm.torch.traced import Traced
from anygemm.torch.weights import from_numpy, hold

# Calibration for activations and the attention cache, whose scales our layers work out at each call; and tables that
# older models stored and newer ones compute.
_HARMLESS = re.compile(
    r"[._](input_scale|input_zero_point|input_global_scale|activation_scale|[qkv]_scale|kv_scale|[kv]_zero_point)$"
    r"|\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|causal_mask)$"
)
_LARGE = 1 << 16  # Elements of a weight whose dequantizing is worth a warning.


def read_tensor(entry: Entry, like: Any = None) -> Any:
    """What an entry holds, as a tensor that transformers' converters take."""
    value = entry.read()
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Tensor) and value.ndim > 1:
        return Traced.of(value, torch.empty(0, dtype=torch.float32, device="cpu") if like is None else like, entry)
    tensor = from_numpy(dequantize(value) if isinstance(value, Tensor) else value)
    return tensor if like is None else tensor.to(like.device, like.dtype)


class Receiver:
    """Gathers what a checkpoint has for one model. The model stays as it is until `finish`."""

    def __init__(self, model: Any, entries: Mapping[str, Entry], activations: str | None, *, is_loaded: bool) -> None:
        self._model, self._entries, self._activations = model, entries, activations
        self.targets = model.state_dict(keep_vars=True)
        self.places, self.ties = find_places(model)[0], find_ties(model, is_loaded=is_loaded)
        self.sources: dict[str, list[str]] = {}  # The entries that each of the model's tensors is made of.
        self._divisors: dict[Any, Any] = {}
        self._widened: list[str] = []

    def match(self, rename: Callable[[str], list[str]]) -> list[str]:
        """Find each entry's targets. Returns the entries that have none, and that it is safe to do without."""
        spare, strays = [], []
        for name, entry in self._entries.items():
            if name.endswith(TELLTALES):
                entry.read()  # It raises, unless a model has such a name for a tensor of its own.
            targets = rename(name)
            if targets[0] in self.targets:
                is_bare = entry.format is not None and entry.format.bits <= 8 and not entry.is_quantized
                if is_bare and targets[0] in self.ties and self.targets[targets[0]].is_floating_point():
                    raise InvalidProblem(
                        f"{entry.path}: {name!r} is {entry.format}, but the checkpoint has no scale for it"
                    )
                for target in targets:
                    self.sources.setdefault(target, []).append(name)
                continue
            spare.append(name)
            if not self._is_accounted_for(targets[0], entry):
                strays.append(name)
        if strays:
            path = self._entries[strays[0]].path
            warnings.warn(
                f"{path}: the model has no place for {len(strays)} tensors, such as {strays[0]!r}", stacklevel=2
            )
        return spare

    def check_complete(self, where: Any, needed: Collection[str]) -> None:
        """Refuse a checkpoint that lacks one of these tensors. Of tied ones, it stores any one."""
        optional = getattr(self._model, "_keys_to_ignore_on_load_missing", None) or ()
        missing = [
            name
            for name in needed
            if self.sources.keys().isdisjoint(self.ties.get(name, [name]))
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing:
            raise InvalidProblem(f"{where} has no tensor {missing[0]!r}, one of {len(missing)} that the model needs")

    def receive(self, name: str, value: Any) -> Any:
        """A `Replacement` for a quantized weight that stays so, and otherwise the plain tensor."""
        shape, place = tuple(self.targets[name].shape), self.places.get(name)
        entry = self._entries[self.sources[name][0]] if name in self.sources else value.entry
        is_traced = isinstance(value, Traced)
        if is_traced and value.axis == -1 and entry.is_outputs_first:
            if place is None and value.ndim > 2:
                raise Unsupported(
                    f"{entry.path}: {name!r} is quantized, but the order of its axes in the model is unknown; "
                    "use ag.checkpoints.load, with ag.grouped_matmul"
                )
            value = value.mT if place is not None and place.is_turned else value
        if tuple(value.shape) != shape:
            raise InvalidProblem(f"{entry.path}: {name!r} has shape {tuple(value.shape)}, but the model's is {shape}")
        if is_traced and place is not None and all(each in self.places for each in self.ties[name]):
            tensor = value.gathered()
            if tensor is not None:
                held = hold(tensor.mT if place.is_turned else tensor, len(shape))
                stored = entry.activations() if entry.activations else None
                return Replacement([place], held, self._activations or stored)
        if entry.is_quantized and value.numel() >= _LARGE:
            self._widened.append(name)
        return value.widened() if is_traced else value

    def finish(self) -> None:
        """Give the model what has no parameter of its own there."""
        for module, scales in self._divisors.items():
            like = next(each for each in self._model.parameters() if each.is_floating_point())
            module.register_buffer("scales", scales.to("cpu" if like.is_meta else like.device, like.dtype))
            module.register_forward_hook(divide_by_scales)
        if self._widened:
            warnings.warn(
                f"{len(self._widened)} quantized weights, such as {self._widened[0]!r}, are held at full size: no "
                "quantized layer can take their place, or they are joined from parts whose schemes differ",
                stacklevel=2,
            )

    def _is_accounted_for(self, name: str, entry: Entry) -> bool:
        """Raises for a tensor inside one of the model's layers or blocks, since the result would differ without it."""
        ignored = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        if _HARMLESS.search(name) or any(re.search(pattern, name) for pattern in ignored):
            return True
        owner, rest = self._nearest_module(name)
        if rest == ["scales"] and owner is not self._model and not [*owner.parameters()] and not entry.is_quantized:
            self._divisors[owner] = read_tensor(entry)
            return True
        if rest == ["bias"] and not entry.is_quantized and not np.asarray(entry.read()).any():
            return True  # AutoGPTQ stores one for every layer.
        is_in_block = any(part.isdigit() for part in name.split(".")[: -len(rest)]) or isinstance(owner, nn.ModuleList)
        if owner is not self._model and (is_in_block or not owner._modules):
            raise InvalidProblem(
                f"{entry.path}: {entry.keys[0]!r} belongs to a {type(owner).__name__} of the model, which has no place "
                "for it, and would give other results without it; check that the config matches the checkpoint"
            )
        return False

    def _nearest_module(self, name: str) -> tuple[Any, list[str]]:
        prefix, found = getattr(self._model, "base_model_prefix", ""), []
        for spelling in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
            module, rest = self._model, spelling.split(".")
            while len(rest) > 1 and module._modules.get(rest[0]) is not None:
                module = module._modules[rest.pop(0)]
            found.append((module, rest))
        return min(found, key=lambda each: (each[0] is self._model, len(each[1])))


def divide_by_scales(module: Any, inputs: Any, output: Any) -> Any:
    """AWQ has multiplied the next layer's weight by them. Pickles name this function."""
    return output / module.scales.to(output.device, output.dtype)
