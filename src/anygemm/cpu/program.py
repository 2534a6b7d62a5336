"""The program for a descriptor: which route takes it, and how batches and groups reach that route."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.precision import PrecisionGuarantee
from anygemm.contract.program import Geometry, Pointers, Runner
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.sku import gemm_sku
from anygemm.cpu.arithmetic import product_name
from anygemm.cpu.blas import BlasRoute, blas_takes
from anygemm.cpu.nest import NestRoute
from anygemm.cpu.reading import most_streamed_rows
from anygemm.cpu.route import ROW, ROWS, Route, whole_products
from anygemm.cpu.scales import SCALE_ROUNDINGS, BothScales, bind_scales
from anygemm.formats import codec
from anygemm.formats.table import Format

# With fewer multiplications than this, the calls around BLAS cost more than it saves.
_BLAS_PRODUCTS = {"float32": 1 << 21, "float64": 1 << 20, "complex64": 1 << 14, "complex128": 1 << 14}
# BLAS packs what we have decoded a second time, which only more rows than this make up for.
_PACKED_ONCE_ROWS = 256
# A runner holds a table with a row for each product. Thousands of runners are cached, so few may keep a long one.
_LONG_BATCH, _MOST_LONG_BATCHES = 256, 16


class CpuProgram:
    """A `contract.program.Program` on the host."""

    def __init__(self, descriptor: GemmDescriptor, instruction_set: str, batch_invariant: bool) -> None:
        self._descriptor = descriptor
        fixed_order = batch_invariant and product_name(descriptor) in _BLAS_PRODUCTS
        self._route = NestRoute(descriptor, instruction_set) if fixed_order else _choose(descriptor, instruction_set)
        summary = self._route.summary
        self._notes = [*summary.notes, *["each sum is taken in the order of K, whatever M is"] * fixed_order]

        # Groups with only a few rows stream their weights, however many rows the others have.
        self._few_rows, self._few_route = most_streamed_rows(descriptor), None
        summaries = [summary]
        if descriptor.grouped and not fixed_order and 0 < self._few_rows < min(descriptor.m, descriptor.n):
            self._few_route = NestRoute(replace(descriptor, m=self._few_rows), instruction_set, streams=True)
            summaries.append(self._few_route.summary)
            self._notes.append(f"groups of up to {self._few_rows} rows use {self._few_route.summary.kernel}")

        self._is_empty = 0 in (descriptor.m, descriptor.n, *descriptor.batch)
        self.workspace_size = 0 if self._is_empty else max(each.workspace_size for each in summaries)
        self.sku = gemm_sku(
            descriptor,
            backend="cpu",
            architecture=summary.architecture,
            kernel=summary.kernel,
            instruction=summary.instruction,
            passes=summary.passes,
        )
        self.precision_guarantee = PrecisionGuarantee(
            math_precision=summary.math_precision,
            accumulator=summary.accumulator,
            deterministic=True,
            bit_stable_on_same_hardware=all(each.bit_stable for each in summaries),
            _descriptor=descriptor,
            _relative_sum_error=_relative_sum_error(descriptor),
        )

    def explain(self) -> list[str]:
        """One line for each choice made."""
        return [f"kernel: {self.sku}", *(f"pass: {each}" for each in self.sku.passes), *self._notes]

    def bind(self, geometry: Geometry, scales: tuple[Scales, Scales] = NO_SCALES) -> Runner:
        """Fix the strides."""
        bound = bind_scales(self._descriptor, scales)
        if self._descriptor.grouped and self._descriptor.m and self._descriptor.n:
            return self._bind_groups(geometry, bound)
        if self._is_empty:
            return lambda pointers, alpha, beta, stream: None
        prepare = self._route.bind(geometry, bound)

        def make_runner() -> Runner:
            return prepare(whole_products(geometry, bound))

        if math.prod(self._descriptor.batch) <= _LONG_BATCH:
            return make_runner()
        return lambda pointers, alpha, beta, stream: _recent(make_runner)(pointers, alpha, beta, stream)

    def _bind_groups(self, geometry: Geometry, scales: BothScales) -> Runner:
        offsets, out, products = geometry.offsets, geometry.out, whole_products(geometry, scales)
        assert offsets is not None
        m, n = out.shape[-2:]
        few_rows = self._few_rows if self._few_route else 0
        routes = [(self._route.bind(geometry, scales), few_rows, m)]
        if self._few_route:
            routes.append((self._few_route.bind(geometry, scales), 0, few_rows))

        def run(pointers: Pointers, alpha: complex, beta: complex, stream: int) -> None:
            # Clamped as on the GPU: another thread may have changed the offsets since they were checked.
            edges = np.maximum.accumulate(np.append(0, codec.read(offsets, pointers[5]).astype(np.int64)).clip(0, m))
            groups, rows = products.copy(), np.diff(edges)
            groups[:, ROW], groups[:, ROWS] = edges[:-1], rows
            for prepare, above, most in routes:
                if len(chosen := groups[(above < rows) & (rows <= most)]):
                    prepare(chosen)(pointers, alpha, beta, stream)
            if (used := int(edges[-1])) < m:
                rest = out._replace(shape=(m - used, n), strides=out.strides[-2:])
                codec.write(0, rest, pointers[2] + used * out.strides[-2])

        return run


@functools.lru_cache(_MOST_LONG_BATCHES)
def _recent(make_runner: Callable[[], Runner]) -> Runner:
    return make_runner()


def _choose(descriptor: GemmDescriptor, instruction_set: str) -> Route:
    m, n, total = descriptor.m, descriptor.n, descriptor.sum_format
    # A packed result must be written along N, and a group's first row need not start a byte of a.
    may_transpose = descriptor.out_layout.packed_axis is None and not (
        descriptor.grouped and descriptor.a_layout.packed_axis == -2
    )
    transposed = n < m and may_transpose
    streams = 0 < (n if transposed else m) <= most_streamed_rows(descriptor) and min(m, n) > 0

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
            return BlasRoute(descriptor)
    return NestRoute(descriptor, instruction_set, streams=streams, transposed=streams and transposed)


def _relative_sum_error(descriptor: GemmDescriptor) -> float:
    """In any order, a term is rounded at most K times, and once more for each operand that the sum's format lacks."""
    total = descriptor.sum_format
    if total.is_integer:
        return 0.0
    parts = 2 if total.family == "complex" else 1
    roundings = parts * descriptor.k + sum(not total.holds(each) for each in (descriptor.a_format, descriptor.b_format))
    roundings += SCALE_ROUNDINGS * (bool(descriptor.a_scaling) + bool(descriptor.b_scaling))
    return math.sqrt(parts) * math.expm1(min(roundings * 2.0**-total.precision, 700))
