"""Codes under 8 bits to and from a dense bit stream along the last axis, lowest bits first."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.storage import BitOrder

Bytes = NDArray[np.uint8]


def pack(codes: Bytes, bits: int, bitorder: BitOrder = "little") -> Bytes:
    """The stream of each row of codes, which have no higher bits set. Padding bits are zero."""
    if bits == 1:
        return np.packbits(codes, axis=-1, bitorder=bitorder)
    group_codes, group_bytes = _group(bits)
    stream = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] * bits // 8)), np.uint8)
    for position in range(group_codes):
        byte, shift = divmod(position * bits, 8)
        lane = codes[..., position::group_codes]
        stream[..., byte::group_bytes][..., : lane.shape[-1]] |= lane * np.uint8(1 << shift)
        if shift + bits > 8:
            stream[..., byte + 1 :: group_bytes][..., : lane.shape[-1]] |= lane >> (8 - shift)
    return stream


def unpack(stream: Bytes, bits: int, count: int, bitorder: BitOrder = "little") -> Bytes:
    """The first `count` codes of each row, each in the lowest bits of a byte."""
    if bits == 1:
        return np.unpackbits(stream, axis=-1, count=count, bitorder=bitorder)
    group_codes, group_bytes = _group(bits)
    codes = np.empty((*stream.shape[:-1], count), np.uint8)
    for position in range(group_codes):
        byte, shift = divmod(position * bits, 8)
        lane = codes[..., position::group_codes]
        pieces = stream[..., byte::group_bytes][..., : lane.shape[-1]] >> shift
        if shift + bits > 8:
            pieces |= stream[..., byte + 1 :: group_bytes][..., : lane.shape[-1]] * np.uint8(1 << 8 - shift)
        lane[...] = pieces & ((1 << bits) - 1)
    return codes


def _group(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes those are."""
    group_bits = math.lcm(bits, 8)
    return group_bits // bits, group_bits // 8
