"""A Tensor as a layer of compressed-tensors, with exactly its values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from anygemm.checkpoints.layer import Array, words
from anygemm.errors import Unsupported
from anygemm.files.parts import take_apart
from anygemm.formats.packing import pack
from anygemm.formats.quantizing import RECIPES
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, dequantize

_RECIPE_FORMATS = {"mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_SCALE_TYPES = {Format.e8m0: "torch.uint8", Format.e4m3: "torch.float8_e4m3fn"}


class Compression(NamedTuple):
    """One of `config_groups`."""

    format: Format
    block: tuple[int, int]
    is_symmetric: bool
    recipe: str | None
    activations: str | None

    @property
    def container(self) -> str:
        """Its `format`."""
        if self.recipe:
            return _RECIPE_FORMATS[self.recipe]
        if not self.format.is_integer:
            return "float-quantized"
        return "int-quantized" if self.activations == "int8" and self.format.bits == 8 else "pack-quantized"

    @property
    def suits_experts(self) -> bool:
        """Whether transformers reads experts in it. It ignores their zero points, squares and global scales."""
        is_simple = self.is_symmetric and self.block[0] == 1 and self.container != "int-quantized"
        return is_simple and self.recipe in (None, "mxfp4") and (self.format is not Format.e4m3 or self.block[1] == -1)

    def settings(self, targets: list[str]) -> dict[str, Any]:
        """The group in config.json."""
        weights, inputs = _arguments(self.format, self.block, self.is_symmetric, self.recipe), None
        if self.activations in RECIPES:
            recipe = RECIPES[str(self.activations)]
            inputs = _arguments(recipe.format, recipe.block, True, self.activations) | {"dynamic": True}
        elif self.activations:
            block = 1, self.block[1] if self.block[0] > 1 else -1
            inputs = _arguments(Format(self.activations), block, True, None) | {"dynamic": True}
            inputs["strategy"] = "token" if block[1] == -1 else "group"
        return {"targets": targets, "format": self.container, "weights": weights, "input_activations": inputs}

    def dividing(self, inputs: list[int]) -> Compression:
        """The format has no partial groups, so where these numbers of inputs would leave one, groups are split."""
        if self.block[0] > 1 or self.block[1] == -1:
            return self
        width = math.gcd(self.block[1], *inputs)
        if width != self.block[1] and (self.recipe or width < 8):
            odd = next(each for each in inputs if each % self.block[1])
            raise Unsupported(
                f"compressed-tensors has no partial groups, and {self.block[1]} does not divide {odd} inputs"
            )
        return self._replace(block=(1, width))


def compression_of(name: str, tensor: Tensor, activations: str | None) -> Compression:
    """How a matrix is written. What the format cannot express is refused by name."""
    format, (rows, columns) = tensor.format, tensor.block or (-1, -1)
    scale_format = None if tensor.scale is None else Format(tensor.scale.dtype)
    recipe = next((each for each in _RECIPE_FORMATS if RECIPES[each][:3] == (format, tensor.block, scale_format)), None)
    is_integer = format.is_integer and format.family != "bit" and 2 <= format.bits <= 8
    if not (recipe or is_integer or format is Format.e4m3):
        lack = f"{format} weights with blocks of {tensor.block} and {scale_format} scales"
    elif tensor.offset is not None or tensor.group_index is not None:
        lack = "offsets" if tensor.group_index is None else "groups out of order (act-order)"
    elif scale_format is None or (tensor.global_scale is not None) != (recipe == "nvfp4"):
        lack = f"{format} weights with those scales"
    elif tensor.zero is not None and not (is_integer and _fits(dequantize(tensor.zero), format)):
        lack = f"zero points that {format} cannot hold"
    elif activations not in (None, "int8", "e4m3", "mxfp4", "mxfp8"):
        lack = f"{activations} activations whose scales are all chosen at each call"
    else:
        is_square = format is Format.e4m3 and rows > 1 and columns > 1
        block = (rows, columns) if is_square else (1, columns)
        return Compression(format, block, tensor.zero is None and format.lowest < 0, recipe, activations)
    raise Unsupported(
        f"{name!r} cannot be exported: compressed-tensors has no {lack}; use int2 to int8, fp8, mxfp8, mxfp4 or nvfp4, "
        "or keep it with save_pretrained"
    )


def compress(tensor: Tensor, how: Compression) -> dict[str, Array]:
    """The arrays of a host matrix, by their names within its layer."""
    (outputs, inputs), format, (parts, _) = tensor.shape, how.format, take_apart(tensor, "tensor")
    scale = _regrouped(parts["scale"], tensor, how)
    if how.recipe:
        arrays = {"weight_packed" if format.is_packed else "weight": parts["codes"]}
        arrays["weight_scale"] = scale.view(np.uint8) if Format(scale.dtype) is Format.e8m0 else scale
        if how.recipe == "nvfp4":
            arrays["weight_global_scale"] = 1 / parts["global_scale"].astype(np.float32).reshape(1)
        return arrays
    arrays = {"weight_scale": scale.astype(np.float32) if scale.itemsize == 1 else scale}
    if not format.is_integer:
        return arrays | {"weight": parts["codes"]}
    codes = dequantize(Tensor(tensor._array, tensor._reading), Format.int16)
    zero = _regrouped(parts.get("zero", np.int16(0)), tensor, how).astype(np.int16)
    fields = {"weight": codes - int(format.lowest), "weight_zero_point": zero - int(format.lowest)}
    if how.container == "int-quantized":
        arrays |= {name: (each - 128).astype(np.int8) for name, each in fields.items()}
    else:
        arrays["weight_packed"] = _words(fields["weight"], format.bits)
        arrays["weight_zero_point"] = _words(fields["weight_zero_point"].T, format.bits).T
        arrays["weight_shape"] = np.array([outputs, inputs], np.int64)
    return {name: each for name, each in arrays.items() if not (how.is_symmetric and name == "weight_zero_point")}


def _arguments(format: Format, block: tuple[int, int], is_symmetric: bool, recipe: str | None) -> dict[str, Any]:
    kind = {"num_bits": format.bits, "type": "int" if format.is_integer else "float", "symmetric": is_symmetric}
    if block[0] > 1:
        return kind | {"strategy": "block", "block_structure": list(block)}
    if block[1] == -1:
        return kind | {"strategy": "channel"}
    scales = {"scale_dtype": _SCALE_TYPES[RECIPES[recipe].scale_format]} if recipe else {}
    return kind | scales | {"strategy": "tensor_group" if recipe == "nvfp4" else "group", "group_size": block[1]}


def _regrouped(part: Any, tensor: Tensor, how: Compression) -> Array:
    """A part's number for each of the written blocks, which lie inside the Tensor's own."""
    places = [
        np.arange(0, extent, extent if new == -1 else new) // (extent if old == -1 else old)
        for extent, old, new in zip(tensor.shape, tensor.block or (-1, -1), how.block, strict=True)
    ]
    return np.broadcast_to(part, [each[-1] + 1 for each in places])[np.ix_(*places)]


def _fits(values: Any, format: Format) -> bool:
    return bool(((values >= format.lowest) & (values <= format.largest) & (values == values.round())).all())


def _words(fields: Array, bits: int) -> Array:
    stream = pack(np.ascontiguousarray(fields, np.uint8), bits) if bits < 8 else fields.astype(np.uint8)
    padded = np.pad(stream, ((0, 0), (0, 4 * words(fields.shape[1], bits) - stream.shape[1])))
    return np.ascontiguousarray(padded).view(np.int32)
