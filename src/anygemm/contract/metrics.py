"""The one table of search metrics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anygemm.contract.descriptor import BitOp
from anygemm.formats.table import Format

MetricName = Literal["hamming", "tanimoto", "dice", "dot", "l2", "cosine"]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Metric:
    """What a search scores. Each has a struct of its name in `search/metrics.cuh`, and a case in `kernels/ranks.h`.

    Attributes:
        on_bits: It compares bits with no scales, and not values.
        bit_op: The product whose sums a CPU takes, for two such operands.
        smallest_first: It is a distance.
        needs_norms: A score takes both rows' sums of squares, which for bits are their counts, besides their product.
        is_ratio: Its scores are floats, even where the sums are integers.
        most_fused_bits: The longest row that a GPU ranks exactly as it scans.
    """

    name: MetricName
    on_bits: bool = False
    bit_op: BitOp = "and"
    smallest_first: bool = False
    needs_norms: bool = False
    is_ratio: bool = False
    most_fused_bits: int | None = None

    def __str__(self) -> str:
        return self.name

    def worst_score(self, format: Format) -> float:
        """The score of a missing result."""
        if format.is_integer:
            return format.largest if self.smallest_first else format.lowest
        return float("inf" if self.smallest_first else "-inf")


HAMMING = Metric(name="hamming", on_bits=True, bit_op="xor", smallest_first=True, most_fused_bits=2**30 - 1)
TANIMOTO = Metric(name="tanimoto", on_bits=True, needs_norms=True, is_ratio=True, most_fused_bits=2**24 - 1)
DICE = Metric(name="dice", on_bits=True, needs_norms=True, is_ratio=True, most_fused_bits=2**23 - 1)
DOT = Metric(name="dot")
L2 = Metric(name="l2", smallest_first=True, needs_norms=True)
COSINE = Metric(name="cosine", needs_norms=True, is_ratio=True)

METRICS: dict[str, Metric] = {each.name: each for each in (HAMMING, TANIMOTO, DICE, DOT, L2, COSINE)}
