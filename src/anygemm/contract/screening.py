"""The int8 copy that screens rows of floats, and the bound that makes the screen exact.

A vector is first moved by the rows' centre: "l2" subtracts it, and the others take out the part along it, after
"cosine" has scaled the vector to unit length. What is left is `x = scale * codes + e`, and for a query
`q = scale * codes + f`. With `x'` and `q'` for the scaled codes,

    |q.x - q'.x'| <= |q| |e| + |f| |x'| <= hypot(|q|, |f| / RHO) * hypot(|e|, RHO |x'|)

by Cauchy-Schwarz, twice. Each factor is that vector's slack, and has a third part that covers all of float32's
rounding. So with three floats beside its codes, its scale, bias and slack, no computed score is better than

    q.scale * x.scale * (codes . codes) + q.slack * x.slack + (q.bias + x.bias under "l2", else q.bias * x.bias)

where distances are negated. A row that holds NaN has a NaN bias. One too large to bound has an infinite slack.

Each back end has `find_centre` and `encode`, which take an `Encoding`. A copy has the float32 "centre",
as long as a row of the int8 "codes", and the float32 "terms" `[n, TERMS]`.
"""

from __future__ import annotations

from typing import NamedTuple

from anygemm.contract.metrics import Metric
from anygemm.contract.operand import Operand
from anygemm.formats.storage import round_up

TERMS = 3
RHO = 2.0**-7  # About the relative error of int8, at which the bound is tightest.
LENGTHS = range(16, 2**16 + 1)  # Shorter rows cost no more to score than to screen.
CENTRE_GROUPS, CENTRE_GROUP_ROWS = 15, 32  # The centre is the median of so many means, which a few wild rows leave.


class Encoding(NamedTuple):
    """The vectors `[n, K]` in the slot "vectors". `alignment` divides their pointer."""

    vectors: Operand
    metric: Metric
    alignment: int = 1


def code_bytes(length: int) -> int:
    """The bytes of one row of codes, whose padding is zero."""
    return round_up(length, 16)


def slot_bytes(rows: int, length: int) -> dict[str, int]:
    """The size of each array of a copy."""
    return {"centre": 4 * code_bytes(length), "codes": rows * code_bytes(length), "terms": rows * 4 * TERMS}


def rounding_share(length: int, lanes: int) -> float:
    """What rounding can add to a score, as a share of `|q| |x|`, if coding sums a row in so many parts.

    The score itself may be one chain of sums. Taking out the centre involves seven of the shorter ones.
    """
    return (length + 7 * (length / lanes + 8) + 64) * 2.0**-24 * 1.02
