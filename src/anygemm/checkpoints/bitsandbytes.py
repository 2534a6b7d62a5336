"""bitsandbytes' NF4 and FP4: one flat run of codes, high nibble first, in blocks that ignore where rows end."""

from __future__ import annotations

import json
import math

import numpy as np

from anygemm.checkpoints.layer import FLOATS, Array, Layer, blocks
from anygemm.checkpoints.settings import Settings
from anygemm.errors import Unsupported
from anygemm.files.container import DAMAGE
from anygemm.formats.packing import pack, unpack
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
MARKERS = (*_STATES, "weight.absmax")
OTHERS = ("weight", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")


def read_bitsandbytes(layer: Layer, settings: Settings) -> Tensor:
    """The code book is the file's own."""
    if settings.values.get("load_in_8bit"):
        raise Unsupported(f"{settings.path}: 'load_in_8bit' is true; anygemm reads bitsandbytes' NF4 and FP4")
    part = next((each for each in _STATES if layer.has(each)), _STATES[0])
    text = layer.read_bytes(part).tobytes()
    try:
        state = json.loads(text)
        (outputs, inputs), size, nested_size = state["shape"], state["blocksize"], state.get("nested_blocksize", 1)
        offset = float(state["nested_offset"]) if "nested_blocksize" in state else None
        if not all(type(each) is int and 0 < each < 2**31 for each in (outputs, inputs, size, nested_size)):
            raise ValueError("a size is not a positive whole number of 31 bits")
    except DAMAGE as error:
        raise layer.fault(part, f"is damaged ({error!r})") from error
    stream, count = layer.read_bytes("weight"), outputs * inputs
    if not 0 <= len(stream) - blocks(count, 2) < 4:  # It may be stored in wider items.
        raise layer.fault("weight", f"has {len(stream)} bytes, but its state gives the shape [{outputs}, {inputs}]")
    stream = (stream << 4 | stream >> 4)[: blocks(count, 2)].astype(np.uint8, copy=False)
    data = pack(unpack(stream, 4, count).reshape(outputs, inputs), 4) if inputs % 2 else stream.reshape(outputs, -1)
    scale = _scales(layer, blocks(count, size), nested_size, offset)
    width = math.gcd(inputs, size)  # Pieces of this width lie in one row and one block.
    scale = scale[np.arange(count // width) // (size // width)].reshape(outputs, -1)
    book = layer.read("weight.quant_map", FLOATS, (16,)).astype(np.float32)
    format = Format.nf4 if np.array_equal(book, np.array(Format.nf4.values, np.float32)) else Format.from_values(book)
    return view(data, format, shape=(outputs, inputs), scale=scale, block=(1, width))


def _scales(layer: Layer, count: int, nested_size: int, offset: float | None) -> Array:
    if offset is None:
        return layer.read("weight.absmax", FLOATS, (count,))
    book = layer.read("weight.nested_quant_map", FLOATS, (256,))
    factors = layer.read("weight.nested_absmax", FLOATS, (blocks(count, nested_size),))
    codes = layer.read("weight.absmax", (Format.uint8,), (count,))
    scales: Array = book[codes] * factors[np.arange(count) // nested_size] + np.float32(offset)
    return scales
