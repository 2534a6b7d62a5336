"""A search whose scores come from the values of each pair: of all pairs, or of those that an int8 scan leaves.

The int8 scan keeps the rows whose bound reaches the k-th best true score so far, so it misses none unless a list fills.
Such a query is scanned again from the values. That launch is always queued, and ends at once if no query needs it.
"""

from anygemm.contract import screening
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Pass, Program
from anygemm.contract.rows import Formula
from anygemm.contract.search import SearchDescriptor, search_sku
from anygemm.contract.sku import KernelSku
from anygemm.cuda.constants import Constants
from anygemm.cuda.parameters import Placed, Problem, ceil_div
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.cuda.search.encoding import centre_launch, encoding_launch, form_constants
from anygemm.cuda.search.passes import THREADS, Vectors, norms_launch, plain_launch
from anygemm.cuda.search.program import CudaSearchProgram, some_rows
from anygemm.cuda.search.rounds import Rounds, Stage
from anygemm.cuda.target import Target
from anygemm.forks import lazy
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_TILE_ROWS, _STRIP_QUERIES, _MOST_STRIP_QUERIES = 128, 8, 32
_STEPS_PER_SM_MICROSECOND = 100_000

Sides = tuple[Vectors, Vectors]  # The queries and the rows.


def direct_time(descriptor: SearchDescriptor, target: Target, queries: int) -> float:
    """The microseconds in which these queries meet all the rows' values."""
    steps = max(queries, 4 * _STRIP_QUERIES) * descriptor.product.n * descriptor.product.k
    return steps / _STEPS_PER_SM_MICROSECOND / target.multiprocessors


class CudaPairedSearch(Program[Sides]):
    """`screen` scans the int8 codes, if they are used."""

    def __init__(
        self, descriptor: SearchDescriptor, target: Target, rounds: Rounds, screen: CudaSearchProgram | None
    ) -> None:
        self.descriptor, self._target, self.rounds, self.screen = descriptor, target, rounds, screen
        self._code_bytes = screening.code_bytes(descriptor.product.k)

    @lazy
    def passes(self) -> list[Pass[Sides]]:
        descriptor, block, passes = self.descriptor, self.rounds.block, []
        scratch = self.rounds.scratch | {"factors": block * descriptor.score_format.bits // 8}
        if self.screen:
            scratch |= {"query_codes": block * self._code_bytes, "query_terms": block * 4 * screening.TERMS}
            if not descriptor.has_codes:
                sizes = screening.slot_bytes(descriptor.product.n, descriptor.product.k)
                passes.append(Pass(("copy b to int8",), self._encode_rows, sizes))
        return [*passes, Pass(self.rounds.names, self._scans, scratch)]

    @lazy
    def sku(self) -> KernelSku:
        kernel = self.screen and self.screen.kernel
        return search_sku(
            self.descriptor,
            backend="cuda",
            architecture=self._target.architecture,
            kernel=f"certified {kernel.name}" if kernel else "direct 128x128",
            instruction=kernel.instruction if kernel else f"fma.rn.f{self.descriptor.score_format.bits}",
            passes=self.pass_names,
        )

    def explain(self) -> list[str]:
        lines = [f"kernel: {self.sku.kernel}, with {self.sku.instruction}"]
        return [*lines, *(f"pass: {each}" for each in self.sku.passes), *self.rounds.explain()]

    def frame(self, operands: Operands, rows: Formula | None) -> Sides:
        d = self.descriptor.product
        return Vectors(operands["a"], "a", d.a_layout.alignment), Vectors(operands["b"].mT, "b", d.b_layout.alignment)

    def _encode_rows(self, sides: Sides) -> list[Launch]:
        rows, metric = range(self.descriptor.product.n), self.descriptor.metric
        return [
            centre_launch(sides[1], self._target),
            encoding_launch(sides[1], rows, metric, self._target, is_query=False),
        ]

    def _scans(self, sides: Sides) -> list[Launch]:
        descriptor, rounds, target, launches = self.descriptor, self.rounds, self._target, []
        if 0 in (descriptor.product.m, descriptor.product.n):  # A range search still reports its count.
            return [rounds.start(range(0))] if rounds.stages[0].kept == "Matches" else []
        constants = {**sides[0].constants("Query"), **sides[1].constants(), **form_constants(descriptor.metric)}
        fields = [*sides[0].fields(), *sides[1].fields(), Address("factors")]
        residence = {"RESCORING_BLOCKS": 4 if self._is_lean(sides) else 2}
        codes = self.screen and self._product_of_codes(self.screen)
        for queries in rounds.blocks:
            if not descriptor.keeps_all:
                launches.append(rounds.start(queries))
            if descriptor.metric.is_ratio:
                launches.append(norms_launch(sides[0], queries, "factors", descriptor.score_format, target))
            if self.screen:
                launches.append(encoding_launch(sides[0], queries, descriptor.metric, target, is_query=True))
            for stage in rounds.stages:
                if self.screen and codes and codes.a and not stage.is_retry:
                    launches.append(self.screen.scan(codes, some_rows(codes.a, 0, len(queries)), queries, stage))
                else:
                    launches.append(self._direct(sides, queries, stage, constants, fields))
                launches += rounds.select(queries, stage, (constants | residence, fields))
        return launches

    def _product_of_codes(self, screen: CudaSearchProgram) -> Problem:
        counts = self.rounds.block, self.descriptor.product.n
        a, b = (Storage.dense(Format.int8, (count, self._code_bytes)) for count in counts)
        problem = screen.problem(screen.frame({"a": Operand(a), "b": Operand(b.mT)}, None))
        return problem._replace(a=Placed(a, Address("query_codes"), 16), b=Placed(b, Address("codes"), 16))

    def _is_lean(self, sides: Sides) -> bool:
        """Whether a kernel can do with half the registers. On other chips it would spill."""
        is_plain = all(each.is_plain for each in sides) and self.descriptor.score_format is Format.float32
        return is_plain and self._target.capability == 90

    def _direct(self, sides: Sides, queries: range, stage: Stage, own: Constants, pairs: list[Field]) -> Launch:
        has_tiles = self.rounds.block > _MOST_STRIP_QUERIES
        blocks_per_sm = 2 if self._is_lean(sides) else 1
        constants = {
            **self.rounds.constants(stage),
            **own,
            "HAS_TILES": has_tiles,
            "MOST_STRIP_QUERIES": _MOST_STRIP_QUERIES,
            "BLOCKS_PER_SM": blocks_per_sm,
        }
        pieces = ceil_div(len(queries), _STRIP_QUERIES) * ceil_div(self.rounds.rows_in(stage), _TILE_ROWS)
        # Strips take fewer registers than the bound allows, so more of them fit.
        threads = THREADS * min(pieces, blocks_per_sm * (2 - has_tiles) * self._target.multiprocessors)
        fields = [*self.rounds.fields(queries, stage), *pairs]
        return plain_launch("search/direct.cuh", constants, self._target, threads, fields)
