"""The micro-kernels that this processor can run, by name."""

from __future__ import annotations

import functools
from typing import NamedTuple

from anygemm.native import native


class Found(NamedTuple):
    """A kernel, its name, and the instruction set that it is written for."""

    kernel: native.Kernel
    name: str
    instruction_set: str


@functools.cache
def kernel_sets() -> dict[str, dict[str, native.Kernel]]:
    """The kernels of each usable instruction set, best set first. Those of AVX-512 are cumulative."""
    sets = native.kernel_sets()
    shared: dict[str, native.Kernel] = {}
    for name in reversed([each for each in sets if each.startswith("avx512")]):
        sets[name] = shared = shared | sets[name]
    return sets


def look_for_kernel(instruction_set: str, *names: str, group: int = 0) -> Found | None:
    """In the best set from `instruction_set` down that has one, the first of these whose `b_group` divides `group`."""
    sets = list(kernel_sets().items())[list(kernel_sets()).index(instruction_set) :]
    found = (
        Found(kernels[name], name, each)
        for each, kernels in sets
        for name in names
        if name in kernels and group % kernels[name].b_group == 0
    )
    return next(found, None)


def find_kernel(instruction_set: str, name: str) -> Found:
    """A kernel that the portable set has, if no better one does."""
    found = look_for_kernel(instruction_set, name)
    assert found, name
    return found
