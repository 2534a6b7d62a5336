"""The Hopper pipeline: `kernels/gemm/wgmma.cuh`."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.contract.rows import smaller
from anygemm.cuda import costs
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.instructions import Unit
from anygemm.cuda.parameters import Placed, Problem, ceil_div, operand_maps, tensor_map
from anygemm.cuda.pipelines.kernel import (
    LOAD_PLANES,
    STEP_BYTES,
    STRIP_ROWS,
    Axis,
    Roles,
    TiledKernel,
    overlapped,
    registers_per_thread,
    store_bytes,
    tile_splits,
    with_cache_hints,
)
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch, TensorMap
from anygemm.cuda.task import Side, Task
from anygemm.cuda.wrappers import wgmma_name, wgmma_wrapper
from anygemm.errors import Unsupported

UNITS: tuple[Unit, ...] = ("wgmma",)
_HEIGHTS = (64, 128, 192)
_WIDTHS = (256, *range(224, 16, -16))
_ODD_WIDTH_MARGIN = 1.02  # Each is one more kernel to compile as M changes, so it must win clearly.
BARRIER_BYTES = 256  # Two for each stage.
MOST_STAGES = 16
_MOST_TMA_BYTES = 2**31 - 4096
# By compute planes: the registers of a thread that loads, and of one that computes.
REGISTER_TRADES = {8: (40, 232), 12: (32, 160), 16: (32, 112)}


@dataclass(frozen=True, kw_only=True)
class WgmmaKernel(TiledKernel):
    """Each warpgroup of four planes computes 64 rows."""

    pipeline = "wgmma"

    @property
    def compute_planes(self) -> int:
        return self.tile_m // STRIP_ROWS

    @property
    def mma_n(self) -> int:
        """The columns of one instruction: promotion needs registers for a second set of sums."""
        needs_halves = self.task.promotes and self.tile_n > max(self._sum_registers, 128)
        return self.tile_n // 2 if needs_halves else self.tile_n

    @property
    def instruction(self) -> str:
        return f"wgmma.{wgmma_name(self.task.route, self.mma_n)}"

    @property
    def register_trade(self) -> tuple[int, int]:
        """Those of a thread that loads, and of one that computes, or zeros if each keeps its own."""
        return REGISTER_TRADES.get(self.compute_planes, (0, 0)) if self.roles.load_planes == LOAD_PLANES else (0, 0)

    @property
    def _sum_registers(self) -> int:
        """What addresses and the epilogue leave."""
        return (self.register_trade[1] or registers_per_thread(self.planes)) - 40

    @property
    def spare_registers(self) -> int:
        """What the sums leave of those."""
        return self._sum_registers - (self.tile_n + self.mma_n * self.task.promotes) // 2

    @property
    def fits_registers(self) -> bool:
        """Whether ptxas can compile it without spills."""
        # ptxas holds each single instruction to the registers at launch, whatever the trade.
        fits_instruction = self.mma_n // 2 + 26 <= registers_per_thread(self.planes)
        return self.spare_registers >= 0 and fits_instruction and self.planes <= 32

    def _kept_slabs(self, slabs: int) -> int:
        """How many of a strip's slabs can wait in registers, beyond the `slabs` that shared memory takes."""
        d, row_bytes = self.task.descriptor, self.slab_row_bytes(self.tile_n)
        is_plain = self.roles.flows == (InputLoadFlow.LOAD_ONLY,) * 2 and not (d.grouped or self.task.promotes)
        if not is_plain or self.stored_format.bits not in (16, 32):
            return 0
        in_strip = self.tile_n // self.task.b_count * self.stored_format.bits // 8 // row_bytes
        return max(min(in_strip - slabs, self.spare_registers // (row_bytes // 8)), 0)

    def reads(self, operand: Side) -> bool:
        return self.task.is_native(operand) or _lies_transposed(self.task, operand)

    def _transposes(self, operand: Side) -> bool:
        return _lies_transposed(self.task, operand) or operand.name in self.turned_copies

    def _multiply_cycles(self, warpgroups: int) -> float:
        """Of one step. A warpgroup that promotes alone leaves the tensor cores idle while it adds."""
        cost = costs.Wgmma
        own = self.tile_n // self.mma_n * STEP_BYTES // 32 * mma_cycles(self.mma_n)
        if self.task.promotes:
            return max(warpgroups * own * cost.promoted_mma, own + cost.promotion + cost.promoted_column * self.tile_n)
        return max(warpgroups * own * cost.mma, cost.step)

    def _asking_cycles(self, operand: Side, rows: int, sharers: int) -> float:
        """Of one step. The larger operand is less often in L2, so it is the one to share."""
        d, cost = self.task.descriptor, costs.Wgmma
        line = cost.line * self.lines_per_row(operand) + cost.miss * operand.rows / max(d.m + d.n, 1)
        return rows * line / sharers

    def busy_cycles(self) -> float:
        (a, b), cost = self.task.operands, costs.Wgmma
        rows, columns = min(self.tile_m, a.rows), min(self.tile_n, self.task.columns)
        a_sharers, b_sharers = self.blocks_along("N"), self.blocks_along("M")
        asked = self._asking_cycles(a, rows, a_sharers) + self._asking_cycles(b, columns, b_sharers)
        received = cost.row * (rows + columns) + cost.shared_row * (rows * (a_sharers > 1) + columns * (b_sharers > 1))
        load = overlapped(asked, received, cost.load_overlap) + cost.latency / self.stages
        # A large product is held back by power, and loads draw some.
        step = overlapped(self._multiply_cycles(ceil_div(rows, 64)), load, cost.overlap) + cost.power * asked
        per_byte = cost.byte + cost.slab / self.slab_row_bytes(self.tile_n)
        if self.splits == 1 and self.task.descriptor.out_layout.alignment < FULL_ALIGNMENT:
            per_byte *= cost.unaligned
        stored = rows * columns // self.task.b_count * self.stored_format.bits / 8 * per_byte
        cycles = self.waves(self.tiles, cost.last_wave) * (self.split_steps * step + stored + cost.tile)
        return cycles if self.tile_n.bit_count() == 1 else cycles * _ODD_WIDTH_MARGIN

    @property
    def start_cycles(self) -> float:
        return costs.Wgmma.start + costs.Wgmma.cluster * (self.cluster > 1)

    def _maps(self, operand: Side, matrix: Placed | None, rows: int, sharers: int) -> list[TensorMap]:
        """Each block that shares the operand fetches a part of a box's rows."""
        assert matrix is not None
        if self._transposes(operand):
            return operand_maps(matrix.mT, STEP_BYTES, 64 // sharers)
        return operand_maps(matrix, STEP_BYTES, rows // sharers)

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        task = self.task
        a_transposed, b_transposed = map(self._transposes, task.operands)
        problem = with_cache_hints(task, problem, self.tile_m)
        maps = self._maps(task.operands[0], problem.a, self.tile_m, self.blocks_along("N"))
        for weight in problem.weights:
            maps += self._maps(task.operands[1], weight, self.tile_n // task.b_count, self.blocks_along("M"))
        slab_row_bytes = self.slab_row_bytes(self.tile_n)
        out_map = None
        if problem.out.has_contiguous_rows and store_bytes(problem.out) == 16 and _tma_reaches(problem.out):
            out_map = tensor_map(problem.out, (slab_row_bytes, STRIP_ROWS), problem.splits, problem.split_stride)
        out_unit = out_map.strides[1] if out_map else 1

        # Shared memory holds the stages, then each plane's slabs, then the barriers.
        slabs_offset = self.stages * self.stage_bytes
        slab_set = self.compute_planes * STRIP_ROWS * slab_row_bytes
        slabs = min((task.target.shared_bytes - slabs_offset - BARRIER_BYTES) // slab_set, 8)
        constants = {
            **epilogue,
            **self.tile_constants(problem.out, self.tile_n),
            "MMA_N": self.mma_n,
            "PROMOTES": task.promotes,
            "LOAD_REGISTERS": self.register_trade[0],
            "COMPUTE_REGISTERS": self.register_trade[1],
            "A_TRANSPOSED": a_transposed,
            "B_TRANSPOSED": b_transposed,
            "STORES_BY_TMA": out_map is not None,
            "SLABS": slabs,
            "KEPT_SLABS": self._kept_slabs(slabs) if out_map else 0,
            "SLABS_OFFSET": slabs_offset,
            "BARRIERS_OFFSET": slabs_offset + slabs * slab_set,
        }
        config = config_header(constants, wgmma_wrapper(task.route, self.mma_n))
        return Launch(
            KernelSource("gemm/wgmma.cuh", config, task.target.architecture),
            smaller(self.tiles_of(problem.m, self.tile_m, self.tile_n), self.resident_blocks),
            (32 * self.planes, 1),
            problem.fields(maps, out_unit),
            [out_map, *maps],
            slabs_offset + slabs * slab_set + BARRIER_BYTES,
        )


def candidates(task: Task) -> Iterator[WgmmaKernel]:
    """Every tile, cluster and cut of K that fits."""
    d = task.descriptor
    roles = Roles.preferred(task.preference, PlaneFlowPartition.load_only_first(4), by_default=True)
    if roles.partition.threshold % 4:
        raise Unsupported(f"wgmma needs its planes in aligned groups of four, which {roles.partition} does not give")
    check_tma_reach(task)
    fixed = roles.fixed_compute_planes
    heights = (STRIP_ROWS * fixed,) if fixed else _HEIGHTS[: ceil_div(d.m, 64) or 1]
    for tile_m, tile_n in itertools.product(heights, _widths(task)):
        for splits, split_steps in tile_splits(task, tile_m, tile_n):
            # Two slabs for each plane come first, so that one fills while the other leaves.
            room = task.target.shared_bytes - BARRIER_BYTES - 2 * tile_m * 128
            stages = min(room // ((tile_m + tile_n) * STEP_BYTES), MOST_STAGES)
            kernel = WgmmaKernel(
                task=task,
                roles=roles,
                tile_m=tile_m,
                tile_n=tile_n,
                stages=stages,
                splits=splits,
                split_steps=split_steps,
                turned_copies=("b",) if _turns_b(task) else (),
            )
            if tile_m <= 256 and kernel.fits_registers:
                yield kernel
                yield from _clusters(kernel)


def _clusters(kernel: WgmmaKernel) -> Iterator[WgmmaKernel]:
    task, (a, b) = kernel.task, kernel.task.operands
    # A tile of one step is bound by its stores, and waiting for a peer only holds those up.
    if not task.can_share or kernel.split_steps == 1 or task.scales_at_promotion:
        return
    ways: tuple[tuple[Axis, int, Side, int], ...] = (
        ("M", ceil_div(a.rows, kernel.tile_m), b, kernel.tile_n // task.b_count),
        ("N", ceil_div(task.columns, kernel.tile_n), a, kernel.tile_m),
    )
    for axis, tiles, shared, rows in ways:
        if tiles > 1:
            yield dataclasses.replace(kernel, cluster=2, cluster_axis=axis)
        # TMA is slowest on rows that start inside a sector. Only those repay the SMs that clusters of four leave idle.
        if tiles > 2 and rows % 32 == 0 and shared.row_bytes % 32 and task.is_native(shared):
            four = dataclasses.replace(kernel, cluster=4, cluster_axis=axis)
            if four.tiles <= four.resident_blocks:
                yield four


def _widths(task: Task) -> list[int]:
    """Many widths, so that one of them fills the last wave."""
    if task.scales_at_promotion:  # Each instruction's columns must lie in one block of b's scales.
        return [256] if task.b_count > 1 else [width for width in _WIDTHS if 256 % width == 0]
    # A transposed b comes in panels, and a slab's row has at least 32 bytes.
    is_transposed = _lies_transposed(task, task.operands[1]) or _turns_b(task)
    multiple = 64 if is_transposed else 32 if task.descriptor.out_format.bits <= 8 else 16
    widths = [width for width in _WIDTHS if width % (multiple * task.b_count) == 0]
    return [width for width in widths if width < 2 * task.columns] or widths[-1:]


def _lies_transposed(task: Task, operand: Side) -> bool:
    is_16_bit = operand.widening.keeps_bits and operand.widening.math.bits == 16
    return operand.is_row_major and is_16_bit and not task.starts_anywhere(operand)


def _turns_b(task: Task) -> bool:
    """Whether the copy of b keeps its order. A narrower one would be mostly padding."""
    b = task.operands[1]
    return b.is_decoded_across and b.widening.math.bits == 16 and b.rows >= 64


def check_tma_reach(task: Task) -> None:
    """Raise `Unsupported` for operands that TMA cannot address."""
    if max(task.k_bytes, 2 * task.descriptor.m, 2 * task.descriptor.n) >= _MOST_TMA_BYTES:
        raise Unsupported("wgmma reads through TMA, whose coordinates stop at 2^31 bytes")


def mma_cycles(columns: int, reads_both: bool = True) -> float:
    """The time of one instruction. A narrow one waits for shared memory, which gives four rows a cycle."""
    return max(columns / 2, (64 * reads_both + columns) / 4)


def _tma_reaches(out: Placed) -> bool:
    return min(out.strides) >= 0 and out.row_bytes < _MOST_TMA_BYTES
