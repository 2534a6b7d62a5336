"""`method="search"`: each block tries several scales, and keeps the one with the least squared error.

Every step is rounded alike in each library, and sums have a fixed order, so all devices choose the same scales.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from anygemm.arrays.buffer import HOST
from anygemm.formats.quantizing import Scheme
from anygemm.formats.table import Format
from anygemm.tensors.casting import cast, dequantize
from anygemm.tensors.snapping import Snapper, dense

_TRIES = 11
# Elements at a time: the host's stay in its cache, and a GPU's outlast their launches.
_HOST_SLAB, _GPU_SLAB = 1 << 17, 1 << 24


def search_scales(
    snapper: Snapper, scheme: Scheme, values: Any, importance: Any, scale: Any, zero: Any, global_scale: Any
) -> None:
    """Improve the float32 `scale` and `zero` of one matrix in place. `importance` weights each column's errors."""
    xp, (rows, columns) = snapper.xp, scheme.block_sizes(values.shape)
    slab = _HOST_SLAB if snapper.beside.device == HOST else _GPU_SLAB
    step = max(slab // (rows * values.shape[1]), 1)
    size = math.prod(extent if each == -1 else each for each, extent in zip(scheme.block, values.shape, strict=True))
    # Clipping pays more in larger blocks. With no weights to tell which large elements a model can spare, clipping as
    # far as the squared error allows costs accuracy.
    depth = math.log2(size) - (3.4 if importance is None else 0)
    for start in range(0, len(scale), step):
        own, part = slice(start, start + step), values[start * rows : (start + step) * rows]
        weights = None if importance is None else _tiles(xp, xp.broadcast_to(importance, part.shape), rows, columns)
        if weights is None and (len(part) % rows or part.shape[1] % columns):
            weights = _tiles(xp, xp.ones_like(part), rows, columns)  # A code book may have no zero for the padding.
        first = scale[own].reshape(-1), None if zero is None else zero[own].reshape(-1)
        contest = _Contest(snapper, scheme, _tiles(xp, part, rows, columns), weights, *first, global_scale)
        contest.run(depth)
        scale[own] = contest.scale.reshape(scale[own].shape)
        if zero is not None:
            zero[own] = contest.zero.reshape(zero[own].shape)


class _Contest:
    """The best scale and zero point so far of each column of `tiles`."""

    def __init__(
        self, snapper: Snapper, scheme: Scheme, tiles: Any, weights: Any, scale: Any, zero: Any, global_scale: Any
    ) -> None:
        self._snapper, self._scheme, self._tiles, self._weights = snapper, scheme, tiles, weights
        self._first, self._global_scale, xp = scale, global_scale, snapper.xp
        self._high, self._low = xp.amax(tiles, 0).clip(0, math.inf), xp.amin(tiles, 0).clip(-math.inf, 0)
        self.scale, self.zero, self._error = scale, zero, self._error_of(scale, zero)

    def run(self, depth: float) -> None:
        """Try scales that clip up to `depth` codes, and then the scale that best fits the winner's codes."""
        for scale in self._stored(self._snapper.xp.stack(list(self._candidates(depth)))):
            self._enter(scale, self._centred_zero(scale))
        if self._scheme.scale_format is not Format.e8m0:
            quotients = self._tiles / self._whole(self.scale)
            codes = self._snapper.snap(quotients, self._snapper.bounds(self.zero))
            slope = self._sums(codes * quotients) / self._sums(codes * codes).clip(1e-30, math.inf)
            self._enter(self._stored(self.scale * slope), self.zero)

    def _candidates(self, depth: float) -> Iterator[Any]:
        format, xp = self._scheme.format, self._snapper.xp
        if self._scheme.scale_format is Format.e8m0:
            yield from (self._first * 2.0, self._first * 0.5)
            return
        step = 2.0**-format.bits
        reach = min(step * max(depth, 1.6), 0.7)
        factors = np.linspace(1 - reach, 1 + min(1.6 * step, 0.25), _TRIES).tolist()
        if self.zero is not None:
            sizes = [(self._high * 0.5 - self._low * 0.5) * (2 / (format.largest - format.lowest))]
        else:
            peak = xp.where(self._high >= -self._low, self._high, self._low)
            end = format.lowest if -format.lowest > format.largest else format.largest
            sizes = [peak * (1 / end)]  # A signed scale sends the largest element to the format's longer side.
            if format.family == "float":
                # Its steps are wide at the top, so a larger scale often fits better; an octave more repeats them.
                sizes, factors = [abs(sizes[0])], np.geomspace(min(1 - reach / 2, 0.95), 1.6, _TRIES).tolist()
            elif format.family == "book":
                sizes.append(-sizes[0])
        for size in sizes:
            size = size if self._global_scale is None else size / self._global_scale
            yield from (size * factor for factor in factors)

    def _stored(self, scales: Any) -> Any:
        """As their format holds them, and never zero."""
        xp, format = self._snapper.xp, self._scheme.scale_format
        sizes = abs(scales).clip(self._scheme.smallest_scale, format.largest)
        scales = xp.where(scales < 0, -sizes, sizes)
        return scales if format is Format.float32 else dequantize(cast(scales, format))

    def _centred_zero(self, scale: Any) -> Any:
        if self.zero is None:
            return None
        lowest, largest = self._snapper.bounds(None)
        middle = (self._high * 0.5 + self._low * 0.5) / scale
        return self._snapper.xp.round((lowest + largest) / 2 - middle).clip(lowest, largest)

    def _enter(self, scale: Any, zero: Any) -> None:
        xp, error = self._snapper.xp, self._error_of(scale, zero)
        wins = error < self._error  # Never for a block that holds NaN, which keeps its NaN scale.
        self._error, self.scale = xp.where(wins, error, self._error), xp.where(wins, scale, self.scale)
        if zero is not None:
            self.zero = xp.where(wins, zero, self.zero)

    def _error_of(self, scale: Any, zero: Any) -> Any:
        """In units of the first scale, so that squares neither overflow nor vanish."""
        quotients = self._tiles / self._whole(scale)
        errors = self._snapper.snap(quotients, self._snapper.bounds(zero))
        errors -= quotients
        errors *= errors
        ratio = scale / self._first
        return self._sums(errors) * (ratio * ratio)

    def _whole(self, scale: Any) -> Any:
        return scale if self._global_scale is None else scale * self._global_scale

    def _sums(self, terms: Any) -> Any:
        """The weighted sum of each column, by halves. It overwrites `terms`."""
        if self._weights is not None:
            terms *= self._weights
        count = len(terms)
        while count > 1:
            kept = (count + 1) // 2
            front = terms[: count - kept]
            front += terms[kept:count]
            count = kept
        return terms[0]


def _tiles(xp: Any, matrix: Any, rows: int, columns: int) -> Any:
    """Each block as a column, padded with zeros, so that a block's scale broadcasts along the long axis."""
    height, width = matrix.shape
    down, across = -(-height // rows), -(-width // columns)
    if (down * rows, across * columns) != (height, width):
        padded = xp.tile(xp.zeros_like(matrix[:1, :1]), (down * rows, across * columns))
        padded[:height, :width] = matrix
        matrix = padded
    blocks = xp.moveaxis(matrix.reshape(down, rows, across, columns), (1, 3), (0, 1))
    return dense(dense(blocks).reshape(rows * columns, down * across))
