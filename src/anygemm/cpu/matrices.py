"""Describing the arrays of a call to the native module."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.operand import Operands
from anygemm.formats import codec
from anygemm.formats.encoding import codes_by_high_half
from anygemm.formats.grid import grid_of
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native

_PACKINGS = {None: native.Packing.none, -1: native.Packing.along_rows, -2: native.Packing.along_columns}
UNCACHED_RESULT_BYTES = 32 << 20
_SIGNS = np.array([-1, 1], np.int8)

_tables: dict[tuple[Format, str], NDArray[Any]] = {}  # Never emptied: native matrices hold their addresses.


def matrix(storage: Storage, *, signs: bool = False, written: bool = False) -> native.Matrix:
    """The last two axes of `storage`. With `signs`, bits are -1 and 1."""
    format = storage.format
    coding = native.Coding.__members__.get(format, native.Coding.table)
    floats = integers = codes = limits = 0
    if coding is native.Coding.table and written:
        if format.family in ("bit", "bool") or grid_of(format).is_coarse:
            codes = _table_address(format, "codes", lambda: codes_by_high_half(format))
        else:
            grid = grid_of(format)
            codes = _table_address(format, "codes", lambda: _padded(grid.codes, 257, grid.nan_code))
            limits = _table_address(format, "limits", lambda: _padded(grid.limits, 256, np.iinfo(np.int64).max))
    elif coding is native.Coding.table:
        role, values = ("signs", _SIGNS) if signs and format is Format.bin else ("values", codec.value_table(format))
        floats = _table_address(format, f"float {role}", lambda: np.resize(values, 256).astype(np.float32))
        if format.is_integer:
            integers = _table_address(format, f"integer {role}", lambda: np.resize(values, 256).astype(np.int8))
    return native.Matrix(
        row_stride=storage.strides[-2],
        column_stride=storage.strides[-1],
        coding=coding,
        bits=format.bits,
        slot_bytes=storage.slot_bytes,
        packing=_PACKINGS[storage.packed_axis],
        big_bit_order=storage.packed_axis is not None and storage.bitorder == "big",
        floats=floats,
        integers=integers,
        codes=codes,
        limits=limits,
    )


def epilogue(
    descriptor: GemmDescriptor,
    operands: Operands,
    *,
    transposed: bool = False,
    uncached_bytes: float = UNCACHED_RESULT_BYTES,
    scales: Sequence[native.Scales | None] = (None, None),
) -> native.Epilogue:
    """The descriptor's steps over these arrays, or over their transposes. `scales` multiply the sums first."""

    def turned(storage: Storage) -> Storage:
        return storage.mT if transposed else storage

    out = operands["out"].storage
    c, bias = (operands[name].storage if name in operands else None for name in ("c", "bias"))
    if bias is not None:
        bias = bias._replace(strides=(0, bias.strides[-1]), shape=bias.shape[-2:])
    result_shape = out.shape[-2:] if descriptor.grouped else out.shape
    return native.Epilogue(
        out=matrix(turned(out), written=True),
        c=None if c is None else matrix(turned(c)),
        bias=None if bias is None else matrix(turned(bias)),
        c_is_factor=descriptor.epilogue._c_is_factor,
        has_alpha=descriptor.epilogue.alpha,
        activation=native.Activation[descriptor.epilogue.activation or "none"],
        bypass_cache=math.prod(result_shape) * out.slot_bytes >= uncached_bytes,
        a_scales=scales[0],
        b_scales=scales[1],
    )


def _table_address(format: Format, role: str, build: Callable[[], NDArray[Any]]) -> int:
    if (format, role) not in _tables:
        _tables.setdefault((format, role), build())  # Of two threads that race, both use the first one's table.
    return int(_tables[format, role].ctypes.data)


def _padded(table: NDArray[Any], size: int, filler: int) -> NDArray[Any]:
    return np.append(table, np.full(size - len(table), filler, table.dtype))
