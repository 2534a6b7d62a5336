"""What code gets when it reads a quantized layer's `.weight`."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_READ_MEMORY = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__repr__)


class LazyWeight(torch.Tensor):
    """A tensor that is dequantized only when its values are used: models often ask just for its dtype.

    Being a subclass also turns off PyTorch's fused transformer path, which would pass the layer by.
    """

    _holder: Any

    def __new__(cls, shape: tuple[int, ...], like: Any, holder: Any) -> LazyWeight:
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight._holder = holder
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__ and isinstance(args[0], cls):
            if getattr(args[1], "_holder", None) is not args[0]._holder:  # `data += x` has already written.
                args[0]._holder._write(_plain(args[1]))
            return None
        if function is torch.Tensor.__setitem__ and isinstance(args[0], cls):
            function(values := _plain(args[0]), *_plain(args[1:]))
            return args[0]._holder._write(values)
        if function is torch.Tensor.data_ptr:  # peft tells by it whether weights are still tied.
            return args[0]._holder.weight_codes.data_ptr()
        if function in _READ_MEMORY:
            args = (_plain(args[0]), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0], args[0]._holder)
        result = operator(*_plain(args), **_plain(kwargs or {}))
        if operator._schema.is_mutable and isinstance(written := (kwargs or {}).get("out", args[0]), cls):
            written._holder._write(result)
            return written
        return result


def _plain(tree: Any) -> Any:
    return tree_map_only(LazyWeight, lambda weight: weight._holder._values(), tree)
