"""The formats of compressed-tensors, in which each layer follows one of several groups of settings."""

from __future__ import annotations

import numpy as np

from anygemm.checkpoints.floats import FP8
from anygemm.checkpoints.layer import FLOATS, Array, Layer, repack, unpack_words, words
from anygemm.checkpoints.settings import Settings
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


def read_compressed(layer: Layer, settings: Settings) -> Tensor:
    """Integers packed into words, plain int8 and fp8, NVFP4 or MX."""
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    group = _group_of(layer.name, settings)
    format = (group if group.values.get("format") else settings).choice("format", _FORMATS)
    weights = group.section("weights")
    block = _block(weights)
    if format == "pack-quantized":
        return _read_words(layer, weights, block)
    if format.endswith("fp4-pack-quantized"):
        return _read_fp4(layer, block, has_global_scale=format.startswith("nv"))
    is_integer = weights.choice("type", ("int", "float"), "int") == "int"
    data = layer.read("weight", (Format.int8,) if is_integer else FP8, (None, None))
    scale = layer.read_scale("weight_scale", data.shape, block, Format.e8m0 if format == "mxfp8-quantized" else None)
    zero = None
    if not weights.get("symmetric", bool, True):
        zero = layer.read("weight_zero_point", (Format.int8, *FP8, *FLOATS), scale.shape)
    group_index = layer.read_group_index("weight_g_idx", data.shape[1], block[1])
    return view(data, data.dtype, scale=scale, zero=zero, block=block, group_index=group_index)


def _read_words(layer: Layer, weights: Settings, block: tuple[int, int]) -> Tensor:
    bits = weights.choice("num_bits", range(1, 9))
    outputs, inputs = layer.read("weight_shape", (Format.int64, Format.int32), (2,)).tolist()
    packed = layer.read("weight_packed", (Format.int32,), (outputs, words(inputs, bits)))
    scale = layer.read_scale("weight_scale", (outputs, inputs), block)
    zero = None
    if not weights.get("symmetric", bool, True):
        if block[0] == 1:  # Only zero points with a row for each output are packed.
            stored = layer.read("weight_zero_point", (Format.int32,), (words(outputs, bits), scale.shape[1]))
            zero = np.ascontiguousarray(_signed(stored.T, bits, outputs).T)
        else:
            zero = layer.read("weight_zero_point", (Format.int8,), scale.shape)
    if weights.values.get("actorder") in ("group", "dynamic", True):
        layer.read("weight_g_idx", (Format.int32, Format.int64))  # Without it, every value would be silently wrong.
    group_index = layer.read_group_index("weight_g_idx", inputs, block[1])
    if bits == 4:  # Flipping the highest bit of each field turns the offset into two's complement, with no unpacking.
        data, format = packed.view(np.uint8) ^ np.uint8(0x88), Format.int4
    else:
        data, format = repack(_signed(packed, bits, inputs), bits, signed=True)
    return view(data, format, shape=(outputs, inputs), scale=scale, zero=zero, block=block, group_index=group_index)


def _signed(packed: Array, bits: int, count: int) -> Array:
    return (unpack_words(packed, bits, count) - np.uint8(2 ** (bits - 1))).view(np.int8)


def _read_fp4(layer: Layer, block: tuple[int, int], has_global_scale: bool) -> Tensor:
    data = layer.read("weight_packed", (Format.uint8,), (None, None))
    shape = (len(data), 2 * data.shape[1])
    scale = layer.read_scale("weight_scale", shape, block, Format.e4m3 if has_global_scale else Format.e8m0)
    if not has_global_scale:
        return view(data, Format.e2m1, scale=scale, block=block)
    divisor = layer.read("weight_global_scale", FLOATS, ()).astype(np.float32)
    if abs(divisor) < np.finfo(np.float32).tiny:
        raise layer.fault("weight_global_scale", f"is {divisor}, which the weight cannot be divided by")
    return view(data, Format.e2m1, scale=scale, block=block, global_scale=np.asarray(1 / divisor))


def _block(weights: Settings) -> tuple[int, int]:
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy == "block":
        return weights.block("block_structure")
    return (1, weights.group_size()) if strategy.endswith("group") else (1 if strategy == "channel" else -1, -1)


def _group_of(layer: str, settings: Settings) -> Settings:
    """A layer's own name goes before a pattern, and that before a class name, of which a checkpoint keeps no record."""
    groups = settings.section("config_groups")
    targets = [
        (str(target), group)
        for group in map(groups.section, groups.values)
        if group.values.get("weights")
        for target in group.get("targets", list)
    ]
    own_class = "Embedding" if "embed" in layer.rpartition(".")[2] else "Linear"
    found = [
        *(group for target, group in targets if target == layer),
        *(group for target, group in sorted(targets, key=lambda each: each[0]) if _matches(settings, target, layer)),
        *(group for target, group in targets if target == own_class),
        *(group for target, group in targets if target.isidentifier() and target[0].isupper()),
    ]
    if not found:
        raise InvalidProblem(
            f"{settings.path}: the layer {layer!r} is quantized, but none of 'config_groups' targets it"
        )
    return found[0]


def _matches(settings: Settings, target: str, layer: str) -> bool:
    return target.startswith("re:") and settings.matches(target.removeprefix("re:"), layer)
