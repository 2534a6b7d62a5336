"""What a back end hands to a plan."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from anygemm.contract.precision import PrecisionGuarantee
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.sku import KernelSku
from anygemm.formats.storage import Storage

WORKSPACE_ALIGNMENT = 16


class Geometry(NamedTuple):
    """The strides of one call. Every array has all the descriptor's batch axes, with stride 0 where it repeats.

    In a grouped product the one batch axis counts groups, and `a`, `out` and `c` repeat along it.
    """

    a: Storage  # [*batch, m, k]
    b: Storage  # [*batch, k, n]
    out: Storage  # [*batch, m, n]
    c: Storage | None  # [*batch, m, n]
    bias: Storage | None  # [*batch, 1, n]
    offsets: Storage | None  # [groups], of any integer format from 8 bits up


# One address for each field of `Geometry`, in that order (0 where absent), and then the workspace's.
# In a scaled product, one for each field of a's `Scales` follows, and then one for each of b's.
Pointers = tuple[int, ...]
# Takes pointers, alpha, beta and a CUDA stream handle (0 on the CPU). It trusts them: the caller has checked.
Runner = Callable[[Pointers, complex, complex, int], None]


class Program(Protocol):
    """The passes that a back end selected for one descriptor. Zero sizes are legal."""

    @property
    def sku(self) -> KernelSku:
        """What runs."""

    @property
    def precision_guarantee(self) -> PrecisionGuarantee:
        """What it promises."""

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that a run needs, at an address aligned to `WORKSPACE_ALIGNMENT`."""

    def explain(self) -> list[str]:
        """One line for each choice made."""

    def bind(self, geometry: Geometry, scales: tuple[Scales, Scales] = NO_SCALES) -> Runner:
        """Fix the strides, which the descriptor's layouts admit. The runner is thread-safe."""
