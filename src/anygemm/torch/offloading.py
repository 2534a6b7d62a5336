"""Lets accelerate's hooks offload a quantized module, whose buffers are not the entries of its state dict."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anygemm.files.state import ENTRIES, from_state
from anygemm.forks import import_module
from anygemm.torch.weights import Weight, hold, is_as_stored


class OffloadedArrays(Mapping[str, Any]):
    """A hook's map of stored entries, which also gives the buffers that are made from them."""

    def __init__(self, stored: Any, names: Sequence[str], on_meta: Weight) -> None:
        self._stored, self._is_as_stored = stored, is_as_stored(on_meta)
        self._buffers = {name: each for name, each in zip(names, on_meta.tensors, strict=True) if each is not None}
        self._names, self._made = names, dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if name not in self._buffers:
            return self._stored[name]
        if self._is_as_stored:
            return self._stored[name].view(self._buffers[name].dtype)
        if name not in self._made:  # One preparing serves each buffer once.
            state = {entry: array for entry in ENTRIES if (array := self._stored.get(entry)) is not None}
            made = zip(
                self._names, hold(from_state(state, ""), self._buffers["weight_codes"].ndim).tensors, strict=True
            )
            self._made = {key: array for key, array in made if array is not None}
        return self._made.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)


def offloading_hook(hooks: Any) -> Any:
    """The hook that offloads, if there is one, of a module's `_hf_hook`."""
    return next((each for each in getattr(hooks, "hooks", [hooks]) if getattr(each, "offload", False)), None)


def detach_hook(module: Any) -> Any:
    """Take accelerate's hook off a module, if it has one, and leave its tensors where they are."""
    hook = vars(module).pop("_hf_hook", None)
    if hook is not None:
        del module.forward
        if getattr(forward := vars(module).pop("_old_forward"), "__self__", None) is not module:
            module.forward = forward
    return hook


def attach_hook(module: Any, hooks: Any) -> None:
    """Put such a hook on a module that has changed."""
    if hooks is None:
        return
    if hook := offloading_hook(hooks):
        hook.tied_params_map, hook.tied_params_names = None, set()  # They name the addresses of what is gone.
        if hasattr(module, "weight_codes"):
            hook.weights_map = _with_state(hook.weights_map, module)
    import_module("accelerate.hooks").add_hook_to_module(module, hooks)


def _with_state(stored: Any, module: Any) -> Any:
    return ChainMap({name: each.cpu() for name, each in module.state_dict().items() if name in ENTRIES}, stored)


def offload_with(hooks: Any, module: Any, names: Sequence[str]) -> OffloadedArrays | None:
    """If a hook offloads the module, have it treat these buffers as it treats parameters."""
    if (hook := offloading_hook(hooks)) is None:
        return None
    if not isinstance(hook.weights_map, OffloadedArrays):
        held, stored = module._held(), hook.weights_map
        if stored.get("weight_description") is None:  # The hook was given no map of a state dict.
            stored = _with_state(stored, module)
        on_meta = held.map(lambda each: each.to("meta"))
        hook.weights_map, hook.offload_buffers = OffloadedArrays(stored, names, on_meta), True
        for name, array in zip(names, on_meta.tensors, strict=True):
            module.register_buffer(name, array, persistent=True)
    arrays: OffloadedArrays = hook.weights_map
    return arrays
