"""The order of a search's launches, and the lists through which they pass candidates.

For each block of queries, `search/start.cuh` clears their lists. Then, for each sample (see `sampling.py`), a scan
fills the lists and `search/select.cuh` turns them into the next limits. The last sample is the whole database, and its
selection is the result. A range search is one scan with fixed limits, and a top-1 search of a few rows is one scan
that keeps only the best.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from anygemm.contract.search import SearchDescriptor
from anygemm.cuda.constants import Constants
from anygemm.cuda.parameters import Placed, matrix_fields, problem_traits
from anygemm.cuda.pipelines.kernel import STRIP_ROWS
from anygemm.cuda.runtime.launch import Address, Field, Launch, Scalar
from anygemm.cuda.search.passes import THREADS, order_constants, plain_launch
from anygemm.cuda.search.sampling import Sampling, choose_sampling
from anygemm.cuda.target import Target
from anygemm.formats.storage import round_up

MOST_FUSED_K = 1024
_BLOCK_QUERIES, _RESCORED_BLOCK_QUERIES, _LISTLESS_BLOCK_QUERIES = 4096, 1024, 2**17
_LIST_BYTES = 200 * 10**6  # The lists of one block.
_MOST_CAPACITY = 2**15
_MOST_ROWS_FOR_ONE = 2**14  # With more, limits rule out nearly all rows at less cost.
_CAPACITY_FOR_ONE = 46
_BOUND_INFLATION = 5  # About how many bounds reach a limit for each score that does.

Kept = Literal["Candidates", "Matches", "AllKeys", "BestKey", "AllScores"]  # As in `search/keys.cuh`.


class Stage(NamedTuple):
    """One scan, of the multiples of `row_step`. A retry takes only the queries that the scans before it gave up."""

    kept: Kept
    row_step: int = 1
    is_last: bool = True
    is_retry: bool = False


def _finds_one(descriptor: SearchDescriptor) -> bool:
    return descriptor.k == 1 and descriptor.product.n <= _MOST_ROWS_FOR_ONE


def block_queries(descriptor: SearchDescriptor, rescores: bool = False) -> int:
    """How many queries are scanned together."""
    if _finds_one(descriptor) or descriptor.keeps_all:
        # Their codes take scratch, and they are read from the cache once for each tile of rows.
        most = max(_LISTLESS_BLOCK_QUERIES // -(-descriptor.product.k // 128) // 1024, 1) * 1024
    else:
        most = _RESCORED_BLOCK_QUERIES if rescores else _BLOCK_QUERIES
    return min(descriptor.product.m, most)


class Rounds:
    """The stages of a search in which a block's scan of all rows takes `scan_time` microseconds.

    With `rescores`, scans find bounds, and selections turn those that matter into scores.
    """

    def __init__(
        self,
        descriptor: SearchDescriptor,
        target: Target,
        scan_time: float,
        *,
        rescores: bool = False,
        list_bytes: int = _LIST_BYTES,
    ) -> None:
        self._descriptor, self._target, self._rescores = descriptor, target, rescores
        self.block, k, n = block_queries(descriptor, rescores), descriptor.k, descriptor.product.n
        if k is None:
            self.sampling = Sampling((1,), descriptor.capacity)
            self.stages = [Stage("AllScores" if descriptor.keeps_all else "Matches")]
        elif _finds_one(descriptor):
            self.sampling = Sampling((1,), _CAPACITY_FOR_ONE * rescores)
            self.stages = [Stage("BestKey", is_last=not rescores), *[Stage("Candidates")] * rescores]
        else:
            block, found = max(self.block, 1), k * _BOUND_INFLATION if rescores else k
            most = min(list_bytes // (8 * block) - k, _MOST_CAPACITY)
            steps, capacity = choose_sampling(block, n, min(found, n), scan_time, most)
            # Rescoring a long list costs far less than a retry does.
            self.sampling = Sampling(steps, round_up(min(most, n) if rescores else capacity, 2))
            has_room = -(-n // steps[0]) <= self.sampling.capacity
            self.stages = [
                Stage("AllKeys" if has_room and step == steps[0] else "Candidates", step, step == 1) for step in steps
            ]
        if k and rescores and n > self.sampling.capacity:
            self.stages += self._retries(k)
        self._list_stride = round_up(self.sampling.capacity + k, 2) if k and self.sampling.capacity else 0

    def _retries(self, k: int) -> list[Stage]:
        """Bounds that tie leave a poor limit, so the sparsest sample whose limit keeps the lists short comes first."""
        if _finds_one(self._descriptor):
            return [Stage("BestKey", is_retry=True)]
        *samples, last = (each._replace(is_retry=True) for each in self.stages)
        return [*[each for each in samples if 2 * k * each.row_step <= self.sampling.capacity][:1], last]

    @property
    def blocks(self) -> Iterator[range]:
        """The queries of each."""
        m = self._descriptor.product.m
        return (range(first, min(first + self.block, m)) for first in range(0, m, max(self.block, 1)))

    @property
    def scratch(self) -> dict[str, int]:
        """The slots of `struct Search`."""
        scratch = {"limits": 8 * self.block, "found": 4 * self.block, "lists": 8 * self.block * self._list_stride}
        return scratch | ({"settled": 8 * self.block, "retries": 4 * (self.block + 1)} if self._rescores else {})

    @property
    def names(self) -> tuple[str, ...]:
        """For the SKU."""
        names = [
            f"scan one row in {each.row_step:,} for limits"
            for each in self.stages
            if not (each.is_last or each.is_retry)
        ]
        if self._descriptor.k:
            names.append("rescore the candidates" if self._rescores else "select from the candidates")
        return (*names, *["scan the values for unproved queries"] * self.stages[-1].is_retry)

    def explain(self) -> list[str]:
        """The room that it takes."""
        room = f"room for {self.sampling.capacity:,} candidates a query, {self.block:,} queries at a time"
        return [room] if self._descriptor.k else []

    def rows_in(self, stage: Stage) -> int:
        """How many a scan visits."""
        return -(-self._descriptor.product.n // stage.row_step)

    def constants(self, stage: Stage | None = None) -> Constants:
        """Those of `search/keys.cuh`, and for a stage those of `search/collector.cuh`."""
        constants = {**order_constants(self._descriptor), "BATCH_RANK": 1, **problem_traits()}
        return {**constants, "Kept": f"struct {stage.kept}", "RESCORES": self.rescores(stage)} if stage else constants

    def rescores(self, stage: Stage) -> bool:
        """Whether its keys are bounds that are to be rescored."""
        return self._rescores and not stage.is_retry

    def fields(self, queries: range, stage: Stage) -> list[Field]:
        """`struct Search`."""
        slots = ["limits", "found", "lists", "scores", "indices", "query_indices", "matches", "allowed"]
        slots += ["settled", "retries", "query_terms", "terms"]
        sizes = [self._descriptor.k or 0, self.sampling.capacity, self._list_stride, queries.start, len(queries)]
        sizes += [stage.row_step, self.rows_in(stage), stage.kept == "AllKeys", stage.is_last, stage.is_retry]
        return [*map(Address, slots), *sizes, Scalar(0), Scalar(1)]

    def start(self, queries: range, interleaving: tuple[Placed, Placed, int] | None = None) -> Launch:
        """`interleaving` is the queries, their copy with a row of ones in each strip, and the bytes of a row."""
        source, copy, row_bytes = interleaving or (None, None, 0)
        strip_queries, lanes = STRIP_ROWS - bool(copy), 32 if copy or self._descriptor.k != 1 else 1
        constants = {"IS_RANGE": self.stages[0].kept == "Matches", "STRIP_QUERIES": strip_queries, "LANES": lanes}
        fields = [
            *self.fields(queries, self.stages[0]),
            *matrix_fields(source, ()),
            *matrix_fields(copy, ()),
            row_bytes,
        ]
        rows = scan_rows(len(queries), strip_queries) or 1
        return plain_launch("search/start.cuh", {**self.constants(), **constants}, self._target, lanes * rows, fields)

    def select(
        self, queries: range, stage: Stage, pairs: tuple[Constants, Sequence[Field]] | None = None
    ) -> list[Launch]:
        """The selection after a scan, if there is one. `pairs` describes `struct Pairs`, for a stage that rescores."""
        if not self._descriptor.k:
            return []
        rescores = self.rescores(stage)
        own, fields = pairs if pairs and rescores else ({"RESCORING_BLOCKS": 0}, ())
        file, threads = ("select_one", 1) if _finds_one(self._descriptor) else ("select", THREADS)
        constants = {**self.constants(), **own, "RESCORES": rescores, "MOST_K": MOST_FUSED_K}
        fields, prelude = [*self.fields(queries, stage), *fields], "#define READS_PAIRS" * rescores
        return [plain_launch(f"search/{file}.cuh", constants, self._target, len(queries) * threads, fields, prelude)]


def scan_rows(queries: int, strip_queries: int) -> int:
    """The rows of a scan's left operand."""
    return queries if strip_queries == STRIP_ROWS else -(-queries // strip_queries) * STRIP_ROWS
