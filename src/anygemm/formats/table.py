"""The one table of number formats."""

from __future__ import annotations

import builtins
import contextlib
import difflib
import enum
from typing import Any, Literal

import numpy as np

from anygemm.errors import InvalidProblem

Family = Literal["bit", "bool", "signed", "unsigned", "float", "complex"]
# What the largest exponent field means: IEEE's infinities and NaNs, NaN for the all-ones code alone, or numbers.
Specials = Literal["ieee", "nan", "none"]


class _FormatLookup(enum.EnumType):
    def __call__(cls, value: object) -> Any:  # type: ignore[override]
        # Enum's own search would compare an array with each name, element by element.
        return (isinstance(value, str) and _NAMES.get(value)) or _look_up(value)


class Format(enum.StrEnum, metaclass=_FormatLookup):
    """A number format. `Format(x)` takes a name, an alias in any letter case, a dtype or an `ElementKind`."""

    bits: int
    family: Family
    dtype_name: str | None  # In NumPy or ml_dtypes.
    exponent_bits: int
    mantissa_bits: int
    specials: Specials

    bin = "bin", 1, "bit", None
    bool = "bool", 8, "bool", "bool"
    int2 = "int2", 2, "signed", "int2"
    uint2 = "uint2", 2, "unsigned", "uint2"
    int4 = "int4", 4, "signed", "int4"
    uint4 = "uint4", 4, "unsigned", "uint4"
    int8 = "int8", 8, "signed", "int8"
    uint8 = "uint8", 8, "unsigned", "uint8"
    int16 = "int16", 16, "signed", "int16"
    uint16 = "uint16", 16, "unsigned", "uint16"
    int32 = "int32", 32, "signed", "int32"
    uint32 = "uint32", 32, "unsigned", "uint32"
    int64 = "int64", 64, "signed", "int64"
    uint64 = "uint64", 64, "unsigned", "uint64"
    e2m1 = "e2m1", 4, "float", "float4_e2m1fn", 2, 1
    e2m3 = "e2m3", 6, "float", "float6_e2m3fn", 2, 3
    e3m2 = "e3m2", 6, "float", "float6_e3m2fn", 3, 2
    e4m3 = "e4m3", 8, "float", "float8_e4m3fn", 4, 3, "nan"
    e5m2 = "e5m2", 8, "float", "float8_e5m2", 5, 2, "ieee"
    e8m0 = "e8m0", 8, "float", "float8_e8m0fnu", 8, 0, "nan"
    float16 = "float16", 16, "float", "float16", 5, 10, "ieee"
    bfloat16 = "bfloat16", 16, "float", "bfloat16", 8, 7, "ieee"
    tf32 = "tf32", 32, "float", None, 8, 10, "ieee"
    float32 = "float32", 32, "float", "float32", 8, 23, "ieee"
    float64 = "float64", 64, "float", "float64", 11, 52, "ieee"
    complex64 = "complex64", 64, "complex", "complex64", 8, 23, "ieee"
    complex128 = "complex128", 128, "complex", "complex128", 11, 52, "ieee"

    def __new__(
        cls,
        name: object,
        bits: int = 0,
        family: Family = "float",
        dtype_name: str | None = None,
        exponent_bits: int = 0,
        mantissa_bits: int = 0,
        specials: Specials = "none",
    ) -> Format:
        assert bits in (1, 2, 4, 6, 8, 16, 32, 64, 128), "the native decoders know no other width"
        member = str.__new__(cls, name)
        member._value_ = str(name)
        member.bits, member.family, member.dtype_name = bits, family, dtype_name
        member.exponent_bits, member.mantissa_bits, member.specials = exponent_bits, mantissa_bits, specials
        return member

    def __repr__(self) -> str:
        return f"Format.{self}"

    @property
    def kind(self) -> ElementKind | None:
        """This format's `ElementKind`, if it has one."""
        return next((kind for kind in ElementKind if kind.format is self), None)

    @property
    def is_integer(self) -> builtins.bool:
        """True for the integers, `bool` and `bin`."""
        return self.family not in ("float", "complex")

    @property
    def is_packed(self) -> builtins.bool:
        """True where several elements share a byte."""
        return self.bits < 8

    @property
    def exponent_bias(self) -> int:
        """What a float format subtracts from its exponent field."""
        return (1 << self.exponent_bits >> 1) - 1

    @property
    def largest(self) -> int | float:
        """The largest finite value (of each part, for a complex format)."""
        if self.is_integer:
            return 1 if self.family == "bool" else (1 << self.bits - (self.family == "signed")) - 1
        steps = 1 << self.mantissa_bits
        reserved = {"ieee": steps, "nan": 1, "none": 0}[self.specials]
        exponent, mantissa = divmod((steps << self.exponent_bits) - 1 - reserved, steps)
        return (1 + mantissa / steps) * 2.0 ** (exponent - self.exponent_bias)

    @property
    def lowest(self) -> int | float:
        """The lowest finite value."""
        if self.is_integer:
            return -self.largest - 1 if self.family == "signed" else 0
        return self.smallest_step if self is Format.e8m0 else -self.largest

    @property
    def smallest_step(self) -> float:
        """The smallest positive value; every finite value is a whole multiple of it."""
        if self.is_integer:
            return 1.0
        if self is Format.e8m0:  # It has no subnormals, and no zero.
            return 2.0**-self.exponent_bias
        return 2.0 ** (1 - self.exponent_bias - self.mantissa_bits)

    @property
    def precision(self) -> int:
        """The most significant bits that a value has."""
        return int(self.largest).bit_length() if self.is_integer else self.mantissa_bits + 1

    def holds(self, other: Format) -> builtins.bool:
        """Whether every value of `other` is exactly a value of this format."""
        rank = ("none", "nan", "ieee").index
        return (
            (self.family == "complex" or other.family != "complex")
            and rank(self.specials) >= rank(other.specials)
            and self.precision >= other.precision
            and self.smallest_step <= other.smallest_step
            and self.lowest <= other.lowest
            and self.largest >= other.largest
        )


class ElementKind(enum.Enum):
    """baracuda's stable tag for an element type.

    Two traps: `F32` is `tf32` (`F32_STRICT` is `float32`), and the complex names count the bits of one part.
    """

    F16 = Format.float16
    BF16 = Format.bfloat16
    F32 = Format.tf32
    F32_STRICT = Format.float32
    F64 = Format.float64
    S8 = Format.int8
    U8 = Format.uint8
    I32 = Format.int32
    I64 = Format.int64
    BOOL = Format.bool
    FP8_E4M3 = Format.e4m3
    FP8_E5M2 = Format.e5m2
    S4 = Format.int4
    U4 = Format.uint4
    BIN = Format.bin
    COMPLEX32 = Format.complex64
    COMPLEX64 = Format.complex128

    @property
    def format(self) -> Format:
        """The format that this kind names."""
        return self.value


def _look_up(value: object) -> Format:
    if isinstance(value, ElementKind):
        return value.format
    name = _spelling(value)
    if name in _NAMES:
        return _NAMES[name]
    if name in _SCHEMES:
        raise InvalidProblem(f"{name!r} is not an element format; {_SCHEMES[name]}")
    raise InvalidProblem(f"unknown format {name!r}; {_remedy(name)}")


def _spelling(value: object) -> str:
    """The lower-case name of a string, a scalar type or any library's dtype."""
    if isinstance(value, type):  # np.int8, ml_dtypes.bfloat16, float; JAX's scalar types carry a dtype.
        with contextlib.suppress(TypeError):  # An abstract type, such as np.floating.
            value = np.dtype(value)
    elif getattr(value, "ndim", 0):
        raise InvalidProblem(f"the format is an array ({type(value).__name__}); use a name, or a dtype")
    return (value.name if isinstance(value, np.dtype) else str(value)).lower().removeprefix("torch.")


def _remedy(name: str) -> str:
    """A name with other digits is no misspelling: "int3" does not mean int32."""
    if name in _LOOKALIKES:
        return "its codes are those of no format here, so convert the values to float32, and cast or quantize those"
    digits = sorted(filter(str.isdigit, name))
    similar = [each for each in _NAMES if not digits or sorted(filter(str.isdigit, each)) == digits]
    nearest = difflib.get_close_matches(name, similar, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the formats are {', '.join(Format)}"


_ALIASES = {
    Format.bin: "b1 bit",
    Format.e2m1: "fp4 fp4_e2m1 float4_e2m1 float4_e2m1fn_x2",
    Format.e2m3: "fp6_e2m3 float6_e2m3",
    Format.e3m2: "fp6_e3m2 float6_e3m2",
    Format.e4m3: "fp8 fp8_e4m3 e4m3fn",
    Format.e5m2: "fp8_e5m2",
    Format.e8m0: "ue8m0 float8_e8m0",
    Format.float16: "f16 fp16 half",
    Format.bfloat16: "bf16",
    Format.tf32: "tfloat32",
    Format.float32: "f32 fp32 single",
    Format.float64: "f64 fp64 double",
    Format.complex64: "c64",
    Format.complex128: "c128",
    **{each: f"s{each.bits} i{each.bits}" for each in Format if each.family == "signed"},
    **{each: f"u{each.bits}" for each in Format if each.family == "unsigned"},
}
# Names that callers take for formats. The nearest format would silently lack their scales or their bit order.
_SCHEMES = {
    **{
        recipe: f"make it with ag.quantize(x, '{recipe}'), or view its codes as '{codes}' with scale and block"
        for recipe, codes in {"mxfp4": "e2m1", "mxfp6": "e2m3", "mxfp8": "e4m3", "nvfp4": "e2m1"}.items()
    },
    **{name: f"read such bytes with ag.view(data, '{name}'), or use 'bin'" for name in ("binary", "ubinary")},
}
# Other libraries' formats, whose bytes the nearest name would misread.
_LOOKALIKES = ("nf4", "float8_e3m4", "float8_e4m3", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz")
_NAMES = {
    name: each for each in Format for name in (str(each), each.dtype_name, *_ALIASES.get(each, "").split()) if name
}
