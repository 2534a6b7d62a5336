"""GGUF's block types as codes, scales and offsets. Each decoder takes one block in each row of bytes.

A K type's scale is a 16-bit float times a small integer, which float32 holds exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anygemm.checkpoints.layer import Array
from anygemm.formats.packing import pack
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

_IQ4 = Format.from_values([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


class Decoded(NamedTuple):
    """One code in each byte, and a scale and perhaps an offset for each equal share of a block's codes."""

    format: Format
    codes: Array
    scale: Array
    offset: Array | None = None


def narrow_tensor(kind: str, data: Array, block_bytes: int, shape: tuple[int, ...]) -> Tensor:
    """The bytes of a tensor of one of `DECODERS`' types, with exactly its values."""
    format, codes, scale, offset = DECODERS[kind](data.reshape(-1, block_bytes))
    width, rows = codes.shape[1] // scale.shape[1], shape[:-1]
    if format.family == "signed" and format.is_packed:  # They are stored plus half the range.
        codes = codes ^ np.uint8(2 ** (format.bits - 1))
    stream = pack(codes.reshape(shape), format.bits) if format.is_packed else np.array(codes).reshape(shape)
    scales, offsets = (None if each is None else np.array(each).reshape(*rows, -1) for each in (scale, offset))
    return view(stream, format, scale=scales, offset=offsets, block=(1, width))


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds `run` values in its lowest fields, the next `run` in the fields above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)).reshape(len(data), -1)


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _times(blocks: Array, at: int, integers: Array) -> Array:
    return _half(blocks, at).astype(np.float32) * integers.astype(np.float32)


def _five_bits(blocks: Array, at: int) -> Array:
    codes: Array = _fields(blocks[:, at + 4 :], 4, 16) | _fields(blocks[:, at : at + 4], 1, 1) << 4
    return codes


def _q2_k(blocks: Array) -> Decoded:
    scale, minimum = _times(blocks, 80, blocks[:, :16] & 15), _times(blocks, 82, blocks[:, :16] >> 4)
    return Decoded(Format.uint2, _fields(blocks[:, 16:80], 2, 32), scale, -minimum)


def _q3_k(blocks: Array) -> Decoded:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Decoded(Format.int3, codes, _times(blocks, 108, scales.view(np.int8) - 32))


def _with_minimums(format: Format, blocks: Array, codes: Array) -> Decoded:
    """Eight scales and eight minimums of six bits: the later four of each keep their top bits above the first four."""
    first, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    early, late = first & 63, nibbles | first >> 6 << 4
    scales, minimums = (np.hstack([early[:, half], late[:, half]]) for half in (slice(4), slice(4, 8)))
    return Decoded(format, codes, _times(blocks, 0, scales), -_times(blocks, 2, minimums))


def _q5_k(blocks: Array) -> Decoded:
    return _with_minimums(Format.uint5, blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Array) -> Decoded:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Decoded(Format.int6, codes, _times(blocks, 208, blocks[:, 192:208].view(np.int8)))


def _iq4_xs(blocks: Array) -> Decoded:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Decoded(_IQ4, _fields(blocks[:, 8:], 4, 16), _times(blocks, 0, scales.view(np.int8) - 32))


DECODERS: dict[str, Callable[[Array], Decoded]] = {
    "Q4_0": lambda blocks: Decoded(Format.int4, _fields(blocks[:, 2:], 4, 16), _half(blocks, 0)),
    "Q4_1": lambda blocks: Decoded(Format.uint4, _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)),
    "Q5_0": lambda blocks: Decoded(Format.int5, _five_bits(blocks, 2), _half(blocks, 0)),
    "Q5_1": lambda blocks: Decoded(Format.uint5, _five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2)),
    "Q8_0": lambda blocks: Decoded(Format.int8, blocks[:, 2:].view(np.int8), _half(blocks, 0)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _with_minimums(Format.uint4, blocks, _fields(blocks[:, 16:], 4, 32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: Decoded(_IQ4, _fields(blocks[:, 2:], 4, 16), _half(blocks, 0)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda blocks: Decoded(
        Format.e2m1, _fields(blocks[:, 1:], 4, 16), blocks[:, :1].view(str(Format.e8m0.dtype_name))
    ),
}
