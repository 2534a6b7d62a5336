"""All about a model that a captured graph has taken for granted. The values in its tensors are not part of that."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

_MODULE_STATE = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
# What a model notes for itself as it runs, and what only decides how tokens are chosen.
_NOTES = frozenset({"_fusion_plan", "_first_product", "generation_config", "_previous_max_cache_length"})
_IGNORED = _MODULE_STATE | _NOTES
_CONSTANTS = frozenset({bool, int, float, str, type(None), torch.dtype})


def fingerprint(model: Any) -> tuple[list[Any], list[Any]]:
    """A list that changes when the model's modules, settings or addresses do; and the memory at those addresses."""
    marks: list[Any] = [
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.backends.cuda.matmul.fp32_precision,
    ]
    values, seen, storages = [model], dict[int, int](), []
    kind: Any
    for value in values:  # It grows on the way. The GPU idles meanwhile, so the usual cases come first.
        if (kind := type(value)) in _CONSTANTS:
            marks.append(value)
        elif (role := _role_of(kind)) == "dict" and not value:
            marks.append(())
        elif role == "tensor":
            marks.append((value.data_ptr(), value.dtype, value.shape, value.stride()))
            storages.append(value.untyped_storage())
        elif role == "other":
            marks.append((role, id(getattr(value, "__func__", value))))  # peft binds some methods anew at each call.
        elif (place := seen.setdefault(id(value), len(marks))) != len(marks):
            marks.append(("seen", place))
        elif role == "attributes":
            names = _names_that_matter(tuple(state := vars(value)))
            marks.append((id(value), kind, getattr(kind, "forward", None), names))
            values += map(state.__getitem__, names)
        else:
            marks.append((role, len(value)))
            values += value
            if role == "dict":
                values += value.values()
    return marks, storages


@functools.lru_cache(256)
def _role_of(kind: Any) -> str:
    if issubclass(kind, torch.Tensor):
        return "tensor"
    if issubclass(kind, dict):
        return "dict"
    if issubclass(kind, list | tuple | set | frozenset):
        return "items"
    return "attributes" if issubclass(kind, nn.Module) or hasattr(kind, "to_diff_dict") else "other"


@functools.lru_cache(256)
def _names_that_matter(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _IGNORED)
