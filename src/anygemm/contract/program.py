"""What a back end makes of a descriptor: passes, which become steps once the strides are known.

A step names the arrays that it uses by their slots, such as "a", "b.scale", "out", or the scratch "sums".
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from anygemm.contract.accuracy import Accuracy
from anygemm.contract.operand import Operands
from anygemm.contract.rows import Formula
from anygemm.contract.sku import KernelSku
from anygemm.formats.storage import round_up
from anygemm.native import native

WORKSPACE_ALIGNMENT = 16
_SCRATCH_ALIGNMENT = 256

# Which of a run's pointers a slot counts from, or -1 for none, and how many bytes.
Place = tuple[int, int]
NOWHERE: Place = (-1, 0)
Frame = TypeVar("Frame")


class Slots(dict[str, Place]):
    """The place of each slot. An array that is absent has the address 0."""

    __slots__ = ()

    def __missing__(self, name: str) -> Place:
        return NOWHERE

    @classmethod
    def at(cls, addresses: Mapping[str, int]) -> Slots:
        """Slots that never move. An offset is signed, and a number in place of an address may use all 64 bits."""
        return cls({name: (-1, ctypes.c_ssize_t(address).value) for name, address in addresses.items()})

    def renamed(self, names: Mapping[str, str]) -> Slots:
        """The slots of a step that has its own names for some."""
        return Slots(self | {own: self[other] for own, other in names.items()})


class Step(Protocol):
    """One launch, or one call of a CPU kernel. It trusts its addresses: the front end has checked them."""

    def link(self, slots: Slots, device: int) -> native.Step:
        """The step as the launcher runs it."""


class HostStep(NamedTuple):
    """A step in Python. Its function takes the address of each slot that is present, and the run's two scalars."""

    function: Callable[[dict[str, int], Any, Any], object]

    def link(self, slots: Slots, device: int) -> native.Step:
        function, places = self.function, tuple(slots.items())

        def run(pointers: list[int], first: complex, second: complex) -> None:
            pointers.append(0)
            function({name: pointers[index] + offset for name, (index, offset) in places}, first, second)

        return native.PythonStep(run)


def run_on_host(step: Step, at: Mapping[str, int], first: complex = 1, second: complex = 1) -> None:
    """Run a CPU step at these addresses, from a step that learns its work as it goes."""
    native.Runner([step.link(Slots.at(at), -1)]).run((), first, second, 0, 0)


class Renamed(NamedTuple):
    """A step whose slots are others of the call: `names` maps its own to those."""

    step: Step
    names: Mapping[str, str]

    def link(self, slots: Slots, device: int) -> native.Step:
        return self.step.link(slots.renamed(self.names), device)


class Shifted(NamedTuple):
    """A step whose arrays start some bytes into their slots."""

    step: Step
    offsets: Mapping[str, int]

    def link(self, slots: Slots, device: int) -> native.Step:
        moved = {name: (slots[name][0], slots[name][1] + offset) for name, offset in self.offsets.items()}
        return self.step.link(Slots(slots | moved), device)


class Binding(NamedTuple):
    """Steps in order, and the bytes of each scratch slot that they use."""

    steps: Sequence[Step] = ()
    scratch: Mapping[str, int] = {}

    def then(self, other: Binding) -> Binding:
        """These steps, and then the other's."""
        assert not self.scratch.keys() & other.scratch.keys()
        return Binding((*self.steps, *other.steps), {**self.scratch, **other.scratch})

    def then_reusing(self, other: Binding) -> Binding:
        """The same, where neither needs what the other leaves in scratch slots of the same name."""
        return Binding((*self.steps, *other.steps), shared_scratch(self.scratch, other.scratch))

    def renamed(self, names: Mapping[str, str]) -> Binding:
        """The same steps on other slots."""
        return Binding([Renamed(step, names) for step in self.steps], self.scratch)

    def shifted(self, offsets: Mapping[str, int]) -> Binding:
        """The same steps, further into some slots."""
        return Binding([Shifted(step, offsets) for step in self.steps], self.scratch) if any(offsets.values()) else self


class Pass(NamedTuple, Generic[Frame]):
    """One pass over memory. `bind` finds its arrays in the frame, and leaves there what it makes for later passes."""

    names: tuple[str, ...]  # In the SKU. The main kernel has none.
    bind: Callable[[Frame], Sequence[Step]]
    scratch: Mapping[str, int] = {}


class Program(Generic[Frame]):
    """The passes that a back end selected for one descriptor. Zero sizes are legal."""

    @property
    def passes(self) -> Sequence[Pass[Frame]]:
        """In order."""
        raise NotImplementedError

    @property
    def sku(self) -> KernelSku:
        """What runs."""
        raise NotImplementedError

    @property
    def accuracy(self) -> Accuracy:
        """What a product promises."""
        raise NotImplementedError

    def explain(self) -> list[str]:
        """One line for each choice made."""
        raise NotImplementedError

    def frame(self, operands: Operands, rows: Formula | None) -> Frame:
        """The arrays as the first pass finds them."""
        raise NotImplementedError

    @property
    def pass_names(self) -> tuple[str, ...]:
        """For the SKU."""
        return tuple(name for each in self.passes for name in each.names)

    @property
    def scratch(self) -> dict[str, int]:
        """The bytes of each scratch slot."""
        return {name: size for each in self.passes for name, size in each.scratch.items()}

    @property
    def workspace_size(self) -> int:
        """The bytes that a run needs for its scratch slots, at an address aligned to `WORKSPACE_ALIGNMENT`."""
        return lay_out(self.scratch)[1]

    def bind(self, operands: Operands, rows: Formula | None = None) -> Binding:
        """Fix the strides, which the descriptor's layouts admit.

        In a product, "a", "b", "out", "c" and "bias" are matrices with all the descriptor's batch axes, and stride 0
        where they repeat; "bias" has one row. With "offsets", the one batch axis counts groups. With `rows`, which is
        for a GPU, the steps serve any number of rows up to the descriptor's.
        """
        frame = self.frame(operands, rows)
        return Binding([step for each in self.passes for step in each.bind(frame)], self.scratch)


def shared_scratch(*needs: Mapping[str, int]) -> dict[str, int]:
    """The bytes of each scratch slot, for programs that use them one after another."""
    return {name: max(other.get(name, 0) for other in needs) for each in needs for name in each}


def lay_out(scratch: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """The offset of each scratch slot in the workspace, and the workspace's size."""
    offsets, size = {}, 0
    for name, wanted in scratch.items():
        offsets[name] = round_up(size, _SCRATCH_ALIGNMENT)
        size = offsets[name] + wanted
    return offsets, size
