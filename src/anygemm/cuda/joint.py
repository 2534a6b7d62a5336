"""Several products of one `a` in one launch. Each keeps its own weight and result, and gets a range of the blocks."""

import itertools
from collections.abc import Mapping, Sequence

from anygemm.contract.descriptor import GemmDescriptor, changed
from anygemm.contract.operand import Operands
from anygemm.contract.preference import Preference
from anygemm.contract.program import Binding
from anygemm.contract.rows import Formula, at_most_rows
from anygemm.cuda.ladder import rung_of
from anygemm.cuda.parameters import Problem, ceil_div
from anygemm.cuda.pipelines.kernel import Kernel
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.runtime.launch import JointLaunch, Launch
from anygemm.cuda.selection import candidates, choose
from anygemm.cuda.target import Target
from anygemm.formats.storage import round_up


def bind_jointly(
    products: Sequence[tuple[GemmDescriptor, Operands, Mapping[str, str]]], target: Target, rows: Formula | None
) -> Binding | None:
    """One launch for products that differ only in N, if that is faster. Each names the call's slots for its own."""
    descriptors, operands, names = zip(*products, strict=True)
    if not (kernel := _joint_kernel(descriptors, target)):
        return None
    programs = [CudaProgram(kernel.for_descriptor(each)) for each in descriptors]
    problems = [program.problem(program.frame(own, rows)) for program, own in zip(programs, operands, strict=True)]

    def launch(program: CudaProgram, problem: Problem, blocks: range = range(0)) -> Launch:
        constants = {**program.epilogue_constants(problem), "PRODUCTS": len(programs)}
        return program.kernel.launch(problem._replace(blocks=blocks), constants)

    counts = [at_most_rows(each.blocks) for each in map(launch, programs, problems)]
    if (most := kernel.persistent_blocks) and sum(counts) > most:
        widths = [ceil_div(each.n, kernel.joint_columns or 1) for each in descriptors]
        counts = [kernel.cluster * each for each in _shares(most // kernel.cluster, widths)]
    ranges = itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0)))
    launches = list(map(launch, programs, problems, ranges))
    is_one_kernel = len({each.source for each in launches}) == 1  # The alignment of a result is one of its constants.
    return Binding([JointLaunch(launches, names, sum(counts))]) if is_one_kernel else None


def _joint_kernel(descriptors: Sequence[GemmDescriptor], target: Target) -> Kernel | None:
    first, preference = descriptors[0], Preference()
    if first.batch or any(0 in (d.m, d.n, d.k) or changed(d, n=first.n) != first for d in descriptors):
        return None
    top = changed(first, m=rung_of(first.m, first, preference)[-1])

    def best(columns: int) -> Kernel | None:
        if _can_join(usual := choose(whole := changed(top, n=columns), target, preference)):
            return usual
        return min(filter(_can_join, candidates(whole, target, preference)), key=Kernel.cycles, default=None)

    # No block takes columns of two products, and the few more blocks that this needs may spill into another wave.
    widths = [each.n for each in descriptors]
    if kernel := best(sum(widths)):
        kernel = best(sum(round_up(each, kernel.joint_columns or 1) for each in widths))
    apart = sum(choose(changed(top, n=each), target, preference).cycles() for each in widths)
    return kernel if kernel and kernel.cycles() < apart else None


def _can_join(kernel: Kernel) -> bool:
    has_passes = kernel.needs_finish or not all(map(kernel.reads, kernel.task.sides))
    return bool(kernel.joint_columns) and not (has_passes or kernel.task.route.uses_row_counts)


def _shares(total: int, work: Sequence[int]) -> list[int]:
    """So that the busiest has the least."""
    shares = [1] * len(work)
    for _ in range(total - len(work)):
        shares[max(range(len(work)), key=lambda i: work[i] / shares[i])] += 1
    return shares
