"""The look-ups behind ids and filters."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.program import Binding, HostStep
from anygemm.contract.search import GatherDescriptor, MarkDescriptor
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_GATHERED_BYTES = 1 << 24


def gather(descriptor: GatherDescriptor) -> Binding:
    """Copies the rows that "places" names. With no "places", all are filled."""
    d = descriptor

    def rows_at(address: int, count: int, stride: int) -> NDArray[Any]:
        slots = codec.slots_at(Storage(Format.uint8, (count, d.row_bytes), (stride, 1), 1), address)
        return slots.view(f"u{d.row_bytes}")[:, 0] if d.row_bytes in (1, 4, 8) else slots

    def run(at: dict[str, int], first: complex, second: complex) -> None:
        destination = rows_at(at["destination"], d.count, d.destination_stride)
        fill = np.iinfo(destination.dtype).max // 255 * d.fill
        if "places" not in at:
            destination[...] = fill
            return
        places, step = _vector(at["places"], d.count, d.place_format), max(_GATHERED_BYTES // d.row_bytes, 1)
        source = rows_at(at["source"], int(places.max()) + 1, d.source_stride)
        for start in range(0, d.count, step):
            some, part = places[start : start + step], destination[start : start + step]
            is_missing = some < 0
            if len(source):
                part[...] = source[some]
            part[is_missing] = fill

    return Binding([HostStep(run)] if d.count * d.row_bytes else [])


def mark(descriptor: MarkDescriptor) -> Binding:
    """Allows the rows whose ids are wanted."""
    d = descriptor

    def run(at: dict[str, int], first: complex, second: complex) -> None:
        wanted = _vector(at["wanted"], d.count, d.format, d.stride)
        if d.is_numbered:
            rows = wanted[(wanted >= 0) & (wanted < d.size)]
        else:
            wanted = np.sort(wanted[wanted < 2**63].astype(np.int64))  # Look-ups in order stay in the cache.
            ids = _vector(at["ids"], d.size, Format.int64)
            places = np.minimum(np.searchsorted(ids, wanted), d.size - 1)
            rows = _vector(at["rows"], d.size, Format.int64)[places[ids[places] == wanted]]
        if len(rows):
            end = int(rows.max()) + 1
            alive = _vector(at["alive"], end, Format.uint8)[rows] if "alive" in at else 1
            _vector(at["allowed"], end, Format.uint8)[rows] = alive

    return Binding([HostStep(run)] if d.count and d.size else [])


def _vector(address: int, count: int, format: Format, stride: int | None = None) -> NDArray[Any]:
    storage = Storage.dense(format, (count,))
    return codec.slots_at(storage if stride is None else storage._replace(strides=(stride,)), address)
