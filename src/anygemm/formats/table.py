"""The one table of number formats."""

from __future__ import annotations

import builtins
import contextlib
import difflib
import enum
import math
import re
from typing import Any, Literal

import numpy as np

from anygemm.errors import InvalidProblem
from anygemm.forks import lazy
from anygemm.formats import definitions
from anygemm.formats.definitions import Fields, Specials

Family = Literal["bit", "bool", "signed", "unsigned", "float", "book", "complex"]

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) chose, as float32.
_NORMAL_FLOAT = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


class _FormatLookup(enum.EnumType):
    def __call__(cls, value: object) -> Any:  # type: ignore[override]
        # Enum's own search would compare an array with each name, element by element.
        return (isinstance(value, str) and _NAMES.get(value)) or _look_up(value)


class Format(enum.StrEnum, metaclass=_FormatLookup):
    """A number format. `Format(x)` takes a name, an alias in any letter case, a dtype or an `ElementKind`.

    `from_fields` and `from_values` define more. Iteration gives the named ones.
    """

    bits: int
    family: Family
    dtype_name: str | None  # In NumPy or ml_dtypes.
    exponent_bits: int
    mantissa_bits: int
    specials: Specials
    _bias: int
    _book: tuple[float, ...]

    bin = "bin", 1, "bit", None
    bool = "bool", 8, "bool", "bool"
    int1 = "int1", 1, "signed", "int1"
    uint1 = "uint1", 1, "unsigned", "uint1"
    int2 = "int2", 2, "signed", "int2"
    uint2 = "uint2", 2, "unsigned", "uint2"
    int3 = "int3", 3, "signed", None
    uint3 = "uint3", 3, "unsigned", None
    int4 = "int4", 4, "signed", "int4"
    uint4 = "uint4", 4, "unsigned", "uint4"
    int5 = "int5", 5, "signed", None
    uint5 = "uint5", 5, "unsigned", None
    int6 = "int6", 6, "signed", None
    uint6 = "uint6", 6, "unsigned", None
    int7 = "int7", 7, "signed", None
    uint7 = "uint7", 7, "unsigned", None
    int8 = "int8", 8, "signed", "int8"
    uint8 = "uint8", 8, "unsigned", "uint8"
    int16 = "int16", 16, "signed", "int16"
    uint16 = "uint16", 16, "unsigned", "uint16"
    int32 = "int32", 32, "signed", "int32"
    uint32 = "uint32", 32, "unsigned", "uint32"
    int64 = "int64", 64, "signed", "int64"
    uint64 = "uint64", 64, "unsigned", "uint64"
    nf4 = "nf4", 4, "book", None, 0, 0, "none", None, _NORMAL_FLOAT
    e2m1 = "e2m1", 4, "float", "float4_e2m1fn", 2, 1
    e2m3 = "e2m3", 6, "float", "float6_e2m3fn", 2, 3
    e3m2 = "e3m2", 6, "float", "float6_e3m2fn", 3, 2
    e4m3 = "e4m3", 8, "float", "float8_e4m3fn", 4, 3, "nan"
    e5m2 = "e5m2", 8, "float", "float8_e5m2", 5, 2, "ieee"
    e3m4 = "e3m4", 8, "float", "float8_e3m4", 3, 4, "ieee"
    e4m3ieee = "e4m3ieee", 8, "float", "float8_e4m3", 4, 3, "ieee"
    e4m3fnuz = "e4m3fnuz", 8, "float", "float8_e4m3fnuz", 4, 3, "fnuz"
    e4m3b11fnuz = "e4m3b11fnuz", 8, "float", "float8_e4m3b11fnuz", 4, 3, "fnuz", 11
    e5m2fnuz = "e5m2fnuz", 8, "float", "float8_e5m2fnuz", 5, 2, "fnuz"
    e5m3fnu = "e5m3fnu", 8, "float", "float8_e5m3fnu", 5, 3, "nan"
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
        bias: int | None = None,
        book: tuple[float, ...] = (),
    ) -> Format:
        assert 0 < bits <= 8 or bits in (16, 32, 64, 128), "the native decoders know no other width"
        member = str.__new__(cls, name)
        member._value_ = str(name)
        member.bits, member.family, member.dtype_name = bits, family, dtype_name
        member.exponent_bits, member.mantissa_bits, member.specials = exponent_bits, mantissa_bits, specials
        member._bias = definitions.usual_bias(exponent_bits, specials) if bias is None else bias
        member._book = book and definitions.read_book(book)
        return member

    @classmethod
    def from_fields(
        cls, exponent_bits: int, mantissa_bits: int, *, bias: int | None = None, specials: Specials = "none"
    ) -> Format:
        """A signed float of up to 8 bits, with subnormals. The same fields always give the same format.

        Args:
            exponent_bits: With `mantissa_bits` and the sign, at most 8.
            mantissa_bits: Without the leading 1.
            bias: By default `2**(exponent_bits - 1) - 1`, and one more for "fnuz".
            specials: "none": every code is a number. "nan": the largest magnitude is NaN, as in e4m3. "ieee": the
                largest exponent is infinity and NaN. "fnuz": the code of -0 is NaN.
        """
        fields = definitions.read_fields(exponent_bits, mantissa_bits, bias, specials)
        name, width = definitions.name_of(fields), 1 + fields.exponent_bits + fields.mantissa_bits
        return _DEFINED.get(name) or _define(name, width, "float", None, *fields)

    @classmethod
    def from_values(cls, values: Any) -> Format:
        """A code book of 1 to 256 finite values, which are rounded to float32. Code i is `values[i]`.

        It has the fewest bits that number them all, and any codes past the end stand for the last value.
        """
        book = definitions.read_book(values)
        name, width = definitions.name_of(book), max((len(book) - 1).bit_length(), 1)
        return _DEFINED.get(name) or _define(name, width, "book", None, 0, 0, "none", None, book)

    def __repr__(self) -> str:
        return f"Format.{self}" if self.is_named else f"Format({str(self)!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Format, (str(self),)

    @property
    def is_named(self) -> builtins.bool:
        """False for a caller's own format, whose name is its definition."""
        return self in _NAMES

    @property
    def kind(self) -> ElementKind | None:
        """This format's `ElementKind`, if it has one."""
        return next((kind for kind in ElementKind if kind.format is self), None)

    @property
    def is_integer(self) -> builtins.bool:
        """True for the integers, `bool` and `bin`."""
        return self.family not in ("float", "book", "complex")

    @property
    def is_packed(self) -> builtins.bool:
        """True where several elements share a byte."""
        return self.bits < 8

    @property
    def exponent_bias(self) -> int:
        """What a float format subtracts from its exponent field."""
        return self._bias

    @lazy
    def largest(self) -> int | float:
        """The largest finite value (of each part, for a complex format)."""
        if self.is_integer:
            return 1 if self.family == "bool" else (1 << self.bits - (self.family == "signed")) - 1
        return max(self._book) if self._book else self._fields.largest

    @lazy
    def lowest(self) -> int | float:
        """The lowest finite value."""
        if self.is_integer:
            return -self.largest - 1 if self.family == "signed" else 0
        return min(filter(math.isfinite, self.values)) if self.bits <= 8 else -self.largest

    @lazy
    def smallest_step(self) -> float:
        """The largest power of two that divides every finite value. Outside code books, the least positive value."""
        if self.is_integer:
            return 1.0
        if self._book:
            return min((value / definitions.odd_part(value) for value in map(abs, self._book) if value), default=1.0)
        # e8m0 has no subnormals, and no zero.
        return 2.0**-self._bias if self is Format.e8m0 else self._fields.smallest_step

    @lazy
    def precision(self) -> int:
        """The most significant bits that a value has."""
        if self._book:
            return max((definitions.odd_part(abs(value)).bit_length() for value in self._book if value), default=1)
        return max(int(self.largest).bit_length(), 1) if self.is_integer else self.mantissa_bits + 1

    @lazy
    def values(self) -> tuple[float, ...]:
        """The value of each code, for a format of up to 8 bits."""
        if self.bits > 8:
            raise InvalidProblem(f"{self} has {self.bits} bits; only formats of up to 8 have a table of values")
        codes = range(1 << self.bits)
        if self._book:
            return self._book + self._book[-1:] * (len(codes) - len(self._book))
        if self is Format.e8m0:
            return (*(2.0 ** (code - self._bias) for code in codes[:-1]), math.nan)
        if self.family == "float":
            return tuple(map(self._fields.value_of, codes))
        if self.family == "bool":
            return tuple(min(code, 1) for code in codes)
        return tuple(code - len(codes) * (code > self.largest) for code in codes)

    def holds(self, other: Format) -> builtins.bool:
        """Whether every value of `other` is exactly a value of this format."""
        if self.bits <= 8:
            return other.bits <= 8 and other._distinct_values <= self._distinct_values
        return (
            (self.family == "complex" or other.family != "complex")
            and (self.specials == "ieee" or other.specials == "none")
            and self.precision >= other.precision
            and self.smallest_step <= other.smallest_step
            and self.lowest <= other.lowest
            and self.largest >= other.largest
        )

    @property
    def _fields(self) -> Fields:
        return Fields(self.exponent_bits, self.mantissa_bits, self.specials, self._bias)

    @lazy
    def _distinct_values(self) -> frozenset[float | None]:
        return frozenset(None if math.isnan(value) else value for value in self.values)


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


def _define(name: str, *row: Any) -> Format:
    """A member that the enum does not list. Of two threads that race, both get the first one's."""
    format: Format = Format._new_member_(Format, name, *row)  # type: ignore[attr-defined]
    format._name_ = name
    return _DEFINED.setdefault(name, format)


def _look_up(value: object) -> Format:
    if isinstance(value, str) and value in _DEFINED:
        return _DEFINED[value]
    if isinstance(value, ElementKind):
        return value.format
    name = _spelling(value)
    if name in _NAMES:
        return _NAMES[name]
    if (definition := definitions.parse(name)) is not None:
        if isinstance(definition, Fields):
            return Format.from_fields(*definition[:2], bias=definition.bias, specials=definition.specials)
        return Format.from_values(definition)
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
    """A name with other digits is no misspelling: "int12" does not mean int32."""
    if fields := re.fullmatch(r"e(\d)m(\d)", name):
        return f"define it with Format.from_fields({fields[1]}, {fields[2]})"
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
    Format.e5m3fnu: "ue5m3",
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
        for codes, recipes in {
            "e2m1": "mxfp4 nvfp4",
            "e2m3": "mxfp6",
            "e3m2": "mxfp6_e3m2",
            "e4m3": "mxfp8",
            "e5m2": "mxfp8_e5m2",
            "int8": "mxint8",
        }.items()
        for recipe in recipes.split()
    },
    **{name: f"read such bytes with ag.view(data, '{name}'), or use 'bin'" for name in ("binary", "ubinary")},
}
_NAMES = {
    name: each for each in Format for name in (str(each), each.dtype_name, *_ALIASES.get(each, "").split()) if name
}
# By definition. It is never emptied, since formats are compared by identity.
_DEFINED = {
    definitions.name_of(each._book or each._fields): each
    for each in Format
    if each._book or 8 >= each.bits == 1 + each.exponent_bits + each.mantissa_bits > 1
}
