"""The cases that run inside `jax.jit`."""

from dataclasses import dataclass
from typing import Literal

from anygemm.bench.cases import Case
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class JitCase(Case):
    """One int8 product or, with `chained`, that many products of bfloat16 rows by `[k, k]` weights in `format`.

    The peer "outside" is our own call on PyTorch tensors, which needs no handshake as one on JAX's arrays does.
    """

    peer: Literal["outside", "jnp"]
    chained: int = 0

    @property
    def name(self) -> str:
        chain = f" chain of {self.chained}" if self.chained else ""
        return f"jax.jit {self.format} {self.m}x{self.n}x{self.k}{chain} beside {self.peer}"

    @property
    def operations(self) -> int:
        return 2 * max(self.chained, 1) * self.m * self.n * self.k


JIT_CASES = (
    JitCase(Format.int8, 8192, 8192, 8192, 0.97, peer="outside"),
    JitCase(Format.int8, 8192, 8192, 8192, peer="jnp"),
    JitCase(Format.int4, 1, 4096, 4096, 1.5, peer="jnp", chained=32),
)
