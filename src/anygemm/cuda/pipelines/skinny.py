"""The kernel for at most 16 rows or columns: `kernels/gemm/skinny.cuh`."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.rows import Count
from anygemm.cuda import costs
from anygemm.cuda.constants import Constants, config_header, format_type
from anygemm.cuda.instructions import Unit
from anygemm.cuda.parameters import Problem, ceil_div, power_of_two
from anygemm.cuda.pipelines.kernel import Kernel, overlapped
from anygemm.cuda.routes import Meaning
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Side, Task
from anygemm.cuda.wrappers import mma_sync_name, mma_sync_wrapper
from anygemm.errors import Unsupported
from anygemm.formats.table import Format

UNITS: tuple[Unit, ...] = ("mma.sync", "cuda cores")
MOST_ROWS = 16
PLANES_PER_SM = 16
_UNEVEN_MARGIN = 1.05
_REGISTERS = 80  # Of 128; addresses and temporaries take the rest.
_SHAPES = ((16, 4), (32, 2), (16, 2), (32, 1), (16, 1))  # Rows of the wide operand, and rounds.


@dataclass(frozen=True, kw_only=True)
class ThinKernel(Kernel):
    """Built on `gemm/skinny_block.cuh`: a block takes some rows of the wide operand, and all the thin one."""

    pipeline = "skinny"

    wide_is_a: bool  # Whether N is the small size.

    @property
    @abc.abstractmethod
    def tile_wide(self) -> int:
        """A block's rows of the wide operand."""

    @property
    def sides(self) -> tuple[Side, Side]:
        """The wide operand and the thin one."""
        a, b = self.task.operands
        return (a, b) if self.wide_is_a else (b, a)

    def reads(self, operand: Side) -> bool:
        """For a kernel that decodes the wide operand."""
        return operand.name == self.sides[0].name or self.task.is_native(operand)

    @property
    def thin_rows(self) -> int:
        """The most rows of the thin operand that a block takes. Groups are cut into slices of that many."""
        d = self.task.descriptor
        return min(d.m, 8 if d.m <= 4 * d.batch[0] else MOST_ROWS) if d.grouped else self.sides[1].rows

    @property
    def tile_thin(self) -> int:
        """Those rows, in whole instructions."""
        return 8 if self.thin_rows <= 8 else 16

    @property
    def matrices(self) -> int:
        """How often the wide operand is read: once for each batch, or at most that often for slices of groups."""
        d = self.task.descriptor
        return min(d.m // self.tile_thin + d.batch[0] + 1, d.m) if d.grouped else math.prod(d.batch)

    @property
    def blocks(self) -> int:
        """The size of the grid."""
        return ceil_div(self.sides[0].rows * self.task.b_count, self.tile_wide) * self.splits * self.matrices

    @property
    def group_cycles(self) -> float:
        return min(super().group_cycles, costs.Skinny.latency)  # A plane reads the offsets together.

    @property
    def joint_columns(self) -> int | None:
        return None if self.wide_is_a else self.tile_wide

    @property
    def can_index_a(self) -> bool:
        return not self.wide_is_a

    def grid(self, problem: Problem) -> Count:
        """`blocks`, for the rows of a run."""
        wide_rows = problem.m if self.wide_is_a else self.task.columns
        return ceil_div(wide_rows, self.tile_wide) * (self.splits * self.matrices)

    @property
    def name(self) -> str:
        rows, columns = (self.tile_wide, self.tile_thin) if self.wide_is_a else (self.tile_thin, self.tile_wide)
        return f"skinny {rows}x{columns}"

    @property
    def instruction(self) -> str:
        return f"mma.sync.{mma_sync_name(self.task.route, self.task.target.capability, not self.wide_is_a)}"

    @property
    def wrapper(self) -> str:
        """The kernel's `mma`."""
        return mma_sync_wrapper(self.task.route, self.task.target.capability, self.task.promotes, not self.wide_is_a)

    def explain(self) -> list[str]:
        return [
            f"{side.name}: {side.widening.source} is widened to {side.widening.math} in registers"
            for side in self.sides
            if self.reads(side) and not side.widening.keeps_bits
        ]

    def thin_constants(self, problem: Problem) -> Constants:
        """The constants that both kernels have."""
        return {
            "WIDE_IS_A": self.wide_is_a,
            "TILE_THIN": self.tile_thin,
            "OUT_ALIGNMENT": problem.out.element_alignment,
        }


@dataclass(frozen=True, kw_only=True)
class SkinnyKernel(ThinKernel):
    """A block's planes share its rows, and take turns along K."""

    planes: int
    wide_rows: int
    rounds: int  # Loads that a lane has in flight for each row.

    @property
    def tile_wide(self) -> int:
        return self.wide_rows

    @property
    def loaded_formats(self) -> list[Format]:
        """What it finds in memory, for the wide operand and the thin one."""
        return [side.widening.source if self.reads(side) else side.widening.math for side in self.sides]

    @property
    def step_elements(self) -> int:
        """The elements of K in one plane's turn."""
        return 4 * self.rounds * 128 // min(format.bits for format in self.loaded_formats)

    @property
    def step_bytes(self) -> tuple[int, int]:
        """What one plane loads of the wide operand and of the thin one in a turn."""
        wide, thin = (self.step_elements * format.bits // 8 for format in self.loaded_formats)
        return self.tile_wide * wide, self.tile_thin * thin

    @property
    def registers(self) -> int:
        """What a lane needs for its loads and sums."""
        sums = self.tile_wide * self.tile_thin // 32 * self.task.route.accumulator.bits // 32
        return sum(self.step_bytes) // 128 + sums

    def reads(self, operand: Side) -> bool:
        source, _, math_format, scaling = operand.widening
        # The tail is filled with zero codes, which must mean zero; and a chunk must not outgrow the registers.
        is_whole = source.bits > 1 and source.bits.bit_count() == 1
        widens = is_whole and (source.bits > 8 or source.values[0] == 0) and math_format.bits <= 4 * source.bits
        return self.task.is_native(operand) or (operand.is_k_major and widens and not scaling)

    def explain(self) -> list[str]:
        return [f"planes: {self.planes}, which take turns along K", *super().explain()]

    def busy_cycles(self) -> float:
        cost = costs.Skinny
        blocks_per_sm = ceil_div(self.blocks, self.task.target.multiprocessors)
        has_tail = self.task.descriptor.k % self.step_elements != 0
        waves = ceil_div(blocks_per_sm * self.planes, PLANES_PER_SM)
        turns = ceil_div(self.split_steps, self.planes)
        waiting = waves * (turns * cost.latency + cost.tail * self.rounds * has_tail)
        wide, thin = self.step_bytes
        thin_loads = thin * self.thin_rows / self.tile_thin * cost.thin_share  # Many come from L1.
        loading = blocks_per_sm * self.split_steps * (wide + thin_loads) * cost.byte
        widened_rows = sum(
            rows
            for rows, side in zip((self.tile_wide, self.tile_thin), self.sides, strict=True)
            if self.reads(side) and not side.widening.keeps_bits
        )
        widening = widened_rows * blocks_per_sm * self.split_steps * self.step_elements * cost.widened
        loading *= 1 + cost.unaligned * (self.lines_per_row(self.sides[0]) - 1)
        return overlapped(waiting, max(loading, widening), cost.overlap)

    def cycles(self) -> float:
        # Unless the blocks are few or make one full wave, their spread over the SMs, and so the time, varies by run.
        multiprocessors = self.task.target.multiprocessors
        waves = self.blocks * self.planes / (multiprocessors * PLANES_PER_SM)
        is_even = self.blocks <= multiprocessors or 0.9 <= waves <= 1
        return super().cycles() * (1 if is_even else _UNEVEN_MARGIN)

    @property
    def start_cycles(self) -> float:
        return costs.Skinny.start + costs.Skinny.plane * self.planes

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        task = self.task
        constants = {
            **epilogue,
            **self.thin_constants(problem),
            "TILE_WIDE": self.tile_wide,
            "ROUNDS": self.rounds,
            "COMPUTE_PLANES": self.planes,
            "BLOCKS_PER_SM": PLANES_PER_SM // self.planes,
        }
        for name, side, loaded in zip(("Wide", "Thin"), self.sides, self.loaded_formats, strict=True):
            constants[f"{name}Format"] = format_type(
                loaded, side.widening.meaning if self.reads(side) else Meaning.VALUE
            )
            constants[f"{name}MmaFormat"] = format_type(side.widening.math)
        source = KernelSource("gemm/skinny.cuh", config_header(constants, self.wrapper), task.target.architecture)
        return Launch(source, self.grid(problem), (32 * self.planes, 1), problem.fields())


def is_a_wide(task: Task) -> bool:
    """Whether N is the small size. Raises `Unsupported` if no kernel of this pipeline takes the task."""
    d, preference = task.descriptor, task.preference
    wide_is_a = d.n < d.m and not d.grouped and not d.epilogue.gate
    if (d.n if wide_is_a else d.m) > MOST_ROWS * (power_of_two(max(d.batch[0], 1)) if d.grouped else 1):
        raise Unsupported(f"the skinny kernel needs M or N up to {MOST_ROWS}, or groups of that many rows on average")
    if preference.partition or preference.load_flows:
        raise Unsupported("the skinny kernel has no warp roles, so it takes no partition or load_flows")
    if task.has_fixed_order and not task.is_strict:
        raise Unsupported("the skinny kernel's order of summation depends on M, which batch_invariant forbids")
    return wide_is_a


def candidates(task: Task) -> Iterator[SkinnyKernel]:
    """Every block size and cut of K."""
    wide_is_a = is_a_wide(task)
    if task.route.instruction.unit != "mma.sync" or task.route.accumulator.family == "complex":
        return
    for tile_wide, rounds in _SHAPES:
        for planes in (4, 8) if task.route.accumulator.bits == 64 else (4, 8, 16):
            kernel = SkinnyKernel(
                task=task,
                wide_is_a=wide_is_a,
                planes=planes,
                wide_rows=tile_wide,
                rounds=rounds,
                splits=1,
                split_steps=1,
            )
            if kernel.registers > _REGISTERS and (tile_wide, rounds) != _SHAPES[-1]:
                continue
            idle_factor = task.target.multiprocessors * PLANES_PER_SM // max(kernel.blocks * planes, 1)
            for splits, split_steps in task.split_choices(kernel.step_elements, idle_factor):
                yield dataclasses.replace(kernel, splits=splits, split_steps=split_steps)
