"""Schemes whose fp8 and fp4 bytes are already in the public layout: DeepSeek's, gpt-oss's and ModelOpt's."""

from __future__ import annotations

import numpy as np

from anygemm.checkpoints.keys import check_keys
from anygemm.checkpoints.layer import FLOATS, Array, Layer
from anygemm.checkpoints.settings import Settings
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

FP8 = (Format.e4m3, Format.e5m2)
_MX_BLOCK = 32
_MODELOPT_FP8_BLOCKS = {"FP8": (-1, -1), "FP8_PER_CHANNEL_PER_TOKEN": (1, -1), "MXFP8": (1, _MX_BLOCK)}


def read_fp8(layer: Layer, settings: Settings) -> Tensor:
    """DeepSeek's blocks, or a scale for each row or matrix. `weight_scale_inv` multiplies, but GPTQModel's divides."""
    settings = settings.for_layer(layer.name)
    has_blocks = bool(settings.values.get("weight_block_size"))
    method = settings.choice("weight_scale_method", ("tensor", "row", "block"), "block" if has_blocks else "tensor")
    block = settings.block("weight_block_size") if method == "block" else (1 if method == "row" else -1, -1)
    part = next((each for each in ("weight_scale", "scale") if layer.has(each)), "weight_scale_inv")
    has_exponents = str(settings.values.get("scale_fmt")).lower() == "ue8m0"
    data = _read_fp8_codes(layer)
    scale = layer.read_scale(part, data.shape, block, Format.e8m0 if has_exponents and layer.is_bytes(part) else None)
    if settings.choice("weight_scale_semantics", ("multiplier", "inverse"), "multiplier") == "inverse":
        scale = scale.astype(np.float32)
        if (abs(scale) < np.finfo(np.float32).tiny).any():
            raise layer.fault(part, "holds 0, which the weight cannot be divided by")
        scale = 1 / scale
    return view(data, data.dtype, scale=scale, block=block)


def read_mxfp4(layer: Layer, settings: Settings) -> Tensor:
    """gpt-oss's experts, as `[experts, N, K]`."""
    stored = layer.read("blocks", (Format.uint8,))
    if stored.ndim < 3 or stored.shape[-1] != _MX_BLOCK // 2:
        raise layer.fault("blocks", f"has shape {list(stored.shape)}, but MXFP4 is stored as [..., N, K / 32, 16]")
    *rows, blocks, block_bytes = stored.shape
    scale = layer.read_scale("scales", (*rows, blocks * _MX_BLOCK), (1, _MX_BLOCK), Format.e8m0)
    return view(stored.reshape(*rows, blocks * block_bytes), Format.e2m1, scale=scale, block=(1, _MX_BLOCK))


def read_modelopt(layer: Layer, settings: Settings) -> Tensor:
    """NVFP4, whose `weight_scale_2` multiplies, fp8 or MXFP8."""
    if str(settings.values.get("quant_algo")).upper() == "MIXED_PRECISION":
        settings = _own_settings(layer, settings)
    algorithm = settings.choice("quant_algo", ("NVFP4", "W4A16_NVFP4", *_MODELOPT_FP8_BLOCKS))
    if block := _MODELOPT_FP8_BLOCKS.get(algorithm):
        data = _read_fp8_codes(layer)
        scale = layer.read_scale("weight_scale", data.shape, block, Format.e8m0 if algorithm == "MXFP8" else None)
        return view(data, data.dtype, scale=scale, block=block)
    data, block = layer.read("weight", (Format.uint8,), (None, None)), (1, settings.group_size(16))
    scale = layer.read_scale("weight_scale", (len(data), 2 * data.shape[1]), block, Format.e4m3)
    return view(data, Format.e2m1, scale=scale, block=block, global_scale=layer.read("weight_scale_2", FLOATS, ()))


def _own_settings(layer: Layer, settings: Settings) -> Settings:
    """Those of the layer, or of the nearest module around it, as experts have theirs."""
    layers, name = settings.section("quantized_layers"), layer.name
    while name and name not in layers.values:
        name = name.rpartition(".")[0]
    if not name:
        raise InvalidProblem(f"{settings.path}: the layer {layer.name!r} is quantized, but 'quantized_layers' lacks it")
    check_keys(own := layers.section(name))
    return settings._replace(values=settings.values | own.values)


def _read_fp8_codes(layer: Layer) -> Array:
    data = layer.read("weight", FP8)
    if data.ndim not in (2, 3):
        raise layer.fault("weight", f"has shape {list(data.shape)}, but its scheme stores a matrix, or a stack of them")
    return data
