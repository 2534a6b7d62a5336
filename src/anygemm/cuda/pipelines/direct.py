"""The kernel for thin and tiny products, whose threads read global memory for themselves: `kernels/gemm/direct.cuh`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.rows import Count
from anygemm.cuda import costs, strict
from anygemm.cuda.constants import Constants, config_header, format_type
from anygemm.cuda.instructions import CUDA_CORE_OPCODES, Unit
from anygemm.cuda.parameters import Placed, Problem, ceil_div, power_of_two
from anygemm.cuda.pipelines.kernel import Kernel, overlapped
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Side, Task
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage, round_up

UNITS: tuple[Unit, ...] = ("mma.sync", "cuda cores")
_Count = TypeVar("_Count", int, Count)

_THREADS = 256
_IDLE_THREADS = 64  # Of each SM.
_THIN = 64
_PATCHES = ((1, 1), (1, 4), (1, 8), (2, 2), (4, 1), (4, 4), (8, 1), (8, 4), (4, 8), (16, 2), (2, 16))
_LOAD_REGISTERS = 64  # For what a thread has in flight.
_MOST_SUM_REGISTERS = 32
_INTERLEAVED_BYTES = 32
_STAGED_DEPTH = 4  # Shared memory answers soon.
_LONGEST_STAGED = 128  # Of K. Longer rows fill their lines of memory anyway.


class _Reading(NamedTuple):
    """How a thread loads its patch of one operand."""

    along: str
    unit: int
    loads: int  # For one step along K.
    apart: int  # The bytes from one patch to the next.


@dataclass(frozen=True, kw_only=True)
class DirectKernel(Kernel):
    """Each thread has `rows` by `columns` sums. A step is one chain, and a block's teams take turns at those."""

    pipeline = "direct"

    rows: int
    columns: int
    teams: int
    chain: int
    most_threads: int = _THREADS
    interleaves: bool = False

    @property
    def depth(self) -> int:
        """The elements of K that a thread loads at once."""
        d = self.task.descriptor
        bits = self.rows * d.a_format.bits + self.columns * d.b_format.bits
        fitting = 1 << max(32 * _LOAD_REGISTERS // bits, 1).bit_length() - 1
        return min(fitting, 32, self.chain, power_of_two(max(d.k, 1)))

    @property
    def sum_registers(self) -> int:
        """Those of one patch."""
        return self.rows * self.columns * self.task.route.accumulator.bits // 32

    @property
    def has_one_turn(self) -> bool:
        """Whether no thread has more than one chain."""
        return self.split_steps <= self.teams

    @property
    def prefetches(self) -> bool:
        """Whether threads first ask L2 for their whole chains: too few of them cannot hide a trip to memory a step."""
        d, target = self.task.descriptor, self.task.target
        is_idle = self.blocks(d.m) * self.threads <= _IDLE_THREADS * target.multiprocessors
        return is_idle and d.k > self.chain > 2 * self.depth

    @property
    def team_threads(self) -> int:
        """Each has its own patch."""
        return min(self.most_threads // self.teams, power_of_two(max(self.patches(self.task.descriptor.m), 1)))

    @property
    def threads(self) -> int:
        """Of a block."""
        return self.teams * self.team_threads

    @property
    def blocks_per_sm(self) -> int:
        """Sums that outlast a chain need a second set of registers."""
        sums = self.sum_registers * (1 + (self.teams == 1 and not self.has_one_turn))
        return (1 if sums > 16 else 2) * _THREADS // max(self.threads, 32)

    @property
    def shared_bytes(self) -> int:
        """For the teams' sums."""
        return (self.teams > 1) * self.threads * 4 * self.sum_registers

    @property
    def name(self) -> str:
        return f"direct {self.rows}x{self.columns}"

    @property
    def instruction(self) -> str:
        return CUDA_CORE_OPCODES[self.task.route.accumulator]

    def patches(self, m: _Count) -> _Count:
        """Of a result that has that many rows."""
        d = self.task.descriptor
        return ceil_div(m, self.rows) * (ceil_div(d.n, self.columns) * math.prod(d.batch))

    def blocks(self, m: _Count) -> _Count:
        """The same."""
        return ceil_div(self.patches(m), self.team_threads) * self.splits

    def reads(self, operand: Side) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"threads: {self.teams} team(s) of {self.team_threads}, which take turns at chains of {self.chain}"]

    def _reading(self, operand: Side, lines: int) -> _Reading:
        size, layout = operand.widening.source.bits // 8, operand.layout
        if layout.order == operand.k_major_order:
            unit = math.gcd(layout.alignment, self.depth * size)
            return _Reading("K", unit, lines * self.depth * size // unit, lines * operand.row_bytes)
        is_whole = layout.order != "strided" and operand.rows % lines == 0
        unit = math.gcd(layout.alignment, lines * size if is_whole else size)
        return _Reading("LINES" if is_whole else "NEITHER", unit, lines * self.depth * size // unit, lines * size)

    def _step_instructions(self, a: _Reading, b: _Reading) -> float:
        accumulator, cost = self.task.route.accumulator, costs.Direct
        products = self.rows * self.columns * self.depth * cost.products[accumulator.bits > 32]
        widened = (self.rows + self.columns) * self.depth * (self.task.descriptor.a_format.bits < 32)
        return products * (4 if accumulator.family == "complex" else 1) + widened + cost.address * (a.loads + b.loads)

    def busy_cycles(self) -> float:
        task, d, cost = self.task, self.task.descriptor, costs.Direct
        a, b = self._reading(task.operands[0], self.rows), self._reading(task.operands[1], self.columns)
        blocks = ceil_div(self.blocks(d.m), task.target.multiprocessors)
        steps = ceil_div(self.split_steps, self.teams) * ceil_div(min(self.chain, d.k), self.depth)

        # The lanes of a plane that read different places.
        lanes = min(32, self.team_threads)
        across = min(lanes, ceil_div(d.n, self.columns) or 1)
        down = min(lanes // across, ceil_div(d.m, self.rows) or 1)
        others = min(32 // (across * down), self.teams * math.prod(d.batch))
        lines = 0.0
        for reading, side, count in zip((a, b), task.operands, (down, across), strict=True):
            places = max(others * self.chain * side.widening.source.bits / 1024, 1) if self.interleaves else others
            lines += reading.loads * (cost.load + cost.line * places * max(count * min(reading.apart / 128, 1), 1))
        issue = self._step_instructions(a, b) / 4
        planes = ceil_div(self.threads, 32) * min(self.split_steps / self.teams, 1)
        result = cost.result if d.out_layout.alignment >= FULL_ALIGNMENT else cost.lone_result
        working = blocks * planes * (steps * max(issue, lines) + result * self.rows * self.columns)
        waiting = ceil_div(blocks, self.blocks_per_sm) * (steps + 1) * cost.latency
        streamed = sum(
            side.sizes[0] for side in task.operands if side.layout.order == side.k_major_order and side.row_bytes > 512
        )
        streaming = (
            (not self.interleaves) * cost.scattered * streamed / (costs.Memory.rate * task.target.multiprocessors)
        )
        return max(overlapped(working, waiting, cost.overlap), streaming)

    @property
    def start_cycles(self) -> float:
        return costs.Direct.start

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        task = self.task
        constants: dict[str, int | bool | str] = {
            **epilogue,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "CHAIN": self.chain,
            "HAS_TAIL": problem.k % self.depth != 0,
            "ONE_TURN": self.has_one_turn,
            "PREFETCHES": self.prefetches,
            "TEAMS": self.teams,
            "INTERLEAVES": self.interleaves,
            "IS_STAGED": self._stages(problem),
            "THREADS": self.threads,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            **problem.out.run_constants(),
        }
        for side, lines in zip(task.operands, (self.rows, self.columns), strict=True):
            name, (along, unit, *_) = side.name.upper(), self._reading(side, lines)
            constants |= {f"{name}Format": format_type(side.widening.source), f"{name}_ALONG": f"Along::{along}"}
            constants[f"{name}_UNIT"] = unit
        return Launch(
            KernelSource("gemm/direct.cuh", config_header(constants), task.target.architecture),
            self.blocks(problem.m),
            (self.team_threads, self.teams),
            problem.fields(),
            shared_bytes=self.shared_bytes,
        )

    def _stages(self, problem: Problem) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class StagedKernel(DirectKernel):
    """For small matrices that lie end to end: see `kernels/gemm/spans.cuh`. Any others are read where they lie."""

    lines: int  # A block's rows of patches.

    def for_descriptor(self, descriptor: GemmDescriptor) -> Self:
        """As many lines of shorter matrices would take more of those than shared memory has room for."""
        own, other = (ceil_div(each.m, self.rows) for each in (self.task.descriptor, descriptor))
        lines = min(self.lines, max(self.lines // own, 1) * other)
        return replace(super().for_descriptor(descriptor), lines=lines)

    @property
    def depth(self) -> int:
        return min(super().depth, _STAGED_DEPTH)

    @property
    def team_threads(self) -> int:
        return self.lines * ceil_div(self.task.descriptor.n, self.columns)

    @property
    def span_bytes(self) -> tuple[int, int]:
        """The most that a block reads, and that it writes."""
        d, b = self.task.descriptor, self.task.operands[1]
        rows, down = self.lines * self.rows, ceil_div(d.m, self.rows)
        matrices = 1 if math.prod(b.batch) == 1 else ceil_div(self.lines, down) + bool(self.lines % down)
        read = rows * self.task.operands[0].row_bytes + matrices * d.n * b.row_bytes
        return read, rows * d.n * d.out_format.bits // 8

    @property
    def shared_bytes(self) -> int:
        return max(self.span_bytes) + 4 * FULL_ALIGNMENT

    @property
    def blocks_per_sm(self) -> int:
        by_registers = (3 if self.sum_registers > 16 else 4) * _THREADS // round_up(self.threads, 32)
        return min(by_registers, self.task.target.shared_bytes // (self.shared_bytes + 1024), 16)

    @property
    def name(self) -> str:
        return f"{super().name} staged"

    def busy_cycles(self) -> float:
        task, d, cost = self.task, self.task.descriptor, costs.Staged
        readings = self._reading(task.operands[0], self.rows), self._reading(task.operands[1], self.columns)
        across = min(ceil_div(d.n, self.columns), 32)
        down, size = ceil_div(32, across), d.out_format.bits // 8
        loads = sum(
            each.loads * (cost.load + cost.turn * _bank_turns(lanes, each.apart, each.unit))
            for each, lanes in zip(readings, (down, across), strict=True)
        )
        step = max(cost.issue * self._step_instructions(*readings) / 4, loads)
        turns = max(_bank_turns(across, self.columns * size, size), _bank_turns(down, self.rows * d.n * size, size))
        results = self.rows * self.columns * (cost.result + cost.result_turn * turns)
        block = ceil_div(self.threads, 32) * (ceil_div(d.k, self.depth) * step + results + cost.plane)
        blocks = ceil_div(self.blocks(d.m), task.target.multiprocessors)
        return overlapped(blocks * block, ceil_div(blocks, self.blocks_per_sm) * cost.latency, cost.overlap)

    def _stages(self, problem: Problem) -> bool:
        a, b, out = problem.a, problem.b, problem.out
        assert a and b  # noqa: PT018
        if math.prod(distinct := self.task.operands[1].batch) == 1:
            b = b._replace(storage=b.storage._replace(shape=(*distinct, *b.storage.shape[-2:])))
        return _is_dense(a) and _is_dense(out) and (_is_dense(b) or _is_dense(b.mT))


def _bank_turns(places: int, apart: int, unit: int) -> int:
    """The turns in which shared memory serves a plane that wants `unit` bytes at each of so many places."""
    return ceil_div(places, 128 // max(math.gcd(apart, 128), unit, 4)) if apart % 4 == 0 else 1


def _is_dense(matrix: Placed) -> bool:
    """Whether its elements follow each other in C order, each aligned to its size."""
    format, shape = matrix.storage.format, matrix.storage.shape
    dense = matrix._replace(storage=Storage.dense(format, shape))
    return matrix.strides == dense.strides and matrix.alignment % matrix.storage.slot_bytes == 0


def is_worth_listing(task: Task) -> bool:
    """Tensor cores do better, unless their kernels must convert a thin product's operand or pad tiny matrices."""
    d = task.descriptor
    wide = max(task.operands, key=lambda side: side.rows)
    return task.route.accumulator.bits > 32 or task.is_strict or not wide.is_k_major or max(d.m, d.n) <= _THIN


def candidates(task: Task) -> Iterator[DirectKernel]:
    """Each patch, with a few ways to share out K."""
    _check(task)
    d = task.descriptor
    for rows, columns in _PATCHES:
        if rows >= 2 * max(d.m, 1) or columns >= 2 * max(d.n, 1):
            continue
        if rows * columns * task.route.accumulator.bits > 32 * _MOST_SUM_REGISTERS:
            continue
        yield from _staged(task, rows, columns)
        patches = max(ceil_div(d.m, rows) * ceil_div(d.n, columns) * math.prod(d.batch), 1)
        sharers = max(task.target.multiprocessors * 2 * _THREADS // patches, 1)  # As many threads as fill the chip.
        chain = strict.CHAIN if task.is_strict else min(max(power_of_two(ceil_div(d.k, sharers)), 32), strict.CHAIN)
        cuts = task.split_choices(chain, sharers // 32)
        for (splits, steps), teams in itertools.product(cuts, (1, 2, 4, 8, 16, 32)):
            if patches < 2**31 and teams < 2 * steps and min(steps, sharers // splits, 32) // 4 < teams <= 4 * sharers:
                kernel = DirectKernel(
                    task=task, splits=splits, split_steps=steps, rows=rows, columns=columns, teams=teams, chain=chain
                )
                yield kernel
                # With few blocks, smaller ones load the SMs more evenly.
                if kernel.threads == _THREADS and 1 < kernel.blocks(d.m) / task.target.multiprocessors < 3:
                    yield replace(kernel, most_threads=_THREADS // 2)
        if patches < 2**31 and rows * columns >= 4:
            yield from _interleaved(task, rows, columns, sharers)


def _interleaved(task: Task, rows: int, columns: int, sharers: int) -> Iterator[DirectKernel]:
    """For long rows whose sums may take any order. A plane then reads one run of each."""
    if task.is_strict or not all(
        side.layout.order == side.k_major_order and side.row_bytes > 1024 for side in task.operands
    ):
        return
    chain = 8 * _INTERLEAVED_BYTES // max(side.widening.source.bits for side in task.operands)
    for (splits, steps), teams in itertools.product(task.split_choices(chain, sharers // 128), (32, 64, 128)):
        kernel = DirectKernel(
            task=task,
            splits=splits,
            split_steps=steps,
            rows=rows,
            columns=columns,
            teams=teams,
            chain=chain,
            most_threads=teams,
            interleaves=True,
        )
        if kernel.depth == chain and teams <= min(steps, 4 * sharers):
            yield kernel


def _staged(task: Task, rows: int, columns: int) -> Iterator[StagedKernel]:
    d = task.descriptor
    is_by_rows = d.a_layout.order == d.out_layout.order == "row" and d.b_layout.order != "strided"
    if not is_by_rows or 0 in (d.m, d.n, d.k, *d.batch) or d.k > _LONGEST_STAGED:
        return
    across, down = ceil_div(d.n, columns), ceil_div(d.m, rows)
    for threads in (_THREADS, _THREADS // 2) if across * down * math.prod(d.batch) in range(_THREADS, 2**31) else ():
        lines = threads // across
        lines -= lines % down * (lines > down)  # Then no two blocks read one b.
        kernel = StagedKernel(
            task=task, splits=1, split_steps=1, rows=rows, columns=columns, teams=1, chain=strict.CHAIN, lines=lines
        )
        if lines and kernel.blocks_per_sm >= 2 and not kernel.needs_finish:
            yield kernel


def _check(task: Task) -> None:
    d, preference = task.descriptor, task.preference
    # Short rows of narrow elements seldom suit TMA, and the copy that it then needs outlasts the product.
    most = _THIN * (2 if d.k <= _THIN and d.a_format.bits <= 16 else 1)
    if min(d.m, d.n) > most:
        raise Unsupported(f"in this format and with this K, the direct kernel needs M or N up to {most}")
    if not all(side.widening.keeps_bits and side.widening.source.bits >= 8 for side in task.operands):
        raise Unsupported(f"the direct kernel widens no operand, as {d.a_format} x {d.b_format} needs")
    if d.grouped or d.epilogue.gate or task.scales_at_promotion:
        raise Unsupported("the direct kernel takes no groups, gate or block scales")
    if preference.partition or preference.load_flows:
        raise Unsupported("the direct kernel has no warp roles, so it takes no partition or load_flows")
    if task.has_fixed_order and not task.is_strict:
        raise Unsupported("the direct kernel's order of summation depends on M, which batch_invariant forbids")
