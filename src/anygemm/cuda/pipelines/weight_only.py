"""Hopper's kernel for narrow weights against 16-bit and 8-bit activations: `kernels/weights/weight_only.cuh`."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.rows import smaller
from anygemm.contract.scaling import WHOLE_AXIS
from anygemm.cuda import costs
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.decoders import Decoder
from anygemm.cuda.instructions import Unit
from anygemm.cuda.parameters import Problem, ceil_div, operand_maps
from anygemm.cuda.pipelines.kernel import (
    LOAD_PLANES,
    Kernel,
    overlapped,
    store_bytes,
    with_cache_hints,
)
from anygemm.cuda.pipelines.wgmma import BARRIER_BYTES, MOST_STAGES, REGISTER_TRADES, check_tma_reach, mma_cycles
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Side, Task
from anygemm.cuda.wrappers import register_wgmma_wrapper, wgmma_name
from anygemm.errors import Unsupported
from anygemm.formats.storage import round_up

UNITS: tuple[Unit, ...] = ("wgmma",)
_HEIGHTS = (16, 32, 64, 96, 128, 192, 256)
_TEAMS = ((64, 2), (64, 4), (128, 1), (128, 2), (192, 1), (256, 1))  # The rows of the weights, and their teams.


@dataclass(frozen=True, kw_only=True)
class WeightOnlyKernel(Kernel):
    """Each warpgroup decodes 64 rows of the weights, and multiplies them by `tile_m` rows of the activations."""

    pipeline = "weight_only"

    tile_m: int
    tile_n: int
    teams: int
    step_elements: int

    @property
    def decoder(self) -> Decoder:
        assert self.task.operands[1].decoder
        return self.task.operands[1].decoder

    @property
    def math_bytes(self) -> int:
        """Of one element of the activations."""
        return self.task.route.a.math.bits // 8

    @property
    def compute_planes(self) -> int:
        """How many planes decode and multiply."""
        return self.teams * self.tile_n // 16

    @property
    def weight_row_bytes(self) -> int:
        """Of one step."""
        return self.step_elements * self.task.route.b.source.bits // 8

    @property
    def part_slices(self) -> int:
        """The MMAs whose weights are decoded together: up to 32 bytes of a row, but at most half a step."""
        most = 4 if self.task.route.b.source.bits <= 4 and self.math_bytes == 2 else 2
        return min(most, self.step_elements * self.math_bytes // 64)

    @property
    def scales_sums(self) -> bool:
        """Whether each two parts are summed apart, and a block's scale multiplies those sums, not its weights."""
        if self.math_bytes == 1:
            return self.task.scales_at_promotion or self.task.promotes
        if not self.decoder.may_scale_sums or self.task.has_fixed_order:
            return False
        return self.tile_m <= 32 and (self.decoder.block == WHOLE_AXIS or self.decoder.block >= 32 * self.part_slices)

    @property
    def shares(self) -> int:
        """In how many turns the tile's rows are multiplied. Those of one turn need a second set of sums."""
        return 2 if self.scales_sums and self.tile_m > 128 else 1

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that loads, and of one that computes."""
        return (24, 240) if self.shares > 1 and self.compute_planes == 8 else REGISTER_TRADES[self.compute_planes]

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one stage."""
        return self.tile_m * self.math_bytes * self.step_elements + self.tile_n * self.weight_row_bytes

    @property
    def stages(self) -> int:
        """Each team has its own."""
        room = self.task.target.shared_bytes - BARRIER_BYTES - self.decoder.table_bytes
        return min(room // self.stage_bytes, MOST_STAGES) // self.teams * self.teams

    @property
    def gathers(self) -> bool:
        """Whether teams or blocks add their sums in shared memory."""
        return self.teams * self.blocks_along("K") > 1

    @property
    def fits(self) -> bool:
        """Whether the registers and the shared memory suffice, and the order of the sum may be its own."""
        gathered = self.gathers * self.teams * self.tile_m * (self.tile_n + 4) * 4
        sums = self.tile_m // 2 + self.scales_sums * self.tile_m // 2 // self.shares
        others = 48 if self.shares > 1 else 64 if self.scales_sums else 80
        return (
            sums + others <= self.registers[1]
            and self.stages >= max(3, 2 * self.teams)
            and gathered <= self.stages * self.stage_bytes
            and self.weight_row_bytes in range(16, 129, 16)
            and self.step_elements * self.math_bytes >= 128
            and not (self.gathers and (self.task.has_fixed_order or self.task.route.accumulator.is_integer))
        )

    @property
    def tiles(self) -> int:
        """See `tiles_of`."""
        return self.tiles_of(self.task.descriptor.m, self.tile_m, self.tile_n)

    @property
    def persistent_blocks(self) -> int | None:
        return None if self.gathers else self.resident_blocks

    @property
    def joint_columns(self) -> int:
        return self.tile_n * self.blocks_along("N")

    @property
    def can_index_a(self) -> bool:
        return self.task.k_bytes % 16 == 0

    @property
    def name(self) -> str:
        return f"weight_only {self.tile_m}x{self.tile_n}"

    @property
    def instruction(self) -> str:
        return f"wgmma.{wgmma_name(self.task.route, self.tile_m // self.shares, swapped=True)}"

    def reads(self, operand: Side) -> bool:
        return operand.name == "b" or self.task.is_native(operand)

    def explain(self) -> list[str]:
        source, math_format = self.task.route.b.source, self.task.route.b.math
        return [
            f"stages: {self.stages} of {self.step_elements} elements of K; {self.cluster_text}",
            f"planes: {self.teams} team(s) of {self.tile_n // 16}, which take turns along K",
            f"b: {source} is widened to {math_format} in registers",
        ]

    def _element_cycles(self) -> float:
        """The time of one element of K."""
        d, cost, b = self.task.descriptor, costs.WeightOnly, self.task.operands[1]
        instructions = self.decoder.pair_instructions(in_any_order=False)
        if not self.scales_sums:
            instructions += self.decoder.scale_instructions
        elif self.math_bytes == 1:  # A lane adds its sums once for 32 pairs, and converts them first if they are whole.
            instructions += self.tile_m / 64 * (1 + self.task.route.a.math.is_integer)
        decode = cost.instruction * instructions + cost.block * b.blocks_per_element
        decode += cost.step / self.step_elements
        multiply = cost.mma * mma_cycles(self.tile_m, reads_both=False) * self.math_bytes / 32
        together = self.tile_n // 64 * overlapped(multiply, decode, cost.decode_overlap)
        alone = cost.alone * decode / self.teams
        activations = cost.activation * min(self.tile_m, d.m) * self.math_bytes / 2 / self.blocks_along("N")
        weights = cost.weight * min(self.tile_n, self.task.columns) * self.task.route.b.source.bits
        waiting = cost.latency / (self.stages - self.teams) / self.step_elements
        return overlapped(overlapped(together, alone, cost.team_overlap), activations + weights + waiting, cost.overlap)

    def busy_cycles(self) -> float:
        d, cost, blocks = self.task.descriptor, costs.WeightOnly, self.blocks_along("K")
        rows, steps = min(self.tile_m, d.m), round_up(ceil_div(self.split_steps, blocks), self.teams)
        tile = steps * self.step_elements * self._element_cycles() + cost.tile
        tile += cost.byte * rows * min(self.tile_n // self.task.b_count, d.n) * self.stored_format.bits / 8
        tile += cost.sent * rows * self.tile_n * (blocks - 1)
        # Idle SMs leave more power and bandwidth to the others, which is no help where decoding is the limit.
        return self.waves(self.tiles, cost.last_wave if self.tile_m > 32 else 1) * tile

    @property
    def start_cycles(self) -> float:
        return costs.WeightOnly.start + costs.WeightOnly.cluster * (self.cluster - 1)

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        assert problem.a is not None
        task = self.task
        maps = operand_maps(problem.a, 128, self.tile_m // self.blocks_along("N"))
        for weight in problem.weights:
            maps += operand_maps(weight, self.weight_row_bytes, self.tile_n // task.b_count)
        constants = {
            **epilogue,
            **self.cluster_constants,
            **self.decoder.constants(may_fold=not self.scales_sums),
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "STEP_BYTES": self.math_bytes * self.step_elements,
            "PART_SLICES": self.part_slices,
            "SCALES_SUMS": self.scales_sums,
            "SHARES": self.shares,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "BARRIERS_OFFSET": self.stages * self.stage_bytes,
            "COMPUTE_PLANES": self.compute_planes,
            "TEAMS": self.teams,
            "TEAM_PLANES": self.compute_planes // self.teams,
            "LOAD_PLANES": LOAD_PLANES,
            "LOAD_REGISTERS": self.registers[0],
            "COMPUTE_REGISTERS": self.registers[1],
            "STORE_BYTES": store_bytes(problem.out),
        }
        config = config_header(constants, register_wgmma_wrapper(task.route, self.tile_m // self.shares))
        tiles = self.tiles_of(problem.m, self.tile_m, self.tile_n)
        return Launch(
            KernelSource("weights/weight_only.cuh", config, task.target.architecture),
            tiles if self.gathers else smaller(tiles, self.resident_blocks),
            (32 * (self.compute_planes + LOAD_PLANES), 1),
            with_cache_hints(task, problem, self.tile_m).fields(maps),
            maps,
            self.stages * self.stage_bytes + BARRIER_BYTES,
        )


def candidates(task: Task) -> Iterator[WeightOnlyKernel]:
    """Every tile and cut of K that fits."""
    d, preference = task.descriptor, task.preference
    if not task.operands[1].decoder:
        raise Unsupported(
            "the weight_only kernel needs a 16-bit a and a b of up to 8 bits, or an 8-bit a and a b of 4; b must be "
            "contiguous along K, with rows that start on 16 bytes and end on a byte, and its blocks must span 16, 32, "
            "64 or a multiple of 128 elements of K"
        )
    if 2 * d.k > task.route.longest_sum:  # Its integers are doubled.
        raise Unsupported(f"K is {d.k:,}, which overflows the sums of the weight_only kernel")
    if d.out_format.bits > 64:
        raise Unsupported(f"the weight_only kernel does not write {d.out_format}")
    if preference.partition or preference.load_flows:
        raise Unsupported("the weight_only kernel's warp roles are fixed, so it takes no partition or load_flows")
    check_tma_reach(task)
    heights = [height for height in _HEIGHTS if height < d.m]
    heights += _HEIGHTS[len(heights) : len(heights) + 1]
    is_narrow = d.b_format.bits < 4
    for tile_m, (tile_n, teams) in itertools.product(heights if d.grouped else heights[-4:], _TEAMS):
        # The longest step that fits: memory is faster when it is asked for whole lines.
        for step in (256, 128, 64) if tile_m == _HEIGHTS[0] or (is_narrow and tile_m <= 64) else (128, 64):
            kernel = WeightOnlyKernel(
                task=task, tile_m=tile_m, tile_n=tile_n, teams=teams, step_elements=step, splits=1, split_steps=1
            )
            if kernel.fits:
                yield from _arrangements(kernel)
                break


def _arrangements(kernel: WeightOnlyKernel) -> Iterator[WeightOnlyKernel]:
    """Its clusters and cuts of K. Sharing the activations pays only for the tallest tiles."""
    task = kernel.task
    idle_factor = task.target.multiprocessors // max(kernel.tiles, 1)
    choices = [kernel]
    if idle_factor > 1:
        choices.append(dataclasses.replace(kernel, cluster=2, cluster_axis="K"))
    elif kernel.tile_m >= 128 * kernel.math_bytes and kernel.teams == 1 and task.can_share:
        choices.append(dataclasses.replace(kernel, cluster=2, cluster_axis="N"))
    for choice in choices:
        # Blocks that gather are not persistent, so they are for one wave.
        if choice.fits and (idle_factor or not choice.gathers):
            for splits, split_steps in task.split_choices(choice.step_elements, idle_factor // choice.cluster):
                yield dataclasses.replace(choice, splits=splits, split_steps=split_steps)
