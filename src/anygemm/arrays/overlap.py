"""Whether arrays share bytes. Only addresses are compared, so these work for any device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygemm.errors import InvalidProblem
from anygemm.formats.codec import slots_at
from anygemm.formats.storage import Storage

# The exact question is NP-hard. Only contrived strides need more steps than this, and they count as overlapping.
_MAX_WORK: Any = 1_000_000


def overlaps(first: Storage, first_pointer: int, second: Storage, second_pointer: int) -> bool:
    """Whether some byte belongs to both arrays. Interleaved ones need not share any."""
    (first_low, first_high), (second_low, second_high) = first.extent, second.extent
    if max(first_pointer + first_low, second_pointer + second_low) >= min(
        first_pointer + first_high, second_pointer + second_high
    ):
        return False
    try:
        return np.shares_memory(slots_at(first, first_pointer), slots_at(second, second_pointer), max_work=_MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(storage: Storage, pointer: int) -> bool:
    """Whether two slots of one array share a byte."""
    slots = storage.slots
    if 0 in slots:
        return False
    # Two slots first differ along some axis, and moving both by the same step changes nothing.
    for axis, count in enumerate(slots):
        if count > 1:
            rest = Storage(storage.format, slots[axis:], storage.strides[axis:], storage.slot_bytes)
            head, tail = (rest._replace(shape=(size, *slots[axis + 1 :])) for size in (1, count - 1))
            if overlaps(head, pointer, tail, pointer + storage.strides[axis]):
                return True
    return False


def same_elements(first: Storage, second: Storage) -> bool:
    """Whether, at one address, each element of one array would be the same element of the other."""

    def steps(storage: Storage) -> tuple[int, ...]:
        return tuple(stride if slots > 1 else 0 for slots, stride in zip(storage.slots, storage.strides, strict=True))

    return first._replace(strides=steps(first)) == second._replace(strides=steps(second))


class OverlapGuard:
    """Refuses an `out` that shares bytes with an input, unless that input is `c` and is exactly `out`."""

    __slots__ = ("_inputs", "_out", "_out_index")

    def __init__(self, storages: Mapping[str, Storage | None]) -> None:
        """`storages` has an entry named "out", and is in the order of the pointers that `check` gets."""
        out = storages["out"]
        assert out is not None
        self._out, self._out_index = out, list(storages).index("out")
        out_low, out_high = out.extent
        self._inputs = []
        for index, (name, storage) in enumerate(storages.items()):
            if storage is not None and name != "out":
                low, high = storage.extent
                may_be_out = name == "c" and same_elements(storage, out)
                # The ranges meet where the input's address, less out's, is strictly between the two bounds.
                self._inputs.append((index, out_low - high, out_high - low, name, storage, may_be_out))

    def check(self, pointers: Sequence[int]) -> None:
        """Raise if the arrays overlap at these addresses."""
        out_pointer = pointers[self._out_index]
        for index, low, high, name, storage, may_be_out in self._inputs:
            distance = pointers[index] - out_pointer
            if (
                low < distance < high
                and not (may_be_out and distance == 0)
                and overlaps(storage, pointers[index], self._out, out_pointer)
            ):
                remedy = "c may be exactly out, or apart from it" if name == "c" else "use a separate array for out"
                raise InvalidProblem(f"out shares memory with {name}, which it would overwrite too early; {remedy}")
