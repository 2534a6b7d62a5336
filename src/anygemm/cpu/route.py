"""What the two routes share: their interface, and the cutting of a call into pieces that fit the workspace."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.program import Geometry, Runner
from anygemm.cpu.scales import BothScales
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format

# One row for each rectangle of the result, as `Piece` in native/nest.h: the byte offsets of the matrices of a, b,
# out, c and bias, and then the first row, the rows, the first column and the columns; then the offsets of a's
# scale, zero and global scale, and of b's.
Pieces = NDArray[np.int64]
ROW, ROWS, COLUMN, COLUMNS = 5, 6, 7, 8
SCALE_FIELDS = (slice(9, 12), slice(12, 15))
FIELDS = 15
WORKSPACE = 6  # Its place among the pointers. Those of the scales follow.


class Summary(NamedTuple):
    """What a route tells the plan about itself."""

    architecture: str
    kernel: str
    instruction: str
    passes: tuple[str, ...]
    math_precision: tuple[Format, Format]
    accumulator: Format
    bit_stable: bool
    workspace_size: int
    notes: tuple[str, ...]


class Route(Protocol):
    """One way to compute products that are not empty."""

    @property
    def summary(self) -> Summary:
        """What runs."""

    def bind(self, geometry: Geometry, scales: BothScales) -> Callable[[Pieces], Runner]:
        """Fix the strides. The rectangles come later, because a grouped product learns them at each call."""


def whole_products(geometry: Geometry, scales: BothScales) -> Pieces:
    """One piece for each product of the batch."""
    *batch, m, n = geometry.out.shape
    pieces = np.zeros((*batch, FIELDS), np.int64)
    arrays = list(enumerate(geometry[:ROW]))
    for fields, each in zip(SCALE_FIELDS, scales, strict=True):
        arrays += enumerate(each.batched if each else (), fields.start)
    for field, storage in arrays:
        if storage is not None:
            for index, stride in zip(np.indices(batch, sparse=True), storage.strides, strict=False):
                pieces[..., field] += index * stride
    pieces[..., ROWS], pieces[..., COLUMNS] = m, n
    return pieces.reshape(-1, FIELDS)


def cut(pieces: Pieces, most_rows: int, most_columns: int) -> Pieces:
    """Smaller pieces. Those with the same columns are adjacent, so that their part of b is converted once."""
    for first, size, most in ((COLUMN, COLUMNS, most_columns), (ROW, ROWS, most_rows)):
        if pieces[:, size].max(initial=0) > most:
            counts = -(-pieces[:, size] // most)
            skipped = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * most
            pieces = np.repeat(pieces, counts, axis=0)
            pieces[:, first] += skipped
            pieces[:, size] = np.minimum(pieces[:, size] - skipped, most)
    return pieces


def even_part(total: int, most: int, step: int) -> int:
    """The size of the fewest near-equal parts of `total`: a multiple of `step`, within `most` if one fits."""
    parts = -(-total // max(most // step * step, step))
    return max(round_up(-(-total // max(parts, 1)), step), step)
