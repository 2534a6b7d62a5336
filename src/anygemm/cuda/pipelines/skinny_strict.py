"""The kernel for narrow weights against at most 16 rows of strict float32: `kernels/weights/skinny_strict.cuh`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.cuda import costs, strict
from anygemm.cuda.constants import Constants, config_header
from anygemm.cuda.decoders import has_regular_blocks, weight_constants
from anygemm.cuda.parameters import Problem, ceil_div, power_of_two
from anygemm.cuda.pipelines.skinny import ThinKernel, is_a_wide
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Task
from anygemm.errors import Unsupported

_THREADS = 128
_STEP = 128  # Elements of any width that fill whole 16-byte loads.


@dataclass(frozen=True, kw_only=True)
class SkinnyStrictKernel(ThinKernel):
    """Each thread sums one row of the weights, in the order of K."""

    @property
    def tile_wide(self) -> int:
        return _THREADS

    @property
    def tile_thin(self) -> int:
        return power_of_two(max(self.thin_rows, 1))

    @property
    def instruction(self) -> str:
        return "fma.rn.f32"

    def busy_cycles(self) -> float:
        cost, waves = costs.SkinnyStrict, ceil_div(self.blocks, self.task.target.multiprocessors)
        return self.split_steps * _STEP * (waves * (cost.element + cost.row * self.tile_thin) + cost.latency)

    @property
    def start_cycles(self) -> float:
        return costs.SkinnyStrict.start

    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        wide = self.sides[0]
        constants = {
            **epilogue,
            **self.thin_constants(problem),
            **weight_constants(wide.widening, wide.scales.block),
            "THREADS": _THREADS,
            "STEP": _STEP,
            "CHAIN": strict.CHAIN,
        }
        source = KernelSource("weights/skinny_strict.cuh", config_header(constants), self.task.target.architecture)
        return Launch(source, self.grid(problem), (_THREADS, 1), problem.fields())


def candidates(task: Task) -> Iterator[SkinnyStrictKernel]:
    """Each cut of K, for a product on CUDA cores."""
    if task.route.instruction.unit != "cuda cores":
        return
    kernel = SkinnyStrictKernel(task=task, wide_is_a=is_a_wide(task), splits=1, split_steps=1)
    wide = kernel.sides[0]
    bits = wide.widening.source.bits
    is_readable = wide.is_k_major and wide.layout.bitorder != "big" and has_regular_blocks(wide.scales.block)
    if not (task.is_strict and is_readable and bits <= 8 and wide.k * bits % 128 == 0 and wide.k < 2**29):
        pair = f"{task.descriptor.a_format} x {task.descriptor.b_format}"
        raise Unsupported(
            f"the skinny pipeline has no instruction for {pair}; on CUDA cores it takes only float32 against "
            "weights of up to 8 bits, whose rows are whole multiples of 16 bytes"
        )
    for splits, split_steps in task.split_choices(_STEP, 8 * task.target.multiprocessors // max(kernel.blocks, 1)):
        yield dataclasses.replace(kernel, splits=splits, split_steps=split_steps)
