"""The block of named constants that configures a kernel. Nothing in it comes from a caller's text."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from anygemm.contract.scaling import PARTS, Scaling, formats_of
from anygemm.cuda.routes import Meaning
from anygemm.formats.decoding import value_table
from anygemm.formats.grid import grid_of
from anygemm.formats.table import Format

# A name in capitals is a value; any other is a type. A string is C++.
Constants = Mapping[str, int | bool | str]

_SPECIALS = {"ieee": "IEEE", "nan": "NAN_ONLY", "none": "NONE"}
# The narrow floats that `common/codec.cuh` has arithmetic for. Any other is a code book to the kernels.
_COMPUTED_FLOATS = (Format.e2m1, Format.e2m3, Format.e3m2, Format.e4m3, Format.e5m2, Format.e8m0)
SUM_TYPES = {
    Format.int32: "int",
    Format.int64: "i64",
    Format.uint64: "u64",
    Format.float32: "float",
    Format.float64: "double",
    Format.complex64: "Complex<float>",
    Format.complex128: "Complex<double>",
}


def is_looked_up(format: Format) -> bool:
    """Whether kernels find its values and codes in tables."""
    return not format.is_integer and format.bits <= 8 and format not in _COMPUTED_FLOATS


def format_type(format: Format, meaning: Meaning = Meaning.VALUE) -> str:
    """A row of the format table, as the kernels see it."""
    if meaning is Meaning.VALUE and is_looked_up(format):
        return _book_type(format)
    family = format.family.upper() if meaning is Meaning.VALUE else meaning.name
    fields = f"{format.exponent_bits}, {format.mantissa_bits}, Specials::{_SPECIALS[format.specials]}"
    return f"Format<{format.bits}, Family::{family}, {fields}>"


def numbers_type(type: str, values: Iterable[int]) -> str:
    """A list of whole numbers."""
    return f"Numbers<{type}, {', '.join(f'{value:d}ll' for value in values)}>"


@functools.lru_cache(64)
def _book_type(format: Format) -> str:
    grid = grid_of(format)
    values = numbers_type("u32", value_table(format).view(np.uint32).tolist())
    codes, limits = numbers_type("u8", grid.codes.tolist()), numbers_type("i64", [1 - 2**63, *grid.limits.tolist()])
    return f"Book<{format.bits}, {values}, {codes}, {limits}, {grid.nan_code}>"


def scaling_type(scaling: Scaling | None) -> str:
    """An operand's scales, as the kernels see them."""
    scaling = scaling or Scaling()
    formats = formats_of(scaling)
    types = ", ".join(format_type(formats[name]) if name in formats else "Absent" for name in PARTS)
    return f"Scaling<{types}, {scaling.group_axis or 0}, {scaling.block[0]:d}, {scaling.block[1]:d}>"


def float_literal(number: float) -> str:
    """The nearest float32."""
    return f"{float(np.float32(number)).hex()}f"


def rounding_constants(format: Format, is_stochastic: bool) -> Constants:
    """Those of `choose_neighbour` in `common/stochastic.cuh`."""
    return {
        "IS_STOCHASTIC": is_stochastic,
        "PRECISION": 0 if format.is_integer else -1 if format.family == "book" else format.precision,
        "LEAST_EXPONENT": int(math.log2(format.smallest_step)),
    }


def config_header(constants: Constants, wrapper: str = "") -> str:
    """The text of "config.cuh"."""
    lines = ["#pragma once", '#include "common/base.cuh"']
    for name, value in constants.items():
        text = str(value).lower() if isinstance(value, bool) else value
        lines.append(f"constexpr auto {name} = {text};" if name.isupper() else f"using {name} = {text};")
    return "\n".join([*lines, wrapper, ""])
