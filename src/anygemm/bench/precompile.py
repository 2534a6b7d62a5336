"""Compiles the GPU cases' kernels on every core. One after another, they would take longer than the timing does."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.bench.cases import Case, ElementCase, FirstCallCase, StallCase
from anygemm.bench.jit_cases import JitCase
from anygemm.bench.model_cases import TransformersCase
from anygemm.bench.search_cases import VectorSearchCase
from anygemm.contract.program import Slots
from anygemm.cuda.runtime import background
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.product.call import Options, Product


def precompile(cases: Sequence[Case], device: int) -> None:
    """Fill the kernel cache, timing nothing. A case that fails here fails again, and is reported, in its turn."""
    with ThreadPoolExecutor() as pool:
        if any(case.gpu_peer == "Triton" for case in cases):
            pool.submit(_compile_triton, device)
        for case in sorted(cases, key=lambda case: case.gpu_peer != "humming"):  # The slowest start first.
            pool.submit(_compile, case, device)
    background.wait()


def _compile_triton(device: int) -> None:
    from anygemm.bench import triton_peer  # Triton is optional.

    triton_peer.compile_all(f"cuda:{device}")


def _compile(case: Case, device: int) -> None:
    if isinstance(case, JitCase):  # JAX may be missing.
        return
    if type(case) is Case:
        for step in product_of(case, f"cuda:{device}").call.bind().steps:
            step.link(Slots(), device)  # This starts its compilation.
        return
    # The first have large operands, or compile ahead by themselves. The last two time their own compiling.
    if isinstance(case, ElementCase | VectorSearchCase | TransformersCase | FirstCallCase | StallCase):
        return
    from anygemm.bench.work import work_of  # It needs PyTorch.

    # These have kernels for making their operands too, so they are simply run once.
    work = work_of(case, f"cuda:{device}")
    for side in (work.ours, work.peer) if case.gpu_peer == "humming" else (work.ours,):
        contender = side()
        contender.bind(*contender.inputs)()


def product_of(case: Case, device: str) -> Product:
    """The product of a case, from its shapes alone."""
    a = Storage.dense(case.format, (*case.a_rows, case.k))
    b = Storage.dense(case.format, (*case.w_rows, case.k)).mT
    if case.row_major_b:
        b = Storage.dense(case.format, b.shape)
    out = Storage.dense(case.gpu_result, (*case.a_rows, case.n))
    storages = {"a": a, "b": b, "out": out}
    if case.groups:
        storages["offsets"] = Storage.dense(Format.int32, (case.groups,))
    buffers = {slot: Buffer(DRIVER, HOST, each, 0, None, None, True) for slot, each in storages.items()}
    return Product(buffers, False, Options(device=device, preference=case.preference), None)
