"""State dicts of the first release, which quantized routers, adapters and task heads, but no experts or subclasses."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from anygemm.errors import Error
from anygemm.files.state import ENTRIES, from_state
from anygemm.tensors import dequantize
from anygemm.torch.experts import Stack, kind_of
from anygemm.torch.holder import Holder, holders_in
from anygemm.torch.weights import hold, to_state


def accept_earlier_states(model: Any) -> None:
    """Have `load_state_dict` take such a state, with its very values."""
    if not any(getattr(each, "hook", None) is migrate for each in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(migrate)


def migrate(model: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Pickles name this function."""
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if isinstance(module, nn.Linear) and not isinstance(module, Holder) and f"{path}.{ENTRIES[-1]}" in state:
            try:
                state[f"{path}.weight"] = dequantize(from_state(state, f"{path}."))
            except Error as error:
                others[-1].append(str(error))
            for entry in ENTRIES:
                state.pop(f"{path}.{entry}", None)
    for name, (path, holder) in holders_in(model).items():
        values, is_stack = state.get(prefix + name), isinstance(holder, Stack)
        if not (is_stack or vars(holder).get("_is_from_subclass")) or not isinstance(values, torch.Tensor):
            continue
        if values.ndim == 2 + is_stack and values.is_floating_point():
            kind = kind_of(model.get_submodule(path.rpartition(".")[0])) if is_stack else None
            held = hold((values.mT if kind and kind.is_turned else values).detach(), values.ndim)
            del state[prefix + name]
            state.update({f"{prefix}{path}.{entry}": array for entry, array in to_state(held).items()})
            warnings.warn("the state has weights at full size for quantized layers, which now hold those", stacklevel=1)
