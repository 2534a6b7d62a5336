"""A kernel launch as data, and its packing for the native launcher."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.contract.program import Place, Slots
from anygemm.contract.rows import Count, Formula, at_most_rows, terms_of
from anygemm.cuda.runtime import loading
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.errors import Unsupported
from anygemm.formats.storage import round_up
from anygemm.native import native

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MOST_BLOCKS = 2**31 - 1
# `CUtensorMapSwizzle` by the bytes of a box's row, and `CUtensorMapL2promotion` by the bytes fetched at once.
_SWIZZLES, _PROMOTIONS = {32: 1, 64: 2, 128: 3}, {128: 2, 256: 3}
_OPERATIONS = dict(native.Operation.__members__)


class Address(NamedTuple):
    """A place relative to one of the slots of a run."""

    slot: str
    offset: int = 0


class Scalar(NamedTuple):
    """One of the two numbers that come with each run, passed as two doubles."""

    number: int


class TensorMap(NamedTuple):
    """Bytes in three dimensions, innermost first, as TMA sees them. Rows of 32, 64 or 128 bytes are swizzled."""

    address: Address
    sizes: tuple[int, Count, int]
    strides: tuple[int, int]
    box: tuple[int, Count]


Field = Count | Address | Scalar


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel whose one parameter is its tensor maps (None leaves one blank) and then its 64-bit fields."""

    source: KernelSource
    blocks: Count
    threads: tuple[int, int]
    fields: Sequence[Field]
    maps: Sequence[TensorMap | None] = ()
    shared_bytes: int = 0

    @property
    def parameter_bytes(self) -> int:
        """The size of the kernel's parameter struct."""
        words = sum(2 if isinstance(field, Scalar) else 1 for field in self.fields)
        return round_up(_MAP_BYTES * len(self.maps) + 8 * words, _MAP_ALIGNMENT if self.maps else 8)

    def link(self, slots: Slots, device: int) -> native.Step:
        return _linked([(self, slots)], self.blocks, device)


class JointLaunch(NamedTuple):
    """Launches of one kernel as one: `struct Joint`. Each comes with the slots of the call that stand for its own."""

    launches: Sequence[Launch]
    names: Sequence[Mapping[str, str]]
    blocks: int

    def link(self, slots: Slots, device: int) -> native.Step:
        parts = [(each, slots.renamed(names)) for each, names in zip(self.launches, self.names, strict=True)]
        return _linked(parts, self.blocks, device)


def _linked(parts: Sequence[tuple[Launch, Slots]], blocks: Count, device: int) -> native.Step:
    """Pack all but what changes from run to run."""
    if (most := at_most_rows(blocks)) > _MOST_BLOCKS:
        raise Unsupported(f"the problem needs {most:,} blocks, more than one launch has; cut it into parts")
    block, addresses, scalars, counts, maps = b"", [], [], [], []
    for launch, slots in parts:
        maps += [(len(block) + _MAP_BYTES * i, _tensor_map(each, slots)) for i, each in enumerate(launch.maps) if each]
        end, words = len(block) + launch.parameter_bytes, list[int]()
        block += bytes(_MAP_BYTES * len(launch.maps))
        for field in launch.fields:
            if isinstance(field, int):
                words.append(field)
                continue
            at = len(block) + 8 * len(words)
            if isinstance(field, Address):
                addresses.append((at, _place(field, slots)))
            elif isinstance(field, Formula):
                counts.append((at, _formula(field)))
            else:
                scalars.append((at, field.number))
                words.append(0)
            words.append(0)
        block = (block + struct.pack(f"{len(words)}q", *words)).ljust(end, b"\0")
    assert len(block) <= native.MOST_PARAMETER_BYTES
    return native.Launch(
        kernel=loading.kernel_on(device, launch.source),
        block=block,
        addresses=addresses,
        scalars=scalars,
        counts=counts,
        maps=maps,
        blocks=_formula(blocks),
        threads=launch.threads,
        shared_bytes=launch.shared_bytes,
    )


def _place(address: Address, slots: Slots) -> Place:
    pointer, offset = slots[address.slot]
    return pointer, offset + address.offset


def _formula(count: Count) -> list[tuple[native.Operation, int]]:
    terms = terms_of(count)
    assert len(terms) <= native.MOST_TERMS
    return [(_OPERATIONS[name], number) for name, number in terms]


def _tensor_map(tensor_map: TensorMap, slots: Slots) -> native.TensorMap:
    return native.TensorMap(
        place=_place(tensor_map.address, slots),
        sizes=[_formula(size) for size in tensor_map.sizes],
        strides=tensor_map.strides,
        box=[_formula(size) for size in tensor_map.box],
        swizzle=_SWIZZLES.get(tensor_map.box[0], 0),
        # Fetching two lines at once helps only where rows start on a line.
        promotion=_PROMOTIONS[128 if tensor_map.strides[0] % 128 else 256],
    )
