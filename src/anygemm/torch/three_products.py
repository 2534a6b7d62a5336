"""A trainable layer's result and its two gradients. Each matrix meets two of these products, one along each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anygemm.api import matmul
from anygemm.arrays.buffer import HOST
from anygemm.arrays.libraries.torch import LIBRARY
from anygemm.arrays.results import Output
from anygemm.errors import Unsupported
from anygemm.tensors.both_ways import quantize_ways, tensor_from
from anygemm.tensors.quantization import outputs_of
from anygemm.torch.recipe import Recipe, is_stochastic, scheme_of

# A matrix whose last axis is K: its codes and their parts, or its floats alone.
Arrays = Sequence[Any]


def three_products(x: Any, weight: Any, bias: Any, recipe: Recipe) -> Any:
    """`x @ weight.T + bias` for a matrix `x`. Each rounding counts as the identity, since its true gradient is zero."""
    records, keeps_all = torch.is_grad_enabled(), torch.jit.is_tracing()  # That trace must not depend on the mode.
    x_rows, x_columns = _both_ways(x.detach(), recipe[1], True, keeps_all or (records and weight.requires_grad))
    weight_rows, weight_columns = _both_ways(
        weight.detach(), recipe[0], True, keeps_all or (records and x.requires_grad)
    )
    arguments = x, weight, bias, x_rows, weight_rows, x_columns, weight_columns, *recipe
    if _is_traced(x) or _is_traced(weight):
        return _result_operator(*arguments)
    return _EagerResult.apply(*arguments) if records else _result(*arguments)


def _is_traced(x: Any) -> bool:
    """Eager calls go without the operators below, which would multiply their host time."""
    is_compiling, kind = torch.compiler.is_compiling(), type(x)
    return bool(is_compiling or torch.jit.is_tracing() or x.is_meta or kind not in (torch.Tensor, torch.nn.Parameter))


def _both_ways(x: Any, spelling: str | None, by_rows: bool, by_columns: bool) -> tuple[Arrays, Arrays]:
    if spelling is None or not (by_rows or by_columns):
        return [x] if by_rows else [], [x.T] if by_columns else []
    # PyTorch's generator on the same device: it follows `manual_seed`, and moves on in a replayed graph.
    seed = torch.randint(2**62, (1,), device=x.device) if is_stochastic(spelling) else None
    arrays = (_quantize_operator if _is_traced(x) else _quantize)(x, spelling, by_rows, by_columns, seed)
    count = 0 if not by_rows else len(arrays) // 2 if by_columns else len(arrays)
    return arrays[:count], arrays[count:]


def _quantize(x: Any, spelling: str, by_rows: bool, by_columns: bool, seed: Any) -> list[Any]:
    return quantize_ways(x, scheme_of(spelling), by_rows, by_columns, seed)


def _multiply(a: Arrays, a_spelling: Any, b: Arrays, b_spelling: Any, k: int, dtype: Any, bias: Any = None) -> Any:
    """`a @ b.T + bias`."""
    left, right = (
        tensor_from(arrays, scheme_of(spelling), (len(arrays[0]), k)) if spelling else arrays[0]
        for arrays, spelling in ((a, a_spelling), (b, b_spelling))
    )
    return matmul(left, right.T, bias=bias, out_format=dtype)


def _result(x: Any, weight: Any, bias: Any, x_rows: Arrays, weight_rows: Arrays, *others: Any) -> Any:
    """The values of `x` and `weight` are not read: they are here to get their gradients."""
    _, _, weights, activations, _ = others
    bias = None if bias is None else bias.detach()
    return _multiply(x_rows, activations, weight_rows, weights, x.shape[1], x.dtype, bias)


def _keep_columns(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, weight, bias, x_rows, weight_rows, x_columns, weight_columns, *ctx.recipe = inputs
    ctx.counts = [len(each) for each in (x_rows, weight_rows, x_columns, weight_columns)]
    ctx.weight_dtype, ctx.bias_dtype = weight.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(*x_columns, *weight_columns)


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, Any, Any]:
    if torch.is_grad_enabled():
        raise Unsupported("a trainable layer has no second derivative; leave create_graph out, or skip the layer")
    saved, (weights, activations, gradients), (tokens, outputs) = ctx.saved_tensors, ctx.recipe, gradient.shape
    x_columns, weight_columns = list(saved[: ctx.counts[2]]), list(saved[ctx.counts[2] :])
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    if (needs_x and not weight_columns) or (needs_weight and not x_columns):
        raise Unsupported("a trainable layer was exported without this gradient; export it with requires_grad set")
    rows, columns = _both_ways(gradient, gradients, needs_x, needs_weight)
    multiply = _multiply_operator if _is_traced(gradient) else _multiply
    return (
        multiply(rows, gradients, weight_columns, weights, outputs, gradient.dtype) if needs_x else None,
        multiply(columns, gradients, x_columns, activations, tokens, ctx.weight_dtype) if needs_weight else None,
        gradient.sum(0, dtype=torch.promote_types(gradient.dtype, ctx.bias_dtype)) if needs_bias else None,
    )


class _EagerResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _keep_columns(ctx, inputs, None)
        return _result(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return *_gradients(ctx, gradient), *(None for _ in ctx.needs_input_grad[3:])


_quantize_operator = torch.library.custom_op(
    "anygemm::quantize_ways",
    _quantize,
    mutates_args=(),
    schema="(Tensor x, str spelling, bool by_rows, bool by_columns, Tensor? seed) -> Tensor[]",
)
_multiply_operator = torch.library.custom_op(
    "anygemm::multiply_ways",
    _multiply,
    mutates_args=(),
    schema="(Tensor[] a, str? a_spelling, Tensor[] b, str? b_spelling, SymInt k, ScalarType dtype) -> Tensor",
)
_result_operator = torch.library.custom_op(
    "anygemm::trainable_linear",
    _result,
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor[] x_rows, Tensor[] weight_rows, Tensor[] x_columns, "
    "Tensor[] weight_columns, str weights, str? activations, str? gradients) -> Tensor",
)


@_quantize_operator.register_fake
def _fake_arrays(x: Any, spelling: str, by_rows: bool, by_columns: bool, seed: Any) -> list[Any]:
    scheme, shape = scheme_of(spelling), tuple(x.shape)
    formats = [Output(LIBRARY, each, HOST).item_format for each in outputs_of(scheme, (1, 1)).values()]
    return [
        x.new_empty(storage.slots, dtype=getattr(torch, str(format.dtype_name)))
        for way in [shape] * by_rows + [shape[::-1]] * by_columns
        for storage, format in zip(outputs_of(scheme, way).values(), formats, strict=True)
    ]


@_multiply_operator.register_fake
def _fake_product(a: Arrays, a_spelling: Any, b: Arrays, b_spelling: Any, k: int, dtype: Any) -> Any:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=dtype)


@_result_operator.register_fake
def _fake_result(x: Any, weight: Any, *others: Any) -> Any:
    return x.new_empty((x.shape[0], weight.shape[0]))


def _operator_gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return *_gradients(ctx, gradient), *([None] * count for count in ctx.counts), *(None for _ in ctx.recipe)


_result_operator.register_autograd(_operator_gradients, setup_context=_keep_columns)
