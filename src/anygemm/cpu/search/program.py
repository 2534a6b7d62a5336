"""A search is the loop nest of a product, with an epilogue that keeps only the best scores."""

from __future__ import annotations

import ctypes
import math
from dataclasses import replace

import numpy as np

from anygemm.contract.descriptor import BitOp, GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.preference import Preference
from anygemm.contract.program import Geometry
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.search import SearchDescriptor, SearchPointers, SearchProgram, SearchRunner, search_sku
from anygemm.cpu.kernels import native
from anygemm.cpu.nest import CACHE_LINE, NestRoute
from anygemm.cpu.reading import most_streamed_rows
from anygemm.cpu.route import COLUMN, COLUMNS, FIELDS, ROW, ROWS, Pieces, cut
from anygemm.cpu.scales import bind_scales
from anygemm.cpu.search.counts import row_counter
from anygemm.cpu.selection import check_preference
from anygemm.cpu.settings import get_instruction_set, get_num_threads
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format

LISTS_BYTES = 16 << 20  # More queries than have their lists in this take another pass over the database.
_MOST_ROWS = (1 << 32) - 1  # A key has 32 bits for its row.
_SLICES, _LEAST_SLICE_ROWS = 64, 1024
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_KEYS_PER_THREAD = 4096  # Sorting fewer does not repay a thread.
_NO_RANK = 1 << 31


def select(descriptor: SearchDescriptor, preference: Preference) -> SearchProgram:
    """The program for a search on the current instruction set. It runs nothing."""
    check_preference(preference)
    descriptor.check_fusable()
    if descriptor.product.n > _MOST_ROWS:
        raise Unsupported(f"the database has {descriptor.product.n:,} rows; the fused search stops at {_MOST_ROWS:,}")
    return CpuSearch(descriptor, get_instruction_set(), preference.batch_invariant)


class CpuSearch:
    """A `contract.search.SearchProgram` on the host."""

    def __init__(self, descriptor: SearchDescriptor, instruction_set: str, batch_invariant: bool) -> None:
        self._descriptor = descriptor
        product, k = _product_of(descriptor), descriptor.k
        fixed_order = batch_invariant and not product.sum_format.is_integer
        self._route = NestRoute(
            product,
            instruction_set,
            streams=0 < product.m <= most_streamed_rows(product) and not fixed_order,
            slice_columns=max(product.n // _SLICES, _LEAST_SLICE_ROWS),
        )
        summary = self._route.summary

        # Lists have cache lines of their own, as different threads write them.
        self._list_bytes = 0 if k is None else round_up(8 * (k + 1), CACHE_LINE)
        self._together = max(min(product.m, self._route.piece_rows, LISTS_BYTES // max(self._list_bytes, 1)), 1)
        counts_queries = descriptor.metric == "tanimoto"
        self._counts_rows = counts_queries and not descriptor.has_row_counts
        self._lists_at = round_up(summary.workspace_size, CACHE_LINE)
        self._query_counts_at = self._lists_at + CACHE_LINE + self._together * self._list_bytes
        self._row_counts_at = self._query_counts_at + 4 * product.m * counts_queries
        self.workspace_size = self._row_counts_at + 4 * product.n * self._counts_rows

        counting = ["count the bits of a"] * counts_queries + ["count the bits of b"] * self._counts_rows
        self.sku = search_sku(
            descriptor,
            backend="cpu",
            architecture=summary.architecture,
            kernel=summary.kernel,
            instruction=summary.instruction,
            passes=(*counting, *summary.passes),
        )

    def explain(self) -> list[str]:
        """One line for each choice made."""
        bar = "the threshold" if self._descriptor.k is None else "each query's k-th best so far"
        return [*self._route.summary.notes, f"sums are compared with {bar} while they are in the cache"]

    def bind(self, queries: Storage, database: Storage, scales: tuple[Scales, Scales] = NO_SCALES) -> SearchRunner:
        """Fix the strides."""
        descriptor = self._descriptor
        m, n, k = descriptor.product.m, descriptor.product.n, descriptor.k or 0
        unwritten = Storage.dense(Format.float32, (0, 0))
        geometry = Geometry(queries, database, unwritten, None, None, None)
        prepare = self._route.bind_pieces(geometry, bind_scales(descriptor.product, scales))
        starts = range(0, m if n else 0, self._together)
        passes = [
            (first, count := min(self._together, m - first), prepare(self._slices(first, count))) for first in starts
        ]
        count_queries = row_counter(queries) if descriptor.metric == "tanimoto" else None
        count_rows = row_counter(database.mT) if self._counts_rows else None
        fields = len(SearchPointers._fields)

        def run(pointers: tuple[int, ...], index_base: int, threshold: float, stream: int) -> None:
            at = SearchPointers(*pointers[:fields])
            lists = round_up(at.workspace + self._lists_at, CACHE_LINE)
            query_counts = at.workspace + self._query_counts_at
            row_counts = at.workspace + self._row_counts_at if count_rows else at.row_counts
            if count_queries:
                count_queries(at.queries, query_counts, stream)
            if count_rows:
                count_rows(at.database, row_counts, stream)
            if not k:
                ctypes.memset(at.count, 0, 8)
            for first, count, multiply in passes:
                ctypes.memset(lists, 0, count * self._list_bytes)
                search = native.Search(
                    metric=native.Metric[descriptor.metric],
                    has_float_scores=descriptor.score_format is Format.float32,
                    query_counts=query_counts,
                    row_counts=row_counts,
                    scores=at.scores,
                    indices=at.indices,
                    index_bytes=descriptor.index_format.bits // 8,
                    index_base=index_base,
                    k=k,
                    first_query=first,
                    lists=lists,
                    list_stride=self._list_bytes // 8,
                    least_rank=0 if k else _least_rank(descriptor, threshold),
                    capacity=descriptor.capacity,
                    query_indices=at.query_indices,
                    match_count=at.count,
                )
                multiply((at.queries, at.database, 0, 0, 0, 0, at.workspace, *pointers[fields:]), 1, 0, search)
                if k:
                    search.finish(count, min(count * k // _KEYS_PER_THREAD + 1, get_num_threads()))

        return run

    def _slices(self, first_query: int, queries: int) -> Pieces:
        """In scattered order. Otherwise every row of a database sorted from worst to best would enter the lists."""
        whole = np.zeros((1, FIELDS), np.int64)
        whole[0, [ROW, ROWS, COLUMN, COLUMNS]] = first_query, queries, 0, self._descriptor.product.n
        slices = cut(whole, queries, self._route.piece_columns)
        return slices[np.argsort(np.arange(len(slices))[::-1] * _GOLDEN_RATIO % 1)]


def _product_of(descriptor: SearchDescriptor) -> GemmDescriptor:
    bit_op: BitOp | None = "xor" if descriptor.metric == "hamming" else "and" if descriptor.is_binary else None
    return replace(descriptor.product, bit_op=bit_op, out_format=descriptor.score_format, out_layout=Layout("strided"))


def _least_rank(descriptor: SearchDescriptor, threshold: float) -> int:
    """The rank, as native/search.cpp has it, of the worst score that matches."""
    if math.isnan(threshold):
        return _NO_RANK
    if descriptor.score_format is Format.int32:
        bounded = min(max(threshold, -2.0 * _NO_RANK), 2.0 * _NO_RANK)
        return ~math.floor(bounded) if descriptor.metric == "hamming" else math.ceil(bounded)
    with np.errstate(all="ignore"):
        least = np.float32(threshold)
        if float(least) < threshold:
            least = np.nextafter(least, np.float32(np.inf))
    bits = int(least.view(np.int32)) if least else 0
    return bits ^ (_NO_RANK - 1) if bits < 0 else bits
