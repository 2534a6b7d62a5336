"""What a plan promises about its results."""

from dataclasses import dataclass, field

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class PrecisionGuarantee:
    """The arithmetic of a plan, and a bound on each element's error.

    Attributes:
        math_precision: The formats in which the two operands are multiplied.
        accumulator: The format of the running sums.
        deterministic: The same call, hardware and thread count give the same bits.
        bit_stable_on_same_hardware: The bits do not depend on the tiling either.
    """

    math_precision: tuple[Format, Format]
    accumulator: Format
    deterministic: bool
    bit_stable_on_same_hardware: bool
    _descriptor: GemmDescriptor = field(repr=False)
    # The error of the sum, operand rounding included, as a share of the sum of |a| * |b|. 0 for integer sums.
    _relative_sum_error: float = field(repr=False)
