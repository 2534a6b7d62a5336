"""What every quantized module shares: the buffers of one frozen weight, their state, and their moves."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from anygemm.errors import Error, InvalidProblem, Unsupported
from anygemm.files.state import ARRAYS, ENTRIES, from_state
from anygemm.torch import operators
from anygemm.torch.lazy import LazyWeight
from anygemm.torch.offloading import OffloadedArrays, offload_with
from anygemm.torch.rewriting import round_again
from anygemm.torch.weights import Weight, hold, read_layout, to_state

BUFFERS = tuple(f"weight_{part}" for part in ARRAYS)
_ALL_BUFFERS = (*BUFFERS, "weight_order")
FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))  # What a layer takes and gives.


class Holder(nn.Module):
    """A module whose weight is quantized."""

    FIELDS = (*_ALL_BUFFERS, "_like", "_layout", "_activations", "_twins", "_offloaded", "_replaces")

    _like: Any
    _activations: str | None = None
    _twins: tuple[Holder, ...] = ()  # All the modules that share its weight, such as embeddings and a tied head.
    _offloaded: OffloadedArrays | None = None

    @property
    def activations(self) -> str | None:
        """The format or recipe to which inputs are quantized, if any."""
        return self._activations

    @property
    def weight(self) -> Any:
        """The weight's values, for code that reads them instead of calling the module. A write rounds them again."""
        if torch.compiler.is_compiling():
            return self._values()
        return LazyWeight(read_layout(self._layout)[0].shape, self._like, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "_holder", None) is not self:  # peft gives a merged layer its own weight back.
            raise Unsupported(
                "a quantized weight cannot be replaced; use weight.copy_(), or ag.torch.dequantize_ first"
            )
        if name == "_hf_hook":
            self._offloaded = offload_with(value, self, _ALL_BUFFERS)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook":
            self._keep(self._held())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _ALL_BUFFERS:
            if self._buffers.get(name) is None:  # Format version 1 has fewer parts.
                self.register_buffer(name, None)

    def _start(self, held: Weight, dtype: Any, activations: str | None = None) -> None:
        self._activations = activations
        self._keep(held)
        # It holds nothing, but follows the model's casts and moves.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=held.arrays[0].device), persistent=False)

    def _held(self) -> Weight:
        buffers: Any = self._buffers
        if self._offloaded is not None and buffers["weight_codes"].is_meta:
            buffers = {name: None if buffers[name] is None else self._offloaded[name] for name in _ALL_BUFFERS}
        return Weight(self._layout, [buffers[name] for name in BUFFERS], buffers["weight_order"])

    def _arrays_beside(self, x: Any) -> tuple[list[Any], Any]:
        """The arrays and the order. accelerate's `cpu_offload` leaves a module with no parameter on the host."""
        buffers = self._buffers
        *arrays, order = (buffers[name] for name in _ALL_BUFFERS)
        if x.is_cuda and arrays[0].is_cpu:
            warnings.warn(
                "a quantized layer is on the host, so its weight is copied to the GPU at each call", stacklevel=1
            )
            *arrays, order = self._held().map(lambda each: each.to(x.device)).tensors
        return arrays, order

    def _bare_arrays(self) -> list[Any] | None:
        """The arrays, if a call of the module would do nothing but multiply by them."""
        buffers = self._buffers
        return [buffers[name] for name in BUFFERS] if buffers["weight_order"] is None and is_bare(self) else None

    def _keep(self, held: Weight) -> None:
        self._layout, self._offloaded = held.layout, None
        for name, array in zip(_ALL_BUFFERS, held.tensors, strict=True):
            self.register_buffer(name, array, persistent=array is None)  # accelerate cannot pass over the other kind.

    def _values(self) -> Any:
        held = self._held()
        values = operators.values(self._like.dtype, held.layout, *held.arrays).to(self._like.device)
        return values if held.order is None else values.index_select(-1, held.order.argsort().to(values.device))

    def _write(self, values: Any) -> None:
        if self._offloaded is not None:
            raise Unsupported("an offloaded quantized weight cannot be changed; load the model on one device first")
        self._take(round_again(self._held(), values), assign=False)

    def _details(self) -> str:
        reading, _ = read_layout(self._layout)
        return f"weights={reading.format}, block={reading.block}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        def move(tensor: Any) -> Any:
            result = fn(tensor)  # `Module.type` converts integers too.
            return result if tensor.is_floating_point() or result.dtype is tensor.dtype else tensor.to(result.device)

        super()._apply(move, recurse)
        for twin in self._twins:
            if twin is not self and twin.weight_codes.device == self.weight_codes.device and not self._offloaded:
                self._keep(twin._held())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state = to_state(self._held(), self._activations)
        destination.update({prefix + name: array for name, array in state.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._offloaded is not None:  # Its buffers are persistent, and so have just replaced the entries.
            destination.pop(f"{prefix}weight_order", None)
            destination.update({prefix + name: array for name, array in state.items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        used = [name for entry in ENTRIES if (name := prefix + entry) in state]
        if not used:
            missing.append(f"{prefix}weight_codes")
        else:
            used.append(f"{prefix}weight")  # The notice in a saved folder.
            try:
                weight, shape = from_state(state, prefix), read_layout(self._layout)[0].shape
                if weight.shape != shape:
                    raise InvalidProblem(f"'{prefix}weight' has shape {weight.shape}, but the layer's is {shape}")
                self._take(hold(weight, len(shape)), metadata.get("assign_to_params_buffers", False))
            except Error as error:
                errors.append(str(error))
        others = {name: value for name, value in state.items() if name not in used}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)

    def _take(self, new: Weight, assign: bool) -> None:
        old = self._held()
        pairs = list(zip(old.tensors, new.tensors, strict=True))
        is_alike = read_layout(new.layout) == read_layout(old.layout) and all(_shape(a) == _shape(b) for a, b in pairs)
        if is_alike and not assign:
            for mine, theirs in pairs:  # In place, so that a captured CUDA graph sees the new values.
                if mine is not None:
                    mine.copy_(theirs)
            return
        device = new.arrays[0].device if assign else self._like.device
        new = new.map(lambda each: each.to(device))
        for each in self._twins or (self,):
            each._keep(new)
            each._like = torch.empty_like(each._like, device=device)


def autocast(x: Any) -> Any:
    """An input, in the type that PyTorch's own layers would take it in."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def holders_in(model: Any) -> dict[str, tuple[str, Holder]]:
    """The path and the module of each quantized weight, by the name of the parameter that it stands for."""
    return {
        f"{path}.weight" if isinstance(module, nn.Linear | nn.Embedding) else path: (path, module)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Holder)
    }


def is_bare(module: Any) -> bool:
    """Whether calling it does no more than its class's `forward`, where no gradient is wanted."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    return not has_hooks and "forward" not in module.__dict__


def _shape(array: Any) -> Any:
    return None if array is None else array.shape
