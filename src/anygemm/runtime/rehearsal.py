"""A call's launches ahead of time, for a framework that will bring the buffers and the stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from anygemm.arrays.libraries.stand_ins import ADDRESS_BITS, NOTES, Notes, StandIn
from anygemm.contract.program import NOWHERE, Place, Slots, lay_out
from anygemm.native import native

ScalarLaunch = tuple[native.Step, complex, complex]


@contextlib.contextmanager
def rehearsing() -> Iterator[Notes]:
    """Collect the stand-ins that are made in the block, and the runs on them."""
    token = NOTES.set(notes := Notes())
    try:
        yield notes
    finally:
        NOTES.reset(token)


def link(notes: Notes, buffers: Sequence[StandIn], seed: StandIn | None = None) -> tuple[list[ScalarLaunch], int]:
    """The launches, and the bytes of their workspace. Their pointers are those of `buffers`, and then that one's.

    Stochastic rounding takes its seed from the 8 bytes of `seed`, which is among the buffers.
    """
    bindings = [run.call.bind() for run in notes.runs]
    layouts = [lay_out(binding.scratch) for binding in bindings]
    places: dict[int, Place] = {array.number: (index, 0) for index, array in enumerate(buffers)}
    between = {str(array.number): array.storage.extent[1] for array in notes.arrays if array.number not in places}
    starts, size = lay_out({"scratch": max((size for _, size in layouts), default=0), **between})

    def in_workspace(offset: int) -> Place:
        return (len(buffers), offset) if size else NOWHERE

    def place_of(pointer: int) -> Place:
        number, offset = divmod(pointer, 1 << ADDRESS_BITS)
        index, start = places[number] if number in places else in_workspace(starts[str(number)])
        return index, start + offset

    launches = []
    for run, binding, (offsets, _) in zip(notes.runs, bindings, layouts, strict=True):
        slots = Slots({"seed": places[seed.number]} if seed else {})
        slots |= {name: place_of(pointer) for name, pointer in run.pointers.items()}
        slots |= {name: in_workspace(offset) for name, offset in offsets.items()}
        launches += [(step.link(slots, run.call.device), *run.scalars) for step in binding.steps]
    return launches, size
