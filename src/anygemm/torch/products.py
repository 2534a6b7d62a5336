"""A layer's product, from the layer's own buffers. Nothing is kept about them between calls."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from anygemm.api import grouped_matmul
from anygemm.arrays.buffer import Buffer, by_slot
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.contract.scaling import PARTS
from anygemm.errors import Error
from anygemm.formats.quantizing import RECIPES
from anygemm.product.call import Options, Product, product_for
from anygemm.runtime.cache import cached
from anygemm.runtime.paths import Path
from anygemm.tensors import Tensor, quantize
from anygemm.tensors.fused import QuantizingProduct
from anygemm.torch.weights import operand_of, read_layout

# Its options are the layout and the activations' format, and its arguments `x`, the bias and the weight's arrays.
LAYERS = Path("layer", with_rows=1)

_FORESEEN_ROWS = 8192  # Beyond these, a layer has met its kernels already, and they outlast the preparing.


def product(x: Any, bias: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> Any:
    """`x @ weight.T + bias`, in the type of `x`."""
    result = LAYERS.repeat((layout, activations), (x, bias, *arrays), None, None)
    if result is None:
        prepared, buffers = _prepare(x, bias, activations, layout, arrays)
        result = prepared.run(buffers, 1, 1)
        _remember(prepared, buffers, (layout, activations), (x, bias, *arrays))
    return result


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


def foresee(like: Any, bias: Any, activations: str | None, layout: str, arrays: Sequence[Any]) -> None:
    """Start to compile what a layer on a GPU needs for inputs like this one. Any error waits for a real call."""
    with contextlib.suppress(Error), torch.no_grad():
        for rows in (2, 1):
            x = like.new_empty(rows, read_layout(layout)[0].shape[1])
            _remember(*_prepare(x, bias, activations, layout, arrays), (layout, activations), (x, bias, *arrays))


def activation_block(activations: str | None, layout: str) -> tuple[int, int] | None:
    """One scale for each token, or for each of the weight's 2-D blocks along it. A recipe has its own."""
    if activations is None or activations in RECIPES:
        return None
    rows, columns = read_layout(layout)[0].block or (1, -1)
    return 1, columns if rows > 1 else -1


def _prepare(
    x: Any, bias: Any, activations: str | None, layout: str, arrays: Sequence[Any]
) -> tuple[Product, dict[str, Buffer]]:
    buffers = {"a": adopt(x, "a"), "b": adopt_operand(operand_of(layout, arrays).T, "b")}
    if bias is not None:
        buffers["bias"] = adopt(bias, "bias")
    options = Options(out_format=x.dtype)
    if activations is None:
        return product_for(buffers, False, options, None), buffers
    block = activation_block(activations, layout)
    key = ("layer", tuple(each.signature for each in buffers.values()), activations, block)
    return cached(key, lambda: QuantizingProduct(buffers, options, activations, block)), buffers


def _remember(prepared: Product, buffers: dict[str, Buffer], options: Any, arguments: tuple[Any, ...]) -> None:
    # A slice, such as each sequence's last token, has another stride whenever the sequences have another length.
    rows = _FORESEEN_ROWS if arguments[0].is_contiguous() else 0
    LAYERS.remember(options, arguments, by_slot(buffers), prepared.call, ladder=prepared.ladder, foreseen_rows=rows)
