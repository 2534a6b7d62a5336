"""Rounding as arithmetic on whole arrays, in the spelling that NumPy, PyTorch and CuPy share."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from anygemm.arrays.buffer import Buffer
from anygemm.formats.table import Format
from anygemm.tensors.casting import from_host

LIBRARIES = ("numpy", "torch", "cupy")
_EXPONENT_FIELD = 0x7F800000


class Snapper:
    """Moves float32 quotients to a format's nearest values. `xp` is the module of the arrays' library."""

    def __init__(self, format: Format, beside: Buffer) -> None:
        self.format, self.beside = format, beside
        self.xp: Any = sys.modules[beside.library.name]
        if format.family == "book":
            book = np.unique(np.asarray(format.values))
            self._book = from_host(book, Format.float32, beside)
            self._midpoints = from_host(book[1:] / 2 + book[:-1] / 2, Format.float32, beside)

    def bounds(self, zero: Any) -> tuple[Any, Any]:
        """The least and the largest of `code - zero`."""
        lowest, largest = float(self.format.lowest), float(self.format.largest)
        return (lowest, largest) if zero is None else (lowest - zero, largest - zero)

    def snap(self, quotients: Any, bounds: tuple[Any, Any]) -> Any:
        """A new array of the nearest `code - zero`."""
        xp, format = self.xp, self.format
        if format.family == "book":
            return self._book[xp.searchsorted(self._midpoints, quotients)]
        values = quotients.clip(*bounds)
        if format.is_integer:
            return xp.round(values, out=values)
        binades = (values.view(xp.int32) & _EXPONENT_FIELD).view(xp.float32)
        steps = (binades * 2.0 ** (1 - format.precision)).clip(format.smallest_step, math.inf)
        return xp.round(values / steps) * steps

    def indices(self, numbers: Any) -> Any:
        """Host integers, beside the arrays."""
        return from_host(numbers, Format.int64, self.beside)


def dense(array: Any) -> Any:
    """The array in C order."""
    return array.reshape(-1).reshape(array.shape)
