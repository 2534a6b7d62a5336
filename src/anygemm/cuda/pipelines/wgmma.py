"""The Hopper pipeline: `kernels/wgmma.cuh`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.planes import PlaneFlowPartition
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.parameters import Placed, Problem, ceil_div, tensor_map
from anygemm.cuda.pipelines.kernel import (
    CACHE_RATE,
    STEP_BYTES,
    STORE_RATE,
    STRIP_ROWS,
    Roles,
    TiledKernel,
    overlapped,
    registers_per_thread,
    store_bytes,
    tile_splits,
)
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch, TensorMap
from anygemm.cuda.task import Operand, Task
from anygemm.cuda.wrappers import wgmma_name, wgmma_wrapper
from anygemm.errors import Unsupported

UNITS = ("wgmma",)
_TILES = ((128, 256), (128, 192), (128, 128), (128, 64), (64, 256), (64, 128), (64, 64))
_BARRIER_BYTES = 256  # Two for each stage.
_MOST_STAGES = 12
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
        # A narrow instruction waits for shared memory, which gives 128 bytes a cycle.
        one_mma = max(self.mma_n / 2, (64 + self.mma_n) / 4)
        multiply = ceil_div(rows, 64) * (self.tile_n // self.mma_n) * STEP_BYTES // 32 * one_mma
        if task.promotes and rows <= 64:
            multiply *= 2  # No other warpgroup hides the additions.
        load = (rows + columns / self.cluster) * STEP_BYTES / CACHE_RATE
        store = rows * columns * self.stored_format.bits / 8 / STORE_RATE
        tile = self.split_steps * overlapped(multiply, load) + store + _TILE_CYCLES * self.cluster
        return ceil_div(self.tiles, task.target.multiprocessors // self.cluster * self.cluster) * tile

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        assert problem.a is not None
        assert problem.b is not None
        task = self.task
        a_transposed, b_transposed = (self._transposes(operand) for operand in task.operands)
        a_map = _operand_map(problem.a, a_transposed, self.tile_m, 1)
        b_map = _operand_map(problem.b, b_transposed, self.tile_n, self.cluster)
        slab_row_bytes = self.slab_row_bytes(self.tile_n)
        out_map = None
        if problem.out.has_contiguous_rows and store_bytes(problem.out) == 16 and _tma_reaches(problem.out):
            out_map = tensor_map(problem.out, (slab_row_bytes, STRIP_ROWS), problem.splits, problem.split_stride)
        out_unit = out_map.strides[1] if out_map else 1

        # Shared memory holds the stages, then each plane's slabs, then the barriers.
        slabs_offset = self.stages * self.stage_bytes
        slab_set = self.compute_planes * STRIP_ROWS * slab_row_bytes
        slabs = min((task.target.shared_bytes - slabs_offset - _BARRIER_BYTES) // slab_set, 8)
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
            [*problem.fields(a_map.strides[1], b_map.strides[1], out_unit), out_unit],
            [a_map, b_map, out_map],
            slabs_offset + slabs * slab_set + _BARRIER_BYTES,
        )


def candidates(task: Task) -> Iterator[WgmmaKernel]:
    """Every tile, cluster and cut of K that fits."""
    d = task.descriptor
    roles = Roles.preferred(task.preference, PlaneFlowPartition.load_only_first(4), by_default=True)
    if roles.partition.threshold % 4:
        raise Unsupported(f"wgmma needs its planes in aligned groups of four, which {roles.partition} does not give")
    if max(task.k_bytes, 2 * d.m, 2 * d.n) >= 2**31:
        raise Unsupported("wgmma reads through TMA, whose coordinates stop at 2^31 bytes")
    tiles = _TILES
    if roles.fixed_compute_planes:
        tiles = tuple((STRIP_ROWS * roles.fixed_compute_planes, width) for width in (256, 192, 128, 64))  # type: ignore[assignment]
    for tile_m, tile_n in tiles:
        for splits, split_steps in tile_splits(task, tile_m, tile_n):
            # Two slabs for each plane come first, so that one fills while the other leaves.
            room = task.target.shared_bytes - _BARRIER_BYTES - 2 * tile_m * 128
            stages = min(room // ((tile_m + tile_n) * STEP_BYTES), _MOST_STAGES)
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
                if d.m > tile_m and not d.grouped and task.target.multiprocessors > 1:
                    yield dataclasses.replace(kernel, cluster=2)


def _operand_map(operand: Placed, transposed: bool, rows: int, blocks: int) -> TensorMap:
    """Each block of a cluster fetches its share of a box's rows."""
    if transposed:
        return tensor_map(operand.mT, (STEP_BYTES, 64 // blocks))
    return tensor_map(operand, (STEP_BYTES, rows // blocks))


def _tma_reaches(out: Placed) -> bool:
    return min(out.strides) >= 0 and out.row_bytes < 2**31 - 4096
