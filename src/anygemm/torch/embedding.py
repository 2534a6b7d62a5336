"""Embeddings whose table is quantized."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from anygemm.torch import operators
from anygemm.torch.holder import BUFFERS, Holder
from anygemm.torch.weights import Weight


class Embedding(Holder, nn.Embedding):
    """Looks up rows of codes and scales, and dequantizes only those."""

    def forward(self, input: Any) -> Any:
        arrays, order = [self._buffers[name] for name in BUFFERS], self._buffers["weight_order"]
        rows = operators.look_up(input.to(arrays[0].device), self._like.dtype, self._layout, *arrays)
        return (rows if order is None else rows.index_select(-1, order.argsort())).to(input.device)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._details()}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_embedding, (plain_class(self),), self.__getstate__()


def quantize_embedding(module: Any, held: Weight) -> None:
    """Change the module in place. A subclass keeps its own `forward`, whose `super().forward` then finds ours."""
    dtype = module._parameters.pop("weight").dtype
    module.__class__ = _quantized_class(module.__class__)
    module._start(held, dtype)


def plain_class(module: Embedding) -> Any:
    """The class that the module had."""
    return nn.Embedding if type(module) is Embedding else type(module).__bases__[0]


def new_embedding(plain: type) -> Any:
    """An empty module. Pickles name this function."""
    return object.__new__(_quantized_class(plain))


@functools.cache
def _quantized_class(plain: type) -> type:
    return Embedding if plain is nn.Embedding else type(plain.__name__, (plain, Embedding), {})
