"""Rows of a database with all that goes with them."""

from __future__ import annotations

from typing import NamedTuple

from anygemm.arrays.buffer import Buffer
from anygemm.search.chunks import row_count, take_rows


class Stretch(NamedTuple):
    """Rows, the number of the first, and any of the slots that `SearchDescriptor` names."""

    rows: Buffer
    base: int = 0
    row_counts: Buffer | None = None
    codes: Buffer | None = None
    terms: Buffer | None = None
    allowed: Buffer | None = None
    centre: Buffer | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return row_count(self.rows)

    @property
    def slots(self) -> dict[str, Buffer]:
        """What comes with the rows."""
        return {name: each for name, each in zip(self._fields[2:], self[2:], strict=True) if each}

    @property
    def columns(self) -> dict[str, Buffer]:
        """The slots that have an entry for each row."""
        return {name: each for name, each in self.slots.items() if name != "centre"}

    @property
    def without_codes(self) -> Stretch:
        """The same with no int8 copy."""
        return self._replace(codes=None, terms=None, centre=None)

    def part(self, start: int, stop: int) -> Stretch:
        """Some of the rows, of which the first starts a block of scales."""
        return self.beside(start, take_rows(self.rows, start, stop))

    def beside(self, start: int, rows: Buffer) -> Stretch:
        """The part from `start` on, whose rows are these."""
        columns = {name: take_rows(each, start, start + row_count(rows)) for name, each in self.columns.items()}
        return Stretch(rows, self.base + start, centre=self.centre, **columns)

    def allowing(self, allowed: Buffer | None) -> Stretch:
        """With its share of a byte for each row of the whole database."""
        return self._replace(allowed=allowed and take_rows(allowed, self.base, self.base + self.size))
