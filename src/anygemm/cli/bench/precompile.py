"""Compiles the GPU cases' kernels on every core. One after another, they would take longer than the timing does."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from anygemm.cli.bench.cases import Case, DecodeCase, ElementCase, FirstCallCase
from anygemm.contract.descriptor import Epilogue
from anygemm.contract.program import Geometry, Runner
from anygemm.devices import Device
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.planning import GemmPlan, plan_arrays


def precompile(cases: Sequence[Case], device: int) -> None:
    """Fill the kernel cache, timing nothing. A case that fails here fails again, and is reported, in its turn."""
    with ThreadPoolExecutor() as pool:
        if any(case.gpu_peer == "Triton" for case in cases):
            pool.submit(_compile_triton, device)
        for case in sorted(cases, key=lambda case: case.gpu_peer != "humming"):  # The slowest start first.
            pool.submit(_compile, case, device)


def _compile_triton(device: int) -> None:
    from anygemm.cli.bench import triton_peer  # Triton is optional.

    triton_peer.compile_all(f"cuda:{device}")


def _compile(case: Case, device: int) -> None:
    if type(case) is Case:
        plan_case(case, device)[1]()
        return
    # The first have large operands and compile quickly, and the second have caches of their own.
    if isinstance(case, ElementCase | FirstCallCase):
        return
    from anygemm.cli.bench.work import work_of  # It needs PyTorch.

    # These have kernels for making their operands too, so they are simply run once.
    small = dataclasses.replace(case, layers=1, vocabulary=1) if isinstance(case, DecodeCase) else case
    work = work_of(small, f"cuda:{device}")
    for side in (work.ours, work.peer) if case.gpu_peer == "humming" else (work.ours,):
        contender = side()
        contender.bind(*contender.inputs)()


def plan_case(case: Case, device: Device) -> tuple[GemmPlan, Callable[[], Runner]]:
    """The plan of a case, from its shapes alone, and the function that compiles it."""
    a = Storage.dense(case.format, (*case.a_rows, case.k))
    b = Storage.dense(case.format, (*case.w_rows, case.k)).mT
    if case.row_major_b:
        b = Storage.dense(case.format, b.shape)
    out = Storage.dense(case.gpu_result, (*case.a_rows, case.n))
    offsets = Storage.dense(Format.int32, (case.groups,)) if case.groups else None
    aligned = (0,) * len(Geometry._fields)
    return plan_arrays(Geometry(a, b, out, None, None, offsets), aligned, Epilogue(), None, device, case.preference)
