"""A layer's product, from the layer's own buffers. Nothing is kept about them between calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.api import grouped_matmul
from anygemm.arrays.buffer import Buffer, by_slot
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.contract.descriptor import Activation
from anygemm.contract.scaling import PARTS
from anygemm.errors import Error
from anygemm.files.state import ARRAYS
from anygemm.formats.quantizing import RECIPES
from anygemm.product.call import Product
from anygemm.runtime.calls import Call
from anygemm.runtime.paths import Path
from anygemm.tensors import Tensor, routed
from anygemm.tensors.fused import LayerOptions, layer_product
from anygemm.tensors.quantization import quantize
from anygemm.torch.weights import operand_of, read_layout

# The options of each are a `LayerForm`. The arguments are those of `multiply`, `to_experts` and `from_experts`.
LAYERS, _TO_EXPERTS, _FROM_EXPERTS = Path("layer", with_rows=1), Path("to experts"), Path("from experts")
MOST_WEIGHTS = 3  # The launcher reads the arrays of no more.

_FORESEEN_ROWS = 8192  # Beyond these, a layer has met its kernels already, and they outlast the preparing.


class LayerForm(NamedTuple):
    """What one call does with an input. Its arguments have a bias and the `ARRAYS` for each of the layouts.

    With an activation, a second weight is the gate. With none, each weight has a result of its own.
    """

    layouts: tuple[str, ...]
    activations: str | None
    activation: Activation | None = None


def product(x: Any, bias: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> Any:
    """`x @ weight.T + bias`, in the type of `x`."""
    return multiply(LayerForm((layout,), activations), x, bias, *arrays)


def multiply(form: LayerForm, *arguments: Any) -> Any:
    """The result or results for an input and its weights."""
    result = LAYERS.repeat(form, arguments, None, None)
    if result is None:
        buffers = _adopt(form, ("a",), arguments)
        result = (prepared := layer_product(buffers, _options(form))).run(buffers, 1, 1)
        _remember(prepared, buffers, form, arguments)
    return result


def to_experts(form: LayerForm, *arguments: Any) -> Any:
    """`routed.to_experts`, for the tokens, their choices and the weights."""
    return _route(_TO_EXPERTS, routed.to_experts, ("a", "chosen"), form, arguments)


def from_experts(form: LayerForm, *arguments: Any) -> Any:
    """`routed.from_experts`, for the results of `to_experts`, the shares and the weight."""
    return _route(_FROM_EXPERTS, routed.from_experts, ("a", "offsets", "places", "shares"), form, arguments)


def grouped_product(rows: Any, offsets: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> Any:
    """Each group of rows times its own matrix of a stack, in the type of `rows`."""
    a = rows if activations is None else quantize(rows, activations, block=activation_block(activations, layout))
    return grouped_matmul(a, operand_of(layout, arrays).mT, offsets, out_format=rows.dtype)


def rows_of(indices: Any, layout: str, arrays: Sequence[Any]) -> Tensor:
    """Some rows of a matrix, each with scales of its own."""
    weight, (reading, _) = operand_of(layout, arrays), read_layout(layout)
    height, width = reading.block or (-1, -1)

    def take(array: Any, places: Any) -> Any:  # As bytes, since PyTorch cannot index every narrow float.
        return array.view(torch.uint8).index_select(0, places).view(array.dtype)

    places = indices if height == 1 else indices // (reading.shape[0] if height == -1 else height)
    parts = {name: take(part, places) if PARTS[name] == "block" else part for name, part in weight._parts.items()}
    reading = reading._replace(shape=(len(indices), reading.shape[1]), block=(1, width))
    return Tensor(take(weight._array, indices), reading, parts=parts)


def foresee(form: LayerForm, like: Any, *weights: Any) -> None:
    """Start to compile what a GPU needs for inputs like this one. Any error waits for a real call."""
    with contextlib.suppress(Error), torch.no_grad():
        for rows in (2, 1):
            arguments = like.new_empty(rows, read_layout(form.layouts[0])[0].shape[1]), *weights
            buffers = _adopt(form, ("a",), arguments)
            _remember(layer_product(buffers, _options(form)), buffers, form, arguments)


def activation_block(activations: str | None, layout: str) -> tuple[int, int] | None:
    """One scale for each token, or for each of the weight's 2-D blocks along it. A recipe has its own."""
    if activations is None or activations in RECIPES:
        return None
    rows, columns = read_layout(layout)[0].block or (1, -1)
    return 1, columns if rows > 1 else -1


def _options(form: LayerForm) -> LayerOptions:
    return LayerOptions(form.activation, form.activations, activation_block(form.activations, form.layouts[0]))


def _adopt(form: LayerForm, inputs: Sequence[str], arguments: Sequence[Any]) -> dict[str, Buffer]:
    """The buffers, in the order of the arguments."""
    buffers = {name: adopt(each, name) for name, each in zip(inputs, arguments, strict=False)}
    for index, layout in enumerate(form.layouts):
        bias, *arrays = arguments[len(inputs) + index * (1 + len(ARRAYS)) :][: 1 + len(ARRAYS)]
        number = str(index or "")
        if bias is not None:
            buffers[f"bias{number}"] = adopt(bias, "bias")
        buffers["gate" if index and form.activation else f"b{number}"] = adopt_operand(
            operand_of(layout, arrays).mT, "b"
        )
    return buffers


def _remember(prepared: Product, buffers: dict[str, Buffer], form: LayerForm, arguments: tuple[Any, ...]) -> None:
    # A slice, such as each sequence's last token, has another stride whenever the sequences have another length.
    rows = _FORESEEN_ROWS if arguments[0].is_contiguous() else 0
    LAYERS.remember(form, arguments, by_slot(buffers), prepared.call, ladder=prepared.ladder, foreseen_rows=rows)


def _route(
    path: Path, make: Callable[..., Call], inputs: Sequence[str], form: LayerForm, arguments: tuple[Any, ...]
) -> Any:
    result = path.repeat(form, arguments, None, None)
    if result is None:
        call = make(buffers := _adopt(form, inputs, arguments), _options(form))
        result = call.run(by_slot(buffers), like=arguments[0])
        path.remember(form, arguments, by_slot(buffers), call)
    return result
