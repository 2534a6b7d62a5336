"""The memory of an `Index`: rows in the layout that kernels read fastest, with room to grow."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from anygemm.arrays.library import HOST, Buffer
from anygemm.arrays.numpy_arrays import NUMPY
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.search import Metric
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format
from anygemm.search.chunks import chunk_rows, chunks_of, row_count, take_rows
from anygemm.search.programs import row_counter
from anygemm.search.scanning import Part
from anygemm.search.site import DRIVER, Site

_GROWTH = 1.5
_UNPACKED_BITS = 8  # Repacking on the host takes a byte for each bit.


class Segment(NamedTuple):
    """Rows that one run can search. Appending writes only past `size`, so a search under way is not disturbed."""

    room: Part  # All the rows that it has memory for.
    size: int

    @property
    def part(self) -> Part:
        """The rows in use."""
        rows, base, counts = self.room
        return Part(take_rows(rows, 0, self.size), base, counts and take_rows(counts, 0, self.size))

    def can_append(self, rows: Buffer) -> bool:
        """Whether these rows can share its arrays of scales."""
        mine = self.room.rows
        return _has_own_scales(mine) and _has_own_scales(rows) and _scaling(mine) == _scaling(rows)

    def appended(self, site: Site, rows: Buffer, metric: Metric) -> Segment:
        """The segment with more rows, in this memory or in a larger one."""
        room, size = self.room, self.size + row_count(rows)
        if size > row_count(room.rows):
            part = self.part
            room = _reserve(site, room.rows, max(size, int(_GROWTH * row_count(room.rows))), room.base, metric)
            _copy_rows(site, part.rows, take_rows(room.rows, 0, self.size))
            if part.counts and room.counts:
                site.copy(part.counts, take_rows(room.counts, 0, self.size))
        _fill(site, room, self.size, rows)
        return Segment(room, size)


def new_segment(site: Site, rows: Buffer, base: int, metric: Metric) -> Segment:
    """A copy of these rows."""
    room = _reserve(site, rows, row_count(rows), base, metric)
    _fill(site, room, 0, rows)
    return Segment(room, row_count(rows))


def _has_own_scales(rows: Buffer) -> bool:
    """Whether no row shares a scale with another."""
    return rows.scales is None or (rows.scales.block[0] == 1 and not any(rows.scales.parts[2:]))


def _scaling(rows: Buffer) -> Hashable:
    return rows.scales and (rows.scales.block, tuple(part and part.storage.format for part in rows.scales.parts))


def _reserve(site: Site, like: Buffer, count: int, base: int, metric: Metric) -> Part:
    """Memory for `count` rows. It is the driver's, so that it is bound to no library and no stream."""
    keeper = Site(NUMPY if site.device == HOST else DRIVER, site.device)
    storage = Storage.dense(like.storage.format if metric == "dot" else Format.bin, (count, like.storage.shape[1]))
    row_bytes = round_up(storage.strides[0], 1 if site.device == HOST else FULL_ALIGNMENT)
    block = keeper.dense(Format.uint8, count, row_bytes)
    rows = block._replace(storage=storage._replace(strides=(row_bytes, storage.slot_bytes)))
    if like.scales:
        shapes = [part and part.storage.shape for part in like.scales.parts]
        if _has_own_scales(like):
            shapes = [shape and (count, shape[1]) for shape in shapes]
        parts = zip(like.scales.parts, shapes, strict=True)
        arrays = tuple(part and keeper.dense(part.storage.format, *(shape or ())) for part, shape in parts)
        rows = rows._replace(scales=like.scales._replace(parts=arrays))
    return Part(rows, base, None if metric == "dot" else keeper.dense(Format.int32, count))


def _fill(site: Site, room: Part, start: int, rows: Buffer) -> None:
    stop = start + row_count(rows)
    place = take_rows(room.rows, start, stop)
    _copy_rows(site, rows, place)
    if room.counts and 0 not in place.storage.shape:
        with site.working(place) as (stream, _):
            row_counter(place)(place.pointer, take_rows(room.counts, start, stop).pointer, stream)


def _copy_rows(site: Site, source: Buffer, destination: Buffer) -> None:
    codes, place = source._replace(scales=None), destination._replace(scales=None)
    for start, chunk in chunks_of(codes, chunk_rows(codes) // _UNPACKED_BITS):
        site.copy(chunk, take_rows(place, start, start + row_count(chunk)))
    for part, copy in zip(source.with_scales[1:], destination.with_scales[1:], strict=True):
        site.copy(part, copy)
