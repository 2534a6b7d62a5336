"""The passes of one search.

The operands are prepared as for a product. Then, for each block of queries, `search_start.cuh` clears their lists, and
for each sample (see `sampling.py`) a scan fills the lists and `search_select.cuh` turns them into the next limits.
The last sample is the whole database, and its selection is the result. A range search is one scan with fixed limits.
"""

import dataclasses

from anygemm.contract.program import Geometry
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.search import MOST_FUSED_K, SearchDescriptor, SearchPointers, SearchRunner, search_sku
from anygemm.cuda import costs
from anygemm.cuda.constants import SUM_TYPES, Constants
from anygemm.cuda.conversion import row_counts_launch
from anygemm.cuda.parameters import Placed, Problem, ceil_div, matrix_fields
from anygemm.cuda.pipelines.kernel import STRIP_ROWS, TiledKernel
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.runtime.launch import Address, Field, Launch, Scalar
from anygemm.cuda.search.passes import THREADS, launcher, plain_launch
from anygemm.cuda.search.sampling import Sampling, choose_sampling
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_BLOCK_QUERIES = 4096
_LIST_BYTES = 200 * 10**6  # The lists of one block.
_MOST_CAPACITY = 2**15

# A run's pointers are in a product's order. These stand in for its `out`, `c`, `bias` and `offsets`, or come last.
_SCORES, _INDICES, _ROW_COUNTS, _QUERY_INDICES, _MATCHES = (Address(place) for place in (2, 3, 4, 5, -1))


def scan_rows(queries: int, strip_queries: int) -> int:
    """The rows of a scan's left operand, for the first block of these queries."""
    queries = min(queries, _BLOCK_QUERIES)
    return queries if strip_queries == STRIP_ROWS else ceil_div(queries, strip_queries) * STRIP_ROWS


class CudaSearchProgram:
    """A scanning kernel, the passes around it, and the workspace that joins them."""

    def __init__(self, descriptor: SearchDescriptor, kernel: TiledKernel, strip_queries: int) -> None:
        self.descriptor, self.kernel = descriptor, kernel
        self._strip_queries, self._target = strip_queries, kernel.task.target
        self._product = CudaProgram(kernel)
        d, reserve = descriptor.product, self._product.reserve
        block, passes = min(d.m, _BLOCK_QUERIES), list(self._product.sku.passes)

        self._query_counts = self._row_counts = self._interleaved = None
        if descriptor.metric != "dot":
            self._query_counts = reserve(Format.int32, (1, d.m))
            passes.append("count the bits of a")
            if strip_queries < STRIP_ROWS:
                shape = scan_rows(d.m, strip_queries), d.k
                self._interleaved = reserve(Format.bin, shape, kernel.task.operands[0].copy_stride)
            elif descriptor.has_row_counts:
                self._row_counts = Placed(Storage.dense(Format.int32, (1, d.n)), _ROW_COUNTS, 4)
            else:
                self._row_counts = reserve(Format.int32, (1, d.n))
                passes.append("count the bits of b")

        self.sampling = self._choose_sampling(max(block, 1))
        self._limits = reserve(Format.uint64, (1, block))
        self._found = reserve(Format.uint32, (1, block))
        self._lists = reserve(Format.uint64, (block, descriptor.k + self.sampling.capacity if descriptor.k else 0))
        passes += [f"scan one row in {step:,} for limits" for step in self.sampling.row_steps[:-1]]
        passes += ["select from the candidates"] if descriptor.k else []

        self.workspace_size = self._product.workspace_size
        self.sku = search_sku(
            descriptor,
            backend="cuda",
            architecture=self._target.architecture,
            kernel=kernel.name,
            instruction=kernel.instruction,
            passes=tuple(passes),
        )

    def _choose_sampling(self, block: int) -> Sampling:
        d, k, task = self.descriptor.product, self.descriptor.k, self.kernel.task
        if k is None:
            return Sampling((1,), self.descriptor.capacity)
        # Testing 16 x 8 sums takes about six cycles.
        cycles = max(
            block / 128 * (task.k_bytes / 32 * task.route.instruction.cycles + 6), task.k_bytes / costs.Memory.rate
        )
        time = cycles * d.n / self._target.multiprocessors / costs.CYCLES_PER_MICROSECOND
        return choose_sampling(block, d.n, k, time, min(_LIST_BYTES // (8 * block) - k, _MOST_CAPACITY))

    def explain(self) -> list[str]:
        """One line for each choice made."""
        target = self._target
        lines = [
            f"target: {target.name} ({target.architecture}, {target.multiprocessors} SMs)",
            f"kernel: {self.sku.kernel}, with {self.sku.instruction}",
            *self.kernel.explain(),
            *(f"pass: {each}" for each in self.sku.passes),
        ]
        if self._interleaved:
            lines.append("a row of ones among the queries counts the bits of b during each scan")
        if self.descriptor.k:
            lines.append(
                f"room for {self.sampling.capacity:,} candidates a query, {_BLOCK_QUERIES:,} queries at a time"
            )
        return lines

    def bind(self, queries: Storage, database: Storage, scales: tuple[Scales, Scales] = NO_SCALES) -> SearchRunner:
        """Fix the strides, and compile and load the kernels."""
        launch = launcher(self._target, self.launches(queries, database, scales))

        def run(pointers: tuple[int, ...], index_base: int, threshold: float, stream: int) -> None:
            a, b, scores, indices, workspace, row_counts, query_indices, matches = pointers[:own]
            ordered = (a, b, scores, indices, row_counts, query_indices, workspace, *pointers[own:], matches)
            launch(ordered, index_base, threshold, stream)

        own = len(SearchPointers._fields)
        return run

    def launches(self, queries: Storage, database: Storage, scales: tuple[Scales, Scales] = NO_SCALES) -> list[Launch]:
        """The launches of one run, in order."""
        d, architecture = self.descriptor.product, self._target.architecture
        unused = Storage.dense(self.descriptor.score_format, (1, 1))
        launches, whole = self._product.preparation(Geometry(queries, database, unused, None, None, None), scales)
        whole = whole._replace(a_counts=self._query_counts, b_counts=self._row_counts)
        if 0 in (d.m, d.n):  # A range search still reports its count.
            return [] if self.descriptor.k else [self._start(whole, 0, 0)]
        assert whole.a is not None
        assert whole.b is not None
        if self._query_counts:
            launches.append(row_counts_launch(whole.a, self._query_counts, architecture))
        if self._row_counts and not self.descriptor.has_row_counts:
            launches.append(row_counts_launch(whole.b, self._row_counts, architecture))
        for first in range(0, d.m, _BLOCK_QUERIES):
            count = min(d.m - first, _BLOCK_QUERIES)
            launches.append(self._start(whole, first, count))
            for step in self.sampling.row_steps:
                a = self._interleaved or _rows(whole.a, first, count)
                search = self._search_fields(first, count, step)
                launches.append(self._scan(whole, a, _rows(whole.b, 0, ceil_div(d.n, step), step), search))
                if self.descriptor.k:
                    constants = {**self._constants(), "MOST_K": MOST_FUSED_K}
                    launches.append(plain_launch("search_select.cuh", constants, self._target, count * THREADS, search))
        return launches

    def _constants(self) -> Constants:
        """The constants of `search_keys.cuh`."""
        descriptor = self.descriptor
        return {
            "Score": SUM_TYPES[descriptor.score_format],
            "Index": SUM_TYPES[descriptor.index_format],
            "HAMMING": descriptor.metric == "hamming",
            "BATCH_RANK": 1,
        }

    def _scan_constants(self) -> Constants:
        return {**self._constants(), "IS_RANGE": self.descriptor.k is None, "STRIP_QUERIES": self._strip_queries}

    def _search_fields(self, first_query: int, queries: int, row_step: int) -> list[Field]:
        """`struct Search`."""
        scratch = (each.address for each in (self._limits, self._found, self._lists))
        sizes = self.descriptor.k or 0, self.sampling.capacity, first_query, queries, row_step
        return [*scratch, _SCORES, _INDICES, _QUERY_INDICES, _MATCHES, *sizes, Scalar(0), Scalar(1)]

    def _start(self, whole: Problem, first_query: int, queries: int) -> Launch:
        rows = max(scan_rows(queries, self._strip_queries), 1)
        matrices = [*matrix_fields(whole.a, ()), *matrix_fields(self._interleaved, ())]
        fields = [*self._search_fields(first_query, queries, 1), *matrices, whole.k_bytes if queries else 0]
        return plain_launch("search_start.cuh", self._scan_constants(), self._target, 32 * rows, fields)

    def _scan(self, whole: Problem, a: Placed, b: Placed, search: list[Field]) -> Launch:
        """The product's own launch for these rows, with the search's epilogue in place of its stores."""
        task, m, n = self.kernel.task, a.storage.shape[0], b.storage.shape[0]
        task = dataclasses.replace(task, descriptor=dataclasses.replace(task.descriptor, m=m, n=n))
        constants = {
            **self._product.epilogue_constants(whole),
            **self._scan_constants(),
            # Told so for a tile of one strip, the compiler leaves a loop rolled and its fragments in local memory.
            "ONE_STEP": self.kernel.split_steps == 1 and self.kernel.tile_m > STRIP_ROWS,
            "TANIMOTO": self.descriptor.metric == "tanimoto",
            "USES_ROW_COUNTS": self._query_counts is not None,
        }
        launch = dataclasses.replace(self.kernel, task=task).launch(whole._replace(m=m, n=n, a=a, b=b), constants)
        # Tensor maps align their struct to 64 bytes.
        words = sum(2 if isinstance(field, Scalar) else 1 for field in launch.fields)
        padding = [0] * (-words % 8) if launch.maps else []
        return dataclasses.replace(
            launch,
            source=dataclasses.replace(launch.source, file=f"search_{self.kernel.pipeline}.cuh"),
            maps=launch.maps[1:],
            fields=[*launch.fields, *padding, *whole.fields(), *search],
        )


def _rows(matrix: Placed, first: int, count: int, step: int = 1) -> Placed:
    """`count` rows of a K-major matrix, `step` apart."""
    (row_stride, slot_stride), (pointer, offset) = matrix.storage.strides, matrix.address
    storage = matrix.storage._replace(shape=(count, matrix.storage.shape[1]), strides=(row_stride * step, slot_stride))
    return matrix._replace(storage=storage, address=Address(pointer, offset + first * row_stride))
