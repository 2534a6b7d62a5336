"""Which kernel multiplies a product, and how it gets at the weights."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.scaling import WHOLE_AXIS, Scaling, is_affine
from anygemm.cpu.arithmetic import product_name
from anygemm.cpu.kernels import Found, find_kernel, look_for_kernel
from anygemm.cpu.scales import early_scalings, needs_float64
from anygemm.formats.codec import value_table
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format
from anygemm.native import native

# Up to so many rows, reading b once where it lies beats packing it.
_STREAMED_ROWS = {"xor": 16, "and": 16, "int8": 16, "float32": 32}
_PLAINLY_STREAMED_ROWS = 4  # For the products that have only portable streaming kernels.
_DEPTH_PER_STREAMED_ROW = 4  # Shorter sums are mostly the reduction at their end.
# Packing narrow weights as float32 multiplies their size, so long lines of them are streamed for more rows.
_NARROW_STREAMED_ROWS, _DEPTH_PER_NARROW_ROW = 64, 16
DOT_ROWS = 4  # More rows repay a panel kernel's unpacking.
_FLOAT_DOT_ROWS = 16  # Unpacking to floats takes longer.
_PANEL_ROWS, _LEAST_PANEL_BYTES = 256, 512  # With more rows and shorter lines, storing the result is most of the work.
_LEAST_PANEL_COLUMNS = 16
# Beyond so many rows, these sets' other kernels are faster on two full bytes.
_SPLIT_ROWS = {"avx2": 0, "neon": 32, "i8mm": 32}
_LONGEST_GROUP = 1 << 16  # A kernel finds a lane's group in float32.

_SAME_BITS = {Format.tf32: Format.float32, Format.uint64: Format.int64}


class Feed(NamedTuple):
    """A kernel, and how it gets at b."""

    found: Found
    access: native.Access = native.Access.packed
    across: bool = False
    weights: native.Number = native.Number.byte
    group: int = 0  # The elements that share their terms, for `Access.scaled`.
    sign: int = 0  # The sign bit of b's codes, for a narrow kernel.

    @property
    def has_panels(self) -> bool:
        """Whether the kernel unpacks b for itself."""
        return self.found.kernel.row_step > 1


def most_streamed_rows(descriptor: GemmDescriptor) -> int:
    """The most rows for which a few-row kernel is the fastest."""
    product = product_name(descriptor)
    depth = descriptor.k // 8 if product in ("xor", "and") else descriptor.k
    rows = min(_STREAMED_ROWS.get(product, _PLAINLY_STREAMED_ROWS), depth // _DEPTH_PER_STREAMED_ROW)
    narrow = descriptor.b_format.bits <= 8 and descriptor.b_layout.order == "column" and descriptor.m <= descriptor.n
    if product == "float32" and narrow:
        return max(rows, min(_NARROW_STREAMED_ROWS, depth // _DEPTH_PER_NARROW_ROW))
    return rows


def packing(problem: GemmDescriptor, instruction_set: str) -> Feed:
    """The tile kernel, which adds in the order of K."""
    return Feed(find_kernel(instruction_set, f"tile {product_name(problem)}"))


def streaming(problem: GemmDescriptor, instruction_set: str) -> Feed:
    """The kernel that decodes b's own format if there is one, else one for the numbers that b is gathered into."""
    if feed := in_bytes(problem, instruction_set):
        return feed
    product, format, layout = product_name(problem), problem.b_format, problem.b_layout
    bits = product in ("xor", "and")
    across = not bits and problem.n >= 16 and (layout.order == "row" or layout.packed_axis == -1)
    if bits:
        gathered, weights = "bin", native.Number.bits
    elif product == "int8":
        gathered, weights = "uint8" if format is Format.uint8 else "int8", native.Number.byte
    else:
        gathered, weights = product, native.Number["uint64" if product == "int64" else product]

    kind, readable = "axpy" if across else "dot", _is_readable(problem, across) and (not bits or problem.k % 8 == 0)
    own = f"{kind} {product} {_SAME_BITS.get(format, format)}"
    if readable and not early_scalings(problem)[1] and (found := look_for_kernel(instruction_set, own)):
        return Feed(found, native.Access.in_place, across, weights)
    if product == "float32" and (feed := _decoded_to_floats(problem, instruction_set)):
        return feed
    return Feed(find_kernel(instruction_set, f"{kind} {product} {gathered}"), native.Access.gathered, across, weights)


def in_bytes(problem: GemmDescriptor, instruction_set: str) -> Feed | None:
    """The kernel, if any, that multiplies signed bytes by the codes of integer weights where they lie."""
    a, b, (a_scaling, b_scaling) = problem.a_format, problem.b_format, early_scalings(problem)
    if not (a.is_integer and Format.int8.holds(a) and _is_whole(problem) and _is_readable(problem)):
        return None
    kind = "panel" if problem.m > DOT_ROWS and problem.n >= _LEAST_PANEL_COLUMNS else "dot"
    if product_name(problem) == "int8":
        found = look_for_kernel(instruction_set, f"{kind} int8 whole{b.bits}")
        is_split = found and b.bits == 8 and problem.m > _SPLIT_ROWS.get(found.instruction_set, math.inf)
        if not found or is_split or not _suits_panels(problem, 1):
            return None
        return Feed(found._replace(name=f"{kind} int8 {b}"), native.Access.in_place, sign=_sign_of(b))
    group = _common_group(problem, a_scaling, b_scaling)
    if product_name(problem) != "float32" or not group or (a_scaling and is_affine(a_scaling)):
        return None
    for each in dict.fromkeys((kind, "dot")):
        if found := look_for_kernel(instruction_set, f"{each} groups whole{b.bits}", group=group):
            group = math.gcd(group, found.kernel.most_group)
            return Feed(found._replace(name=f"{each} groups {b}"), native.Access.scaled, group=group, sign=_sign_of(b))
    return None


def in_bfloat16(problem: GemmDescriptor, instruction_set: str) -> Feed | None:
    """The kernel, if any, that multiplies bfloat16, where that holds both operands and they have enough lines."""
    formats = (problem.a_format, problem.b_format)
    if product_name(problem) != "float32" or any(early_scalings(problem)) or min(problem.m, problem.n) <= DOT_ROWS:
        return None
    if not all(map(Format.bfloat16.holds, formats)):
        return None
    panels = _is_readable(problem) and _suits_panels(problem, 2) and problem.n >= _LEAST_PANEL_COLUMNS
    if panels and (found := look_for_kernel(instruction_set, f"panel bfloat16 {problem.b_format}")):
        return Feed(found, native.Access.in_place)
    found = look_for_kernel(instruction_set, "tile bfloat16")
    return Feed(found) if found and min(problem.m, problem.n) > most_streamed_rows(problem) else None


def _suits_panels(problem: GemmDescriptor, number_bytes: int) -> bool:
    return problem.m <= _PANEL_ROWS or problem.k * number_bytes >= _LEAST_PANEL_BYTES


def in_float_panels(problem: GemmDescriptor, instruction_set: str) -> Feed | None:
    """The kernel, if any, that decodes narrow weights a panel at a time, where there are rows enough to repay that."""
    is_slow = problem.b_format.bits > 5 and not _is_whole(problem)
    if product_name(problem) != "float32" or problem.m <= (_NARROW_STREAMED_ROWS if is_slow else _FLOAT_DOT_ROWS):
        return None
    return _decoded_to_floats(problem, instruction_set, "panel") if problem.n >= _LEAST_PANEL_COLUMNS else None


def _decoded_to_floats(problem: GemmDescriptor, instruction_set: str, kind: str = "dot") -> Feed | None:
    format, scaling = problem.b_format, early_scalings(problem)[1]
    if format.bits > 8 or not _is_readable(problem) or not (group := _common_group(problem, None, scaling)):
        return None
    families = ["whole"] if _is_whole(problem) else _table_kinds(format)
    names = [f"{kind} scaled {each}" for each in (format, *(f"{family}{format.bits}" for family in families))]
    if not (found := look_for_kernel(instruction_set, *names, group=group)):
        return None
    terms = "float32" if not scaling else "affine" if is_affine(scaling) else "scaled"
    name = f"{kind} {terms} {format if format.is_named else f'{format.bits}-bit table'}"
    return Feed(found._replace(name=name), native.Access.scaled, group=group, sign=_sign_of(format))


@functools.cache
def _table_kinds(format: Format) -> list[str]:
    """The kinds of table that can hold a format's values, smallest first."""
    values = value_table(format).astype(np.float32)
    low, high = values.reshape(2, -1)
    is_short = not (values.view(np.uint32) & 0xFFFF).any()
    return [*["short"] * is_short, *["mirrored"] * np.array_equal(low, -high, equal_nan=True), "table"]


def _common_group(problem: GemmDescriptor, a: Scaling | None, b: Scaling | None) -> int:
    """The longest run of K in which neither's terms change, or 0 if a narrow kernel cannot take those terms."""
    scaled = [(format, each) for format, each in ((problem.a_format, a), (problem.b_format, b)) if each]
    if any(each.group_axis or needs_float64(format, each) for format, each in scaled):
        return 0
    group = math.gcd(*(each.block[1] for _, each in scaled if each.block[1] != WHOLE_AXIS))
    if group > _LONGEST_GROUP:
        return math.gcd(group, _LONGEST_GROUP)
    return group or round_up(problem.k, _LONGEST_GROUP)


def _is_readable(problem: GemmDescriptor, across: bool = False) -> bool:
    """Whether b's lines are dense, lowest bits first."""
    layout = problem.b_layout
    return (
        layout.order == ("row" if across else "column")
        and (layout.packed_axis is not None) == problem.b_format.is_packed
        and layout.bitorder == "little"
        and problem.k > 0
    )


def _is_whole(problem: GemmDescriptor) -> bool:
    """Whether b's codes are plain integers of up to 8 bits."""
    format = problem.b_format
    is_bit = format is Format.bin and problem.bit_op != "sign"
    return is_bit or (format.family in ("signed", "unsigned") and format.bits <= 8)


def _sign_of(format: Format) -> int:
    return -int(format.lowest) if format.family == "signed" else 0
