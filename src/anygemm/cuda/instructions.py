"""What each chip multiplies natively. Every instruction here consumes 32 bytes of K."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from anygemm.formats.table import Format

Unit = Literal["wgmma", "mma.sync", "cuda cores"]

_ALL = range(80, 1000)
_AMPERE_AND_ADA = range(80, 90)
_HOPPER = (90,)


@dataclass(frozen=True, slots=True)
class Instruction:
    """A multiplier. Its two operands may be any two of `formats`."""

    unit: Unit
    formats: tuple[Format, ...]
    accumulator: Format
    capabilities: Container[int]
    cycles: float  # Of one SM, for 16 x 8 sums over 32 bytes of K.
    popcount: Literal["and", "and xor", None] = None
    emulated: bool = False  # The compiler builds it from a wider instruction.

    def __post_init__(self) -> None:
        assert len({format.bits for format in self.formats}) == 1
        assert (self.popcount is not None) == (self.formats == (Format.bin,))

    @property
    def depth(self) -> int:
        """The elements of K that it takes."""
        return 256 // self.formats[0].bits

    @property
    def has_short_accumulator(self) -> bool:
        """The fp8 units keep about 14 bits of their sums."""
        return Format.e4m3 in self.formats


_INT4, _INT8, _FP8 = (Format.int4, Format.uint4), (Format.int8, Format.uint8), (Format.e4m3, Format.e5m2)

# Within a unit, the fastest comes first. Cycles follow the rates measured on an H100.
INSTRUCTIONS = (
    Instruction("wgmma", (Format.bin,), Format.int32, _HOPPER, 0.5, "and"),
    Instruction("wgmma", _INT8, Format.int32, _HOPPER, 0.5),
    Instruction("wgmma", _FP8, Format.float32, _HOPPER, 0.5),
    Instruction("wgmma", (Format.bfloat16,), Format.float32, _HOPPER, 0.5),
    Instruction("wgmma", (Format.float16,), Format.float32, _HOPPER, 0.5),
    Instruction("wgmma", (Format.tf32,), Format.float32, _HOPPER, 0.5),
    Instruction("mma.sync", (Format.bin,), Format.int32, _AMPERE_AND_ADA, 0.8, "and xor"),
    Instruction("mma.sync", (Format.bin,), Format.int32, _HOPPER, 0.8, "and"),
    Instruction("mma.sync", (Format.bin,), Format.int32, range(100, 1000), 6.4, "and", emulated=True),
    Instruction("mma.sync", _INT4, Format.int32, _AMPERE_AND_ADA, 0.8),
    Instruction("mma.sync", _INT8, Format.int32, _ALL, 0.8),
    Instruction("mma.sync", _FP8, Format.float32, range(90, 120), 1.0, emulated=True),
    Instruction("mma.sync", _FP8, Format.float32, range(89, 1000), 0.8),
    Instruction("mma.sync", (Format.bfloat16,), Format.float32, _ALL, 0.8),
    Instruction("mma.sync", (Format.float16,), Format.float32, _ALL, 0.8),
    Instruction("mma.sync", (Format.tf32,), Format.float32, _ALL, 0.8),
    Instruction("mma.sync", (Format.float64,), Format.float64, _ALL, 4),
    Instruction("mma.sync", (Format.complex128,), Format.complex128, _ALL, 8),
    Instruction("cuda cores", (Format.int32,), Format.int64, _ALL, 32),
    Instruction("cuda cores", (Format.int64, Format.uint64), Format.int64, _ALL, 40),
    Instruction("cuda cores", (Format.float32,), Format.float32, _ALL, 9),
    Instruction("cuda cores", (Format.float64,), Format.float64, _ALL, 9),
    Instruction("cuda cores", (Format.complex64,), Format.complex64, _ALL, 18),
    Instruction("cuda cores", (Format.complex128,), Format.complex128, _ALL, 18),
)

# What CUDA cores multiply with, by the format of their operands, or of their sums where the operands are narrow.
CUDA_CORE_OPCODES = {
    Format.int32: "mad.wide.s32",
    Format.int64: "mad.lo.u64",
    Format.uint64: "mad.lo.u64",
    Format.float32: "fma.rn.f32",
    Format.float64: "fma.rn.f64",
    Format.complex64: "fma.rn.f32",
    Format.complex128: "fma.rn.f64",
}
