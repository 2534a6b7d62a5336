"""The cases of training in narrow formats."""

from dataclasses import dataclass

from anygemm.bench.cases import Case
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True)
class TrainingCase(Case):
    """The forward and backward passes of a `TrainableLinear` in `format`, beside those of `nn.Linear` in bfloat16."""

    @property
    def name(self) -> str:
        return f"training step {self.format} {self.m}x{self.n}x{self.k}"

    @property
    def operations(self) -> int:
        return 6 * self.m * self.n * self.k

    def traffic_bytes(self, out_format: Format) -> int:
        return 2 * (self.m * self.k + self.n * self.k + self.m * self.n) * out_format.bits // 8


@dataclass(frozen=True, slots=True, kw_only=True)
class FakeQuantizeCase(Case):
    """`fake_quantize` of `[m, k]` in `format` to `narrow`, by rows unless that is a recipe, beside a copy."""

    narrow: str

    @property
    def name(self) -> str:
        return f"fake_quantize {self.format} to {self.narrow} {self.m}x{self.k}"

    @property
    def operations(self) -> int:
        return 0

    def traffic_bytes(self, out_format: Format) -> int:
        return 2 * self.m * self.k * self.format.bits // 8


TRAINING_CASES = (
    TrainingCase(Format.e4m3, 16384, 14336, 4096, 1.5),
    *(FakeQuantizeCase(Format.bfloat16, 8192, 1, 8192, 0.8, narrow=each) for each in ("e4m3", "mxfp4")),
)
