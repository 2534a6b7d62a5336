"""The engine through the native loop nest: its kernel, its blocks and its workspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout, Order
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import WORKSPACE_ALIGNMENT, Slots
from anygemm.contract.scaling import PARTS
from anygemm.cpu import matrices
from anygemm.cpu.arithmetic import arithmetic
from anygemm.cpu.engine import COLUMN, COLUMNS, FIELDS, ROW, ROWS, Pieces, Summary, cut, even_part
from anygemm.cpu.feeding import Feed, packing, streaming
from anygemm.cpu.scales import early_scalings, native_scales
from anygemm.cpu.settings import get_num_threads
from anygemm.cpu.steps import useful_threads
from anygemm.formats.storage import Storage, round_up
from anygemm.native import native

# The most of one operand that is packed at a time. Allocators map anything over 32 MiB afresh for every call.
PIECE_BYTES = 15 << 20
_ROUND_BYTES = 8 << 20  # Small products of a batch are packed together, up to this.
CACHE_LINE = 64
_COLUMN_STEP = 64  # As in native/nest.cpp.
_TASK_BYTE_PRODUCTS = 1 << 30  # Some hundredths of a second, so that Ctrl-C is prompt.
_EXACT_DEPTH = 1 << 15  # So many products of two bytes fit int32.
_NIBBLE_ROUND = 63  # The table kernel for bits unpacks its counts after so many nibbles.
_SHORT_LINE_BYTES = 512
_ROWS_AGAINST_KEPT_B = 64
_TASKS_PER_THREAD = 4
_SUMS_BYTES = 64 << 10  # Panel kernels take all that a thread has, since larger blocks unpack less.
_PANEL_BLOCK_ROWS, _PANEL_TASK_COLUMNS = 256, 256
_LEAST_MIRRORED_BYTES = 1024

_TRANSPOSED_FIELDS = [1, 0, 2, 3, 4, COLUMN, COLUMNS, ROW, ROWS, *range(COLUMNS + 1, FIELDS)]
_TRANSPOSED_ORDERS: dict[Order, Order] = {"row": "column", "column": "row", "strided": "strided"}


class NestStep(NamedTuple):
    """The nest over some pieces. It packs into the slot "panels", and may hand its results to a search."""

    nest: native.Nest
    pieces: bytes
    transposed: bool
    useful_threads: int
    search: native.Search | None = None

    def link(self, slots: Slots, device: int) -> native.Step:
        get_num_threads()  # The first call tells the native module.
        a, b = "ba" if self.transposed else "ab"
        return native.NestStep(
            nest=self.nest,
            pieces=self.pieces,
            a=slots[a],
            b=slots[b],
            out=slots["out"],
            c=slots["c"],
            bias=slots["bias"],
            workspace=slots["panels"],
            scales=[[slots[f"{operand}.{name}"] for name in PARTS] for operand in "ab"],
            search=self.search,
            threads=self.useful_threads,
        )


class _Caches(NamedTuple):
    """The bytes of b in one call of a kernel, and of the operand that stays in the second-level cache.

    That operand is a unless `keeps_b`. A result of `uncached` bytes or more is written past the cache.
    """

    first: int
    second: int
    keeps_b: bool = False
    uncached: int = matrices.UNCACHED_RESULT_BYTES


_CACHES = {"amx": _Caches(32 << 10, 512 << 10), "avx512": _Caches(24 << 10, 512 << 10)}
_OTHER_CACHES = _Caches(16 << 10, 1 << 20)  # These kernels are slow enough to read a from the third level.
# AMX outruns the memory system. Where enough columns of b fit, keeping them lets it write long runs of each row.
_AMX_KEEPING_B = _CACHES["amx"]._replace(keeps_b=True, uncached=8 << 20)
_LEAST_KEPT_COLUMNS = 256


class _Panels(NamedTuple):
    """An operand's part of the workspace."""

    copies: int
    panel_bytes: int
    slot_bytes: int


class NestEngine:
    """Packs operands and runs a micro-kernel over them, with the epilogue fused.

    With `streams`, only the few rows of `a` are converted, and `b` is read once where it lies.
    With `transposed`, it computes `b.T @ a.T`, so that a few columns count as a few rows.
    With `slice_columns`, the pieces of a run are slices of one product, about that wide, which share their rows.
    A `feed` takes the place of the one that `streams` picks.
    """

    def __init__(
        self,
        descriptor: GemmDescriptor,
        instruction_set: str,
        *,
        streams: bool = False,
        transposed: bool = False,
        slice_columns: int = 0,
        feed: Feed | None = None,
    ) -> None:
        self._descriptor, self._transposed = descriptor, transposed
        self._problem = problem = transpose(descriptor) if transposed else descriptor
        self._feed = feed = feed or (streaming if streams else packing)(problem, instruction_set)
        self._kernel = kernel = feed.found.kernel
        streams = feed.access is not native.Access.packed
        self._arithmetic = arithmetic(problem, kernel, feed.sign if streams else None)
        self._sum = native.Number[self._arithmetic.accumulator]
        self._depth = round_up(-(-problem.k // native.elements_in(kernel.number)), kernel.depth_step)
        if feed.has_panels:  # Lines that are an odd number of cache lines apart do not evict each other.
            self._depth += CACHE_LINE // native.size_of(kernel.number)
        self._line_bytes = self._depth * native.size_of(kernel.number)
        self._caches = _caches(self._feed.found.instruction_set, self._line_bytes)

        most_lines = PIECE_BYTES // max(self._line_bytes, 1)
        self.piece_rows = even_part(problem.m, most_lines, max(kernel.rows, kernel.row_step))
        self.piece_columns = problem.n if streams else even_part(problem.n, most_lines, _COLUMN_STEP)
        if slice_columns:
            self.piece_columns = even_part(problem.n, min(slice_columns, self.piece_columns), _COLUMN_STEP)
        self._pieces_per_round, self._a, self._b = self._lay_out_workspace(streams, bool(slice_columns))
        self._block_rows, self._strip_columns, self._depth_block = (
            self._stream_blocks() if streams else self._tile_blocks()
        )
        self.summary = self._summarise(streams)

    def bind(self, operands: Operands) -> Callable[[Pieces], NestStep]:
        """Fix the strides."""
        nest, transposed, line_bytes = self._nest(operands), self._transposed, self._line_bytes

        def prepare(products: Pieces) -> NestStep:
            products = products[:, _TRANSPOSED_FIELDS] if transposed else products
            pieces = cut(products, self.piece_rows, self.piece_columns).tobytes()
            rows, columns = products[:, ROWS].astype(float), products[:, COLUMNS]
            cycles = rows @ columns * (line_bytes / 32 + 0.5) + (rows + columns).sum() * line_bytes / 8
            return NestStep(nest, pieces, transposed, useful_threads(cycles))

        return prepare

    def _lay_out_workspace(self, streams: bool, sliced: bool) -> tuple[int, _Panels, _Panels]:
        problem, kernel, terms = self._problem, self._kernel, self._arithmetic

        def slot(lines: int, has_sums: bool) -> _Panels:
            panel_bytes = round_up(lines * self._line_bytes, CACHE_LINE)
            return _Panels(1, panel_bytes, panel_bytes + has_sums * round_up(8 * lines, CACHE_LINE))

        a = slot(self.piece_rows, terms.a_factor != 0)
        if self._feed.group and kernel.number is native.Number.byte:  # As `ByteGroups` in native/groups.h.
            group_bytes = 12 * self.piece_rows * -(-problem.k // self._feed.group)
            a = a._replace(slot_bytes=a.panel_bytes + round_up(group_bytes, CACHE_LINE) + CACHE_LINE)
        b = slot(round_up(min(self.piece_columns, problem.n), kernel.columns), terms.b_factor != 0)
        b = _Panels(0, 0, 0) if streams else b
        if sliced:
            together = max(min(-(-problem.n // self.piece_columns), _ROUND_BYTES // max(b.slot_bytes, 1)), 1)
            return together, a, b._replace(copies=b.copies * together)
        if problem.grouped or self.piece_rows < problem.m or self.piece_columns < problem.n:
            return 1, a, b

        # An operand that the whole batch shares has one slot; no other has more slots than it has matrices.
        a_count, b_count = (math.prod(each.distinct(problem.batch)) for each in (problem.a_layout, problem.b_layout))
        varying = [(count, slots) for count, slots in ((a_count, a), (b_count, b)) if count > 1 and slots.copies]
        affordable = _ROUND_BYTES // max(sum(slots.slot_bytes for _, slots in varying), 1)
        together = max(min(math.prod(problem.batch), affordable, *(count for count, _ in varying)), 1)
        a = a._replace(copies=together if a_count > 1 else 1)
        return together, a, b._replace(copies=b.copies * (together if b_count > 1 else 1))

    def _tile_blocks(self) -> tuple[int, int, int]:
        kernel, caches = self._kernel, self._caches
        # With short lines, storing the result dominates, and long rows store fastest.
        if self._line_bytes <= _SHORT_LINE_BYTES:
            most_rows = 32
        else:
            most_rows = _ROWS_AGAINST_KEPT_B if caches.keeps_b else max(caches.second // self._line_bytes, 48)
        rows = even_part(self.piece_rows, min(most_rows, self._most_sums // _COLUMN_STEP), kernel.rows)
        most_depth = caches.first // (kernel.columns * native.size_of(kernel.number))
        if kernel.number is native.Number.nibbles:
            depth = even_part(self._depth, most_depth * 3 // 2, _NIBBLE_ROUND)
        else:
            depth = even_part(self._depth, most_depth, kernel.depth_step)
        return rows, self._most_sums // rows // _COLUMN_STEP * _COLUMN_STEP, depth

    def _stream_blocks(self) -> tuple[int, int, int]:
        feed = self._feed
        rows = even_part(
            self.piece_rows, min(self._most_sums // _COLUMN_STEP, _PANEL_BLOCK_ROWS), self._kernel.row_step
        )
        columns = self._most_sums // rows // _COLUMN_STEP * _COLUMN_STEP
        depth = _EXACT_DEPTH if self._arithmetic.widens else max(self._depth, 1)
        if feed.access is native.Access.gathered:  # Up to eight lines are decoded at a time.
            line = native.GATHER_BYTES // 8 // native.size_of(feed.weights)
            columns, depth = (min(columns, line), depth) if feed.across else (columns, min(depth, line))
        elif feed.access is native.Access.scaled and feed.group < self._problem.k:
            most = feed.group * native.MOST_TERMS_AT_ONCE // (64 if feed.has_panels else 16)
            step = math.lcm(feed.group, 8 if feed.has_panels else self._kernel.depth_step)
            depth = min(depth, most // step * step)
        return rows, columns, depth

    @property
    def _most_sums(self) -> int:
        return (native.SUMS_BYTES if self._feed.has_panels else _SUMS_BYTES) // (
            native.size_of(self._sum) + 4 * self._arithmetic.widens
        )

    def _nest(self, operands: Operands) -> native.Nest:
        feed, terms, signs = self._feed, self._arithmetic, self._problem.bit_op == "sign"
        lines = operands["a"], operands["b"].mT  # Each is `[lines, k]`.
        a, b = (each.storage for each in (lines[::-1] if self._transposed else lines))
        early, late = self._split_scales(lines)

        def operand(
            storage: Storage, position: int, slots: _Panels, offset: int, factor: int, other_factor: int
        ) -> native.Operand:
            return native.Operand(
                matrix=native.ScaledMatrix(matrices.matrix(storage, signs=signs), early[position]),
                position=position,
                flip=other_factor != 0,  # Exactly where the other operand's line sums are needed.
                sum_factor=factor,
                offset=offset,
                slots=slots.copies,
                slot_bytes=slots.slot_bytes,
                panel_bytes=slots.panel_bytes,
            )

        a_position, b_offset = int(self._transposed), self._a.copies * self._a.slot_bytes
        task_columns = _TASK_BYTE_PRODUCTS // (self._block_rows * max(self._line_bytes, CACHE_LINE))
        if feed.has_panels:
            task_columns = max(task_columns, min(self._strip_columns, _PANEL_TASK_COLUMNS))
        elif self._caches.keeps_b:
            task_columns = min(task_columns, self._caches.second // max(self._line_bytes, 1))
        return native.Nest(
            kernel=self._kernel,
            a=operand(a, a_position, self._a, 0, terms.a_factor, terms.b_factor),
            b=operand(b, 1 - a_position, self._b, b_offset, terms.b_factor, terms.a_factor),
            epilogue=matrices.epilogue(
                self._descriptor,
                operands,
                transposed=self._transposed,
                scales=late,
                uncached_bytes=self._caches.uncached,
            ),
            k=self._problem.k,
            depth=self._depth,
            group=feed.group,
            sign=feed.sign,
            access=feed.access,
            across=feed.across,
            weights=feed.weights,
            sum=self._sum,
            widens=terms.widens,
            scale=terms.scale,
            constant=terms.constant,
            block_rows=self._block_rows,
            strip_columns=self._strip_columns,
            depth_block=self._depth_block,
            task_columns=round_up(max(task_columns, 1), _COLUMN_STEP),
            keeps_b=self._caches.keeps_b and self._problem.m > self._block_rows,
            # Where b is read across, long runs of each of its rows matter more than balance.
            tasks_per_thread=1 if feed.across else 2 if feed.has_panels else _TASKS_PER_THREAD,
            pieces_per_round=self._pieces_per_round if self._may_share_slots(lines) else 1,
            mirrors=self._may_mirror(a, b),
        )

    def _may_mirror(self, a: Storage, b: Storage) -> bool:
        """Whether this could be `x @ x.T`, with exact sums that are long enough to repay turning half of them."""
        d = self._descriptor
        is_plain = self._arithmetic.accumulator.is_integer and not d.grouped and d.out_layout.packed_axis is None
        return is_plain and a == b and d.m > _COLUMN_STEP and self._line_bytes >= _LEAST_MIRRORED_BYTES

    def _split_scales(self, lines: Sequence[Operand]) -> tuple[list[native.Scales | None], list[native.Scales | None]]:
        """The scales that are applied as each operand is read, and those that multiply the sums."""
        early: list[native.Scales | None] = [None, None]
        late = early.copy()
        for position, (each, is_early) in enumerate(zip(lines, early_scalings(self._descriptor), strict=True)):
            if is_early:
                early[position] = native_scales(each)
            else:
                late[position] = native_scales(each.mT if bool(position) != self._transposed else each)
        return early, late

    def _may_share_slots(self, lines: Sequence[Operand]) -> bool:
        """False where one matrix of codes has other scales in other products of the batch."""
        layouts = (self._descriptor.a_layout, self._descriptor.b_layout)
        return not any(
            array.strides[axis]
            for each, layout in zip(lines, layouts, strict=True)
            for array in each.stacked_parts
            for axis in layout.broadcast
        )

    def _summarise(self, streams: bool) -> Summary:
        found, kernel, terms = self._feed.found, self._kernel, self._arithmetic
        a, b = "ba" if self._transposed else "ab"
        packed_bytes = sum(slots.copies * slots.slot_bytes for slots in (self._a, self._b))
        if self._feed.has_panels:
            notes = [f"{b} is read where it lies, and unpacked a panel at a time for each {self._block_rows} rows"]
        elif streams:
            where = "through a small buffer" if self._feed.access is native.Access.gathered else "in registers"
            notes = [f"{a} is narrow, so {b} is read once and decoded {where}"]
        else:
            notes = [f"blocks of {self._block_rows} x {self._strip_columns} sums, {self._depth_block} deep"]
        scalings = (self._descriptor.a_scaling, self._descriptor.b_scaling)
        is_grouped = self._feed.group and kernel.number is native.Number.byte
        when = "to each group's integer sum" if is_grouped else "as it is decoded"
        for name, scaling, early in zip("ab", scalings, early_scalings(self._descriptor), strict=True):
            if scaling:
                notes.append(f"{name}'s scales are applied {when if early else 'in the epilogue'}")
        if terms.a_factor or terms.b_factor:
            notes.append("codes are shifted to suit the instruction, and line sums correct the result")
        if terms.widens:
            notes.append("K can overflow int32, so partial sums move to int64")
        return Summary(
            architecture=found.instruction_set,
            kernel=found.name if streams else f"{found.name} {kernel.rows}x{kernel.columns}",
            instruction=kernel.instruction,
            passes=tuple(f"pack {name} as {kernel.number.name}" for name in (a if streams else a + b)),
            math_precision=terms.math_precision,
            accumulator=terms.accumulator,
            bit_stable=terms.accumulator.is_integer or not (streams or kernel.number is native.Number.bfloat16),
            workspace_size=packed_bytes and packed_bytes + CACHE_LINE - WORKSPACE_ALIGNMENT,
            notes=tuple(notes),
        )


def _caches(instruction_set: str, line_bytes: int) -> _Caches:
    if instruction_set == "amx" and line_bytes * _LEAST_KEPT_COLUMNS <= _AMX_KEEPING_B.second:
        return _AMX_KEEPING_B
    return _CACHES.get(instruction_set.partition("_")[0], _OTHER_CACHES)


def transpose(descriptor: GemmDescriptor) -> GemmDescriptor:
    """The sum of `b.T @ a.T`, without the result or the epilogue."""

    def turned(layout: Layout) -> Layout:
        axis = layout.packed_axis and -3 - layout.packed_axis
        return replace(layout, order=_TRANSPOSED_ORDERS[layout.order], packed_axis=axis)

    return GemmDescriptor(
        descriptor.n,
        descriptor.m,
        descriptor.k,
        descriptor.b_format,
        descriptor.a_format,
        a_layout=turned(descriptor.b_layout),
        b_layout=turned(descriptor.a_layout),
        batch=descriptor.batch,
        grouped=descriptor.grouped,
        bit_op=descriptor.bit_op,
        a_scaling=descriptor.b_scaling and descriptor.b_scaling.mT,
        b_scaling=descriptor.a_scaling and descriptor.a_scaling.mT,
    )
