"""The identity of a kernel."""

from dataclasses import dataclass

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelSku:
    """What runs, for logs, caches and tests.

    Attributes:
        category: The family of operation, such as "gemm".
        op: The operation, such as "matmul", "matmul_xor" or "grouped_matmul".
        formats: The formats of the inputs, and then of the result.
        layout: The order of each, in the same sequence.
        epilogue: The fused steps, in order.
        architecture: Such as "sm_90a" or "avx2".
        backend: "cuda" or "cpu".
        kernel: The main loop and its tile.
        instruction: The instruction that multiplies.
        passes: Every other pass over memory, in order.
    """

    category: str
    op: str
    formats: tuple[Format, ...]
    layout: tuple[str, ...]
    epilogue: tuple[str, ...]
    architecture: str
    backend: str
    kernel: str
    instruction: str
    passes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.backend} {self.architecture} {self.kernel} [{self.instruction}]"


def gemm_sku(
    descriptor: GemmDescriptor,
    *,
    backend: str,
    architecture: str,
    kernel: str,
    instruction: str,
    passes: tuple[str, ...],
) -> KernelSku:
    """The SKU of a product, given what its back end chose."""
    op = "grouped_matmul" if descriptor.grouped else "matmul"
    return KernelSku(
        category="gemm",
        op=f"{op}_{descriptor.bit_op}" if descriptor.bit_op else op,
        formats=(descriptor.a_format, descriptor.b_format, descriptor.out_format),
        layout=(descriptor.a_layout.order, descriptor.b_layout.order, descriptor.out_layout.order),
        epilogue=descriptor.epilogue.steps,
        architecture=architecture,
        backend=backend,
        kernel=kernel,
        instruction=instruction,
        passes=passes,
    )
