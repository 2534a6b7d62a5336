"""A search whose scores come from the values of each pair: of all pairs, or of those that an int8 scan leaves.

The scan rescores a row as soon as its bound beats the query's k-th best true score so far, so it misses none.
"""

from __future__ import annotations

from collections.abc import Callable

from anygemm.contract import screening
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Binding, Pass, Step, run_on_host
from anygemm.contract.screening import Encoding
from anygemm.contract.search import SearchDescriptor, search_sku
from anygemm.contract.sku import KernelSku
from anygemm.cpu.feeding import most_streamed_rows
from anygemm.cpu.nest import NestEngine
from anygemm.cpu.program import HostProgram
from anygemm.cpu.search.keeping import Keeper, Offer, most_queries
from anygemm.cpu.search.program import NO_RESULT, scanning_engine, slices
from anygemm.cpu.search.vectors import Addresses, encode, encoder, find_centre, reader
from anygemm.cpu.settings import get_instruction_set
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native


class CpuPairedSearch(HostProgram):
    """With `screens`, an int8 scan chooses the pairs."""

    def __init__(self, descriptor: SearchDescriptor, instruction_set: str, *, screens: bool) -> None:
        self._descriptor, self._instruction_set = descriptor, instruction_set
        self._product = d = descriptor.product
        self._code_bytes, value_bytes = screening.code_bytes(d.k), d.k * descriptor.score_format.bits // 8
        sizes = {"query_values": value_bytes}
        if screens:
            sizes |= {"query_codes": self._code_bytes, "query_terms": 4 * screening.TERMS}
        most, self._engine = most_queries(descriptor, sum(sizes.values())), None
        if screens:
            codes = GemmDescriptor(
                most, d.n, self._code_bytes, "int8", "int8", b_layout="column", out_layout=Layout("strided")
            )
            self._engine = scanning_engine(codes, instruction_set, most_streamed_rows(codes))
            most = min(most, self._engine.piece_rows)
        self._keeper = Keeper(descriptor, instruction_set, most)
        self._scratch = self._keeper.scratch | {slot: size * self._keeper.together for slot, size in sizes.items()}

    @property
    def passes(self) -> list[Pass[Operands]]:
        if not self._engine:
            return [Pass((), self._score_all, self._scratch)]
        d, summary = self._product, self._engine.summary
        copying = Pass(("copy b to int8",), self._encode_rows, screening.slot_bytes(d.n, d.k))
        names = (*summary.passes, "rescore the candidates")
        scanning = Pass(names, self._screen, self._scratch | {"panels": summary.workspace_size})
        return [scanning] if self._descriptor.has_codes else [copying, scanning]

    @property
    def sku(self) -> KernelSku:
        summary = self._engine and self._engine.summary
        return search_sku(
            self._descriptor,
            backend="cpu",
            architecture=summary.architecture if summary else self._instruction_set,
            kernel=f"certified {summary.kernel}" if summary else "direct",
            instruction=summary.instruction if summary else "multiply-add",
            passes=self.pass_names,
        )

    def explain(self) -> list[str]:
        return ["a row is scored from its values" + " if its int8 codes cannot rule it out" * bool(self._engine)]

    def step(self, operands: Operands, offer: Offer) -> Step:
        """The search, given what offers the scores of queries whose values have been read."""
        read, loops, metric = reader(operands["a"], "a"), self._keeper.loops, self._descriptor.metric.name
        are_doubles = self._descriptor.score_format is Format.float64

        def read_and_offer(search: native.Search, at: Addresses, first: int, count: int) -> None:
            read(at).read_queries(loops, native.Metric[metric], first, count, at["query_values"], are_doubles)
            offer(search, at, first, count)

        return self._keeper.step(read_and_offer, reader(operands["b"].mT, "b"))

    def _encode_rows(self, operands: Operands) -> list[Step]:
        encoding, parts = Encoding(operands["b"].mT, self._descriptor.metric), operands["b"].parts
        names = {"vectors": "b"} | {f"vectors.{name}": f"b.{name}" for name in parts}
        return list(find_centre(encoding).then(encode(encoding)).renamed(names).steps)

    def _score_all(self, operands: Operands) -> list[Step]:
        n, are_doubles = self._product.n, self._descriptor.score_format is Format.float64
        return [self.step(operands, lambda search, _, __, count: search.score_all(count, n, are_doubles))]

    def _screen(self, operands: Operands) -> list[Step]:
        assert self._engine
        multiply = self._multiplier(self._engine)
        write = encoder(operands["a"], "a", self._descriptor.metric, self._instruction_set, is_query=True)

        def offer(search: native.Search, at: Addresses, first: int, count: int) -> None:
            write(at, first, count)
            multiply(search, {"a": at["query_codes"], "b": at["codes"], "panels": at["panels"]}, count)

        return [self.step(operands, offer)]

    def _multiplier(self, engine: NestEngine) -> Callable[[native.Search, Addresses, int], None]:
        n = self._product.n
        a, b = (Storage.dense(Format.int8, (count, self._code_bytes)) for count in (self._keeper.together, n))
        prepare = engine.bind({"a": Operand(a), "b": Operand(b.mT), "out": NO_RESULT})
        counts = {count for _, count in self._keeper.blocks}
        steps = {count: prepare(slices(engine, 0, count, n)) for count in counts}
        return lambda search, at, count: run_on_host(steps[count]._replace(search=search), at)


def rescore(descriptor: SearchDescriptor, operands: Operands, width: int) -> Binding:
    """The best of each query's int64 "candidates" `[m, width]`, which are in the order of their float32 "bounds"."""
    program = CpuPairedSearch(descriptor, get_instruction_set(), screens=False)

    def offer(search: native.Search, at: Addresses, first: int, count: int) -> None:
        search.rescore(count, at["bounds"], at["candidates"], width)

    return Binding([program.step(program.frame(operands, None), offer)], program.scratch)
