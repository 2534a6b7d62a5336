"""A search is the loop nest of a product, with an epilogue that keeps only the best scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor, with_m
from anygemm.contract.layout import Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Pass, Step, run_on_host
from anygemm.contract.search import SearchDescriptor, search_sku
from anygemm.contract.sku import KernelSku
from anygemm.cpu.engine import COLUMN, COLUMNS, FIELDS, ROW, ROWS, Pieces, cut
from anygemm.cpu.feeding import most_streamed_rows
from anygemm.cpu.nest import NestEngine
from anygemm.cpu.program import HostProgram
from anygemm.cpu.search.counts import count_rows
from anygemm.cpu.search.keeping import Keeper, most_queries
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_SLICES, _LEAST_SLICE_ROWS = 64, 1024
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SHORT_CODE_BITS, _STREAMED_SHORT_QUERIES = (64, 128, 256, 512), 24  # `kernels/bits.h` takes many rows at once.
NO_RESULT = Operand(Storage.dense(Format.float32, (0, 0)))


class CpuSearch(HostProgram):
    """A search whose scores come from the sums of a product."""

    def __init__(self, descriptor: SearchDescriptor, instruction_set: str, batch_invariant: bool) -> None:
        self._descriptor = descriptor
        self._product = product = _product_of(descriptor)
        is_short = descriptor.is_binary and product.k in _SHORT_CODE_BITS and product.b_layout.order == "column"
        most_streamed = _STREAMED_SHORT_QUERIES if is_short else most_streamed_rows(product)
        fixed_order = batch_invariant and not product.sum_format.is_integer
        together = most_queries(descriptor, product.k * (1 if descriptor.is_binary else 32) // 8)
        self._engine = scanning_engine(with_m(product, together), instruction_set, 0 if fixed_order else most_streamed)
        self._keeper = Keeper(descriptor, instruction_set, min(together, self._engine.piece_rows))

    @property
    def passes(self) -> list[Pass[Operands]]:
        descriptor, summary, passes = self._descriptor, self._engine.summary, []
        if descriptor.metric.needs_norms:
            what = "count the bits" if descriptor.is_binary else "sum the squares"
            passes.append(_counting_pass(what, "a", "query_counts", descriptor.product.m))
            if not descriptor.has_row_counts:
                passes.append(_counting_pass(what, "b", "row_counts", descriptor.product.n))
        return [*passes, Pass(summary.passes, self._scan, {"panels": summary.workspace_size, **self._keeper.scratch})]

    @property
    def sku(self) -> KernelSku:
        summary = self._engine.summary
        return search_sku(
            self._descriptor,
            backend="cpu",
            architecture=summary.architecture,
            kernel=summary.kernel,
            instruction=summary.instruction,
            passes=self.pass_names,
        )

    def explain(self) -> list[str]:
        bar = "the threshold" if self._descriptor.k is None else "each query's k-th best so far"
        return [*self._engine.summary.notes, f"sums are compared with {bar} while they are in the cache"]

    def _scan(self, operands: Operands) -> list[Step]:
        engine, n = self._engine, self._descriptor.product.n
        prepare = engine.bind({**operands, "out": NO_RESULT})
        steps = {first: prepare(slices(engine, first, count, n)) for first, count in self._keeper.blocks}
        return [self._keeper.step(lambda search, at, first, _: run_on_host(steps[first]._replace(search=search), at))]


def scanning_engine(product: GemmDescriptor, instruction_set: str, most_streamed: int) -> NestEngine:
    """The loop nest for a search. Up to `most_streamed` queries read the rows where they lie."""
    slice_columns = max(product.n // _SLICES, _LEAST_SLICE_ROWS)
    return NestEngine(product, instruction_set, streams=0 < product.m <= most_streamed, slice_columns=slice_columns)


def slices(engine: NestEngine, first_query: int, queries: int, rows: int) -> Pieces:
    """In scattered order. Otherwise every row of a database sorted from worst to best would enter the lists."""
    whole = np.zeros((1, FIELDS), np.int64)
    whole[0, [ROW, ROWS, COLUMN, COLUMNS]] = first_query, queries, 0, rows
    pieces = cut(whole, queries, engine.piece_columns)
    return pieces[np.argsort(np.arange(len(pieces))[::-1] * _GOLDEN_RATIO % 1)]


def _counting_pass(what: str, operand: str, slot: str, rows: int) -> Pass[Operands]:
    def bind(operands: Operands) -> Sequence[Step]:
        bits = operands[operand].storage
        return count_rows(bits.mT if operand == "b" else bits).renamed({"bits": operand, "counts": slot}).steps

    return Pass((f"{what} of {operand}",), bind, {slot: 4 * rows})


def _product_of(descriptor: SearchDescriptor) -> GemmDescriptor:
    bit_op = descriptor.metric.bit_op if descriptor.is_binary else None
    return replace(descriptor.product, bit_op=bit_op, out_format=descriptor.score_format, out_layout=Layout("strided"))
