"""The CPU's cases that are more than one plain product: layers, a whole model, casts, and calls as users write them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from anygemm.bench.cases import Case, Scheme, in_groups
from anygemm.contract.preference import Preference
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class JobCase(Case):
    """A call that makes its own result. Its target holds for every instruction set, unless it has a second.

    "Linear" is a layer with int8 activations, "weights" is one float32 row against narrow weights, "gram" is `x @ x.T`,
    "dot" multiplies two vectors, and "cast" rounds `[m, k]` float32 to `format`.
    """

    job: Literal["Linear", "weights", "product", "gram", "dot", "cast"]
    w_scheme: Scheme | None = None

    @property
    def name(self) -> str:
        shape, weights = f"{self.m}x{self.n}x{self.k}", self.w_scheme and self.w_scheme.name
        return {
            "Linear": f"Linear int8 x {weights} {shape}",
            "weights": f"scaled {self.format} x {weights} {shape}",
            "product": "reproducible " * bool(self.preference)
            + f"{self.format} {shape}"
            + f" batch of {self.batch}" * (self.batch > 1),
            "gram": f"{self.format} x @ x.T {self.m}x{self.k}",
            "dot": f"{self.format} dot {self.k}",
            "cast": f"cast float32 to {self.format} {self.m}x{self.k}",
        }[self.job]

    @property
    def operations(self) -> int:
        return 0 if self.job == "cast" else 2 * self.batch * self.m * self.n * self.k


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCase(Case):
    """A Llama through transformers, with int4 weights and int8 activations. It generates if `m` is 1, else prefills."""

    layers: int
    heads: int
    cached_heads: int
    vocabulary: int
    context: int
    head: str | None = None  # A format for the head, which is tied to the embeddings and otherwise stays as it is.

    @property
    def name(self) -> str:
        job = "decoding" if self.m == 1 else f"prefill of {self.m}"
        return f"{self.note} int8 x int4/32 {job}" + f" with an {self.head} head" * bool(self.head)

    @property
    def operations(self) -> int:
        return 0


def _job(
    job: Any, format: Format, shape: tuple[int, int, int], target: float | None, peer: str, **more: Any
) -> JobCase:
    return JobCase(format, *shape, target, cpu_peers=(peer,), job=job, **more)


def _smollm2(tokens: int, target: float, head: str | None = None) -> ModelCase:
    sizes: dict[str, Any] = {"layers": 30, "heads": 9, "cached_heads": 3, "vocabulary": 49152, "context": 512}
    peers = ("torch float32", "torch bfloat16")
    return ModelCase(Format.int4, tokens, 1536, 576, target, "SmolLM2-135M", cpu_peers=peers, head=head, **sizes)


_REPRODUCIBLE = Preference(reproducible=True)
_OWN_BOOK = Format.from_values([(i / 8) ** 3 for i in range(-8, 8)])

CPU_JOBS: tuple[Case, ...] = (
    *(
        _job("Linear", Format.float32, shape, target, "onnxruntime MatMulNBits", w_scheme=in_groups("int4", 32))
        for shape, target in (((1, 4096, 4096), 1.1), ((1, 576, 576), 0.8), ((512, 4096, 4096), 1.3))
    ),
    _smollm2(1, 2.5),
    _smollm2(1, 2.5, "int8"),
    _smollm2(512, 1.1),
    *(
        _job("weights", Format.float32, (1, 4096, 4096), target, "our int4", w_scheme=in_groups(format, 128, name))
        for format, name, target in (
            ("int3", "", 1.0),
            ("int2", "", 1.0),
            ("bin", "", 1.0),
            (_OWN_BOOK, "book of 16", None),
        )
    ),
    *(_job("product", Format.bfloat16, (m, 2048, 2048), 0.95, "torch.matmul") for m in (64, 2048)),
    _job("gram", Format.int8, (2000, 2000, 20000), 1.0, "torch._int_mm"),
    _job("product", Format.float32, (3, 3, 3), 1.0, "numpy.matmul", batch=100_000),
    _job("product", Format.float32, (32, 32, 32), 1.0, "numpy.matmul", batch=1000),
    replace(
        _job("product", Format.float32, (2048, 2048, 2048), 0.15, "numpy.matmul"),
        preference=_REPRODUCIBLE,
        avx512_target=0.3,
    ),
    _job("dot", Format.float32, (1, 1, 10**6), 0.9, "numpy.matmul"),
    _job("cast", Format.bfloat16, (2048, 1, 2048), 0.9, "torch"),
)
