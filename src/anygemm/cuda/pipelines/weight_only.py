"""Hopper's kernel for narrow weights against 16-bit activations: `kernels/weight_only.cuh`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.cuda.constants import Constants, config_header, format_type
from anygemm.cuda.instructions import Unit
from anygemm.cuda.parameters import Problem, ceil_div, tensor_map
from anygemm.cuda.pipelines.kernel import CACHE_RATE, Kernel, count_tiles, registers_per_thread, store_bytes
from anygemm.cuda.pipelines.wgmma import BARRIER_BYTES, MOST_STAGES, check_tma_reach, mma_cycles
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Operand, Task
from anygemm.cuda.wrappers import register_wgmma_wrapper, wgmma_name
from anygemm.errors import Unsupported

UNITS: tuple[Unit, ...] = ("wgmma",)
_STEP_ELEMENTS = 128
_DECODE_CYCLES = 400  # One warpgroup's step, if it had the SM to itself and never waited.
_LATENCY_CYCLES = 750  # The same with its waits.
_TILE_CYCLES = 1200


@dataclass(frozen=True, kw_only=True)
class WeightOnlyKernel(Kernel):
    """Each warpgroup decodes 64 rows of the weights, and multiplies them by `tile_m` rows of the activations."""

    pipeline = "weight_only"

    tile_m: int
    tile_n: int
    blocks_per_sm: int

    @property
    def compute_planes(self) -> int:
        """One more plane loads."""
        return self.tile_n // 16

    @property
    def weight_row_bytes(self) -> int:
        """Of one step."""
        return _STEP_ELEMENTS * self.task.route.b.source.bits // 8

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one stage."""
        return self.tile_m * 2 * _STEP_ELEMENTS + self.tile_n * self.weight_row_bytes

    @property
    def slab_row_bytes(self) -> int:
        """A plane's 16 columns of the result."""
        return 2 * self.stored_format.bits

    @property
    def stages(self) -> int:
        """As many as leave L1 some room for the scales."""
        room = (self.task.target.shared_bytes - 32 * 1024) // self.blocks_per_sm - 1024 - BARRIER_BYTES
        return min((room - self.tile_n * self.slab_row_bytes) // self.stage_bytes, MOST_STAGES)

    @property
    def tiles(self) -> int:
        """All tiles of all ranges of K."""
        return self.splits * count_tiles(self.task, self.tile_m, self.tile_n)

    @property
    def name(self) -> str:
        return f"weight_only {self.tile_m}x{self.tile_n}"

    @property
    def instruction(self) -> str:
        return f"wgmma.{wgmma_name(self.task.route, self.tile_m)}"

    def reads(self, operand: Operand) -> bool:
        return operand.name == "b" or self.task.is_native(operand)

    def explain(self) -> list[str]:
        source, math_format = self.task.route.b.source, self.task.route.b.math
        return [
            f"stages: {self.stages} of {_STEP_ELEMENTS} elements of K; blocks on an SM: {self.blocks_per_sm}",
            f"b: {source} is widened to {math_format} in registers",
        ]

    def busy_cycles(self) -> float:
        d, warpgroups = self.task.descriptor, self.tile_n // 64
        tiles = ceil_div(self.tiles, self.task.target.multiprocessors)
        together = min(tiles or 1, self.blocks_per_sm)
        multiply = warpgroups * _STEP_ELEMENTS // 16 * mma_cycles(self.tile_m, reads_both=False)
        load = (min(self.tile_m, d.m) * 2 * _STEP_ELEMENTS + self.tile_n * self.weight_row_bytes) / CACHE_RATE
        decode = max(warpgroups * _DECODE_CYCLES, _LATENCY_CYCLES / together)
        step = max(multiply, load, decode) + 0.5 * min(multiply, decode)
        store = min(self.tile_m, d.m) * self.tile_n / 8
        return tiles * (self.split_steps * step + store + _TILE_CYCLES / together)

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        assert problem.a is not None
        assert problem.b is not None
        task = self.task
        a_map = tensor_map(problem.a, (_STEP_ELEMENTS, min(self.tile_m, problem.m)))
        b_map = tensor_map(problem.b, (self.weight_row_bytes, min(self.tile_n, problem.n)))
        constants = {
            **epilogue,
            "WeightFormat": format_type(task.route.b.source),
            "MathFormat": format_type(task.route.b.math),
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "STEP_BYTES": 2 * _STEP_ELEMENTS,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "BARRIERS_OFFSET": self.stages * self.stage_bytes,
            "CLUSTER": 1,
            "COMPUTE_PLANES": self.compute_planes,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "SLABS_OFFSET": self.stages * self.stage_bytes + BARRIER_BYTES,
            "SLAB_ROW_BYTES": self.slab_row_bytes,
            "STORE_BYTES": store_bytes(problem.out),
        }
        config = config_header(constants, register_wgmma_wrapper(task.route, self.tile_m))
        return Launch(
            KernelSource("weight_only.cuh", config, task.target.architecture),
            min(self.tiles, task.target.multiprocessors * self.blocks_per_sm),
            (32 * (self.compute_planes + 1), 1),
            [2 * math.prod(a_map.box) + math.prod(b_map.box), *problem.fields(a_map.strides[1], b_map.strides[1])],
            [a_map, b_map],
            self.stages * self.stage_bytes + BARRIER_BYTES + self.tile_n * self.slab_row_bytes,
        )


def candidates(task: Task) -> Iterator[WeightOnlyKernel]:
    """Every tile and cut of K that fits."""
    d, preference = task.descriptor, task.preference
    if not task.operands[1].decodes_in_pairs:
        raise Unsupported(
            "the weight_only kernel needs a 16-bit a, and a b of 4 or 8 bits that is contiguous along K, with rows "
            "that start on 16 bytes and end on a byte; its blocks must span 16, 32, 64 or a multiple of 128 elements "
            "of K, and its zero points must be 8-bit integers"
        )
    if d.out_format.bits > 64:
        raise Unsupported(f"the weight_only kernel does not write {d.out_format}")
    if preference.partition or preference.load_flows:
        raise Unsupported("the weight_only kernel's warp roles are fixed, so it takes no partition or load_flows")
    check_tma_reach(task)
    heights = [height for height in (16, 32, 64, 128) if height < 2 * d.m or height == 16]
    for tile_m in heights if d.grouped else heights[-2:]:
        for tile_n, blocks_per_sm in ((128, 1), (64, 2)):
            idle_factor = task.target.multiprocessors * blocks_per_sm // max(count_tiles(task, tile_m, tile_n), 1)
            for splits, split_steps in task.split_choices(_STEP_ELEMENTS, idle_factor):
                kernel = WeightOnlyKernel(
                    task=task,
                    tile_m=tile_m,
                    tile_n=tile_n,
                    blocks_per_sm=blocks_per_sm,
                    splits=splits,
                    split_steps=split_steps,
                )
                registers = registers_per_thread((kernel.compute_planes + 1) * blocks_per_sm)
                if kernel.stages >= 3 and tile_m // 2 + 88 <= registers:
                    yield kernel
