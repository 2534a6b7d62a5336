"""GPTQ and AWQ: unsigned codes and zero points in int32 words, stored inputs first."""

from __future__ import annotations

import warnings

import numpy as np

from anygemm.checkpoints.layer import FLOATS, Array, Layer, blocks, repack, unpack_words, words
from anygemm.checkpoints.settings import Settings
from anygemm.errors import Unsupported
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

_WORDS = (Format.int32, Format.uint32)
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(layer: Layer, settings: Settings) -> Tensor:
    """Codes packed along K, and zero points along N."""
    settings = settings.for_layer(layer.name)
    settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    bits, group_size = settings.choice("bits", (2, 3, 4, 8)), settings.group_size()
    key = "checkpoint_format" if settings.values.get("checkpoint_format") else "format"
    version = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    packed = layer.read("qweight", _WORDS, (None, None))
    inputs, outputs = len(packed) * 32 // bits, packed.shape[1]
    if settings.get("desc_act", bool, False) and blocks(inputs, group_size) > 1:
        layer.read("g_idx", (Format.int32, Format.int64))  # Without it, every value would be silently wrong.
    group_index = layer.read_group_index("g_idx", inputs, group_size)
    groups = blocks(inputs, group_size)
    stored = layer.read("qzeros", _WORDS, (groups, words(outputs, bits)))
    is_first = version == "gptq"
    zero = _gptq_zeros(layer, stored, bits, outputs, settings) if is_first else unpack_words(stored, bits, outputs)
    if bits == 3:
        data, format = repack(unpack_words(packed.T, bits, inputs), bits, signed=False)
    else:
        data, format = np.ascontiguousarray(packed.T).view(np.uint8), Format(f"uint{bits}")
    return _weight(layer, data, format, zero, group_size, group_index)


def read_awq(layer: Layer, settings: Settings) -> Tensor:
    """Codes and zero points packed along N, in an interleaved order."""
    bits, group_size = settings.choice("bits", (4,)), settings.group_size()
    settings.choice("version" if settings.values.get("version") else "format", ("gemm",), "gemm")
    packed = layer.read("qweight", _WORDS, (None, None))
    zero = _awq_columns(layer.read("qzeros", _WORDS, (blocks(len(packed), group_size), packed.shape[1])))
    data, format = repack(_awq_columns(packed).T, bits, signed=False)
    return _weight(layer, data, format, zero, group_size, None, len(packed))


def _awq_columns(packed: Array) -> Array:
    rows, columns = len(packed), 8 * packed.shape[1]
    return unpack_words(packed, 4, columns).reshape(rows, -1, 8)[..., _AWQ_NIBBLE_OF_COLUMN].reshape(rows, columns)


def _weight(
    layer: Layer,
    data: Array,
    format: Format,
    zero: Array,
    group_size: int,
    group_index: Array | None,
    inputs: int | None = None,
) -> Tensor:
    scale = layer.read("scales", FLOATS, zero.shape)
    return view(
        data,
        format,
        shape=None if inputs is None else (len(data), inputs),
        scale=np.ascontiguousarray(scale.T),
        zero=np.ascontiguousarray(zero.T),
        block=(1, group_size),
        group_index=group_index,
    )


def _gptq_zeros(layer: Layer, stored: Array, bits: int, outputs: int, settings: Settings) -> Array:
    """The first format stores each zero point less 1, and its writers differ on what a 0 does to its neighbour."""
    if "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower():
        if bits == 3:  # Fields cross words, and its versions subtract different constants from those.
            if not settings.get("sym", bool, True):
                raise Unsupported(f"{settings.path}: GPTQModel's 3-bit zero points are ambiguous; save it as 'gptq_v2'")
            return np.full((len(stored), outputs), 4, np.uint8)
        ones = np.uint32((2**32 - 1) // (2**bits - 1))  # It subtracts from whole words, so a 0 borrows.
        return unpack_words(stored.view(np.uint32) + ones, bits, outputs)
    zero, all_ones = unpack_words(stored, bits, outputs), np.uint8(2**bits - 1)
    if (zero == all_ones).any():
        problem = "has a field of all ones, read as a zero point of 0; some writers of this format mean otherwise"
        warnings.warn(str(layer.fault("qzeros", problem)), stacklevel=3)
    return (zero + np.uint8(1)) & all_ones
