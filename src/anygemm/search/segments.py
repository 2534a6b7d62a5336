"""The memory of an `Index`: rows in the layout that kernels read fastest, with room to grow."""

from __future__ import annotations

import mmap
from typing import NamedTuple

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.contract import screening
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.metrics import Metric
from anygemm.contract.scaling import PARTS
from anygemm.contract.search import has_exact_norms
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format
from anygemm.runtime.site import Site, downloaded, host_buffer
from anygemm.search.chunks import chunk_rows, chunks_of, row_count, take_rows
from anygemm.search.programs import count_rows, encoding_of, gather, run_pass
from anygemm.search.ranking import Array
from anygemm.search.row_scales import scaling_by_rows, with_row_scales
from anygemm.search.stretches import Stretch

_UNPACKED_BITS = 8  # Repacking on the host takes a byte for each bit.
_HALVES, _LEAST_SCREENED_HALVES = (Format.float16, Format.bfloat16), 256
# Spare room on the host is not in memory until it is written. On a GPU it is, but moving rows there is quick.
_SPARE_GPU_BYTES, _SPARE_GPU_SHARE = 1 << 20, 1 / 40


class Segment(NamedTuple):
    """Rows that one run can search. Appending writes only past `size`, so a search under way is not disturbed."""

    room: Stretch  # All the rows that it has memory for.
    size: int
    centred: int  # How many rows there were when the centre of its int8 copy was found.
    is_borrowed: bool = False  # The rows are the caller's.

    @property
    def used(self) -> Stretch:
        """The rows in use."""
        return self.room.part(0, self.size)


class Store(NamedTuple):
    """How an index keeps its rows. With `offloads` they are on the host, and only their int8 copy is on `device`."""

    metric: Metric
    device: int
    offloads: bool = False

    @property
    def keeper(self) -> Site:
        """Its memory is the driver's, so that it is bound to no library and no stream."""
        return _keeper(self.device)

    def screens(self, rows: Buffer) -> bool:
        """Whether such rows get an int8 copy. Short rows of 16 bits have a dot product that is fast enough."""
        format, length = rows.storage.format, rows.storage.shape[1]
        pays = self.offloads or self.metric.needs_norms or length >= _LEAST_SCREENED_HALVES
        is_wide = format is Format.float32 or (format in _HALVES and pays)
        return is_wide and not rows.scaling and length in screening.LENGTHS

    def new_segment(self, site: Site, rows: Buffer, base: int) -> Segment:
        """A copy of these rows or, if they are offloaded and read-only as a mapped file is, the rows themselves."""
        count, is_borrowed = row_count(rows), self.offloads and is_mapped(rows) and row_count(rows) > 0
        room = self._reserve(rows, count, base, is_borrowed)
        if not is_borrowed:
            _copy_rows(site, rows, room.rows)
        self._derive(site, room, recentres=True)
        return Segment(room, count, count, is_borrowed)

    def added(self, site: Site, last: Segment, rows: Buffer) -> list[Segment]:
        """What takes the place of the last segment, to hold these rows too."""
        held, base = last.used.rows, last.room.base
        if not last.size:
            return [self.new_segment(site, rows, base)]
        scaling = scaling_by_rows(held)
        if last.is_borrowed or scaling != scaling_by_rows(rows) or (scaling and scaling.group_axis):
            return [last, self.new_segment(site, rows, base + last.size)]
        if scaling != held.scaling:
            last = self.new_segment(site, with_row_scales(held), base)
        return [self._appended(site, last, with_row_scales(rows))]

    def keeping(self, site: Site, segment: Segment, places: Array, base: int) -> Segment:
        """A copy of the rows at these places."""
        used = segment.used
        room = self._reserve(kept := kept_rows(used.rows, places), len(places), base, is_borrowed=True)
        self._derive(site, room._replace(rows=kept), recentres=True)
        return Segment(room, len(places), len(places))

    def _appended(self, site: Site, segment: Segment, rows: Buffer) -> Segment:
        room, old, centred = segment.room, segment.size, segment.centred
        size, recentres = old + row_count(rows), False
        if size > room.size:
            used, recentres = segment.used, bool(room.codes) and size >= 2 * centred
            room = self._reserve(room.rows, max(size, room.size + _spare_rows(room.rows)), room.base)
            _copy_rows(site, used.rows, take_rows(room.rows, 0, old))
            if not recentres:
                room = room._replace(centre=used.centre)
                for name, column in room.part(0, old).columns.items():
                    site.copy(used.columns[name], column)
        _copy_rows(site, rows, take_rows(room.rows, old, size))
        self._derive(site, room.part(0 if recentres else old, size), recentres=recentres)
        return Segment(room, size, size if recentres else centred)

    def _reserve(self, like: Buffer, count: int, base: int, is_borrowed: bool = False) -> Stretch:
        keeper, metric, length = self.keeper, self.metric, like.storage.shape[1]
        format = Format.bin if metric.on_bits else like.storage.format
        rows = like if is_borrowed else _new_rows(HOST if self.offloads else self.device, like, format, count)
        if metric.on_bits or (metric.needs_norms and not like.scaling and has_exact_norms(length, format)):
            return Stretch(rows, base, row_counts=keeper.dense(Format.int32, count))
        if not self.screens(like):
            return Stretch(rows, base)
        width = screening.code_bytes(length)
        codes, terms = keeper.dense(Format.int8, count, width), keeper.dense(Format.float32, count, screening.TERMS)
        return Stretch(rows, base, codes=codes, terms=terms, centre=keeper.dense(Format.float32, width))

    def _derive(self, site: Site, stretch: Stretch, *, recentres: bool) -> None:
        """Fill in what comes with the rows."""
        rows = stretch.rows
        if 0 in rows.storage.shape:
            return
        if stretch.row_counts:
            count_rows(site, rows, stretch.row_counts)
        if not stretch.centre:
            return
        if recentres:
            beside = site if rows.device == site.device else _keeper(HOST)
            centre = beside.new(stretch.centre.storage)
            run_pass(beside, "find_centre", encoding_of(rows, self.metric), {"vectors": rows, "centre": centre})
            site.copy(centre, stretch.centre)
        for start, some in chunks_of(rows, stretch.size if rows.device == site.device else chunk_rows(rows)):
            part = stretch.beside(start, site.bring(some))
            run_pass(site, "encode", encoding_of(part.rows, self.metric), {"vectors": part.rows, **part.slots})


def is_mapped(rows: Buffer) -> bool:
    """Whether they are host rows that nobody can write through, such as those of a file that is mapped to be read."""
    array = rows.array
    while getattr(array, "base", None) is not None:
        array = array.base
    return rows.device == HOST and isinstance(array, mmap.mmap) and not rows.writable


def kept_rows(rows: Buffer, places: Array) -> Buffer:
    """A copy of some of a segment's rows, on their device."""
    site, rows = _keeper(rows.device), with_row_scales(rows, folds=False)
    if rows.storage.strides[1] != rows.storage.slot_bytes:  # A mapped file may be in any order.
        _copy_rows(site, rows, rows := _new_rows(rows.device, rows, rows.storage.format, row_count(rows)))
    kept, chosen = _new_rows(rows.device, rows, rows.storage.format, len(places)), site.bring(host_buffer(places))
    gather(site, rows, chosen, kept)
    for name, part in rows.parts.items():
        if PARTS[name] == "block":
            gather(site, site.bring(part), chosen, kept.parts[name])
        else:
            site.copy(part, kept.parts[name])
    site.wait()
    return kept


def _keeper(device: int) -> Site:
    return Site(NUMPY if device == HOST else DRIVER, device)


def _spare_rows(rows: Buffer) -> int:
    count = row_count(rows)
    if rows.device == HOST:
        return count // 2
    return min(count // 2, max(_SPARE_GPU_BYTES // max(rows.storage.strides[0], 1), int(count * _SPARE_GPU_SHARE)))


def _new_rows(device: int, like: Buffer, format: Format, count: int) -> Buffer:
    """Memory for `count` rows with the scaling of `like`, whose scales are each row's own unless it has as many."""
    keeper, storage = _keeper(device), Storage.dense(format, (count, like.storage.shape[1]))
    row_bytes = round_up(storage.strides[0], 1 if device == HOST else FULL_ALIGNMENT)
    block = keeper.dense(Format.uint8, count, row_bytes)
    rows = block._replace(storage=storage._replace(strides=(row_bytes, storage.slot_bytes)))
    parts = {}
    for name, part in like.parts.items():
        shape = part.storage.shape
        grows = PARTS[name] == "block" and count != row_count(like)
        parts[name] = keeper.dense(part.storage.format, *((count, shape[1]) if grows else shape))
    return rows._replace(scaling=like.scaling, parts=parts)


def _copy_rows(site: Site, source: Buffer, destination: Buffer) -> None:
    codes, place = source.codes, destination.codes
    if place.device != site.device:  # They are offloaded.
        site, codes = _keeper(HOST), downloaded(codes)
    for start, chunk in chunks_of(codes, chunk_rows(codes) // _UNPACKED_BITS):
        site.copy(chunk, take_rows(place, start, start + row_count(chunk)))
    for name, part in source.parts.items():
        site.copy(part, destination.parts[name])
