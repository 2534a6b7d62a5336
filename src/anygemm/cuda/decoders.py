"""Which decoder of `kernels/weights/decoders.cuh` turns a weight's codes into an instruction's operand."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import numpy as np

from anygemm.contract.scaling import WHOLE_AXIS, Scaling, is_affine
from anygemm.cuda.constants import Constants, float_literal, format_type, is_looked_up, scaling_type
from anygemm.cuda.routes import Meaning, Widening
from anygemm.formats.encoding import encode
from anygemm.formats.scaling import has_modest_range
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format

Kind = Literal["INTEGERS", "NIBBLES", "SIGNS", "FLOATS", "MXFP4", "NVFP4", "TABLE", "BYTES"]

# About how many instructions go into the values of two codes.
_PAIR_INSTRUCTIONS: dict[Kind, float] = {
    "INTEGERS": 3,
    "NIBBLES": 3,
    "SIGNS": 3,
    "FLOATS": 8,
    "MXFP4": 5,
    "NVFP4": 4,
    "TABLE": 4,
    "BYTES": 2.5,
}
_FOLDING: dict[Format | None, Kind] = {Format.e8m0: "MXFP4", Format.e4m3: "NVFP4"}  # For e2m1, by its scales.
_COPIED_AT_ONCE = (Format.e2m1, Format.e2m3)  # See `Floats::placed`.
_BANK_ROW_BYTES = 128


class Decoder(NamedTuple):
    """`scaling` is the operand's block scales, which the main loop applies."""

    kind: Kind
    widening: Widening
    scaling: Scaling | None

    @property
    def block(self) -> int:
        """The elements of K that share a scale, or -1 for all."""
        return self.scaling.block[1] if self.scaling else WHOLE_AXIS

    @property
    def rounds_zero(self) -> bool:
        """Whether a code minus its zero point may be inexact in bfloat16."""
        source, zero = self.widening.source, self.scaling and self.scaling.zero_format
        if not zero:
            return False
        return not zero.is_integer or max(source.largest - zero.lowest, zero.largest - _lowest(self.widening)) > 256

    @property
    def shifts(self) -> bool:
        """Whether something is added to each scaled code."""
        return self.rounds_zero or bool(self.scaling and self.scaling.offset_format)

    @property
    def may_scale_sums(self) -> bool:
        """Whether a block's scale can multiply its sums. That is cheaper where they are few, and rounds no weight."""
        return bool(self.scaling and self.scaling.scale_format) and not self.shifts

    @property
    def roundings(self) -> int:
        """How often `Widening.rounding` may be incurred: for a code book's value, for a shift, and for the result."""
        source, _, math_format, scaling = self.widening
        return 1 + (not math_format.holds(source)) + 2 * self.shifts if scaling else 1

    @property
    def table_bytes(self) -> int:
        """The shared memory that it takes."""
        bits = self.widening.source.bits
        return round_up(_BANK_ROW_BYTES << (2 * bits if bits <= 4 else bits), 1024) if self.kind == "TABLE" else 0

    def pair_instructions(self, in_any_order: bool) -> float:
        """Without scaling. Where the order of K is fixed, an odd width takes some more to find its codes."""
        bits, count = self.widening.source.bits, _PAIR_INSTRUCTIONS[self.kind]
        if self.kind == "FLOATS" and self.widening.math is Format.bfloat16 and self.widening.source in _COPIED_AT_ONCE:
            count -= 3
        if self.kind == "TABLE":
            return count + 3 * (bits > 4) + 3 * (in_any_order and 4 < bits < 8)
        return count if in_any_order or bits in (4, 8) else count + (1 if bits < 4 else 2.5)

    @property
    def scale_instructions(self) -> int:
        """For each pair, where the scale multiplies the weights."""
        scale = self.scaling and self.scaling.scale_format
        return 1 + (scale.precision > self.widening.math.precision) if scale else int(self.shifts)

    def constants(self, may_fold: bool) -> Constants:
        """Those of `weights/decoders.cuh`. With `may_fold`, the loop lets the decoder apply the scale its own way."""
        source, meaning, math_format, _ = self.widening
        return {
            **weight_constants(self.widening, self.scaling),
            "MathFormat": format_type(math_format),
            "DECODING": f"Decoding::{'FLOATS' if self.kind in _FOLDING.values() and not may_fold else self.kind}",
            "ROUNDS_ZERO": self.rounds_zero,
            "LOWEST_CODE": float_literal(source.lowest if self.rounds_zero else 0),
            "LARGEST_CODE": float_literal(source.largest if self.rounds_zero else 0),
            **((self.kind == "BYTES" and _byte_table(source, meaning, math_format)) or _NO_BYTES),
        }


def weight_constants(widening: Widening, scaling: Scaling | None) -> Constants:
    """The codes and the block scales that a kernel of `kernels/weights/` reads."""
    return {"WeightFormat": format_type(widening.source, widening.meaning), "WeightScaling": scaling_type(scaling)}


def has_regular_blocks(scaling: Scaling | None) -> bool:
    """Whether a main loop meets new scales only at places that it knows when it is compiled."""
    length = scaling.block[1] if scaling else WHOLE_AXIS
    return not (scaling and scaling.group_axis == -1) and (length in (WHOLE_AXIS, 16, 32, 64) or length % 128 == 0)


@functools.lru_cache(256)
def decoder_for(widening: Widening, scaling: Scaling | None) -> Decoder | None:
    """The decoder for these codes and block scales, if there is one."""
    source, meaning, math_format, _ = widening
    if source.bits > 8 or not has_regular_blocks(scaling):
        return None
    if math_format.bits == 8:
        return Decoder("BYTES", widening, scaling) if _byte_table(source, meaning, math_format) else None
    if math_format.bits != 16:
        return None
    if scaling and (scaling.global_scale_format or not has_modest_range(source)):
        return None
    if scaling and scaling.zero_format and not source.is_integer:  # Only whole numbers cancel one exactly.
        return None
    return Decoder(_kind(widening, scaling), widening, scaling)


def _kind(widening: Widening, scaling: Scaling | None) -> Kind:
    source = widening.source
    if widening.meaning is Meaning.SIGN:
        return "SIGNS"
    if is_looked_up(source) or source in (Format.bool, Format.e8m0):
        return "TABLE"
    if source.is_integer:
        return "NIBBLES" if source.bits == 4 else "INTEGERS"
    if source is not Format.e2m1 or widening.math is not Format.bfloat16:
        return "FLOATS"
    return _FOLDING.get(scaling.scale_format, "FLOATS") if scaling and not is_affine(scaling) else "FLOATS"


def _lowest(widening: Widening) -> float:
    return -1 if widening.meaning is Meaning.SIGN else widening.source.lowest


_NO_BYTES: Constants = {"LOWER_BYTES": 0, "UPPER_BYTES": 0, "UPPER_FACTOR": 0, "BYTE_UNIT": 1}


def _byte_table(source: Format, meaning: Meaning, math_format: Format) -> Constants | None:
    """The table of `Bytes`. Integers are doubled, so that the bytes of negative ones can be halved."""
    if source.bits != 4:
        return None
    unit = 2 if math_format.is_integer else 1
    values = np.array(source.values) * unit / (source.smallest_step if meaning is Meaning.STEPS else 1)
    lower, upper = encode(values, math_format).view(np.uint8).reshape(2, 8)
    factor = 1 if upper.max() < 128 else 2
    if np.abs(values).max() > math_format.largest or lower.max() >= 128 or (upper % factor).any():
        return None
    first, second = (f"{int.from_bytes(each.tobytes(), 'little')}ull" for each in (lower, upper // factor))
    return {"LOWER_BYTES": first, "UPPER_BYTES": second, "UPPER_FACTOR": factor, "BYTE_UNIT": unit}
