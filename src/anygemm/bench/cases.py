"""The kinds of benchmark case."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from anygemm.contract.metrics import MetricName
from anygemm.contract.preference import Preference
from anygemm.formats.table import Format

Device = Literal["cpu", "cuda"]
# Which of the two arrays are transposed, as BLAS spells it. "gram" is `x.T @ x`.
OperandOrder = Literal["nn", "nt", "tn", "gram"]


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
    gpu_peer: Literal["fill", "Triton", "humming"] | None = None  # In place of PyTorch's product.
    suite: str = ""  # The name of the set of shapes whose mean this case counts towards.
    cpu_peers: tuple[str, ...] = ()  # The fastest exact one counts.
    avx512_target: float | None = None  # Replaces `target` there: the peers gain more from AVX-512.

    @property
    def name(self) -> str:
        """What the table shows and `--only` searches."""
        batch = f"batch of {self.batch}" if self.batch > 1 else ""
        groups = f"in {self.groups} groups" if self.groups else ""
        order = "row-major B" if self.row_major_b else ""
        shape = f"{self.m}x{self.n}x{self.k}"
        return " ".join(filter(None, (self.suite or self.format, shape, batch, groups, order, self.note)))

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


@dataclass(frozen=True, slots=True, kw_only=True)
class OrdinaryCase(Case):
    """A plain product of two arrays. With `is_hard`, their exponents defeat the guard of a reproducible one."""

    layout: OperandOrder = "nt"
    is_hard: bool = False

    @property
    def name(self) -> str:
        kind = "reproducible" if self.preference and self.preference.reproducible else "wide"
        notes = [f"batch of {self.batch}"] * (self.batch > 1) + [self.layout, self.note] + ["hard data"] * self.is_hard
        words = dict.fromkeys(filter(None, notes))
        return " ".join([self.suite or kind, str(self.format), f"{self.m}x{self.n}x{self.k}", *words])

    @property
    def gpu_result(self) -> Format:
        return Format.int64 if self.format.is_integer else self.format


class Scheme(NamedTuple):
    """The arguments of `quantize` for one operand, and the bits that a code and its share of a scale take."""

    name: str
    format: str
    block: tuple[int, int] | None
    bits: float
    scale_format: str | None = None


def in_groups(format: Format | str, size: int, name: str = "") -> Scheme:
    """With a float32 scale for each `size` elements of a row."""
    return Scheme(f"{name or format}/{size}", str(format), (1, size), Format(format).bits + 32 / size)


INT4_GROUPS = in_groups("int4", 128)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaledCase(Case):
    """A product of quantized operands. `format` is that of the instruction, and of `a` where it has no scheme."""

    w_scheme: Scheme
    a_scheme: Scheme | None = None
    prepared: bool = True  # If not, the peer is the same product with a prepared weight.
    bias_and_gelu: bool = False
    quantizes_a: bool = False  # Whether our time includes quantizing it.

    @property
    def name(self) -> str:
        left = self.a_scheme.name if self.a_scheme else self.format
        notes = {
            "unprepared": not self.prepared,
            "bias gelu": self.bias_and_gelu,
            "with quantizing": self.quantizes_a,
            f"in {self.groups} groups": self.groups,
            self.note: self.note,
        }
        kind = self.suite or f"scaled {left} x {self.w_scheme.name}"
        return " ".join([kind, f"{self.m}x{self.n}x{self.k}", *(note for note, applies in notes.items() if applies)])

    @property
    def gpu_result(self) -> Format:
        return Format.float32 if self.format is Format.float32 else Format.bfloat16

    def traffic_bytes(self, out_format: Format) -> int:
        a_bits = self.a_scheme.bits if self.a_scheme else self.format.bits
        w_bits = max(min(self.groups, self.m), 1) * self.n * self.w_scheme.bits
        return int((self.m * a_bits + w_bits) * self.k + self.m * self.n * out_format.bits) // 8


@dataclass(frozen=True, slots=True)
class GatedCase(Case):
    """`silu(a @ gate.T) * (a @ w.T)`, beside PyTorch's two products, `silu` and multiplication."""

    @property
    def name(self) -> str:
        return f"gated {self.format} {self.m}x{self.n}x{self.k}"

    @property
    def operations(self) -> int:
        return 4 * self.m * self.n * self.k

    def traffic_bytes(self, out_format: Format) -> int:
        return ((self.m + 2 * self.n) * self.k * self.format.bits + self.m * self.n * out_format.bits) // 8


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
class FirstCallCase(Case):
    """The first product of a new process, whose kernel is in the disk cache if `warm`. A budget stands for the peer."""

    warm: bool
    budget_seconds: float

    @property
    def name(self) -> str:
        return f"first call {self.format} {self.m}x{self.n}x{self.k} {'warm' if self.warm else 'empty'} cache"

    @property
    def operations(self) -> int:
        return 0


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerCase(Case):
    """The host time of an `ag.torch.Linear` with int8 weights, beside that of an `nn.Linear`."""

    activations: str | None = None
    host_time: bool = True

    @property
    def name(self) -> str:
        note = f" {self.activations} activations" if self.activations else ""
        return f"Linear {self.m}x{self.n}x{self.k}{note} host time"


@dataclass(frozen=True, slots=True, kw_only=True)
class StallCase(Case):
    """What a change of M costs on the host, against a budget. `m` is the most rows.

    "matmul", "plan" and "Linear" are the median call with an M that is new, after others have been met. "prompts" is
    what `format` weights add to 40 prompts of new lengths, through two Llama layers with an empty kernel cache.
    """

    job: Literal["matmul", "plan", "Linear", "prompts"]
    budget_seconds: float

    @property
    def name(self) -> str:
        if self.job == "prompts":
            return f"stall of 40 prompt lengths {self.format} empty cache"
        return f"stall of a new M {self.job} {self.format} {self.n}x{self.k}"

    @property
    def operations(self) -> int:
        return 0


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchCase(Case):
    """The `best` of `n` rows of `k` bits for each of `m` queries. The peer "random" is our top-10 of random rows."""

    best: int = 10
    metric: MetricName = "hamming"
    data: Literal["random", "clustered", "identical", "sorted"] = "random"
    indexed: bool = False  # Search an `Index`, built once and untimed.
    peer: Literal["float16", "faiss", "copy", "random"] = "random"

    @property
    def name(self) -> str:
        notes = ("" if self.data == "random" else f" {self.data}") + (" Index" if self.indexed else "")
        return f"search {self.metric} top-{self.best} {self.m}x{self.n}x{self.k}{notes}"

    def traffic_bytes(self, out_format: Format) -> int:
        return (self.m + self.n) * self.k // 8 + 12 * self.m * self.best
