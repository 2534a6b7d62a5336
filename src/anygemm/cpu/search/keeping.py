"""What a search on the host keeps of the scores that it is offered, and where."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import numpy as np

from anygemm.contract.program import HostStep
from anygemm.contract.search import SearchDescriptor
from anygemm.cpu.nest import CACHE_LINE
from anygemm.cpu.search.vectors import Addresses, vector_bits
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format
from anygemm.native import native

LISTS_BYTES = 16 << 20  # More queries than have their lists and copies in this take another pass over the database.
_LEAST_BLOCK_BYTES = 2 << 20
_NO_RANK = 1 << 31

# Offers the scores of some queries to a search: it takes the run's addresses, the first query and their number.
Offer = Callable[[native.Search, Addresses, int, int], object]


def most_queries(descriptor: SearchDescriptor, query_bytes: int) -> int:
    """How many share a pass over the database. Against a few rows, it pays more that their copies stay in the cache."""
    d = descriptor.product
    room = min(max(d.n * d.k * d.b_format.bits // 2, _LEAST_BLOCK_BYTES), LISTS_BYTES)
    return min(d.m, max(room // max(query_bytes + _list_bytes(descriptor), 1), 1))


def _list_bytes(descriptor: SearchDescriptor) -> int:
    """Lists have cache lines of their own, as different threads write them."""
    return round_up(8 * (descriptor.k + 1), CACHE_LINE) if descriptor.k else 0


class Keeper:
    """The lists of `together` queries."""

    def __init__(self, descriptor: SearchDescriptor, instruction_set: str, together: int) -> None:
        self._descriptor, self.loops = descriptor, native.search_loops(vector_bits(instruction_set))
        self._list_bytes, self.together = _list_bytes(descriptor), max(min(together, descriptor.product.m), 1)
        self.scratch = {"lists": CACHE_LINE + self.together * self._list_bytes}

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The first query and the number of them, for each pass over the database."""
        m = self._descriptor.product.m if self._descriptor.product.n else 0
        return [(first, min(self.together, m - first)) for first in range(0, m, self.together)]

    def step(self, offer: Offer, read_rows: Callable[[Addresses], native.Vectors] | None = None) -> HostStep:
        """The whole search. `read_rows` is for paired scores."""
        descriptor, blocks, k = self._descriptor, self.blocks, self._descriptor.k or 0
        metric, is_range = native.Metric[descriptor.metric.name], not (k or descriptor.keeps_all)
        has_float_scores, row_length = not descriptor.score_format.is_integer, descriptor.product.n

        def run(at: dict[str, int], index_base: float, threshold: float) -> None:
            lists = round_up(at["lists"], CACHE_LINE)
            if is_range:
                ctypes.memset(at["matches"], 0, 8)
            for first, count in blocks:
                ctypes.memset(lists, 0, count * self._list_bytes)
                search = native.Search(
                    loops=self.loops,
                    metric=metric,
                    has_float_scores=has_float_scores,
                    smallest_first=descriptor.metric.smallest_first,
                    query_counts=at.get("query_counts", 0),
                    row_counts=at.get("row_counts", 0),
                    allowed=at.get("allowed", 0),
                    scores=at["scores"],
                    indices=at.get("indices", 0),
                    index_bytes=descriptor.index_format.bits // 8,
                    index_base=int(index_base),
                    k=k,
                    first_query=first,
                    lists=lists,
                    list_stride=self._list_bytes // 8,
                    row_length=row_length * descriptor.keeps_all,
                    least_rank=_least_rank(descriptor, threshold) if is_range else 0,
                    capacity=descriptor.capacity,
                    query_indices=at.get("query_indices", 0),
                    match_count=at.get("matches", 0),
                    rows=read_rows(at) if read_rows else None,
                    query_values=at.get("query_values", 0),
                    query_terms=at.get("query_terms", 0),
                    row_terms=at.get("terms", 0),
                )
                offer(search, at, first, count)
                if k:
                    search.finish(count)

        return HostStep(run)


def _least_rank(descriptor: SearchDescriptor, threshold: float) -> int:
    """The rank, as native/kernels/ranks.h has it, of the worst score that matches."""
    if math.isnan(threshold):
        return _NO_RANK
    if descriptor.score_format is Format.int32:
        bounded = min(max(threshold, -2.0 * _NO_RANK), 2.0 * _NO_RANK)
        return ~math.floor(bounded) if descriptor.metric.smallest_first else math.ceil(bounded)
    threshold = -threshold if descriptor.metric.smallest_first else threshold
    with np.errstate(all="ignore"):
        least = np.float32(threshold)
        if float(least) < threshold:
            least = np.nextafter(least, np.float32(np.inf))
    bits = int(least.view(np.int32)) if least else 0
    return bits ^ (_NO_RANK - 1) if bits < 0 else bits
