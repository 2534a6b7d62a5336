"""How a pair of formats reaches a kernel, and how the kernel's sums become the contract's."""

from __future__ import annotations

from typing import NamedTuple

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.products import is_wide_integer_product
from anygemm.cpu.scales import early_scalings
from anygemm.formats.table import Format
from anygemm.native import native

_FLIP = 128  # What flipping its top bit adds to a signed byte, or takes from an unsigned one.
_NARROW_INPUTS = {native.Number.byte: Format.int8, native.Number.bfloat16: Format.bfloat16}  # Of float sums.


class Arithmetic(NamedTuple):
    """A result is `scale * sum + constant + a_factor * sum(row of a) + b_factor * sum(column of b)`."""

    math_precision: tuple[Format, Format]
    accumulator: Format
    widens: bool = False  # int32 sums move to int64 before they can overflow.
    scale: int = 1
    constant: int = 0
    a_factor: int = 0
    b_factor: int = 0


def product_name(descriptor: GemmDescriptor) -> str:
    """The family of kernels that computes this product."""
    a, b = descriptor.a_format, descriptor.b_format
    if not (a.is_integer and b.is_integer) or any(early_scalings(descriptor)):
        return str(descriptor.sum_format)
    if is_wide_integer_product(a, b):  # Scaled sums must not wrap.
        return str(descriptor.sum_format) if descriptor.scaled else "int64"
    if a is b is Format.bin:
        return "xor" if descriptor.bit_op in ("xor", "sign") else "and"
    return "int8"


def arithmetic(descriptor: GemmDescriptor, kernel: native.Kernel, sign: int | None = None) -> Arithmetic:
    """The arithmetic of the descriptor's product on this kernel. A narrow one adds `sign` to each of b's codes."""
    a, b, k, signs = descriptor.a_format, descriptor.b_format, descriptor.k, descriptor.bit_op == "sign"
    product = product_name(descriptor)
    if product not in ("xor", "and", "int8"):
        inputs = _NARROW_INPUTS.get(kernel.number, descriptor.sum_format)
        return Arithmetic((inputs, inputs), descriptor.sum_format)

    widens = k * max(-a.lowest, a.largest) * max(-b.lowest, b.largest) > Format.int32.largest
    exact = Arithmetic((Format.int16, Format.int16), Format.int64 if widens else Format.int32, widens)
    if product != "int8":  # Equal signs add 1 and unequal ones take 1 away.
        return exact._replace(math_precision=(a, b), scale=-2 if signs else 1, constant=k if signs else 0)
    if kernel.number is not native.Number.byte:
        return exact
    if sign is not None:
        return exact._replace(math_precision=(Format.int8, Format.uint8), a_factor=-sign)

    # The kernel sums (a + a_shift) * (b + b_shift), so the three other terms are taken away again.
    if kernel.unsigned_a:
        a_shift = _FLIP if a.lowest < 0 or (signs and a is Format.bin) else 0
    else:
        a_shift = -_FLIP if a is Format.uint8 else 0
    b_shift = -_FLIP if b is Format.uint8 else 0
    return exact._replace(
        math_precision=(Format.uint8 if kernel.unsigned_a else Format.int8, Format.int8),
        constant=-k * a_shift * b_shift,
        a_factor=-b_shift,
        b_factor=-a_shift,
    )
