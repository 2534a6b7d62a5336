"""The public calls under PyTorch's autograd, and as an operator for the tensors that its compilers trace with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from anygemm.arrays.coded import Coded
from anygemm.arrays.libraries.base import format_of
from anygemm.arrays.libraries.torch import FP4_PAIRS, LIBRARY, is_traced
from anygemm.arrays.reading import Reading
from anygemm.contract.scaling import WHOLE, part_shape
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.frameworks import gradients
from anygemm.frameworks.flat import Flat, Statement, as_result, changed, flatten, flatten_result
from anygemm.frameworks.framework import Framework
from anygemm.frameworks.operations import OPERATIONS, ArrayType, arguments_of, outline
from anygemm.frameworks.text import read_statement, write_statement
from anygemm.tensors import Tensor

_ACTIVATIONS = {"relu": torch.relu, "gelu": torch.nn.functional.gelu, "silu": torch.nn.functional.silu}
_UNKNOWN_SIZE = 64  # For the checks, in place of a size that depends on the data. The run checks the true one.
# The arguments whose values the gradient of each argument reads.
_READ_FOR = {"a": ("b", "offsets"), "b": ("a", "offsets"), "c": ("offsets",), "bias": ("offsets",)}

OPERATORS = torch.library.Library("anygemm", "FRAGMENT")


class TorchFramework(Framework):
    """Tensors that need a gradient, or that have no memory yet."""

    library, xp, detaching = LIBRARY, torch, "detach {} or call under torch.no_grad()"

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        arguments = {key: _with_plain_bytes(value) for key, value in arguments.items()}
        out = arguments.pop("out", None)
        return super().call(name, arguments) if out is None else self._call_into(out, name, arguments)

    def apply(self, statement: Statement, flat: Flat) -> Any:
        _check_transforms(flat)
        results = _outline(statement, flat.arrays, flat.sizes)
        wanted = [array.requires_grad for array in flat.arrays] if torch.is_grad_enabled() else []
        if any(wanted):
            gradients.check_gradients(self, statement.name, flat, wanted, results)
        if gradients.has_array_scalars(statement) or (any(wanted) and not gradients.is_linear(statement)):
            return gradients.unfused(self, statement, flat, results)
        if any(wanted):
            return _Differentiated.apply(statement, flat.sizes, *flat.arrays)
        return _result(statement, flat.arrays, flat.sizes)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def from_host(self, array: Any, name: str, like: Any) -> Any:
        format = Format(array.dtype)
        if format.is_packed or not LIBRARY.has_dtype(format):
            raise InvalidProblem(f"{name} is a NumPy array of {format}, which PyTorch lacks; pass a Tensor of torch's")
        items = np.array(array, order="C")
        known = items if items.dtype.isbuiltin == 1 else items.view(f"u{items.itemsize}")  # Not ml_dtypes' types.
        return torch.from_numpy(known).view(_dtype(format)).to("cpu" if like is None else like.device)

    def type_of(self, array: Any, name: str) -> ArrayType:
        return format_of(array.dtype, name), tuple(map(int, array.shape))

    def dtype(self, format: Format) -> Any:
        return _dtype(format)

    def convert(self, array: Any, format: Format) -> Any:
        return array.to(_dtype(format))

    def activate(self, activation: str, array: Any) -> Any:
        return _ACTIVATIONS[activation](array)

    def arange(self, count: Any, like: Any) -> Any:
        return torch.arange(count, device=like.device)

    def group_ends(self, offsets: Any, rows: Any) -> Any:
        return offsets.to(rows.device, torch.int64).clamp(0, rows.shape[0]).cummax(0).values

    def add_at(self, array: Any, places: Any, count: Any) -> Any:
        return array.new_zeros((count, *array.shape[1:])).index_add_(0, places, array)

    def with_zero_row(self, matrix: Any) -> Any:
        return torch.cat([matrix, matrix.new_zeros((1, matrix.shape[1]))])

    def is_column_major(self, array: Any) -> bool:
        return bool(array.is_column_major if isinstance(array, _Unsaved) else _is_column_major(array))

    def _call_into(self, out: Any, name: str, arguments: dict[str, Any]) -> Any:
        """A compiler turns the copy into whatever suits it."""
        if torch.is_grad_enabled():
            for key, value in (arguments | {"out": out}).items():
                if any(getattr(array, "requires_grad", False) for array in flatten({key: value}).arrays):
                    raise Unsupported(
                        f"{key} needs a gradient, which a call with out= does not give; use its result instead"
                    )
        if not self.is_array(out):
            raise Unsupported(f"out is a {type(out).__name__}, but a traced call writes only to a plain torch tensor")
        if Format(arguments.get("out_format") or out.dtype) is not Format(out.dtype):
            raise InvalidProblem(f"out_format is {arguments['out_format']}, but out is {out.dtype}; leave it out")
        result = super().call(name, arguments | {"out_format": out.dtype})
        if result.shape != out.shape:
            raise InvalidProblem(f"out has shape {tuple(out.shape)}, but the product has shape {tuple(result.shape)}")
        return out.copy_(result)


FRAMEWORK = TorchFramework()


class _Unsaved(NamedTuple):
    """An argument whose values no gradient reads."""

    shape: Any
    dtype: Any
    is_column_major: bool


class _Differentiated(torch.autograd.Function):
    """A call that is linear in each argument."""

    @staticmethod
    def forward(context: Any, statement: Statement, sizes: Sequence[Any], *arrays: Any) -> Any:
        owners = Flat(statement.forms, arrays, sizes).owners()
        wanted = zip(owners, context.needs_input_grad[2:], strict=True)
        read = {other for name, is_wanted in wanted if is_wanted for other in _READ_FOR.get(name, ())}
        kept = [
            array if name in read else _Unsaved(array.shape, array.dtype, _is_column_major(array))
            for name, array in zip(owners, arrays, strict=True)
        ]
        # Saving notices an array that is overwritten before the backward pass. An inference tensor cannot be saved.
        is_saved = [not isinstance(each, _Unsaved) and not each.is_inference() for each in kept]
        context.save_for_backward(*(each for each, saved in zip(kept, is_saved, strict=True) if saved))
        context.kept = [None if saved else each for each, saved in zip(kept, is_saved, strict=True)]
        context.statement, context.sizes = statement, sizes
        return _result(statement, arrays, sizes)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        saved, statement = iter(context.saved_tensors), context.statement
        flat = Flat(statement.forms, [next(saved) if each is None else each for each in context.kept], context.sizes)
        # PyTorch's gradient of a complex function is the conjugate of its transpose.
        found = gradients.transposed(FRAMEWORK, statement, flat, context.needs_input_grad[2:], gradient.conj_physical())
        return None, None, *(None if each is None else each.conj_physical() for each in found)


def _result(statement: Statement, arrays: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """The call itself, with no gradient."""
    if not any(map(is_traced, arrays)):
        return _run(statement, arrays, sizes)
    given = dict(statement.forms) | dict(statement.options)
    waits = "seed" in dict(statement.forms) or "hessian" in given or given.get("method", "absmax") != "absmax"
    is_uncaptured = waits or statement.name == "topk" or len({array.device for array in arrays}) > 1
    operator = torch.ops.anygemm.run_uncaptured if is_uncaptured else torch.ops.anygemm.run
    outputs = operator(write_statement(statement), arrays, sizes)
    return as_result(_sized_results(statement, arrays, sizes).with_arrays(outputs).values())


def _run(statement: Statement, arrays: Sequence[Any], sizes: Sequence[int]) -> Any:
    arguments = arguments_of(statement, arrays, sizes)
    if isinstance(seed := arguments.get("seed"), torch.Tensor):
        arguments["seed"] = seed.item()
    return OPERATIONS[statement.name].run(**arguments)


def _run_operator(text: str, arrays: Sequence[Any], sizes: Sequence[int]) -> Any:
    return flatten_result(_run(read_statement(text), arrays, sizes)).arrays


def _under_autograd(operator: Any, text: str, arrays: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """A graph from `torch.export` holds the bare operator, and may be trained."""
    if torch.is_grad_enabled() and any(array.requires_grad for array in arrays):
        statement = read_statement(text)
        return flatten_result(FRAMEWORK.apply(statement, Flat(statement.forms, arrays, sizes))).arrays
    with torch._C._AutoDispatchBelowAutograd():
        return operator(text, arrays, sizes)


def _fake_operator(text: str, arrays: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    results = _sized_results(read_statement(text), arrays, sizes).arrays
    return [arrays[0].new_empty(each.shape, dtype=each.dtype) for each in results]


# A CUDA graph would freeze a seed on the host, and cannot hold a call that waits for the GPU.
for _name, _tags in (("run", ()), ("run_uncaptured", (torch.Tag.cudagraph_unsafe,))):
    OPERATORS.define(f"{_name}(str text, Tensor[] arrays, SymInt[] sizes) -> Tensor[]", tags=_tags)
    OPERATORS.impl(_name, _run_operator, "CompositeExplicitAutograd")
    OPERATORS.impl(_name, functools.partial(_under_autograd, getattr(torch.ops.anygemm, _name).default), "Autograd")
    torch.library.register_fake(f"anygemm::{_name}", _fake_operator, lib=OPERATORS)


def _outline(statement: Statement, arrays: Sequence[Any], sizes: Sequence[Any]) -> Flat:
    """The results for the sizes that the symbolic ones have now. Asking for those adds no guard."""
    names = Flat(statement.forms, arrays, sizes).owners()
    types = [
        (format_of(array.dtype, name), tuple(map(_present_size, array.shape)))
        for name, array in zip(names, arrays, strict=True)
    ]
    return outline(LIBRARY, statement, types, tuple(map(_present_size, sizes)))


def _present_size(size: Any) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return _UNKNOWN_SIZE if hint is None else int(hint)


def _sized_results(statement: Statement, arrays: Sequence[Any], sizes: Sequence[Any]) -> Flat:
    """The results, with the symbolic sizes that they have for any arguments."""
    shape = OPERATIONS[statement.name].shape(**arguments_of(statement, arrays, sizes))
    return flatten({name: _sized(each, shape) for name, each in _outline(statement, arrays, sizes).values().items()})


def _sized(result: Any, shape: tuple[Any, ...]) -> Any:
    if not isinstance(result, Coded):
        return _Unsaved(shape, _dtype(result.dtype), False)
    shape = (*shape[:-2], shape[-1], shape[-2]) if result._transposed else shape
    reading = result._reading._replace(shape=shape)
    parts = {
        name: _sized(part, part_shape(name, shape, reading.block or WHOLE, None)[-part.ndim :] if part.ndim else ())
        for name, part in result._parts.items()
    }
    slots = Storage(reading.format, shape, (), 1, reading.axis).slots
    return Tensor(_sized(result._array, slots), reading, result._transposed, parts)


def _check_transforms(flat: Flat) -> None:
    if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
        return
    for name, array in zip(flat.owners(), flat.arrays, strict=True):
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise Unsupported(f"{name} comes from a torch.func transform, which anygemm does not follow; use autograd")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise Unsupported(f"{name} needs a gradient in forward mode, which anygemm gives only in JAX; use backward")


def _with_plain_bytes(value: Any) -> Any:
    """PyTorch's fp4 counts pairs, so it becomes a Tensor of bytes, which counts elements."""
    if isinstance(value, Coded):
        return changed(value, lambda each: each.view(torch.uint8) if each.dtype is FP4_PAIRS else each)
    if not isinstance(value, torch.Tensor) or value.dtype is not FP4_PAIRS:
        return value
    shape, axis = list(value.shape), -2 if _is_column_major(value) else -1
    shape[axis] *= 2
    return Tensor(value.view(torch.uint8), Reading(Format.e2m1, tuple(shape), axis))


def _is_column_major(array: Any) -> bool:
    return bool(array.ndim > 1 and array.stride(-1) != 1 and array.stride(-2) == 1)


def _dtype(format: Format) -> Any:
    return getattr(torch, str(format.dtype_name))
