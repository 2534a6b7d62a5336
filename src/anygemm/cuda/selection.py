"""Choosing a kernel: list the candidates, score them, and derive the passes of the best. It needs no GPU."""

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.preference import Pipeline, Preference
from anygemm.cuda.pipelines import mma_sync, skinny, wgmma
from anygemm.cuda.pipelines.kernel import Kernel
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.routes import find_route
from anygemm.cuda.target import Target
from anygemm.cuda.task import Task
from anygemm.errors import Unsupported

_PIPELINES = {"wgmma": wgmma, "mma_sync": mma_sync, "skinny": skinny}
_MOST_ROWS = 2**31 - 2**16  # Kernels count rows in 32 bits, and run a tile past the edge.


def select(descriptor: GemmDescriptor, target: Target, preference: Preference) -> CudaProgram:
    """The fastest program that the preference allows, by the cost model."""
    if max(descriptor.m, descriptor.n) > _MOST_ROWS:
        raise Unsupported(f"M and N are {descriptor.m:,} and {descriptor.n:,}; on a GPU each stops at {_MOST_ROWS:,}")
    kernels = sorted(candidates(descriptor, target, preference), key=Kernel.cycles)
    limit, smallest = preference.max_workspace_bytes, None
    for program in map(CudaProgram, kernels):
        if limit is None or program.workspace_size <= limit:
            return program
        smallest = min(program.workspace_size, smallest or program.workspace_size)
    raise Unsupported(f"max_workspace_bytes is {limit:,}, but this product needs at least {smallest:,} bytes")


def candidates(descriptor: GemmDescriptor, target: Target, preference: Preference) -> list[Kernel]:
    """The kernels worth scoring. `mma_sync` takes every problem, but where `wgmma` can run, that is faster."""
    if preference.pipeline:
        return _kernels(preference.pipeline, descriptor, target, preference)
    try:
        kernels = _kernels("wgmma", descriptor, target, preference)
    except Unsupported:
        kernels = _kernels("mma_sync", descriptor, target, preference)
    try:
        return _kernels("skinny", descriptor, target, preference) + kernels
    except Unsupported:
        return kernels


def _kernels(pipeline: Pipeline, descriptor: GemmDescriptor, target: Target, preference: Preference) -> list[Kernel]:
    module, a, b = _PIPELINES[pipeline], descriptor.a_format, descriptor.b_format
    route = find_route(a, b, descriptor.bit_op, target.capability, module.UNITS)
    if route is None:
        raise Unsupported(f"the {pipeline} pipeline has no instruction for {a} x {b} on sm_{target.capability}")
    if route.uses_row_counts and descriptor.k > route.longest_sum:
        raise Unsupported(f"K is {descriptor.k:,}, which overflows the row counts of the {pipeline} pipeline")
    kernels: list[Kernel] = list(module.candidates(Task(descriptor, target, preference, route)))
    if not kernels:
        raise Unsupported(f"no {pipeline} tile fits the registers and shared memory with {preference.partition}")
    return kernels
