"""The table of benchmark cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anygemm.contract.preference import Preference
from anygemm.contract.search import Metric
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True, slots=True)
class Case:
    """`a @ w.T` with both operands in one format. A target is the least ratio of the peer's time to ours."""

    format: Format
    m: int
    n: int
    k: int
    target: float | None = None
    note: str = ""
    batch: int = 1
    groups: int = 0  # Ragged groups that share the `m` rows.
    row_major_b: bool = False
    preference: Preference | None = None
    host_time: bool = False  # Time the launch, and not the kernel.
    peer_format: Format | None = None  # On the GPU, where PyTorch cannot multiply `format` in this shape.
    cpu_peers: tuple[str, ...] = ()  # The fastest exact one counts.
    avx512_target: float | None = None  # Replaces `target` there: the peers gain more from AVX-512.

    @property
    def name(self) -> str:
        """What the table shows and `--only` searches."""
        batch = f"batch of {self.batch}" if self.batch > 1 else ""
        groups = f"in {self.groups} groups" if self.groups else ""
        order = "row-major B" if self.row_major_b else ""
        return " ".join(filter(None, (self.format, f"{self.m}x{self.n}x{self.k}", batch, groups, order, self.note)))

    @property
    def fast_accumulate(self) -> bool:
        """Whether both sides may keep fp8 sums in the short accumulator."""
        return self.preference is not None and self.preference.fast_accumulate

    @property
    def a_rows(self) -> tuple[int, ...]:
        """The shape of `a`, less K."""
        return (self.batch, self.m) if self.batch > 1 else (self.m,)

    @property
    def w_rows(self) -> tuple[int, ...]:
        """The shape of `w`, less K."""
        return (self.groups, self.n) if self.groups else (*self.a_rows[:-1], self.n)

    @property
    def gpu_result(self) -> Format:
        """The format that PyTorch's product has, and so ours."""
        if self.format.is_integer:
            return Format.int32
        if self.format is Format.tf32:
            return Format.float32
        return Format.bfloat16 if self.format.bits <= 8 else self.format

    @property
    def operations(self) -> int:
        """Multiplications plus additions."""
        return 2 * self.batch * self.m * self.n * self.k

    def traffic_bytes(self, out_format: Format) -> int:
        """The bytes moved by reading each operand once and writing the result once."""
        operands = (self.m + max(self.groups, 1) * self.n) * self.k
        return self.batch * (operands * self.format.bits + self.m * self.n * out_format.bits) // 8


class Scheme(NamedTuple):
    """The arguments of `quantize` for one operand, and the bits that a code and its share of a scale take."""

    name: str
    format: str
    block: tuple[int, int] | None
    bits: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaledCase(Case):
    """A product of quantized operands. `format` is that of the instruction, and of `a` where it has no scheme."""

    w_scheme: Scheme
    a_scheme: Scheme | None = None
    prepared: bool = True  # If not, the peer is the same product with a prepared weight.
    bias_and_gelu: bool = False

    @property
    def name(self) -> str:
        left = self.a_scheme.name if self.a_scheme else self.format
        notes = ("" if self.prepared else " unprepared") + (" bias gelu" if self.bias_and_gelu else "")
        return f"scaled {left} x {self.w_scheme.name} {self.m}x{self.n}x{self.k}{notes}"

    @property
    def gpu_result(self) -> Format:
        return Format.bfloat16

    def traffic_bytes(self, out_format: Format) -> int:
        a_bits = self.a_scheme.bits if self.a_scheme else self.format.bits
        return int((self.m * a_bits + self.n * self.w_scheme.bits) * self.k + self.m * self.n * out_format.bits) // 8


@dataclass(frozen=True, slots=True)
class QuantizeCase(Case):
    """`quantize` of `[m, k]` bfloat16 to `format` by rows, beside a copy that moves as many bytes."""

    @property
    def name(self) -> str:
        return f"quantize bfloat16 to {self.format} by rows {self.m}x{self.k}"

    @property
    def operations(self) -> int:
        return 0

    def traffic_bytes(self, out_format: Format) -> int:
        return self.m * self.k * (16 + self.format.bits) // 8 + 4 * self.m


@dataclass(frozen=True, slots=True, kw_only=True)
class ElementCase(Case):
    """An operation of `ag.ops` on vectors of `m * k` elements."""

    operation: str
    result: Format
    inputs: int = 2

    @property
    def name(self) -> str:
        return f"ops.{self.operation} {self.format} to {self.result} {self.m * self.k}"

    @property
    def operations(self) -> int:
        return 0

    def traffic_bytes(self, out_format: Format) -> int:
        return self.m * self.k * (self.inputs * self.format.bits + out_format.bits) // 8


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodeCase(Case):
    """One step of a decoder with `format` weights, for `m` tokens; `n` is its feed-forward width and `k` its own."""

    layers: int = 32
    heads: int = 32
    cached_heads: int = 8
    vocabulary: int = 128256
    context: int = 1024

    @property
    def name(self) -> str:
        return f"decode step {self.format} {self.note}"

    @property
    def operations(self) -> int:
        return 0


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchCase(Case):
    """The `best` of `n` rows of `k` bits for each of `m` queries. The peer "random" is our top-10 of random rows."""

    best: int = 10
    metric: Metric = "hamming"
    data: Literal["random", "clustered", "identical", "sorted"] = "random"
    indexed: bool = False  # Search an `Index`, built once and untimed.
    peer: Literal["float16", "faiss", "copy", "random"] = "random"

    @property
    def name(self) -> str:
        notes = ("" if self.data == "random" else f" {self.data}") + (" Index" if self.indexed else "")
        return f"search {self.metric} top-{self.best} {self.m}x{self.n}x{self.k}{notes}"

    def traffic_bytes(self, out_format: Format) -> int:
        return (self.m + self.n) * self.k // 8 + 12 * self.m * self.best


_SEARCH = (Format.bin, 4096, 2**20, 1024)
_CPU_SEARCH = (200_000, 1024)
_HARD_DATA: tuple[Literal["clustered", "identical", "sorted"], ...] = ("clustered", "identical", "sorted")
_INT4 = Scheme("int4/128", "int4", (1, 128), 4.25)
_INT8_ROWS, _FP8_ROWS = Scheme("int8/row", "int8", (1, -1), 8), Scheme("e4m3/row", "e4m3", (1, -1), 8)
_FP8_GROUPS, _FP8_BLOCKS = Scheme("e4m3/128", "e4m3", (1, 128), 8.25), Scheme("e4m3/128x128", "e4m3", (128, 128), 8)
_MXFP4, _MXFP8 = Scheme("mxfp4", "mxfp4", None, 4.25), Scheme("mxfp8", "mxfp8", None, 8.25)
_NVFP4 = Scheme("nvfp4", "nvfp4", None, 4.5)
_LARGE, _MEDIUM = (8192, 8192, 8192), (4096, 4096, 4096)
_LAYER = (14336, 4096)  # N and K of a Llama 3 8B feed-forward weight.
_VECTOR = (2**14, 1, 2**14)
_MMA_SYNC, _FAST = Preference(pipeline="mma_sync"), Preference(fast_accumulate=True)
_INT8_PEERS = ("NumKong", "onnxruntime u8u8", "onnxruntime u8s8", "torch._int_mm")

CASES: dict[Device, tuple[Case, ...]] = {
    "cuda": (
        Case(Format.bin, 8192, 8192, 65536, 9.5, peer_format=Format.int8),
        Case(Format.bin, 16384, 16384, 1024, peer_format=Format.int8),
        Case(Format.int4, *_LARGE, 1.3, peer_format=Format.int8),
        Case(Format.e2m1, *_LARGE, 1.4, peer_format=Format.bfloat16),
        Case(Format.int8, *_LARGE, 1.4),
        Case(Format.int8, *_MEDIUM, 1.4),
        Case(Format.int8, *_MEDIUM, row_major_b=True),
        Case(Format.e4m3, *_LARGE, 0.9),
        Case(Format.e4m3, *_LARGE, 0.9, "fast_accumulate", preference=_FAST),
        Case(Format.bfloat16, *_LARGE, 0.95),
        Case(Format.bfloat16, *_MEDIUM, 0.95),
        Case(Format.bfloat16, *_MEDIUM, row_major_b=True),
        Case(Format.bfloat16, 4095, 4097, 4099, 3.0),
        Case(Format.bfloat16, 1024, 1024, 1024, 0.85),
        Case(Format.bfloat16, 512, 512, 512, 0.85, batch=64),
        Case(Format.bfloat16, 8192, 4096, 4096, 0.95, groups=32),
        Case(Format.float16, *_MEDIUM),
        Case(Format.tf32, *_MEDIUM),
        Case(Format.float32, *_MEDIUM, 0.8),
        Case(Format.float64, *_MEDIUM, 0.8),
        Case(Format.bfloat16, *_MEDIUM, 0.6, "mma_sync", preference=_MMA_SYNC),
        Case(Format.int8, *_MEDIUM, 0.9, "mma_sync", preference=_MMA_SYNC),
        *(Case(Format.bfloat16, m, *_LAYER, 0.95, "skinny") for m in (1, 16, 128)),
        *(Case(Format.e4m3, m, *_LAYER, 0.95, "skinny") for m in (1, 16, 128)),
        *(Case(Format.int8, m, *_LAYER, 1.7, "skinny", peer_format=Format.bfloat16) for m in (1, 16)),
        Case(Format.bfloat16, 14336, 16, 4096, note="skinny"),
        Case(Format.bfloat16, 64, 64, 64, 1 / 1.5, "host time", host_time=True),
        *(
            ScaledCase(Format.bfloat16, m, *_LAYER, target, w_scheme=_INT4)
            for m, target in ((1, 2.5), (16, 2.5), (128, 1.3), (4096, 0.9))
        ),
        *(ScaledCase(Format.bfloat16, m, *_LAYER, 1 / 1.5, w_scheme=_INT4, prepared=False) for m in (1, 16)),
        *(ScaledCase(Format.bfloat16, m, *_LAYER, 2.3, w_scheme=_MXFP4) for m in (1, 16)),
        *(ScaledCase(Format.bfloat16, 16, *_LAYER, w_scheme=each) for each in (_NVFP4, _INT8_ROWS, _FP8_ROWS)),
        ScaledCase(Format.int8, *_MEDIUM, 1.45, a_scheme=_INT8_ROWS, w_scheme=_INT8_ROWS, bias_and_gelu=True),
        ScaledCase(Format.e4m3, *_MEDIUM, 0.95, a_scheme=_FP8_ROWS, w_scheme=_FP8_ROWS),
        ScaledCase(Format.e4m3, *_MEDIUM, 0.95, a_scheme=_FP8_GROUPS, w_scheme=_FP8_BLOCKS),
        *(ScaledCase(Format.bfloat16, *_LARGE, 0.85, a_scheme=each, w_scheme=each) for each in (_MXFP8, _MXFP4)),
        *(QuantizeCase(format, 8192, 1, 8192, 0.75) for format in (Format.int8, Format.e4m3)),
        DecodeCase(Format.int4, 1, *_LAYER, 1.5, "Llama 3 8B"),
        SearchCase(*_SEARCH, 15.0, peer="float16"),
        SearchCase(*_SEARCH, indexed=True),
        SearchCase(*_SEARCH, 1 / 1.5, metric="tanimoto"),
        SearchCase(*_SEARCH, 1 / 2, best=100),
        *(SearchCase(*_SEARCH, 1 / 5, data=data) for data in _HARD_DATA),
        SearchCase(Format.bin, 4096, 10 * 2**20, 1024),  # Shows that the scratch memory stays the same.
        SearchCase(Format.bin, 1, 2**24, 1024, 0.75, peer="copy"),
        ElementCase(Format.int32, *_VECTOR, 0.85, operation="bitwise_xor", result=Format.int32),
        ElementCase(Format.bool, *_VECTOR, 0.85, operation="logical_and", result=Format.bool),
        ElementCase(Format.float32, *_VECTOR, 0.85, operation="less", result=Format.bool),
        ElementCase(Format.bfloat16, *_VECTOR, 0.85, operation="less", result=Format.bin),
        ElementCase(Format.int32, *_VECTOR, 0.8, operation="cumsum", result=Format.int32, inputs=1),
    ),
    "cpu": (
        Case(Format.bin, 2048, 16384, 1024, 3.5, cpu_peers=("NumKong", "faiss"), avx512_target=1.0),
        Case(Format.int8, 2048, 2048, 2048, 1.2, cpu_peers=("NumKong",), avx512_target=1.0),
        Case(Format.int8, 2048, 2048, 2048, note="any peer", cpu_peers=_INT8_PEERS, avx512_target=1.0),
        Case(Format.int8, 1, 4096, 4096, note="skinny", cpu_peers=_INT8_PEERS),
        Case(Format.e4m3, 1, 4096, 4096, 3.0, "skinny", cpu_peers=("NumKong",), avx512_target=3.0),
        ScaledCase(Format.float32, 1, 4096, 4096, 2.5, w_scheme=_INT4, cpu_peers=("float32 BLAS",), avx512_target=2.5),
        *(SearchCase(Format.bin, m, *_CPU_SEARCH, least, peer="faiss") for m, least in ((1000, 5), (16, 2), (1, 1))),
        *(SearchCase(Format.bin, 1000, *_CPU_SEARCH, 1 / 5, data=data) for data in _HARD_DATA),
    ),
}


def select_cases(device: Device, filters: Sequence[str]) -> list[Case]:
    """The cases whose names contain any of the filters, or all of them if there is none."""
    cases = CASES[device]
    for text in filters:
        if not any(text in case.name for case in cases):
            names = ", ".join(case.name for case in cases)
            raise InvalidProblem(f"no {device} case has {text!r} in its name; the cases are {names}")
    return [case for case in cases if not filters or any(text in case.name for text in filters)]
