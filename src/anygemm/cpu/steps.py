"""What the native passes share: their batch axes, their threads and their step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.contract.program import Slots
from anygemm.cpu.settings import MOST_THREADS, get_num_threads
from anygemm.formats.storage import Storage
from anygemm.native import native

_CYCLES_PER_THREAD = 40_000  # Less work than this does not repay a thread.


class SlotStep(NamedTuple):
    """A native job on the arrays in some slots."""

    job: native.SmallProducts | native.Quantizer | native.Conversion
    slots: Sequence[str]
    threads: int

    def link(self, slots: Slots, device: int) -> native.Step:
        get_num_threads()  # The first call tells the native module.
        return self.job.step([slots[name] for name in self.slots], self.threads)


def useful_threads(cycles: float) -> int:
    """The most threads that so much work repays."""
    return min(int(cycles // _CYCLES_PER_THREAD) + 1, MOST_THREADS)


def batch_axes(sizes: Sequence[int], storages: Sequence[Storage | None]) -> list[tuple[int, list[int]]]:
    """The first axes of some arrays, as `Batch` in native/batch.h. An array that is None stays where it is."""
    axes = [(size, [each.strides[axis] if each else 0 for each in storages]) for axis, size in enumerate(sizes)]
    return [axis for axis in axes if axis[0] != 1] or [(1, [0] * len(storages))]
