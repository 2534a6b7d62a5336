"""Cutting an array into slabs, so that NumPy's temporaries stay small."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from anygemm.formats.storage import Storage, round_up

Slab = tuple[slice, ...]

SLAB_ELEMENTS = 1 << 16  # A slab's temporaries stay in the cache.
PACKED_STEP = 64  # So many codes of any width fill whole slots.


def slabs(shape: tuple[int, ...], packed_axis: int | None = None) -> Iterator[Slab]:
    """In C order, with the last axes whole where they fit. Along a packed axis, each starts on a slot."""
    steps, room = [1] * len(shape), SLAB_ELEMENTS
    if packed_axis is not None:
        room //= max(min(shape[packed_axis], PACKED_STEP), 1) if packed_axis != -1 else 1
    for axis in reversed(range(len(shape))):
        steps[axis] = max(min(shape[axis], room), 1)
        room //= steps[axis]
    if packed_axis is not None:
        steps[packed_axis] = round_up(steps[packed_axis], PACKED_STEP)
    pairs = list(zip(shape, steps, strict=True))
    for starts in itertools.product(*(range(0, size, step) for size, step in pairs)):
        yield tuple(slice(start, min(start + step, size)) for start, (size, step) in zip(starts, pairs, strict=True))


def cut_out(storage: Storage, slab: Slab) -> tuple[Storage, int]:
    """The storage of a slab, and its offset in bytes."""
    first = storage._replace(shape=tuple(cut.start for cut in slab)).slots
    offset = sum(slots * stride for slots, stride in zip(first, storage.strides, strict=True))
    return storage._replace(shape=tuple(cut.stop - cut.start for cut in slab)), offset
