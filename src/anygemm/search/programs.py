"""From buffers to the back ends' search programs. Selection and binding are cached."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from anygemm import cpu
from anygemm.arrays.library import HOST, Buffer
from anygemm.binding import describe
from anygemm.contract.descriptor import BitOp, Epilogue
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.preference import Preference
from anygemm.contract.program import Geometry
from anygemm.contract.scaling import Scales
from anygemm.contract.search import (
    MergeDescriptor,
    Merger,
    Metric,
    RowCounter,
    SearchDescriptor,
    SearchProgram,
    SearchRunner,
)
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.scaled import scaled_of
from anygemm.shapes import Product

MAX_CACHED = 1024


class Request(NamedTuple):
    """What is asked, apart from the rows. `k` is None in a range search."""

    metric: Metric
    k: int | None
    index_format: Format = Format.int64
    preference: Preference = Preference()
    capacity: int = 0


class Plan:
    """One search of rows with known strides. `program` is None where no back end fuses it."""

    def __init__(
        self, product: Product, alignments: tuple[int, int], request: Request, has_row_counts: bool, device: int
    ) -> None:
        self._product = product
        self.descriptor = describe_search(product, alignments, request, has_row_counts)
        self.program: SearchProgram | None
        try:
            self.program = _select(self.descriptor, device, request.preference)
        except Unsupported:
            self.program = None

    @property
    def workspace_size(self) -> int:
        """The scratch bytes of the fused search."""
        return self.program.workspace_size if self.program else 0

    @functools.cached_property
    def runner(self) -> SearchRunner:
        """Binding may compile a kernel."""
        assert self.program is not None
        geometry, a_scaled, b_scaled = self._product
        scales = (a_scaled.scales if a_scaled else Scales(), b_scaled.scales if b_scaled else Scales())
        return self.program.bind(geometry.a, geometry.b, scales)


def plan_search(queries: Buffer, rows: Buffer, request: Request, device: int, has_row_counts: bool = False) -> Plan:
    """The plan for buffers that are on `device`."""
    alignments = queries.pointer % FULL_ALIGNMENT, rows.pointer % FULL_ALIGNMENT
    return _plan(product_of(queries, rows), alignments, request, has_row_counts, device, settings_of(device))


def describe_search(
    product: Product, pointers: tuple[int, int], request: Request, has_row_counts: bool = False
) -> SearchDescriptor:
    """The descriptor of the queries and rows at these addresses."""
    geometry, *scaled = product
    bit_op: BitOp | None = None
    if geometry.a.format is geometry.b.format is Format.bin and not any(scaled):
        bit_op = "xor" if request.metric == "hamming" else "and"
    return SearchDescriptor(
        product=describe(product, (*pointers, 0, 0), Epilogue(), bit_op, ("row", "column", "row", "row")),
        metric=request.metric,
        k=request.k,
        capacity=request.capacity,
        has_row_counts=has_row_counts,
        index_format=request.index_format,
    )


def product_of(queries: Buffer, rows: Buffer, out_format: Format = Format.float32) -> Product:
    """The queries times the transposed rows."""
    a, b = queries.storage, rows.storage.mT
    if a.bitorder == b.bitorder == "big" and (a.packed_axis, b.packed_axis) == (-1, -2) and a.shape[1] % 8 == 0:
        # Whole bytes in one order give the same sums in any other, so neither side needs converting.
        scaled = queries.scales or rows.scales
        a, b = (each if scaled else each._replace(bitorder="little") for each in (a, b))
    out = Storage.dense(out_format, (a.shape[0], b.shape[1]))
    return Product(Geometry(a, b, out, None, None, None), scaled_of(queries), scaled_of(rows.mT))


def scale_pointers(queries: Buffer, rows: Buffer) -> tuple[int, ...]:
    """The addresses that follow the others in a scaled product."""
    if not (queries.scales or rows.scales):
        return ()
    absent = (None,) * len(Scales._fields)
    parts = (part for each in (queries, rows) for part in (each.scales.parts if each.scales else absent))
    return tuple(part.pointer if part else 0 for part in parts)


def settings_of(device: int) -> Hashable:
    """The settings that selection reads, which belong in the key of any cache."""
    return (cpu.get_instruction_set(), cpu.get_num_threads()) if device == HOST else None


def row_counter(rows: Buffer) -> RowCounter:
    """What counts the bits of these rows."""
    if rows.device == HOST:
        from anygemm.cpu import search as on_cpu

        return on_cpu.row_counter(rows.storage)
    from anygemm.cuda import search, target_of

    return search.row_counter(rows.storage, target_of(rows.device), math.gcd(FULL_ALIGNMENT, rows.pointer))


@functools.lru_cache(MAX_CACHED)
def merger(descriptor: MergeDescriptor, device: int) -> Merger:
    """What merges two results."""
    if device == HOST:
        from anygemm.cpu import search as on_cpu

        return on_cpu.merger(descriptor)
    from anygemm.cuda import search, target_of

    return search.merger(descriptor, target_of(device))


@functools.lru_cache(MAX_CACHED)
def _plan(
    product: Product, alignments: tuple[int, int], request: Request, counted: bool, device: int, settings: Hashable
) -> Plan:
    return Plan(product, alignments, request, counted, device)


def _select(descriptor: SearchDescriptor, device: int, preference: Preference) -> SearchProgram:
    descriptor.check_fusable()
    if device == HOST:
        from anygemm.cpu import search as on_cpu

        return on_cpu.select(descriptor, preference)
    from anygemm.cuda import search, target_of

    return search.select(descriptor, target_of(device), preference)
