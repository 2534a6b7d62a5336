"""Which sum two formats meet in, and the result's default format."""

from anygemm.formats.table import Format


def sum_format(a: Format, b: Format, *, signs: bool = False, scaled: bool = False) -> Format:
    """The arithmetic of the sum: `int64` or `uint64` for integers (exact, or modulo 2^64), else a float format.

    With `signs`, bits stand for -1 and 1. With `scaled`, an operand has scales, so its values are not integers.
    """
    pair = {a, b}
    if a.is_integer and b.is_integer and not scaled:
        unsigned = a.lowest == b.lowest == 0 and not signs
        return Format.uint64 if unsigned and is_wide_integer_product(a, b) else Format.int64
    double = bool(pair & {Format.float64, Format.complex128})
    if "complex" in (a.family, b.family):
        return Format.complex128 if double else Format.complex64
    return Format.float64 if double else Format.float32


def is_wide_integer_product(a: Format, b: Format) -> bool:
    """Whether the sum is taken modulo 2^64."""
    return a.is_integer and b.is_integer and max(a.bits, b.bits) > 8


def default_result(a: Format, b: Format, has_epilogue: bool, *, signs: bool = False, scaled: bool = False) -> Format:
    """The result's format when the caller names none."""
    total, pair = sum_format(a, b, signs=signs, scaled=scaled), {a, b}
    if total.is_integer:
        if has_epilogue:
            return Format.float32
        return total if is_wide_integer_product(a, b) else Format.int32
    halves = pair & {Format.float16, Format.bfloat16}
    if total is Format.float32 and len(halves) == 1 and not pair & {Format.float32, Format.tf32}:
        return halves.pop()
    return total
