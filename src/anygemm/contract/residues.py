"""How wide numbers become planes of bytes, and how the planes' int8 products become the wide product's exact sums.

The method is Ozaki, Uchino and Imamura's scheme II (arXiv 2504.08009). `docs/reproducible.md` states it for users.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.preference import Preference
from anygemm.errors import Unsupported
from anygemm.formats.table import Format

# No two share a factor.
_MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181, 179, 173, 167, 163)
# Each has a square root of -1, which turns a complex product into two real ones.
_COMPLEX_MODULI = (241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101, 97)
# A row is scaled to whole numbers whose squares add up to under 2 to this power. Results' bits depend on these.
SQUARES_BITS = {Format.float32: 62, Format.float64: 116, Format.complex64: 60, Format.complex128: 114}
LONGEST_K = 2**28
FRACTION_BITS = 18
# The share of the moduli's product that a sum may reach. The rest is for the error of `Planes.fractions`.
_REACH = (12, 25)


class Plane(NamedTuple):
    """`(real + root * imaginary) >> 8 * byte`, as its residue nearest to zero."""

    modulus: int
    root: int = 0
    byte: int = 0


@dataclass(frozen=True, slots=True)
class Products:
    """`count` planes of `a` from `first[0]` on, each times its plane of `b`. Their bytes are read in `formats`."""

    first: tuple[int, int]
    count: int
    formats: tuple[Format, Format] = (Format.int8, Format.int8)


@dataclass(frozen=True, slots=True)
class Planes:
    """A wide sum is its planes' sums times `weights`, less the nearest multiple of `period`, which may be 0.

    A complex sum has two rows of weights. With a period, a plane's sum matters only modulo its modulus.
    """

    a: tuple[Plane, ...]
    b: tuple[Plane, ...]
    products: tuple[Products, ...]
    weights: tuple[tuple[int, ...], ...]
    period: int
    sum_bits: int

    @property
    def count(self) -> int:
        """Of int8 products."""
        return len(self.weights[0])

    @property
    def fractions(self) -> list[int]:
        """Each weight over the period, in fixed point."""
        period, weights = self.period, itertools.chain(*self.weights)
        return [period and ((each << FRACTION_BITS) + period // 2) // period for each in weights]

    @property
    def weight_words(self) -> list[int]:
        """The `words` of each weight."""
        return [word for each in itertools.chain(*self.weights) for word in self.words(each)]

    def words(self, number: int) -> list[int]:
        """A number modulo 2 to the `sum_bits`, as signed 32-bit digits from the lowest."""
        digits = []
        for _ in range(self.sum_bits // 32):
            digits.append(nearest_residue(number, 2**32))
            number = (number - digits[-1]) >> 32
        return digits


def nearest_residue(number: int, modulus: int) -> int:
    """From `-(modulus // 2)` up."""
    return (number + modulus // 2) % modulus - modulus // 2


def needs_residues(descriptor: GemmDescriptor, preference: Preference) -> bool:
    """Whether `reproducible` changes the route. Raises `Unsupported` where it cannot be met."""
    d = descriptor
    if not preference.reproducible:
        return False
    if preference.fast_accumulate:
        raise Unsupported("reproducible sums are exact, and fast_accumulate asks for short ones; pass only one of them")
    if d.scaled:
        raise Unsupported("reproducible does not cover operands with scales; use ag.dequantize(x, 'float32') first")
    if d.sum_format.is_integer:  # Every route gives the exact sum.
        return False
    formats = {d.a_format, d.b_format}
    if Format.tf32 in formats or not formats & SQUARES_BITS.keys():
        raise Unsupported(
            f"reproducible covers float32, float64, complex64, complex128 and integers, not {d.a_format} x "
            f"{d.b_format}; cast an operand to float32"
        )
    if d.grouped:
        raise Unsupported("reproducible does not cover grouped_matmul; call matmul for each group")
    if d.k > LONGEST_K:
        raise Unsupported(f"K is {d.k:,}, and a reproducible product's stops at {LONGEST_K:,}")
    return 0 not in (d.m, d.n, d.k, *d.batch)


def may_split_integers(descriptor: GemmDescriptor) -> bool:
    """Whether it is a product of wide integers that planes could compute."""
    d, formats = descriptor, (descriptor.a_format, descriptor.b_format)
    is_plain = all(each.family in ("signed", "unsigned") and each.bits >= 8 for each in formats)
    is_wide = max(each.bits for each in formats) > 8
    return (
        is_plain and is_wide and not (d.scaled or d.grouped) and 0 not in (d.m, d.n, d.k, *d.batch) and d.k <= LONGEST_K
    )


def planes_for(descriptor: GemmDescriptor) -> Planes:
    """The fewest planes that give its sums."""
    total = descriptor.sum_format
    if not total.is_integer:
        return _by_residues(1 << SQUARES_BITS[total], total.family == "complex", 64 if total.precision < 32 else 128)
    a, b = descriptor.a_format, descriptor.b_format
    largest = (1 << (descriptor.k - 1).bit_length()) * math.prod(max(int(-x.lowest), int(x.largest)) for x in (a, b))
    residues, whole_bytes = _by_residues(largest, False, 64), _by_bytes(a, b)
    # A sum of bytes leaves as 32 bits and a residue as 8, which is worth about a product.
    return whole_bytes if whole_bytes.count + 1 < residues.count else residues


def tolerance_of(descriptor: GemmDescriptor) -> float:
    """Twice the share of `|a| @ |b|` that rounding the operands may cost, inside the ordinary bound."""
    return max(descriptor.k - 3, 0) * 2.0**-descriptor.sum_format.precision


@functools.lru_cache(256)
def _by_residues(largest: int, is_complex: bool, sum_bits: int) -> Planes:
    offered = _COMPLEX_MODULI if is_complex else _MODULI
    count = next(i for i in range(len(offered) + 1) if math.prod(offered[:i]) * _REACH[0] >= largest * _REACH[1])
    period = math.prod(offered[:count])

    def weight(modulus: int, divisor: int) -> int:
        """1 / divisor by this modulus, and 0 by the others."""
        others = period // modulus
        return others * pow(others * divisor, -1, modulus)

    if is_complex:
        roots = {m: next(root for root in range(m) if root * root % m == m - 1) for m in offered[:count]}
        planes = tuple(Plane(m, each) for m, root in roots.items() for each in (root, m - root))
        weights = [[weight(m, 2) for m, _, _ in planes], [weight(m, 2 * root) for m, root, _ in planes]]
    else:
        planes = tuple(map(Plane, offered[:count]))
        weights = [[weight(each.modulus, 1) for each in planes]]
    return Planes(planes, planes, (Products((0, 0), len(planes)),), tuple(map(tuple, weights)), period, sum_bits)


def _by_bytes(a: Format, b: Format) -> Planes:
    def byte_formats(format: Format) -> list[Format]:
        return [Format.uint8] * (format.bits // 8 - 1) + [Format.int8 if format.lowest else Format.uint8]

    first, second = byte_formats(a), byte_formats(b)
    pairs = [(i, j) for i, j in itertools.product(range(len(first)), range(len(second))) if i + j < 8]
    return Planes(
        tuple(Plane(256, byte=i) for i in range(len(first))),
        tuple(Plane(256, byte=j) for j in range(len(second))),
        tuple(Products((i, j), 1, (first[i], second[j])) for i, j in pairs),
        (tuple(256 ** (i + j) for i, j in pairs),),
        0,
        64,
    )
