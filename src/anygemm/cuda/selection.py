"""Choosing a kernel: list the candidates, score them, and derive the passes of the best. It needs no GPU."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from anygemm.contract.descriptor import Epilogue, GemmDescriptor, changed, with_m
from anygemm.contract.gating import GatedProgram
from anygemm.contract.panels import PanelledProgram
from anygemm.contract.preference import Pipeline, Preference
from anygemm.contract.program import Program
from anygemm.contract.residues import needs_residues
from anygemm.cuda.decoders import decoder_for
from anygemm.cuda.instructions import Unit
from anygemm.cuda.ladder import is_layer, may_take_planes, rung_of
from anygemm.cuda.parameters import power_of_two
from anygemm.cuda.pipelines import direct, mma_sync, skinny, skinny_strict, skinny_weights, weight_only, wgmma
from anygemm.cuda.pipelines.kernel import MOST_ROWS, Kernel
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.routes import Route, find_route
from anygemm.cuda.scaling import applies_at_promotion, scale_splits
from anygemm.cuda.target import Target
from anygemm.cuda.task import Task
from anygemm.cuda.wide import WANTED_BYTES, CudaWideProgram
from anygemm.errors import Unsupported
from anygemm.formats.table import Format

_MOST_CHOICES = 4096
_NEW_KERNEL_MARGIN = 1.12
_MOST_LAYER_ROWS = 1 << 20
_GUARD_MARGIN = 2  # The estimate for planes leaves out the guard's passes, and the work where it fails.
_APART_MARGIN = 1.5  # Two products can cut a long K, which one that is gated cannot.

# Each pipeline's units, and the functions that list its kernels.
_PIPELINES: dict[Pipeline, tuple[Container[Unit], Sequence[Callable[[Task], Iterable[Kernel]]]]] = {
    "wgmma": (wgmma.UNITS, [wgmma.candidates]),
    "mma_sync": (mma_sync.UNITS, [mma_sync.candidates]),
    "skinny": (skinny.UNITS, [skinny.candidates, skinny_weights.candidates, skinny_strict.candidates]),
    "weight_only": (weight_only.UNITS, [weight_only.candidates]),
    "direct": (direct.UNITS, [direct.candidates]),
}


def select(descriptor: GemmDescriptor, target: Target, preference: Preference) -> Program[Any]:
    """The fastest program that the preference allows, by the cost model. M counts as the top of its rung."""
    by_residues = needs_residues(descriptor, preference)
    if descriptor.epilogue.gate and (by_residues or not _fuses_gate(descriptor, target, preference)):
        return GatedProgram(descriptor, lambda each: select(each, target, preference))
    if by_residues:
        return _by_planes(descriptor, target, preference)
    if not may_take_planes(descriptor, preference) or descriptor.epilogue.gate:
        return _one_kernel(descriptor, target, preference)
    timed: list[tuple[float, Program[Any]]] = []
    with contextlib.suppress(Unsupported):
        planes = _by_planes(descriptor, target, preference)
        margin = 1 if descriptor.sum_format.is_integer else _GUARD_MARGIN
        timed.append((margin * sum(count * panel.cycles() for panel, count in planes.panels), planes))
    with contextlib.suppress(*[Unsupported] * len(timed)):
        plain = _one_kernel(descriptor, target, preference)
        timed.append((plain.kernel.cycles(), plain))
    return min(timed, key=lambda each: each[0])[1]


def _by_planes(descriptor: GemmDescriptor, target: Target, preference: Preference) -> PanelledProgram[CudaWideProgram]:
    """The preference's kernel is that of the int8 products. Its limit is on all the passes together."""
    _check_sizes(descriptor)
    for_planes = dataclasses.replace(preference, max_workspace_bytes=None)

    def panel(each: GemmDescriptor) -> CudaWideProgram:
        return CudaWideProgram(each, target, lambda planes: CudaProgram(choose(planes, target, for_planes)))

    return PanelledProgram(descriptor, panel, WANTED_BYTES, preference.max_workspace_bytes)


def _check_sizes(descriptor: GemmDescriptor) -> None:
    if max(descriptor.m, descriptor.n) > MOST_ROWS:
        raise Unsupported(f"M and N are {descriptor.m:,} and {descriptor.n:,}; on a GPU each stops at {MOST_ROWS:,}")


def _fuses_gate(descriptor: GemmDescriptor, target: Target, preference: Preference) -> bool:
    d = with_m(descriptor, rung_of(descriptor.m, descriptor, preference)[-1])
    if d.gate_layout != d.b_layout or d.out_format.is_packed or 0 in (d.k, *d.batch):
        return False
    try:
        fused = choose(d, target, preference)
    except Unsupported:
        return False
    if fused.task.has_fixed_order or preference.max_workspace_bytes is not None:
        return True
    plain = choose(changed(d, epilogue=Epilogue(), gate_layout=None), target, preference)
    return fused.cycles() <= 2 * _APART_MARGIN * plain.cycles()


def _one_kernel(descriptor: GemmDescriptor, target: Target, preference: Preference) -> CudaProgram:
    _check_sizes(descriptor)
    limit, smallest = preference.max_workspace_bytes, None
    if limit is None:
        kernel = choose(with_m(descriptor, rung_of(descriptor.m, descriptor, preference)[-1]), target, preference)
        return CudaProgram(kernel.for_descriptor(descriptor))
    kernels = sorted(candidates(descriptor, target, preference), key=lambda kernel: kernel.cycles())
    for program in map(CudaProgram, kernels):
        if program.workspace_size <= limit:
            return program
        smallest = min(program.workspace_size, smallest or program.workspace_size)
    raise Unsupported(f"max_workspace_bytes is {limit:,}, but this product needs at least {smallest:,} bytes")


@functools.lru_cache(_MOST_CHOICES)
def choose(descriptor: GemmDescriptor, target: Target, preference: Preference) -> Kernel:
    """The kernel for the top of a rung. Between two powers of two, a layer prefers what it has compiled for those."""
    known, above = set(), power_of_two(descriptor.m)
    if is_layer(descriptor) and 1 < descriptor.m < above <= _MOST_LAYER_ROWS:
        known = {choose(with_m(descriptor, m), target, preference).variant for m in (above // 2, above)}
    return min(
        candidates(descriptor, target, preference),
        key=lambda kernel: kernel.cycles() * (_NEW_KERNEL_MARGIN if known and kernel.variant not in known else 1),
    )


def candidates(descriptor: GemmDescriptor, target: Target, preference: Preference) -> list[Kernel]:
    """The kernels worth scoring. `mma_sync` takes every problem, but where `wgmma` can run, that is faster."""
    if preference.pipeline:
        return _kernels(preference.pipeline, descriptor, target, preference)
    try:
        kernels = _kernels("wgmma", descriptor, target, preference)
    except Unsupported:
        kernels = _kernels("mma_sync", descriptor, target, preference)
    # Two pipelines may round a float sum differently, so `batch_invariant` keeps to one.
    task = kernels[0].task
    if task.is_strict or not preference.batch_invariant or descriptor.sum_format.is_integer:
        others: tuple[Pipeline, ...] = ("skinny", "weight_only", "direct")
        for pipeline in others if direct.is_worth_listing(task) else others[:-1]:
            with contextlib.suppress(Unsupported):
                kernels += _kernels(pipeline, descriptor, target, preference)
    return kernels


def route_for(pipeline: Pipeline, descriptor: GemmDescriptor, capability: int) -> Route:
    """How a pipeline multiplies the descriptor's operands."""
    units = _PIPELINES[pipeline][0]
    a_scaling, b_scaling = (split.block for split in scale_splits(descriptor))
    route = find_route(descriptor, capability, units)
    promotes = pipeline == "wgmma" and route is not None and route.instruction.has_short_accumulator
    may_scale_sums = pipeline == "weight_only" and b_scaling and not a_scaling and applies_at_promotion(b_scaling, 1)
    if may_scale_sums and route and route.b.math.bits == 8 and decoder_for(route.b, b_scaling):
        return dataclasses.replace(route, accumulator=Format.float32)
    if not (promotes and applies_at_promotion(a_scaling, 1) and applies_at_promotion(b_scaling, 128)):
        route = find_route(descriptor, capability, units, (a_scaling, b_scaling))
    if route is None:
        pair = f"{descriptor.a_format} x {descriptor.b_format}"
        raise Unsupported(f"the {pipeline} pipeline has no instruction for {pair} on sm_{capability}")
    if route.uses_row_counts and descriptor.k > route.longest_sum:
        raise Unsupported(f"K is {descriptor.k:,}, which overflows the row counts of the {pipeline} pipeline")
    return route


def _kernels(pipeline: Pipeline, descriptor: GemmDescriptor, target: Target, preference: Preference) -> list[Kernel]:
    task = Task(descriptor, target, preference, route_for(pipeline, descriptor, target.capability))
    kernels = [kernel for listed in _PIPELINES[pipeline][1] for kernel in listed(task)]
    if not kernels:
        raise Unsupported(f"no {pipeline} tile fits the registers and shared memory with {preference.partition}")
    return kernels
