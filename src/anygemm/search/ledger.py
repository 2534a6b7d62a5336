"""Which id each row of an index has, and which rows have been removed.

A row keeps its place until the index is compacted. A ledger is never changed, except past its own size, so a search
that holds one is not disturbed.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.contract.search import MISSING
from anygemm.errors import InvalidProblem
from anygemm.forks import lazy
from anygemm.runtime.site import Site, host_buffer
from anygemm.search.chunks import take_rows
from anygemm.search.ranking import Array


class Mirrored(NamedTuple):
    """A vector on the host, perhaps with room to grow, and the same on the index's device."""

    host: Array
    buffer: Buffer

    @classmethod
    def of(cls, keeper: Site, values: Array) -> Mirrored:
        return cls(values, keeper.bring(host_buffer(values)))

    def appended(self, keeper: Site, size: int, values: Array) -> Mirrored:
        """With these values after its first `size`."""
        end = size + len(values)
        if end > len(self.host):
            spare = np.zeros(max(size + size // 2 - end, 0), self.host.dtype)
            return Mirrored.of(keeper, np.concatenate((self.host[:size], values, spare)))
        self.host[size:end] = values
        if keeper.device != HOST:
            keeper.copy(host_buffer(self.host[size:end]), take_rows(self.buffer, size, end))
        return self


@dataclass(frozen=True, eq=False)
class SortedIds:
    """Some ids in order, and their rows."""

    keeper: Site
    ids: Array
    rows: Array

    @classmethod
    def of(cls, keeper: Site, ids: Array, rows: Array) -> SortedIds:
        order = np.argsort(ids, kind="stable")
        return cls(keeper, ids[order], rows[order])

    @lazy
    def slots(self) -> dict[str, Buffer]:
        """Both on the device."""
        return {"ids": self.keeper.bring(host_buffer(self.ids)), "rows": self.keeper.bring(host_buffer(self.rows))}


@dataclass(frozen=True, eq=False)
class Ledger:
    """The rows of an index, of which `live` have not been removed.

    Attributes:
        keeper: Where its arrays are.
        numbered: How many row numbers have been given out as ids, or None if the caller gives the ids.
        ids: None while each row's id is its place.
        alive: A byte for each row, or None while all are.
        runs: The ids, in runs that each have over twice the length of the next. So adding never sorts them all.
        reach: The largest magnitude of an id.
    """

    keeper: Site
    size: int = 0
    live: int = 0
    numbered: int | None = 0
    ids: Mirrored | None = None
    alive: Mirrored | None = None
    runs: tuple[SortedIds, ...] = field(default=())
    reach: int = 0

    @classmethod
    def of_rows(cls, keeper: Site, count: int) -> Ledger:
        """Rows that are numbered from 0."""
        return cls(keeper, count, count, count, reach=count)

    def added(self, count: int, ids: Array | None) -> Ledger:
        """With more rows. It refuses ids that are repeated or present."""
        if ids is None and self.numbered is None:
            raise InvalidProblem("the index has ids, so the new rows need them too; pass ids=")
        if ids is not None:
            self._check_new(ids)
        size, keeper = self.size, self.keeper
        numbered = None if ids is not None or self.numbered is None else self.numbered + count
        alive = self.alive and self.alive.appended(keeper, size, np.ones(count, np.uint8))
        grown = replace(self, size=size + count, live=self.live + count, numbered=numbered, alive=alive)
        if ids is None and not self.ids:
            return replace(grown, reach=grown.size)
        ids = np.arange(count) + (self.numbered or 0) if ids is None else ids
        if self.ids:
            column, runs = self.ids.appended(keeper, size, ids), [*self.runs]
        else:
            places = np.arange(size)
            column, runs = Mirrored.of(keeper, np.concatenate((places, ids))), [SortedIds(keeper, places, places)]
        runs = grown._merged([*runs, SortedIds.of(keeper, ids, np.arange(size, size + count))])
        reach = max(self.reach, int(ids.max(initial=0)), -int(ids.min(initial=0)))
        return replace(grown, ids=column, runs=tuple(runs), reach=reach)

    def without(self, rows: Array) -> Ledger:
        """With these distinct live rows removed."""
        alive = self.alive.host.copy() if self.alive else np.ones(self.size, np.uint8)
        alive[rows] = 0
        return replace(self, live=self.live - len(rows), alive=Mirrored.of(self.keeper, alive))

    def compacted(self) -> Ledger:
        """For the live rows alone."""
        return replace(Ledger(self.keeper).added(self.live, self.live_ids()), numbered=self.numbered)

    def find(self, ids: Array) -> Array:
        """The live row of each id, or `MISSING`."""
        if not self.ids:
            return self._if_alive(np.where((ids >= 0) & (ids < self.size), ids, MISSING))
        found = np.full(len(ids), MISSING)
        for run in self.runs:
            places = np.minimum(np.searchsorted(run.ids, ids), len(run.ids) - 1)
            np.maximum(found, self._if_alive(np.where(run.ids[places] == ids, run.rows[places], MISSING)), out=found)
        return found

    def live_rows(self) -> Array:
        """Their places, in order."""
        return np.flatnonzero(self.alive.host[: self.size]) if self.alive else np.arange(self.size)

    def live_ids(self) -> Array:
        """Their ids, in a new array."""
        return self.labelled(self.live_rows())

    def labelled(self, rows: Array) -> Array:
        """Turn rows, or `MISSING`, into ids where they are."""
        if self.ids and self.size:
            flat = rows.reshape(-1)
            for start in range(0, len(flat), 1 << 16):
                some = flat[start : start + (1 << 16)]
                some[...] = np.where(some < 0, MISSING, self.ids.host[some])
        return rows

    def places_in(self, length: int) -> Mirrored | None:
        """Where each row is in an array that the caller keeps beside the index, or None if it is at its own place.

        Such an array has an entry for each live row, or for each row number that was ever given out.
        """
        if length == self.live:
            return self._live_places if self.alive else None
        return self._numbered_places

    @property
    def lengths(self) -> tuple[int, ...]:
        """Those that `places_in` takes."""
        return (self.live,) if self.numbered in (None, self.live) else (self.live, self.numbered or 0)

    @lazy
    def _live_places(self) -> Mirrored:
        return self._placing(np.arange(self.live))

    @lazy
    def _numbered_places(self) -> Mirrored:
        return self._placing(self.live_ids())

    def _placing(self, places: Array) -> Mirrored:
        column = np.full(self.size, MISSING)
        column[self.live_rows()] = places
        return Mirrored.of(self.keeper, column)

    def _if_alive(self, rows: Array) -> Array:
        return np.where(self.alive.host[rows], rows, MISSING) if self.alive else rows

    def _merged(self, runs: list[SortedIds]) -> list[SortedIds]:
        while len(runs) > 1 and len(runs[-2].ids) <= 2 * len(runs[-1].ids):
            ids, rows = (np.concatenate([getattr(each, name) for each in runs[-2:]]) for name in ("ids", "rows"))
            is_live = self._if_alive(rows) >= 0  # A removed row's id may have come back.
            runs[-2:] = [SortedIds.of(self.keeper, ids[is_live], rows[is_live])]
        return [each for each in runs if len(each.ids)]

    def _check_new(self, ids: Array) -> None:
        in_order = np.sort(ids)
        if len(repeated := in_order[1:][in_order[1:] == in_order[:-1]]):
            raise InvalidProblem(f"ids has {repeated[0]} more than once; give each row its own")
        if len(present := in_order[self.find(in_order) >= 0]):
            raise InvalidProblem(f"the index already has the id {present[0]}; remove it first, or use another")
        if (in_order == MISSING).any():
            raise InvalidProblem(f"ids has {MISSING}, which marks a missing result; use another")
