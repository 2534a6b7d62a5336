"""The Hopper pipeline: `kernels/wgmma.cuh`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.planes import PlaneFlowPartition
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.instructions import Unit
from anygemm.cuda.parameters import Placed, Problem, ceil_div, tensor_map
from anygemm.cuda.pipelines.kernel import (
    CACHE_RATE,
    STEP_BYTES,
    STORE_RATE,
    STRIP_ROWS,
    Roles,
    TiledKernel,
    registers_per_thread,
    store_bytes,
    tile_splits,
)
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch, TensorMap
from anygemm.cuda.task import Operand, Task
from anygemm.cuda.wrappers import wgmma_name, wgmma_wrapper
from anygemm.errors import Unsupported

UNITS: tuple[Unit, ...] = ("wgmma",)
_TILES = ((128, 256), (128, 192), (128, 128), (128, 64), (64, 256), (64, 128), (64, 64))
BARRIER_BYTES = 256  # Two for each stage.
MOST_STAGES = 12
_MOST_TMA_BYTES = 2**31 - 4096
_CLUSTER_CYCLES = 1000  # Starting and leaving together.
_TILE_CYCLES = 600  # Between one tile's last MMA and the next one's first, apart from the stores.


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
        return self.tile_n // 2 if self.task.promotes and self.tile_n > 128 else self.tile_n

    @property
    def instruction(self) -> str:
        return f"wgmma.{wgmma_name(self.task.route, self.mma_n)}"

    @property
    def trades_registers(self) -> bool:
        """Whether the load planes hand their registers to the compute planes."""
        return (self.compute_planes, self.roles.load_planes) == (8, 4)

    @property
    def fits_registers(self) -> bool:
        """Whether the sums leave room for addresses and the epilogue."""
        available = 232 if self.trades_registers else registers_per_thread(self.planes)
        return (self.tile_n + self.mma_n * self.task.promotes) // 2 + 40 <= available and self.planes <= 32

    def reads(self, operand: Operand) -> bool:
        return self.task.is_native(operand) or self._transposes(operand)

    def _transposes(self, operand: Operand) -> bool:
        return operand.is_row_major and operand.widening.keeps_bits and operand.widening.math.bits == 16

    def busy_cycles(self) -> float:
        task, d = self.task, self.task.descriptor
        rows, columns = min(self.tile_m, d.m), min(self.tile_n, d.n)
        multiply = ceil_div(rows, 64) * (self.tile_n // self.mma_n) * STEP_BYTES // 32 * mma_cycles(self.mma_n)
        if task.promotes and rows <= 64:
            multiply *= 2  # No other warpgroup hides the additions.
        load = (rows + columns / self.cluster) * STEP_BYTES / CACHE_RATE
        store = rows * columns * self.stored_format.bits / 8 / STORE_RATE
        # A large product is held back by power, and loads draw some.
        tile = self.split_steps * (max(multiply, load) + 0.3 * load) + store + _TILE_CYCLES
        waves = ceil_div(self.tiles, task.target.multiprocessors // self.cluster * self.cluster)
        return waves * tile + _CLUSTER_CYCLES * (self.cluster - 1)

    def operand_maps(self, problem: Problem) -> tuple[list[TensorMap], list[int]]:
        """The maps of `struct Operands`, and the bytes that each brings in a step."""
        maps, step_bytes = [], []
        sides = zip(
            self.task.operands, (problem.a, problem.b), (self.tile_m, self.tile_n), (1, self.cluster), strict=True
        )
        for operand, matrix, rows, blocks in sides:
            assert matrix is not None
            # Each block of a cluster fetches its share of a box's rows.
            if self._transposes(operand):
                maps.append(tensor_map(matrix.mT, (STEP_BYTES, 64 // blocks)))
            else:
                rows = min(rows, operand.rows) if blocks == 1 else rows
                maps.append(tensor_map(matrix, (STEP_BYTES, rows // blocks)))
            step_bytes.append(rows * STEP_BYTES)
        return maps, step_bytes

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        task = self.task
        a_transposed, b_transposed = (self._transposes(operand) for operand in task.operands)
        (a_map, b_map), step_bytes = self.operand_maps(problem)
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
            "TRADES_REGISTERS": self.trades_registers,
            "A_TRANSPOSED": a_transposed,
            "B_TRANSPOSED": b_transposed,
            "STORES_BY_TMA": out_map is not None,
            "SLABS": slabs,
            "SLABS_OFFSET": slabs_offset,
            "BARRIERS_OFFSET": slabs_offset + slabs * slab_set,
        }
        config = config_header(constants, wgmma_wrapper(task.route, self.mma_n))
        return Launch(
            KernelSource("wgmma.cuh", config, task.target.architecture),
            min(self.tiles, task.target.multiprocessors // self.cluster * self.cluster),
            (32 * self.planes, 1),
            [*step_bytes, *problem.fields(a_map.strides[1], b_map.strides[1], out_unit)],
            [out_map, a_map, b_map],
            slabs_offset + slabs * slab_set + BARRIER_BYTES,
        )


def candidates(task: Task) -> Iterator[WgmmaKernel]:
    """Every tile, cluster and cut of K that fits."""
    d = task.descriptor
    roles = Roles.preferred(task.preference, PlaneFlowPartition.load_only_first(4), by_default=True)
    if roles.partition.threshold % 4:
        raise Unsupported(f"wgmma needs its planes in aligned groups of four, which {roles.partition} does not give")
    check_tma_reach(task)
    tiles = [(rows, columns) for rows, columns in _TILES if rows == 64 or d.m > 64]
    if roles.fixed_compute_planes:
        tiles = [(STRIP_ROWS * roles.fixed_compute_planes, columns) for columns in (256, 192, 128, 64)]
    if task.scales_at_promotion:  # Each instruction's columns must lie in one block of b's scales.
        tiles = [(rows, columns) for rows, columns in tiles if columns != 192]
    for tile_m, tile_n in tiles:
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
            )
            if tile_m <= 256 and kernel.fits_registers:
                yield kernel
                if d.m > tile_m and not d.grouped and not task.scales_at_promotion and task.target.multiprocessors > 1:
                    yield dataclasses.replace(kernel, cluster=2)


def check_tma_reach(task: Task) -> None:
    """Raise `Unsupported` for operands that TMA cannot address."""
    if max(task.k_bytes, 2 * task.descriptor.m, 2 * task.descriptor.n) >= _MOST_TMA_BYTES:
        raise Unsupported("wgmma reads through TMA, whose coordinates stop at 2^31 bytes")


def mma_cycles(columns: int, reads_both: bool = True) -> float:
    """The time of one instruction. A narrow one waits for shared memory, which gives four rows a cycle."""
    return max(columns / 2, (64 * reads_both + columns) / 4)


def _tma_reaches(out: Placed) -> bool:
    return min(out.strides) >= 0 and out.row_bytes < _MOST_TMA_BYTES
