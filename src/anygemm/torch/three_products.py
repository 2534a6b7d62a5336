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
from anygemm.formats.quantizing import Scheme
from anygemm.tensors.both_ways import quantize_ways, tensor_from
from anygemm.tensors.quantization import outputs_of
from anygemm.torch.recipe import scheme_in

# A matrix whose last axis is K: its codes and their parts, or its floats alone.
Arrays = Sequence[Any]


class ThreeProducts(torch.autograd.Function):
    """`x @ weight.T + bias` for a matrix `x`. Each rounding counts as the identity, since its true gradient is zero."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, recipe: str, needs: tuple[bool, bool]) -> Any:
        result, x_columns, weight_columns = forward_pass(x, weight, bias, recipe, needs)
        ctx.recipe, ctx.needs, ctx.split = recipe, needs, len(x_columns)
        ctx.weight_dtype, ctx.bias_dtype = weight.dtype, None if bias is None or not bias.requires_grad else bias.dtype
        ctx.save_for_backward(*x_columns, *weight_columns)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():  # A compiled graph refuses by itself.
            raise Unsupported("a trainable layer has no second derivative; leave create_graph out, or skip the layer")
        saved, recipe, (tokens, outputs) = ctx.saved_tensors, ctx.recipe, gradient.shape
        x_columns, weight_columns = saved[: ctx.split], saved[ctx.split :]
        rows, columns = _both_ways(gradient, recipe, "gradients", *ctx.needs)
        for_x = for_weight = for_bias = None
        if rows:
            for_x = _product(rows, weight_columns, None, recipe, "gradients", "weights", outputs, gradient.dtype)
        if columns:
            for_weight = _product(
                columns, x_columns, None, recipe, "gradients", "activations", tokens, ctx.weight_dtype
            )
        if ctx.bias_dtype is not None:
            for_bias = gradient.sum(0, dtype=torch.promote_types(gradient.dtype, ctx.bias_dtype)).to(ctx.bias_dtype)
        return for_x, for_weight, for_bias, None, None


def forward_pass(x: Any, weight: Any, bias: Any, recipe: str, needs: tuple[bool, bool]) -> tuple[Any, Arrays, Arrays]:
    """The result, and what the gradients need of `x.T` and `weight.T`. `needs` says whether those two get one."""
    x_rows, x_columns = _both_ways(x, recipe, "activations", True, needs[1])
    weight_rows, weight_columns = _both_ways(weight, recipe, "weights", True, needs[0])
    result = _product(x_rows, weight_rows, bias, recipe, "activations", "weights", x.shape[1], x.dtype)
    return result, x_columns, weight_columns


@torch.compiler.assume_constant_result
def _facts(recipe: str, role: str) -> tuple[int, bool]:
    """How many arrays a quantized matrix has, if any, and whether it needs a seed."""
    scheme = scheme_in(recipe, role)
    return (2 + scheme.has_global_scale, scheme.is_stochastic) if scheme else (0, False)


def _is_traced(x: Any) -> bool:
    """Eager calls go without the operators below, which would multiply their host time."""
    return bool(torch.compiler.is_compiling() or x.is_meta)


def _both_ways(x: Any, recipe: str, role: str, by_rows: bool, by_columns: bool) -> tuple[Arrays, Arrays]:
    count, is_stochastic = _facts(recipe, role)
    if not count or not (by_rows or by_columns):
        return [x] * by_rows, [x.T] * by_columns
    # PyTorch's generator on the same device: it follows `manual_seed`, and moves on in a replayed graph.
    seed = torch.randint(2**62, (1,), device=x.device) if is_stochastic else None
    arrays = (_quantize_operator if _is_traced(x) else _quantize)(x, recipe, role, by_rows, by_columns, seed)
    return arrays[: count * by_rows], arrays[count * by_rows :]


def _product(a: Arrays, b: Arrays, *others: Any) -> Any:
    return (_multiply_operator if _is_traced(a[0]) else _multiply)(list(a), list(b), *others)


def _scheme(recipe: str, role: str) -> Scheme:
    scheme = scheme_in(recipe, role)
    assert scheme is not None
    return scheme


def _quantize(x: Any, recipe: str, role: str, by_rows: bool, by_columns: bool, seed: Any) -> list[Any]:
    return quantize_ways(x, _scheme(recipe, role), by_rows, by_columns, seed)


def _multiply(a: Arrays, b: Arrays, bias: Any, recipe: str, a_role: str, b_role: str, k: int, dtype: Any) -> Any:
    """`a @ b.T + bias`."""
    left, right = (
        tensor_from(arrays, scheme, (len(arrays[0]), k)) if (scheme := scheme_in(recipe, role)) else arrays[0]
        for arrays, role in ((a, a_role), (b, b_role))
    )
    return matmul(left, right.T, bias=bias, out_format=dtype)


_quantize_operator = torch.library.custom_op(
    "anygemm::quantize_ways",
    _quantize,
    mutates_args=(),
    schema="(Tensor x, str recipe, str role, bool by_rows, bool by_columns, Tensor? seed) -> Tensor[]",
)
_multiply_operator = torch.library.custom_op(
    "anygemm::multiply_ways",
    _multiply,
    mutates_args=(),
    schema="(Tensor[] a, Tensor[] b, Tensor? bias, str recipe, str a_role, str b_role, SymInt k, ScalarType dtype)"
    " -> Tensor",
)


@_quantize_operator.register_fake
def _quantized_arrays(x: Any, recipe: str, role: str, by_rows: bool, by_columns: bool, seed: Any) -> list[Any]:
    scheme, shape = _scheme(recipe, role), tuple(x.shape)
    formats = [Output(LIBRARY, each, HOST).item_format for each in outputs_of(scheme, (1, 1)).values()]
    return [
        x.new_empty(storage.slots, dtype=getattr(torch, str(format.dtype_name)))
        for way in [shape] * by_rows + [shape[::-1]] * by_columns
        for storage, format in zip(outputs_of(scheme, way).values(), formats, strict=True)
    ]


@_multiply_operator.register_fake
def _product_result(a: Arrays, b: Arrays, bias: Any, recipe: str, a_role: str, b_role: str, k: int, dtype: Any) -> Any:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=dtype)
