"""The program for a descriptor: which engine takes it, and how batches and groups reach that engine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from anygemm.contract.accuracy import Accuracy, rounded_sum_error
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.operand import Operands
from anygemm.contract.program import HostStep, Pass, Program, Step, run_on_host
from anygemm.contract.rows import Formula
from anygemm.contract.sku import KernelSku, gemm_sku
from anygemm.cpu.arithmetic import product_name
from anygemm.cpu.blas import BlasEngine, blas_takes
from anygemm.cpu.engine import ROW, ROWS, Engine, Pieces, whole_products
from anygemm.cpu.feeding import DOT_ROWS, in_bfloat16, in_bytes, in_float_panels, most_streamed_rows
from anygemm.cpu.nest import NestEngine, transpose
from anygemm.cpu.scales import SCALE_ROUNDINGS, early_scalings
from anygemm.cpu.small import SmallEngine, is_small
from anygemm.formats import codec
from anygemm.formats.table import Format

# With fewer multiplications than this, the calls around BLAS cost more than it saves.
_BLAS_PRODUCTS = {"float32": 1 << 21, "float64": 1 << 20, "complex64": 1 << 14, "complex128": 1 << 14}
_BLAS_DOT_DEPTH = 1 << 16  # In a longer dot product, copying one operand costs more than those calls.
# BLAS packs what we have decoded a second time, which only more rows than this make up for.
_PACKED_ONCE_ROWS = 256
# A step holds a table with a row for each product. Thousands of steps are cached, so few may keep a long one.
_LONG_BATCH, _MOST_LONG_BATCHES = 256, 16


class HostProgram(Program[Operands]):
    """A program on the host, for a product or for a search that is built on one."""

    _product: GemmDescriptor

    def frame(self, operands: Operands, rows: Formula | None) -> Operands:
        """The operands with the descriptor's scalings, in which a block that covers its axis is whole."""
        scalings = {"a": self._product.a_scaling, "b": self._product.b_scaling}
        return {**operands, **{slot: operands[slot]._replace(scaling=each) for slot, each in scalings.items()}}


class CpuProgram(HostProgram):
    """A product: one pass, in which an engine converts its operands a piece at a time."""

    def __init__(self, descriptor: GemmDescriptor, instruction_set: str, batch_invariant: bool) -> None:
        self._product = descriptor
        fixed_order = batch_invariant and product_name(descriptor) in _BLAS_PRODUCTS
        self._engine = NestEngine(descriptor, instruction_set) if fixed_order else _choose(descriptor, instruction_set)
        summary = self._engine.summary
        self._notes = [*summary.notes, *["each sum is taken in the order of K, whatever M is"] * fixed_order]

        # Groups with only a few rows stream their weights, however many rows the others have.
        self._few_rows, self._few_engine = most_streamed_rows(descriptor), None
        if summary.kernel.startswith("panel"):
            self._few_rows = min(self._few_rows, DOT_ROWS)
        summaries = [summary]
        if descriptor.grouped and not fixed_order and 0 < self._few_rows < min(descriptor.m, descriptor.n):
            self._few_engine = NestEngine(replace(descriptor, m=self._few_rows), instruction_set, streams=True)
            summaries.append(self._few_engine.summary)
            self._notes.append(f"groups of up to {self._few_rows} rows use {self._few_engine.summary.kernel}")

        self._summaries = summaries

    @property
    def passes(self) -> list[Pass[Operands]]:
        d = self._product
        size = 0 if 0 in (d.m, d.n, *d.batch) else max(each.workspace_size for each in self._summaries)
        return [Pass(self._engine.summary.passes, self._bind_groups if d.grouped else self._bind, {"panels": size})]

    @property
    def sku(self) -> KernelSku:
        summary = self._engine.summary
        return gemm_sku(
            self._product,
            backend="cpu",
            architecture=summary.architecture,
            kernel=summary.kernel,
            instruction=summary.instruction,
            passes=summary.passes,
        )

    @property
    def accuracy(self) -> Accuracy:
        scaled_operands = bool(self._product.a_scaling) + bool(self._product.b_scaling)
        return Accuracy(
            descriptor=self._product,
            math_precision=self._engine.summary.math_precision,
            accumulator=self._engine.summary.accumulator,
            bit_stable=all(each.bit_stable for each in self._summaries),
            relative_sum_error=rounded_sum_error(self._product, SCALE_ROUNDINGS * scaled_operands),
            flushes_subnormals=Format.bfloat16 in self._engine.summary.math_precision,
        )

    def explain(self) -> list[str]:
        return [f"kernel: {self.sku}", *(f"pass: {each}" for each in self.sku.passes), *self._notes]

    def _bind(self, operands: Operands) -> list[Step]:
        if 0 in operands["out"].storage.shape:
            return []
        if isinstance(self._engine, SmallEngine):
            return [self._engine.step(operands)]
        prepare = self._engine.bind(operands)

        def make_step() -> Step:
            return prepare(whole_products(operands))

        if math.prod(self._product.batch) <= _LONG_BATCH:
            return [make_step()]
        return [HostStep(lambda at, alpha, beta: run_on_host(_recent(make_step), at, alpha, beta))]

    def _bind_groups(self, operands: Operands) -> list[Step]:
        offsets, out, products = operands["offsets"].storage, operands["out"].storage, whole_products(operands)
        m, n = out.shape[-2:]
        if not (m and n):
            return []
        assert not isinstance(self._engine, SmallEngine)
        few_rows = self._few_rows if self._few_engine else 0
        engines: list[tuple[Callable[[Pieces], Step], int, int]] = [(self._engine.bind(operands), few_rows, m)]
        if self._few_engine:
            engines.append((self._few_engine.bind(operands), 0, few_rows))

        def run(at: dict[str, int], alpha: complex, beta: complex) -> None:
            # Clamped as on the GPU: another thread may have changed the offsets since they were checked.
            edges = np.maximum.accumulate(np.append(0, codec.read(offsets, at["offsets"]).astype(np.int64)).clip(0, m))
            groups, rows = products.copy(), np.diff(edges)
            groups[:, ROW], groups[:, ROWS] = edges[:-1], rows
            for prepare, above, most in engines:
                if len(chosen := groups[(above < rows) & (rows <= most)]):
                    run_on_host(prepare(chosen), at, alpha, beta)
            if (used := int(edges[-1])) < m:
                rest = out._replace(shape=(m - used, n), strides=out.strides[-2:])
                codec.write(0, rest, at["out"] + used * out.strides[-2])

        return [HostStep(run)]


@functools.lru_cache(_MOST_LONG_BATCHES)
def _recent(make_step: Callable[[], Step]) -> Step:
    return make_step()


def _choose(descriptor: GemmDescriptor, instruction_set: str) -> Engine | SmallEngine:
    if is_small(descriptor):
        return SmallEngine(descriptor, instruction_set)
    m, n, total = descriptor.m, descriptor.n, descriptor.sum_format
    # A packed result must be written along N, and a group's first row need not start a byte of a.
    may_transpose = descriptor.out_layout.packed_axis is None and not (
        descriptor.grouped and descriptor.a_layout.packed_axis == -2
    )
    transposed = n < m and may_transpose
    streams = 0 < (n if transposed else m) <= most_streamed_rows(descriptor) and min(m, n) > 0

    # The kernels for narrow numbers come first. Where the other way round suits them better, only groups repay it.
    finders, (a_groups, b_groups) = (in_bytes, in_bfloat16, in_float_panels), early_scalings(descriptor)
    attempts = [(streams and transposed, find) for find in finders]
    if streams and transposed and b_groups:
        attempts.append((False, in_bytes))
    elif not streams and may_transpose and a_groups:
        attempts += [(True, find) for find in finders]
    for turned, find in attempts if min(m, n) else ():
        if feed := find(transpose(descriptor) if turned else descriptor, instruction_set):
            return NestEngine(descriptor, instruction_set, transposed=turned, feed=feed)

    if m == n == 1 and descriptor.k >= _BLAS_DOT_DEPTH and not descriptor.scaled and not descriptor.grouped:
        layouts = ((descriptor.a_format, descriptor.a_layout), (descriptor.b_format, descriptor.b_layout))
        if str(total) in _BLAS_PRODUCTS and all(blas_takes(*each, total) for each in layouts):
            return BlasEngine(descriptor)
    if m * n * descriptor.k >= _BLAS_PRODUCTS.get(product_name(descriptor), math.inf):
        weights = (
            (descriptor.a_format, descriptor.a_layout) if transposed else (descriptor.b_format, descriptor.b_layout)
        )
        scaled = descriptor.a_scaling if transposed else descriptor.b_scaling
        in_place = blas_takes(*weights, total) and not scaled
        if streams:
            use_blas = in_place and total is not Format.float32
        else:
            use_blas = in_place or total.family == "complex" or min(m, n) > _PACKED_ONCE_ROWS
        if use_blas:
            return BlasEngine(descriptor)
    return NestEngine(descriptor, instruction_set, streams=streams, transposed=streams and transposed)
