"""The pipeline for every chip since Ampere: `kernels/gemm/mma_sync.cuh`. It also carries the products on CUDA cores.

`kernels/weights/mma_sync.cuh` is the same with a decoder in its main loop.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.planes import PlaneFlowPartition
from anygemm.contract.rows import smaller
from anygemm.contract.scaling import formats_of
from anygemm.cuda import costs, strict
from anygemm.cuda.constants import Constants, config_header, format_type
from anygemm.cuda.decoders import Decoder
from anygemm.cuda.instructions import CUDA_CORE_OPCODES, Unit
from anygemm.cuda.parameters import Problem, ceil_div
from anygemm.cuda.pipelines.kernel import (
    STEP_BYTES,
    STRIP_ROWS,
    Roles,
    TiledKernel,
    registers_per_thread,
    tile_splits,
)
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Side, Task
from anygemm.cuda.wrappers import mma_sync_name, mma_sync_wrapper

UNITS: tuple[Unit, ...] = ("mma.sync", "cuda cores")
# A block's tile, and one plane's rectangle of it.
_TILES = (
    (128, 256, 64, 64),
    (128, 128, 64, 64),
    (128, 128, 64, 32),
    (128, 64, 32, 32),
    (64, 64, 32, 32),
    (64, 64, 32, 16),
    (32, 32, 16, 16),
    (16, 64, 16, 16),
    (64, 16, 16, 16),
)
# A plane that decodes is tall, so that each weight serves many rows.
_DECODING_TILES = (
    (128, 128, 64, 32),
    (64, 256, 64, 32),
    (64, 128, 64, 32),
    (64, 128, 64, 16),
    (64, 64, 64, 16),
    (32, 128, 32, 32),
    (32, 128, 32, 16),
    (32, 64, 32, 16),
)


@dataclass(frozen=True, kw_only=True)
class MmaSyncKernel(TiledKernel):
    """Each compute plane keeps a rectangle of `plane_m` by `plane_n` sums."""

    pipeline = "mma_sync"

    plane_m: int
    plane_n: int
    blocks_per_sm: int
    decodes: bool = False
    gathers: bool = False  # It reads unaligned operands where they lie, with narrow copies.

    @property
    def decoder(self) -> Decoder | None:
        return self.task.operands[1].decoder if self.decodes else None

    @property
    def b_row_bytes(self) -> int:
        """Of one step, as it is staged."""
        return STEP_BYTES * self.task.route.b.source.bits // 16 if self.decodes else STEP_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.tile_m * STEP_BYTES + self.tile_n * self.b_row_bytes

    @property
    def compute_planes(self) -> int:
        return (self.tile_m // self.plane_m) * (self.tile_n // self.plane_n)

    @property
    def on_tensor_cores(self) -> bool:
        """False for strict float32, wide integers and complex64."""
        return self.task.route.instruction.unit == "mma.sync"

    @property
    def instruction(self) -> str:
        route = self.task.route
        if self.on_tensor_cores:
            return f"mma.sync.{mma_sync_name(route, self.task.target.capability)}"
        return CUDA_CORE_OPCODES[route.a.math]

    @property
    def chain_steps(self) -> int:
        """The steps in a chain of strict float32, or 0 where all of a split is one chain."""
        steps = 4 * strict.CHAIN // STEP_BYTES
        return steps if self.task.is_strict and not self.task.is_one_chain and self.split_steps > steps else 0

    @property
    def fits_registers(self) -> bool:
        """Whether the sums and fragments leave room for addresses."""
        route = self.task.route
        sums = self.plane_m * self.plane_n // 32 * route.accumulator.bits // 32 * (2 if self.chain_steps else 1)
        fragments = (self.plane_m + self.plane_n) // 2 if self.on_tensor_cores else self.plane_m // 2 + 32
        fragments += (
            self.plane_n // 2 * (self.on_tensor_cores and route.accumulator.family == "complex") + 16 * self.gathers
        )
        two_ands = route.counts_differences and route.instruction.popcount == "and"
        temporaries = 96 if route.instruction.emulated or self.task.promotes else 48 if two_ands else 0
        if decoder := self.decoder:  # The addresses, codes and values of each row's parts.
            temporaries = self.plane_n // 8 * (3 + 5 * len(formats_of(decoder.scaling)) if decoder.scaling else 3)
        if self.task.is_one_chain and not self.on_tensor_cores and route.accumulator.family == "float":
            temporaries += route.accumulator.bits // 64 * 16  # The guard's walk over the tiles.
        available = registers_per_thread(self.planes * self.blocks_per_sm)
        return sums + fragments + temporaries + 56 <= available and self.planes <= 32

    def reads(self, operand: Side) -> bool:
        if operand.name in self.turned_copies:
            return False
        is_native = self.task.is_native(operand) and not _ends_inside_copy(operand)
        return is_native or (self.decodes and operand.name == "b") or self._copy_bytes(operand) > 0

    def _copy_bytes(self, operand: Side) -> int:
        """The width of the copies with which it reads an operand that is not native where that lies, or 0."""
        width = _copy_bytes(self.task, operand)
        return width if (width == FULL_ALIGNMENT or self.gathers) and not self.roles.load_planes else 0

    def _is_turned(self, operand: Side) -> bool:
        is_given_so = self._copy_bytes(operand) > 0 and operand.layout.order != operand.k_major_order
        return is_given_so or operand.name in self.turned_copies

    def _loader_constants(self, operand: Side) -> Constants:
        name, width = operand.name.upper(), self.reads(operand) and self._copy_bytes(operand)
        return {f"{name}_TURNED": self._is_turned(operand), f"{name}_ALIGNMENT": width or FULL_ALIGNMENT}

    @property
    def plane_scratch_bytes(self) -> int:
        """A plane's share of the stage that a finished tile borrows: a slab, or the sums that its lanes exchange."""
        exchanged = 0 if self.on_tensor_cores else 16 * self.task.route.accumulator.bits // 8
        return STRIP_ROWS * max(self.slab_row_bytes(self.plane_n), exchanged)

    def explain(self) -> list[str]:
        source, _, math_format, _ = self.task.route.b
        return [*super().explain(), *[f"b: {source} is widened to {math_format} in registers"] * self.decodes]

    def busy_cycles(self) -> float:
        task, d, cost = self.task, self.task.descriptor, costs.MmaSync
        multiply = self.tile_m // 16 * self.tile_n // 8 * STEP_BYTES // 32 * task.route.instruction.cycles
        # Shared memory moves one staged row a cycle; CUDA cores read theirs several times over.
        reads = self.plane_m + self.plane_n if self.on_tensor_cores else 2 * self.plane_m + 4 * self.plane_n
        b_share = self.b_row_bytes / STEP_BYTES
        shared = self.compute_planes * (reads - (1 - b_share) * self.plane_n) + self.stage_bytes / STEP_BYTES
        rows, columns = min(self.tile_m, d.m), min(self.tile_n, task.columns)
        moving = max(shared, (rows + columns * b_share) * cost.row)
        if decoder := self.decoder:  # A lane decodes as many pairs in a step as its plane has columns.
            instructions = decoder.pair_instructions(in_any_order=False) + decoder.scale_instructions
            multiply += cost.instruction * instructions * self.plane_n * self.compute_planes
        if task.is_strict:
            multiply *= 1 + cost.bank_conflicts * sum(not self._is_turned(side) for side in task.operands)
        for lines, side in zip((rows, columns), task.operands, strict=True):
            if self.reads(side) and (width := self._copy_bytes(side)):
                multiply += cost.narrow_copy * lines * (FULL_ALIGNMENT / width - 1)
        step = max(multiply, moving) + cost.unhidden * min(multiply, moving) + cost.step
        store = rows * columns * self.stored_format.bits / 8 * cost.byte
        tiles: float = ceil_div(self.tiles, task.target.multiprocessors)
        if tiles > self.blocks_per_sm:  # Blocks that share an SM are apt to have equally many tiles.
            tiles += cost.uneven * (-tiles % self.blocks_per_sm)
        lonely = self.compute_planes * min(tiles, self.blocks_per_sm) < 8  # One plane a scheduler hides no latency.
        slowing = 1 if not lonely else cost.lonely_decoding if self.decodes else cost.lonely
        return tiles * (self.split_steps * step * slowing + store + cost.tile / self.blocks_per_sm)

    @property
    def start_cycles(self) -> float:
        return costs.MmaSync.start

    @property
    def persistent_blocks(self) -> int:
        return self.task.target.multiprocessors * self.blocks_per_sm

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        task = self.task
        constants: Constants = {
            **epilogue,
            **self.tile_constants(problem.out, self.plane_n),
            "AFormat": format_type(task.route.a.math),
            "BFormat": format_type(task.route.b.math),
            "PLANE_M": self.plane_m,
            "PLANE_N": self.plane_n,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "ON_TENSOR_CORES": self.on_tensor_cores,
            "PLANE_SCRATCH_BYTES": self.plane_scratch_bytes,
            "CHAIN_STEPS": self.chain_steps,
            "IS_ONE_CHAIN": task.is_one_chain,
            **self._loader_constants(task.operands[0]),
            **self._loader_constants(task.operands[1]),
            "B_ROW_BYTES": self.b_row_bytes,
            **(self.decoder.constants(may_fold=False) if self.decoder else {}),
        }
        wrapper = mma_sync_wrapper(task.route, task.target.capability, task.promotes) if self.on_tensor_cores else ""
        return Launch(
            KernelSource(
                f"{'weights' if self.decodes else 'gemm'}/mma_sync.cuh",
                config_header(constants, wrapper),
                task.target.architecture,
            ),
            smaller(self.tiles_of(problem.m, self.tile_m, self.tile_n), self.persistent_blocks),
            (32 * self.planes, 1),
            problem.fields(),
            shared_bytes=self.stages * self.stage_bytes,
        )


def candidates(task: Task) -> Iterator[MmaSyncKernel]:
    """Every tile and cut of K that fits."""
    roles = Roles.preferred(task.preference, PlaneFlowPartition.load_only_first(4), by_default=False)
    planes = roles.fixed_compute_planes
    tiles = [tile for tile in _TILES if planes in (None, tile[0] * tile[1] // (tile[2] * tile[3]))]
    if planes and not tiles:
        tiles = [(rows, 16 * planes, rows, 16) for rows in (4 * STRIP_ROWS, STRIP_ROWS)]
    for gathers, turned_copies in _readings(task, roles):
        yield from _fitting(task, roles, tiles, None, gathers, turned_copies)
    decoder = task.operands[1].decoder
    # Decoding may round a weight otherwise than the pass does, and which of them runs depends on M.
    if decoder and task.route.b.math.bits == 16 and not (roles.load_planes or task.has_fixed_order):
        yield from _fitting(task, roles, _DECODING_TILES, decoder)


def _ends_inside_copy(operand: Side) -> bool:
    """Nothing pads a single row, and compute-sanitizer counts all 16 bytes of a copy that takes fewer."""
    return operand.rows == 1 and operand.row_bytes % FULL_ALIGNMENT != 0


def _copy_bytes(task: Task, operand: Side) -> int:
    """The widest copies for an operand that is transposed or unaligned, or 0 if cp.async cannot move it."""
    size, layout, instruction = operand.widening.source.bits // 8, operand.layout, task.route.instruction
    if not operand.widening.keeps_bits or not 4 <= size <= layout.alignment:
        return 0
    if operand.is_k_major:
        return _ends_inside_copy(operand) * math.gcd(FULL_ALIGNMENT, operand.row_bytes)
    if layout.order == operand.k_major_order:
        return layout.alignment
    can_turn = layout.order != "strided" and (instruction.unit == "cuda cores" or size >= 8)
    widest = size if task.starts_anywhere(operand) else FULL_ALIGNMENT
    return can_turn * math.gcd(widest, layout.alignment, operand.rows * size)


def _readings(task: Task, roles: Roles) -> Iterator[tuple[bool, tuple[str, ...]]]:
    """The choices of `gathers` and `turned_copies`."""
    yield False, ()
    if roles.load_planes:
        return
    widths = [_copy_bytes(task, side) for side in task.operands]
    if any(0 < width < FULL_ALIGNMENT for width in widths):
        yield True, ()
    if task.is_strict and not task.is_one_chain:
        names = [
            side.name
            for side, width in zip(task.operands, widths, strict=True)
            if side.widening.keeps_bits and width < FULL_ALIGNMENT and not task.starts_anywhere(side)
        ]
        yield from ((False, each) for count in (1, 2) for each in itertools.combinations(names, count))


def _fitting(
    task: Task,
    roles: Roles,
    tiles: Iterable[tuple[int, int, int, int]],
    decoder: Decoder | None,
    gathers: bool = False,
    turned_copies: tuple[str, ...] = (),
) -> Iterator[MmaSyncKernel]:
    for tile_m, tile_n, plane_m, plane_n in tiles:
        if not decoder and plane_n < 16 * task.b_count:  # One ldmatrix takes 16 columns.
            continue
        for splits, split_steps in tile_splits(task, tile_m, tile_n):
            for blocks_per_sm in (2, 1):
                # The driver keeps 1 KiB for each block.
                room = (task.target.shared_bytes + 1024) // blocks_per_sm - 1024
                kernel = MmaSyncKernel(
                    task=task,
                    roles=roles,
                    tile_m=tile_m,
                    tile_n=tile_n,
                    plane_m=plane_m,
                    plane_n=plane_n,
                    stages=3,
                    blocks_per_sm=blocks_per_sm,
                    splits=splits,
                    split_steps=split_steps,
                    decodes=decoder is not None,
                    gathers=gathers,
                    turned_copies=turned_copies,
                )
                stages = min((room - (decoder.table_bytes if decoder else 0)) // kernel.stage_bytes, 8)
                scratch = kernel.compute_planes * kernel.plane_scratch_bytes
                if stages >= 3 and kernel.fits_registers and scratch <= kernel.stage_bytes:
                    yield dataclasses.replace(kernel, stages=stages)
                    break
