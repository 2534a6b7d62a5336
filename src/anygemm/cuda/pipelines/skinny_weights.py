"""The kernel for narrow weights against at most 16 rows of activations: `kernels/skinny_weights.cuh`."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.cuda.constants import Constants, config_header, format_type
from anygemm.cuda.parameters import Problem, ceil_div, round_up
from anygemm.cuda.pipelines.kernel import CACHE_RATE
from anygemm.cuda.pipelines.skinny import LATENCY_CYCLES, PLANES_PER_SM, ThinKernel
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Operand, Task

_PANEL_BYTES = 136 * 1024  # More would take L1 from the weights in flight.
_CYCLES_PER_ELEMENT = 1.4  # For one plane's 16 rows, on one of an SM's four schedulers.
_PLANE_RATE = 40  # The bytes a cycle that one SM draws from memory.


@dataclass(frozen=True, kw_only=True)
class SkinnyWeightsKernel(ThinKernel):
    """A block has `row_planes` planes across its rows, 16 rows each, and `k_planes` taking turns along K."""

    row_planes: int
    k_planes: int
    rounds: int

    @property
    def tile_wide(self) -> int:
        return 16 * self.row_planes

    @property
    def step_elements(self) -> int:
        """The elements of K in one plane's turn."""
        return 4 * self.rounds * 128 // self.sides[0].widening.source.bits

    @property
    def turn_bytes(self) -> int:
        """What one turn of every plane reads of one row of the activations."""
        return 2 * self.step_elements * self.k_planes

    @property
    def panel_turns(self) -> int:
        """An even number, because a plane's two sets of registers take turns."""
        room = min(self.task.target.shared_bytes, _PANEL_BYTES) // self.sides[1].rows - 64
        return min(room // self.turn_bytes // 2 * 2, round_up(ceil_div(self.split_steps, self.k_planes), 2))

    def reads(self, operand: Operand) -> bool:
        return operand.name == self.sides[0].name or self.task.is_native(operand)

    def explain(self) -> list[str]:
        return [f"planes: {self.row_planes} across the rows, times {self.k_planes} along K", *super().explain()]

    def busy_cycles(self) -> float:
        wide, thin = self.sides
        turns = ceil_div(self.split_steps, self.k_planes)
        decoding = turns * self.step_elements * _CYCLES_PER_ELEMENT * ceil_div(self.row_planes * self.k_planes, 4)
        elements = self.split_steps * self.step_elements
        streaming = self.tile_wide * elements * wide.widening.source.bits / 8 / _PLANE_RATE
        staging = 2 * thin.rows * elements / CACHE_RATE + ceil_div(turns, self.panel_turns) * LATENCY_CYCLES
        block = max(decoding, streaming, turns * LATENCY_CYCLES / 2) + staging
        return ceil_div(self.blocks, self.task.target.multiprocessors) * block

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        wide, thin = self.sides
        constants = {
            **epilogue,
            **self.thin_constants(problem),
            "WideFormat": format_type(wide.widening.source),
            "MathFormat": format_type(wide.widening.math),
            "ROUNDS": self.rounds,
            "MOST_PLANES": PLANES_PER_SM,
        }
        source = KernelSource(
            "skinny_weights.cuh", config_header(constants, self.wrapper), self.task.target.architecture
        )
        # The 64 bytes put neighbouring rows in different banks.
        pitch = min(self.panel_turns * self.turn_bytes, 2 * self.step_elements * self.split_steps) + 64
        planes = self.row_planes * self.k_planes
        shared_bytes = max(thin.rows * pitch, planes * self.tile_thin * 20 * 4)
        fields = [self.row_planes, self.panel_turns, pitch, *problem.fields()]
        return Launch(source, self.blocks, (32 * planes, 1), fields, shared_bytes=shared_bytes)


def candidates(task: Task) -> Iterator[SkinnyWeightsKernel]:
    """The block shapes that spread the rows evenly over the SMs, if the wide operand is such weights."""
    kernel = SkinnyWeightsKernel(task=task, row_planes=1, k_planes=1, rounds=4, splits=1, split_steps=1)
    wide, multiprocessors = kernel.sides[0], task.target.multiprocessors
    if not wide.decodes_in_pairs or wide.k * wide.widening.source.bits % 128 or wide.k >= 2**30:
        return
    scaling = wide.widening.scaling
    if scaling and (scaling.zero_format or scaling.block[1] == 16):  # The scales take the registers.
        kernel = dataclasses.replace(kernel, rounds=2)
    strips = ceil_div(wide.rows, 16) * math.prod(task.descriptor.batch)
    for splits, split_steps in task.split_choices(kernel.step_elements, 8 * multiprocessors // max(strips, 1)):
        waves = max(ceil_div(strips * splits, multiprocessors * PLANES_PER_SM), 1)
        row_planes = max(min(ceil_div(strips * splits, multiprocessors * waves), ceil_div(wide.rows, 16)), 1)
        for k_planes in range(min(PLANES_PER_SM // row_planes, split_steps), 0, -1):
            choice = dataclasses.replace(
                kernel, row_planes=row_planes, k_planes=k_planes, splits=splits, split_steps=split_steps
            )
            if choice.panel_turns:
                yield choice
