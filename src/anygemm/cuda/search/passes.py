"""The passes that stand alone: rows' norms, merging two results, and the look-ups behind ids and filters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.contract.descriptor import simplest_scaling
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.operand import Operand
from anygemm.contract.program import Binding
from anygemm.contract.search import GatherDescriptor, MarkDescriptor, MergeDescriptor, SearchDescriptor
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, scaling_type
from anygemm.cuda.conversion import row_counts_launch
from anygemm.cuda.parameters import Placed, ceil_div, matrix_fields, scales_fields
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.cuda.target import Target
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

THREADS = 256


class Vectors(NamedTuple):
    """`struct Vectors`: the rows `[n, K]` in a slot, whose pointer `alignment` divides."""

    operand: Operand
    slot: str
    alignment: int

    @property
    def placed(self) -> Placed:
        """Their codes."""
        return Placed(self.operand.storage, Address(self.slot), min(self.alignment, FULL_ALIGNMENT))

    @property
    def is_plain(self) -> bool:
        """Whether a run of values takes no more than a wide load."""
        placed = self.placed
        return placed.has_contiguous_rows and placed.unit == FULL_ALIGNMENT and not self.operand.scaling

    def fields(self) -> list[Field]:
        """The struct."""
        scales = scales_fields(self.operand, self.slot, ())
        return [*matrix_fields(self.placed, ()), *scales, self.operand.storage.shape[1]]

    def constants(self, name: str = "Row") -> Constants:
        """Its template's arguments."""
        (storage, scaling, _), placed = self.operand, self.placed
        return {
            f"{name}Format": format_type(storage.format),
            f"{name}Scaling": scaling_type(scaling and simplest_scaling(scaling, storage.shape)),
            f"{name.upper()}_HAS_RUNS": placed.has_contiguous_rows and storage.bitorder == "little",
            f"{name.upper()}_ALIGNMENT": placed.unit,
            "BATCH_RANK": 1,
        }


def count_rows(rows: Storage, target: Target, alignment: int = 1) -> Binding:
    """Sums the squares of each row. `alignment` divides the pointer to them."""
    vectors = Vectors(Operand(rows), "bits", alignment)
    (count, length), bits = rows.shape, vectors.placed
    if count == 0:
        return Binding()
    if rows.format is Format.bin and length and length % 8 == 0 and vectors.is_plain:
        counts = Placed(Storage.dense(Format.int32, (1, count)), Address("counts"), 4)
        return Binding([row_counts_launch(bits, counts, target.architecture)])
    return Binding([norms_launch(vectors, range(count), "counts", Format.int32, target)])


def norms_launch(vectors: Vectors, rows: range, slot: str, format: Format, target: Target) -> Launch:
    """Writes these rows' sums of squares as int32, or their inverse roots as floats."""
    constants = {**vectors.constants(), "Norm": SUM_TYPES[format]}
    fields = [*vectors.fields(), Address(slot), rows.start, len(rows)]
    return plain_launch("search/counts.cuh", constants, target, 32 * len(rows), fields)


def merge(descriptor: MergeDescriptor, target: Target) -> Binding:
    """Merges two results."""
    if not (entries := descriptor.m * sum(descriptor.widths)):
        return Binding()
    fields: list[Field] = []
    for name, width in zip(("first", "second", "merged"), (*descriptor.widths, descriptor.k), strict=True):
        fields += [Address(f"{name}.scores"), Address(f"{name}.indices"), width]
    constants = order_constants(descriptor)
    return Binding([plain_launch("search/merge.cuh", constants, target, entries, [*fields, descriptor.m])])


def gather(descriptor: GatherDescriptor, target: Target) -> Binding:
    """Copies the rows that "places" names. Each pointer is as aligned as its rows."""
    d = descriptor
    if not d.count * d.row_bytes:
        return Binding()
    unit = math.gcd(FULL_ALIGNMENT, d.row_bytes, d.source_stride, d.destination_stride)
    units, slots = d.row_bytes // unit, map(Address, ("source", "destination", "places"))
    fields: list[Field] = [*slots, d.count, units, d.source_stride, d.destination_stride, d.fill]
    constants: Constants = {"Place": SUM_TYPES[d.place_format], "UNIT": unit}
    return Binding([plain_launch("search/gather.cuh", constants, target, d.count * units, fields)])


def mark(descriptor: MarkDescriptor, target: Target) -> Binding:
    """Allows the rows whose ids are wanted."""
    d = descriptor
    if not d.count:
        return Binding()
    wanted = Placed(Storage(d.format, (1, d.count), (0, d.stride), d.format.bits // 8), Address("wanted"), 1)
    fields = [*matrix_fields(wanted, ()), *map(Address, ("ids", "rows", "alive", "allowed")), d.count, d.size]
    constants: Constants = {"IdFormat": format_type(d.format), "BATCH_RANK": 1}
    return Binding([plain_launch("search/mark.cuh", constants, target, d.count, fields)])


def order_constants(descriptor: MergeDescriptor | SearchDescriptor) -> Constants:
    """The types of the results, and which come first."""
    return {
        "Score": SUM_TYPES[descriptor.score_format],
        "Index": SUM_TYPES[descriptor.index_format],
        "SMALLEST_FIRST": descriptor.metric.smallest_first,
    }


def plain_launch(
    file: str, constants: Constants, target: Target, threads: int, fields: Sequence[Field], prelude: str = ""
) -> Launch:
    """A launch of at least this many threads, in blocks of `THREADS`."""
    source = KernelSource(file, config_header({**constants, "THREADS": THREADS}, prelude), target.architecture)
    return Launch(source, ceil_div(threads, THREADS), (THREADS, 1), fields)
