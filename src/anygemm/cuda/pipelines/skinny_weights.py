"""The kernel for narrow weights against at most 16 rows of activations: `kernels/weights/skinny_weights.cuh`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.contract.scaling import WHOLE_AXIS, formats_of
from anygemm.cuda import costs
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.decoders import Decoder
from anygemm.cuda.parameters import Problem, ceil_div
from anygemm.cuda.pipelines.skinny import PLANES_PER_SM, ThinKernel, is_a_wide
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Task
from anygemm.formats.storage import round_up

_ROW_PADDING = 16  # It puts neighbouring rows of a panel in different banks.
# By the width of a code: the elements that a lane loads together, and how often in a step. More would spill.
_CHUNKS = {1: (128, 1), 2: (64, 1), 3: (64, 1), 4: (32, 2), 5: (64, 1), 6: (32, 1), 7: (64, 1), 8: (16, 2)}
_MOST_ROW_REGISTERS = 16  # For one row's codes and scales, in one step.
_PANEL_BYTES = 32 * 1024  # Nothing hides the wait for the first panel.
_STAGING_BYTES = 136 * 1024  # More would take L1 from the weights in flight.


@dataclass(frozen=True, kw_only=True)
class SkinnyWeightsKernel(ThinKernel):
    """A block has teams that take turns along K, each of `row_planes` planes with 16 rows apiece."""

    row_planes: int
    teams: int

    @property
    def tile_wide(self) -> int:
        return 16 * self.row_planes

    @property
    def decoder(self) -> Decoder:
        assert self.sides[0].decoder
        return self.sides[0].decoder

    @property
    def chunks(self) -> tuple[int, int]:
        """See `_CHUNKS`."""
        return _CHUNKS[self.sides[0].widening.source.bits]

    @property
    def step_elements(self) -> int:
        """The elements of K in one plane's turn."""
        return 4 * self.chunks[0] * self.chunks[1]

    @property
    def scales_rounds(self) -> bool:
        """Whether the four lanes' chunks have one scale, which then multiplies their sums."""
        block = self.decoder.block
        return self.decoder.may_scale_sums and (block == WHOLE_AXIS or block % (4 * self.chunks[0]) == 0)

    @property
    def scales_lanes(self) -> bool:
        """Whether each lane's chunk is summed apart, for its own scales. That multiplies weights by zeros."""
        is_finite = self.decoder.widening.source.specials != "ieee"
        return self.decoder.may_scale_sums and not self.scales_rounds and self.thin_rows <= 2 and is_finite

    @property
    def row_registers(self) -> int:
        """See `_MOST_ROW_REGISTERS`."""
        (chunk, rounds), decoder = self.chunks, self.decoder
        blocks = 1 if decoder.block == WHOLE_AXIS else ceil_div(chunk, decoder.block)
        parts = len(formats_of(decoder.scaling)) if decoder.scaling else 0
        return rounds * (chunk * decoder.widening.source.bits // 32 + blocks * parts)

    @property
    def staged_step_bytes(self) -> int:
        """One step of one row of the activations. A gap follows each long chunk."""
        return 2 * self.step_elements + 4 * 32 * (self.chunks[0] > 32)

    @property
    def panel_turns(self) -> int:
        """An even number, because a plane's two sets of registers take turns."""
        wanted = _PANEL_BYTES // max(self.thin_rows, 1) // (self.staged_step_bytes * self.teams) // 2 * 2
        return min(max(wanted, 2), round_up(ceil_div(self.split_steps, self.teams), 2))

    @property
    def pitch(self) -> int:
        """The bytes of one row of a panel."""
        return min(self.panel_turns * self.teams, self.split_steps) * self.staged_step_bytes + _ROW_PADDING

    @property
    def zero_bytes(self) -> int:
        """One step of zeros, before the panels, which is what most lanes read with `scales_lanes`."""
        return self.scales_lanes * (self.staged_step_bytes + 128)

    @property
    def staging_bytes(self) -> int:
        """The shared memory of the panels."""
        panels = min(ceil_div(self.split_steps, self.panel_turns * self.teams), 2)
        return self.zero_bytes + panels * self.thin_rows * self.pitch

    def explain(self) -> list[str]:
        return [f"planes: {self.teams} team(s) of {self.row_planes}, which take turns along K", *super().explain()]

    def busy_cycles(self) -> float:
        wide, cost = self.sides[0], costs.SkinnyWeights
        turns, elements = ceil_div(self.split_steps, self.teams), self.split_steps * self.step_elements
        per_element = (
            cost.instruction * self.decoder.pair_instructions(in_any_order=True) + cost.scales * wide.blocks_per_element
        )
        decoding = turns * self.step_elements * per_element * ceil_div(self.row_planes * self.teams, 4)
        streaming = self.tile_wide * elements * wide.widening.source.bits / 8 * cost.byte
        staging = self.thin_rows * elements * cost.activation  # Every SM wants the same activations at once.
        staging *= cost.long_chunks if self.chunks[0] > 32 else 1
        block = decoding + streaming + staging + turns * cost.latency
        return ceil_div(self.blocks, self.task.target.multiprocessors) * block

    @property
    def start_cycles(self) -> float:
        return costs.SkinnyWeights.start

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        constants = {
            **epilogue,
            **self.thin_constants(problem),
            **self.decoder.constants(may_fold=not (self.scales_rounds or self.scales_lanes)),
            "CHUNK": self.chunks[0],
            "ROUNDS": self.chunks[1],
            "SCALES_ROUNDS": self.scales_rounds,
            "SCALES_LANES": self.scales_lanes,
            "STAGED_STEP_BYTES": self.staged_step_bytes,
            "ZERO_BYTES": self.zero_bytes,
            "MOST_PLANES": PLANES_PER_SM,
        }
        source = KernelSource(
            "weights/skinny_weights.cuh", config_header(constants, self.wrapper), self.task.target.architecture
        )
        planes = self.row_planes * self.teams
        shared_bytes = max(self.staging_bytes, planes * self.tile_thin * 20 * 4)
        row_threads = min(self.pitch // 16, 32 * planes)
        fields = [
            self.row_planes,
            self.teams,
            self.panel_turns,
            self.pitch,
            row_threads.bit_length() - 1,
            *problem.fields(),
        ]
        return Launch(source, self.grid(problem), (32 * planes, 1), fields, shared_bytes=shared_bytes)


def candidates(task: Task) -> Iterator[SkinnyWeightsKernel]:
    """The block shapes that spread the rows evenly over the SMs, if the wide operand is such weights."""
    kernel = SkinnyWeightsKernel(task=task, wide_is_a=is_a_wide(task), row_planes=1, teams=1, splits=1, split_steps=1)
    wide, multiprocessors = kernel.sides[0], task.target.multiprocessors
    if not wide.decoder or wide.widening.math.bits != 16 or wide.k % kernel.chunks[0] or wide.k >= 2**29:
        return
    if kernel.row_registers > _MOST_ROW_REGISTERS:
        return
    room = min(task.target.shared_bytes - 1024, _STAGING_BYTES) - wide.decoder.table_bytes
    own_strips = ceil_div(wide.rows * task.b_count, 16)
    strips = own_strips * kernel.matrices
    for splits, split_steps in task.split_choices(kernel.step_elements, 8 * multiprocessors // max(strips, 1)):
        waves = max(ceil_div(strips * splits, multiprocessors * PLANES_PER_SM), 1)
        # Each matrix has whole blocks, so that none spills over into another wave.
        own_blocks = max(multiprocessors * waves // max(kernel.matrices * splits, 1), 1)
        row_planes = min(max(ceil_div(own_strips, own_blocks), 1), PLANES_PER_SM)
        for teams in range(min(PLANES_PER_SM // row_planes, split_steps), 0, -1):
            choice = dataclasses.replace(
                kernel, row_planes=row_planes, teams=teams, splits=splits, split_steps=split_steps
            )
            if choice.staging_bytes <= room:
                yield choice
