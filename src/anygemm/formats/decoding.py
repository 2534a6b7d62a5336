"""From codes to their exact values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format


@functools.cache
def code_dtype(format: Format) -> np.dtype[Any]:
    """The NumPy dtype of one code: the format's own where NumPy has it, else an unsigned integer."""
    if format is Format.tf32:
        return np.dtype(np.float32)
    if format is Format.bfloat16:
        return np.dtype(np.uint16)
    return np.dtype(format.dtype_name if format.bits > 8 or format is Format.int8 else np.uint8)


@functools.cache
def value_table(format: Format) -> NDArray[Any]:
    """The value of each code of a format of up to 8 bits, as read-only int8, uint8 or float32."""
    if format.bits > 8:
        raise InvalidProblem(f"{format} has {format.bits} bits; only formats of up to 8 have a table of values")
    codes = np.arange(1 << format.bits)
    table = _float_values(codes, format) if format.family == "float" else decode(codes.astype(np.uint8), format)
    table.flags.writeable = False
    return table


def decode(codes: NDArray[Any], format: Format) -> NDArray[Any]:
    """The values of codes that lie one to an item. Bits above the format's own are ignored."""
    if format is Format.bfloat16:
        return np.asarray(np.left_shift(codes, 16, dtype=np.uint32)).view(np.float32)
    if format.bits > 8 or format is Format.uint8:
        return codes
    if format is Format.int8:
        return codes.view(np.int8)
    if format is Format.bool:
        return np.asarray(codes != 0).view(np.uint8)
    if format.is_packed:
        codes = np.asarray(codes.astype(np.uint8, copy=False) & ((1 << format.bits) - 1))
    if format.family == "float":
        return np.asarray(value_table(format)[codes])
    if format.family == "signed":
        sign = 1 << format.bits - 1
        return np.asarray((codes.view(np.int8) ^ sign) - sign)
    return codes


def _float_values(codes: NDArray[Any], format: Format) -> NDArray[np.float32]:
    steps = 1 << format.mantissa_bits
    negative, magnitude = np.divmod(codes, steps << format.exponent_bits)
    exponent, mantissa = np.divmod(magnitude, steps)
    if format is Format.e8m0:
        values = np.ldexp(format.smallest_step, exponent)
    else:
        significand = np.where(exponent > 0, steps + mantissa, mantissa)
        values = np.ldexp(significand * format.smallest_step, np.maximum(exponent - 1, 0))
    special = np.where((mantissa == 0) & (format.specials == "ieee"), np.inf, np.nan)
    values = np.where(values > format.largest, special, values)
    return np.where(negative, -values, values).astype(np.float32)
