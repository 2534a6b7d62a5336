"""All about a model that a captured graph has taken for granted. The values in its tensors are not part of that."""

from __future__ import annotations

from collections.abc import Iterable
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
    waiting, seen, storages = [model], dict[int, int](), []
    while waiting:
        value = waiting.pop()
        inner: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            marks += value.data_ptr(), value.dtype, value.shape, value.stride()
            storages.append(value.untyped_storage())
        elif id(value) in seen:
            marks.append(seen[id(value)])
        elif isinstance(value, dict):
            inner = *value, *value.values()
        elif isinstance(value, list | tuple | set | frozenset):
            inner = value
        elif isinstance(value, nn.Module) or hasattr(value, "to_diff_dict"):
            names = vars(value).keys() - _IGNORED
            marks += id(value), type(value), getattr(type(value), "forward", None), names
            inner = [each for name, each in vars(value).items() if name in names]
        else:
            marks.append(id(getattr(value, "__func__", value)))  # peft binds some methods anew at each call.
        if inner:
            seen[id(value)] = len(seen)
            marks.append([each if type(each) in _CONSTANTS else ... for each in inner])
            waiting += [each for each in inner if type(each) not in _CONSTANTS]
    return marks, storages
