"""From buffers to the back ends' search programs."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer
from anygemm.contract.descriptor import Epilogue
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.metrics import Metric
from anygemm.contract.operand import Operand
from anygemm.contract.preference import Preference
from anygemm.contract.program import Binding, Program
from anygemm.contract.screening import Encoding
from anygemm.contract.search import GatherDescriptor, SearchDescriptor
from anygemm.cpu import search as on_cpu
from anygemm.cuda import search as on_gpu
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.product.describing import descriptor_of
from anygemm.runtime.cache import cached
from anygemm.runtime.site import Site
from anygemm.search.chunks import row_count
from anygemm.search.stretches import Stretch


class Question(NamedTuple):
    """What is asked, apart from the rows. The fields are those of `SearchDescriptor`."""

    metric: Metric
    k: int | None
    index_format: Format = Format.int64
    preference: Preference = Preference()
    capacity: int = 0
    keeps_all: bool = False
    pairs_dot: bool = False
    ranks_bounds: bool = False


class SearchPlan:
    """One search of rows with known strides. `program` is None where no back end fuses it."""

    def __init__(self, queries: Buffer, stretch: Stretch, question: Question, device: int) -> None:
        self.operands = {slot: buffer.operand for slot, buffer in as_product(queries, stretch.rows).items()}
        self.descriptor = describe_search(queries, stretch, question)
        self.program: Program[Any] | None
        try:
            self.program = _select(self.descriptor, device, question.preference)
        except Unsupported:
            self.program = None

    @property
    def workspace_size(self) -> int:
        """The scratch bytes of the fused search."""
        return self.program.workspace_size if self.program else 0

    def bind(self) -> Binding:
        """The steps of the fused search, with the queries in the slot "a" and the rows in "b"."""
        assert self.program is not None
        return self.program.bind(self.operands)


def plan_search(queries: Buffer, stretch: Stretch, question: Question, device: int) -> SearchPlan:
    """The plan for buffers that are on `device`."""
    key = ("search", queries.signature, stretch.rows.signature, question, device, tuple(stretch.slots))
    return cached(key, lambda: SearchPlan(queries, stretch, question, device))


def describe_search(queries: Buffer, stretch: Stretch, question: Question) -> SearchDescriptor:
    """The descriptor of a search of these buffers."""
    buffers = as_product(queries, stretch.rows)
    a, b = (buffer.operand for buffer in buffers.values())
    out = Operand(Storage.dense(Format.float32, (a.storage.shape[0], b.storage.shape[1])))
    are_bits = a.storage.format is b.storage.format is Format.bin and not (a.scaling or b.scaling)
    pointers = {slot: buffer.pointer for slot, buffer in buffers.items()}
    bit_op = question.metric.bit_op if are_bits else None
    return SearchDescriptor(
        product=descriptor_of({"a": a, "b": b, "out": out}, pointers, Epilogue(), bit_op),
        has_row_counts=bool(stretch.row_counts),
        has_codes=bool(stretch.codes),
        is_masked=bool(stretch.allowed),
        **{name: value for name, value in question._asdict().items() if name != "preference"},
    )


def score_format(queries: Buffer, rows: Buffer, metric: Metric) -> Format:
    """The format of the scores of any search of these."""
    if metric.on_bits:  # They may still be bools.
        return Format.float32 if metric.is_ratio else Format.int32
    return describe_search(queries, Stretch(rows), Question(metric, None)).score_format


def as_product(queries: Buffer, rows: Buffer) -> dict[str, Buffer]:
    """The queries as "a", and the transposed rows as "b"."""
    buffers, (a, b) = {"a": queries, "b": rows.mT}, (queries.storage, rows.storage)
    is_big = a.bitorder == b.bitorder == "big" and a.packed_axis == b.packed_axis == -1 and a.shape[1] % 8 == 0
    if not is_big or queries.scaling or rows.scaling:
        return buffers
    # Whole bytes in one order give the same sums in any other, so neither side needs converting.
    return {slot: each._replace(storage=each.storage._replace(bitorder="little")) for slot, each in buffers.items()}


def run_plan(
    site: Site, plan: SearchPlan, queries: Buffer, stretch: Stretch, outputs: dict[str, Buffer], threshold: float = 0
) -> None:
    """Queue a fused search."""
    buffers = as_product(queries, stretch.rows) | stretch.slots | outputs
    site.run(("scan", plan), plan.bind, buffers, stretch.base, threshold)


def bind_pass(name: str, descriptor: Hashable, device: int) -> Binding:
    """The steps of one of the functions that both back ends have."""
    if device == HOST:
        steps: Binding = getattr(on_cpu, name)(descriptor)
    else:
        steps = getattr(on_gpu, name)(descriptor, cuda.target_of(device))
    return steps


def run_pass(site: Site, name: str, descriptor: Hashable, buffers: Mapping[str, Buffer]) -> None:
    """Queue them."""
    site.run((name, descriptor), functools.partial(bind_pass, name, descriptor, site.device), buffers)


def count_rows(site: Site, rows: Buffer, counts: Buffer) -> None:
    """Sum the squares of each row."""
    storage, alignment = rows.storage, math.gcd(FULL_ALIGNMENT, rows.pointer)
    bind = functools.partial(on_cpu.count_rows, storage)
    if site.device != HOST:
        bind = functools.partial(on_gpu.count_rows, storage, cuda.target_of(site.device), alignment)
    site.run(("count", storage, alignment), bind, {"bits": rows, "counts": counts})


def encoding_of(rows: Buffer, metric: Metric) -> Encoding:
    """What `find_centre` and `encode` take."""
    return Encoding(rows.operand, metric, math.gcd(FULL_ALIGNMENT, rows.pointer))


def gather(site: Site, source: Buffer, places: Buffer, destination: Buffer) -> None:
    """Copy the rows that `places` names, and zero those where it is negative. The arrays have contiguous rows."""
    storage = destination.storage
    descriptor = GatherDescriptor(
        count=row_count(destination),
        row_bytes=math.prod(storage.slots[1:]) * storage.slot_bytes,
        source_stride=source.storage.strides[0],
        destination_stride=storage.strides[0],
    )
    run_pass(site, "gather", descriptor, {"source": source.codes, "places": places, "destination": destination.codes})


def relabelling(count: int, format: Format) -> GatherDescriptor:
    """Turns so many row numbers into the int64 ids that "source" has for them, or into the low halves of those."""
    size = format.bits // 8
    return GatherDescriptor(
        count=count, row_bytes=size, source_stride=8, destination_stride=size, place_format=format, fill=0xFF
    )


def _select(descriptor: SearchDescriptor, device: int, preference: Preference) -> Program[Any]:
    descriptor.check_fusable()
    if device == HOST:
        return on_cpu.select(descriptor, preference)
    return on_gpu.select(descriptor, cuda.target_of(device), preference)
