"""What code gets when it reads a quantized layer's `.weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from anygemm.errors import Unsupported

_READ_MEMORY = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__repr__)
_WRITE = (torch.Tensor.__setitem__, torch.Tensor.data.__set__)
_READ_ONLY = "a quantized layer's weight is read-only; make a new ag.torch.Linear from the changed values"


class LazyWeight(torch.Tensor):
    """A read-only tensor that is dequantized only when its values are used: models often ask just for its dtype.

    Being a subclass also turns off PyTorch's fused transformer path, which would pass the layer by.
    """

    _compute: Callable[[], Any]

    def __new__(cls, shape: tuple[int, int], like: Any, compute: Callable[[], Any]) -> LazyWeight:
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight._compute = compute
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _WRITE and isinstance(args[0], cls):
            raise Unsupported(_READ_ONLY)
        if function in _READ_MEMORY:
            args = (args[0]._compute(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0], args[0]._compute)
        if operator._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise Unsupported(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda weight: weight._compute(), (args, kwargs or {}))
        return operator(*args, **kwargs)
