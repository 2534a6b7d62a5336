"""What the engines share: their interface, and the cutting of a call into pieces that fit the workspace."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.operand import Operands, storages_of
from anygemm.contract.program import Step
from anygemm.contract.scaling import PARTS
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format

# One row for each rectangle of the result, as `Piece` in native/nest.h: the byte offsets of that product's matrices,
# then its first row, its rows, its first column and its columns, and then the offsets of its parts.
Pieces = NDArray[np.int64]
ROW, ROWS, COLUMN, COLUMNS = 5, 6, 7, 8
_PART_FIELDS = dict(enumerate(itertools.product("ab", PARTS), COLUMNS + 1))
OFFSET_FIELDS = {"a": 0, "b": 1, "out": 2, "c": 3, "bias": 4} | {
    f"{operand}.{name}": field for field, (operand, name) in _PART_FIELDS.items() if PARTS[name] != "line"
}
FIELDS = COLUMNS + 1 + len(_PART_FIELDS)


class Summary(NamedTuple):
    """What an engine tells the plan about itself."""

    architecture: str
    kernel: str
    instruction: str
    passes: tuple[str, ...]
    math_precision: tuple[Format, Format]
    accumulator: Format
    bit_stable: bool
    workspace_size: int
    notes: tuple[str, ...]


class Engine(Protocol):
    """One way to compute products that are not empty."""

    @property
    def summary(self) -> Summary:
        """What runs."""

    def bind(self, operands: Operands) -> Callable[[Pieces], Step]:
        """Fix the strides. The rectangles come later, because a grouped product learns them at each call."""


def whole_products(operands: Operands) -> Pieces:
    """One piece for each product of the batch."""
    *batch, m, n = operands["out"].storage.shape
    pieces = np.zeros((*batch, FIELDS), np.int64)
    for slot, storage in storages_of(operands).items():
        if slot in OFFSET_FIELDS:
            for index, stride in zip(np.indices(batch, sparse=True), storage.strides, strict=False):
                pieces[..., OFFSET_FIELDS[slot]] += index * stride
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
