"""The layers' products and their weights' values as operators, which autograd and `torch.compile` can follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygemm.api import grouped_matmul, matmul
from anygemm.tensors import dequantize
from anygemm.torch import products
from anygemm.torch.products import LayerForm, grouped_product, product, rows_of
from anygemm.torch.weights import operand_of, read_layout

_SEPARATOR = "\t"  # Inductor copies an operator's arguments into comments, which a new line would end.
_WEIGHT = (
    "str layout, Tensor codes, Tensor? scale, Tensor? zero, Tensor? global_scale, Tensor? group_index, "
    "Tensor? offset=None"
)


class DifferentiableProduct(torch.autograd.Function):
    """`product` for eager autograd, where the operator below costs ten times the host time."""

    @staticmethod
    def forward(ctx: Any, x: Any, bias: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> Any:
        ctx.layout, ctx.arrays = layout, arrays
        # So that the backward pass refuses a weight that has been overwritten. An inference tensor cannot be saved.
        ctx.save_for_backward(*(array for array in arrays if array is not None and not array.is_inference()))
        return product(x, bias, activations, layout, arrays)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        is_plain = torch._C._has_storage(gradient) and not gradient.requires_grad  # A batch of gradients has none.
        return _gradients(ctx, gradient, _input_gradient if is_plain else linear_gradient, ctx.arrays)


@torch.library.custom_op(
    "anygemm::linear", mutates_args=(), schema=f"(Tensor x, Tensor? bias, str? activations, {_WEIGHT}) -> Tensor"
)
def linear(x: Any, bias: Any, activations: str | None, layout: str, *arrays: Any) -> Any:
    """`product`, for a weight in parts."""
    x, bias = x.detach(), None if bias is None else bias.detach()
    return product(x, bias, activations, layout, arrays)


@linear.register_fake
def _linear_result(x: Any, bias: Any, activations: str | None, layout: str, *arrays: Any) -> Any:
    return x.new_empty((*x.shape[:-1], read_layout(layout)[0].shape[0]))


@torch.library.custom_op("anygemm::values", mutates_args=(), schema=f"(ScalarType dtype, {_WEIGHT}) -> Tensor")
def values(dtype: Any, layout: str, *arrays: Any) -> Any:
    """The weight as a plain tensor."""
    return dequantize(operand_of(layout, arrays), dtype)


@values.register_fake
def _values_result(dtype: Any, layout: str, *arrays: Any) -> Any:
    return arrays[0].new_empty(read_layout(layout)[0].shape, dtype=dtype)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, _, ctx.layout, *arrays = inputs
    ctx.save_for_backward(*arrays)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return _gradients(ctx, gradient, linear_gradient, ctx.saved_tensors)


def _gradients(ctx: Any, gradient: Any, multiply: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The rounding of activations counts as the identity, since its true gradient is zero."""
    for_x, for_bias, *others = ctx.needs_input_grad
    return (
        multiply(gradient, ctx.layout, *arrays) if for_x else None,
        gradient.sum_to_size(gradient.shape[-1]) if for_bias else None,
        *(None for _ in others),
    )


linear.register_autograd(_backward, setup_context=_keep_weight)


def _input_gradient(gradient: Any, layout: str, *arrays: Any) -> Any:
    return matmul(gradient.detach(), operand_of(layout, arrays), out_format=gradient.dtype)


linear_gradient = torch.library.custom_op(
    "anygemm::linear_gradient", _input_gradient, mutates_args=(), schema=f"(Tensor gradient, {_WEIGHT}) -> Tensor"
)


@linear_gradient.register_fake
def _gradient_result(gradient: Any, layout: str, *arrays: Any) -> Any:
    return gradient.new_empty((*gradient.shape[:-1], read_layout(layout)[0].shape[-1]))


def _keep_layout(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.layout, *arrays = inputs
    ctx.save_for_backward(*arrays)


def _second_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return linear(gradient, None, None, ctx.layout, *ctx.saved_tensors), *(None for _ in ctx.needs_input_grad[1:])


linear_gradient.register_autograd(_second_backward, setup_context=_keep_layout)


@torch.library.custom_op(
    "anygemm::grouped_linear",
    mutates_args=(),
    schema=f"(Tensor rows, Tensor offsets, str? activations, {_WEIGHT}) -> Tensor",
)
def grouped_linear(rows: Any, offsets: Any, activations: str | None, layout: str, *arrays: Any) -> Any:
    """`grouped_product`, for a weight in parts."""
    return grouped_product(rows.detach(), offsets, activations, layout, arrays)


@grouped_linear.register_fake
def _grouped_result(rows: Any, offsets: Any, activations: str | None, layout: str, *arrays: Any) -> Any:
    return rows.new_empty((rows.shape[0], read_layout(layout)[0].shape[-2]))


@torch.library.custom_op(
    "anygemm::grouped_gradient", mutates_args=(), schema=f"(Tensor gradient, Tensor offsets, {_WEIGHT}) -> Tensor"
)
def grouped_gradient(gradient: Any, offsets: Any, layout: str, *arrays: Any) -> Any:
    """The gradient of `grouped_linear`'s rows."""
    return grouped_matmul(gradient.detach(), operand_of(layout, arrays), offsets, out_format=gradient.dtype)


@grouped_gradient.register_fake
def _grouped_gradient_result(gradient: Any, offsets: Any, layout: str, *arrays: Any) -> Any:
    return _gradient_result(gradient, layout)


def _keep_groups(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, offsets, _, ctx.layout, *arrays = inputs
    ctx.save_for_backward(offsets, *arrays)


def _grouped_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    offsets, *arrays = ctx.saved_tensors
    return grouped_gradient(gradient, offsets, ctx.layout, *arrays), *(None for _ in ctx.needs_input_grad[1:])


grouped_linear.register_autograd(_grouped_backward, setup_context=_keep_groups)


def multiply_groups(rows: Any, offsets: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> Any:
    """`grouped_product`, as an operator only where something has to follow it."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or rows.is_meta or rows.requires_grad:
        return grouped_linear(rows, offsets, activations, layout, *arrays)
    return grouped_product(rows, offsets, activations, layout, arrays)


@torch.library.custom_op(
    "anygemm::look_up", mutates_args=(), schema=f"(Tensor indices, ScalarType dtype, {_WEIGHT}) -> Tensor"
)
def look_up(indices: Any, dtype: Any, layout: str, *arrays: Any) -> Any:
    """The values of some of the weight's rows."""
    rows = dequantize(rows_of(indices.reshape(-1), layout, arrays), dtype)
    return rows.reshape(*indices.shape, rows.shape[-1])


@look_up.register_fake
def _look_up_result(indices: Any, dtype: Any, layout: str, *arrays: Any) -> Any:
    return indices.new_empty((*indices.shape, read_layout(layout)[0].shape[-1]), dtype=dtype)


def _inference_operator(name: str, run: Callable[..., Any], results: Callable[..., list[Any]]) -> Callable[..., Any]:
    """`run`, which takes a `LayerForm` and tensors, as an operator only where the compiler has to follow it."""

    def call(layouts: str, activations: str | None, activation: Any, arguments: list[Any]) -> list[Any]:
        result = run(LayerForm(tuple(layouts.split(_SEPARATOR)), activations, activation), *arguments)
        return list(result) if isinstance(result, tuple) else [result]

    def fake(layouts: str, activations: str | None, activation: Any, arguments: list[Any]) -> list[Any]:
        shapes = [read_layout(each)[0].shape for each in layouts.split(_SEPARATOR)]
        return results(shapes[:1] if activation else shapes, *arguments)

    schema = "(str layouts, str? activations, str? activation, Tensor?[] arguments) -> Tensor[]"
    operator = torch.library.custom_op(f"anygemm::{name}", call, mutates_args=(), schema=schema)
    operator.register_fake(fake)

    def dispatch(form: LayerForm, *arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            return run(form, *arguments)
        results = operator(_SEPARATOR.join(form.layouts), form.activations, form.activation, list(arguments))
        return results[0] if len(results) == 1 else tuple(results)

    return dispatch


def _layer_results(shapes: Sequence[Any], x: Any, *_: Any) -> list[Any]:
    return [x.new_empty((*x.shape[:-1], outputs)) for outputs, _ in shapes]


def _sorted_results(shapes: Sequence[Any], x: Any, chosen: Any, *_: Any) -> list[Any]:
    experts, outputs, _inputs = shapes[0]
    integers = functools.partial(x.new_empty, dtype=torch.int32)
    return [x.new_empty((chosen.numel(), outputs)), integers(experts), integers(chosen.shape)]


def _summed_results(shapes: Sequence[Any], rows: Any, offsets: Any, places: Any, *_: Any) -> list[Any]:
    return [rows.new_empty((places.shape[0], shapes[0][1]))]


multiply = _inference_operator("multiply", products.multiply, _layer_results)
to_experts = _inference_operator("to_experts", products.to_experts, _sorted_results)
from_experts = _inference_operator("from_experts", products.from_experts, _summed_results)
