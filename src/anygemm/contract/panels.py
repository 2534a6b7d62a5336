"""A product in panels, each of which is a smaller product, so that its scratch memory stays under a limit."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from anygemm.contract.accuracy import Accuracy
from anygemm.contract.descriptor import GemmDescriptor, changed
from anygemm.contract.layout import FULL_ALIGNMENT, Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Binding, Program, Step, shared_scratch
from anygemm.contract.rows import Formula
from anygemm.contract.sku import KernelSku
from anygemm.errors import Unsupported
from anygemm.formats.slabs import cut_out
from anygemm.formats.storage import Storage, round_up

Sizes = tuple[int, ...]  # Of the batch axes, N and M, which is the order of the loops.

_WHOLE_TILES = 256
_MOST_PANELS = 1 << 14  # Each has its own steps.


class Panel(Program[Any]):
    """A program whose work on `b` can serve several panels of rows."""

    def bind_apart(self, operands: Operands) -> tuple[Binding, Binding]:
        """The steps that depend on `b` alone, and the others, which leave those steps' results as they are."""
        raise NotImplementedError

    def bind(self, operands: Operands, rows: Formula | None = None) -> Binding:
        for_b, rest = self.bind_apart(operands)
        return Binding([*for_b.steps, *rest.steps], self.scratch)


_Panel = TypeVar("_Panel", bound=Panel)


class PanelledProgram(Program[None], Generic[_Panel]):
    """Takes the largest panels that need at most `wanted` bytes. A caller's `limit` is firm."""

    def __init__(
        self, descriptor: GemmDescriptor, select: Callable[[GemmDescriptor], _Panel], wanted: int, limit: int | None
    ) -> None:
        d = self._descriptor = descriptor
        self._whole = (*d.batch, d.n, d.m)
        self._select = functools.cache(select)
        most = wanted if limit is None else min(limit, wanted)
        for sizes in self._shrinking():
            self._sizes = sizes
            self._first = self._panel(sizes)
            if self._first.workspace_size <= most and self.workspace_size <= most:
                return
        if limit is not None and self.workspace_size > limit:
            raise Unsupported(
                f"max_workspace_bytes is {limit:,}, but this product needs at least {self.workspace_size:,} bytes"
            )

    @property
    def panels(self) -> list[tuple[_Panel, int]]:
        """Each size of panel, and how many there are. The last along an axis may be smaller."""
        kinds = [
            [(each, count) for each, count in ((size, whole // size), (whole % size, 1)) if each]
            for whole, size in zip(self._whole, self._sizes, strict=True)
        ]
        return [
            (self._panel(tuple(size for size, _ in kind)), math.prod(count for _, count in kind))
            for kind in itertools.product(*kinds)
        ]

    @property
    def sku(self) -> KernelSku:
        return self._first.sku

    @property
    def accuracy(self) -> Accuracy:
        return dataclasses.replace(self._first.accuracy, descriptor=self._descriptor)

    def explain(self) -> list[str]:
        *batch, n, m = self._sizes
        count, shape = self._count(self._sizes), " x ".join(map(str, (*batch, m, n)))
        return [*self._first.explain(), *[f"panels: {count} of up to {shape} results"] * (count > 1)]

    @property
    def pass_names(self) -> tuple[str, ...]:
        return self._first.pass_names

    @property
    def scratch(self) -> dict[str, int]:
        return shared_scratch(*(panel.scratch for panel, _ in self.panels))

    def bind(self, operands: Operands, rows: Formula | None = None) -> Binding:
        steps: list[Step] = []
        bound: dict[Sizes, tuple[Binding, Binding]] = {}
        starts = (range(0, whole, size) for whole, size in zip(self._whole, self._sizes, strict=True))
        for first in itertools.product(*starts):
            sizes = tuple(map(min, self._sizes, (whole - at for whole, at in zip(self._whole, first, strict=True))))
            windows = {name: _window(name, each.storage, first, sizes) for name, each in operands.items()}
            if sizes not in bound:
                bound[sizes] = self._panel(sizes).bind_apart({name: Operand(each[0]) for name, each in windows.items()})
            offsets = {name: offset for name, (_, offset) in windows.items()}
            for binding in bound[sizes][first[-1] > 0 :]:
                steps += binding.shifted(offsets).steps
        return Binding(steps, self.scratch)

    def _count(self, sizes: Sizes) -> int:
        return math.prod(-(-whole // size) for whole, size in zip(self._whole, sizes, strict=True))

    def _shrinking(self) -> Iterator[Sizes]:
        """Batches are cut first. Rows are cut before columns, since each panel of columns prepares `a` again."""
        d, sizes = self._descriptor, list(self._whole)
        layouts = (d.a_layout, d.b_layout, d.out_layout, d.c_layout or Layout())
        has_streams = any(each.packed_axis for each in layouts) or (d.epilogue.bias_format or d.out_format).is_packed
        least = [1] * len(d.batch) + [8 * FULL_ALIGNMENT if has_streams else 1] * 2

        def halved(axis: int) -> int:
            half = -(-sizes[axis] // 2)
            step = 1 if axis < len(d.batch) else _WHOLE_TILES if half > _WHOLE_TILES else 1 << (half - 1).bit_length()
            return max(round_up(half, step), least[axis])

        while self._count(tuple(sizes)) <= _MOST_PANELS:
            yield tuple(sizes)
            lines = sorted((-1, -2), key=lambda axis: -sizes[axis] * (4 if axis == -1 else 1))
            order = [*range(len(d.batch)), *(axis + len(sizes) for axis in lines)]
            if (axis := next((axis for axis in order if halved(axis) < sizes[axis]), None)) is None:
                return
            sizes[axis] = halved(axis)

    def _panel(self, sizes: Sizes) -> _Panel:
        d, (*batch, n, m) = self._descriptor, sizes
        lines = zip(self._sizes[-2:], self._whole[-2:], strict=True)
        unit = math.gcd(FULL_ALIGNMENT, *(size for size, whole in lines if size < whole))

        def cut(layout: Layout | None, bits: int, is_k_major: bool = False) -> Layout | None:
            """A panel may start in the middle of a contiguous run."""
            if not layout or is_k_major or layout.packed_axis:
                return layout
            return dataclasses.replace(layout, alignment=min(layout.alignment, unit * max(bits // 8, 1)))

        layouts = {
            "a_layout": cut(d.a_layout, d.a_format.bits, d.a_layout.order == "row"),
            "b_layout": cut(d.b_layout, d.b_format.bits, d.b_layout.order == "column"),
            "c_layout": cut(d.c_layout, (d.epilogue.c_format or d.out_format).bits),
            "out_layout": cut(d.out_layout, d.out_format.bits),
        }
        return self._select(changed(d, m=m, n=n, batch=tuple(batch), **layouts))


def _window(name: str, storage: Storage, first: Sequence[int], sizes: Sizes) -> tuple[Storage, int]:
    """One array's share of a panel, and its offset in bytes."""
    rows = (first[-1], sizes[-1]) if name in ("a", "out", "c") else (0, storage.shape[-2])
    columns = (0, storage.shape[-1]) if name == "a" else (first[-2], sizes[-2])
    cuts = (*zip(first[:-2], sizes[:-2], strict=True), rows, columns)
    return cut_out(storage, tuple(slice(start, start + size) for start, size in cuts))
