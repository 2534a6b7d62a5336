"""Other ways to the same values, for the parts of a model's step that a graph cannot hold or that waste its time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_MOST_INDICES = 8


class NumbersOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)` and `x[..., [-1]]` copy from the host and wait. Here a kernel writes them."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, values: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        if function is torch.tensor and len(values) == 1 and type(values[0]) in (bool, int, float):
            function, values = torch.full, ((), *values)
        elif function is torch.Tensor.__getitem__ and type(values[1]) is tuple:
            values = values[0], tuple(_index_on(values[0].device, each) for each in values[1])
        return function(*values, **(options or {}))


def _index_on(device: Any, index: Any) -> Any:
    if type(index) is not list or not 0 < len(index) <= _MOST_INDICES or any(type(each) is not int for each in index):
        return index
    return torch.stack([torch.full((), each, device=device) for each in index])


@contextlib.contextmanager
def sharing_keys() -> Iterator[None]:
    """With a mask, transformers may copy the whole cache for each head that shares it, at every step."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        with contextlib.suppress(KeyError):  # Another thread may have been first.
            del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *others: Any, **options: Any) -> Any:
    """The heads that share keys become the rows of one head."""
    (batch, heads, tokens, width), groups = query.shape, key.shape[1]
    has_one_mask = attention_mask is not None and attention_mask.shape[1:3] == (1, 1)
    is_plain = not options.get("dropout") and options.get("position_bias") is None and options.get("softcap") is None
    if others or tokens != 1 or groups == heads or not (has_one_mask and is_plain):
        return sdpa_attention_forward(module, query, key, value, attention_mask, *others, **options)
    rows = query.reshape(batch, groups, heads // groups, width)
    result = torch.nn.functional.scaled_dot_product_attention(
        rows, key, value, attention_mask, scale=options.get("scaling")
    )
    return result.reshape(batch, 1, heads, -1).contiguous(), None
