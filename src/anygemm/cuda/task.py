"""A product as the pipelines see it: two operands of [rows, K], and a route to an instruction."""

import dataclasses
import math
from dataclasses import dataclass

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import FULL_ALIGNMENT, Layout, Order
from anygemm.contract.preference import Preference
from anygemm.cuda import strict
from anygemm.cuda.decoders import Decoder, decoder_for
from anygemm.cuda.parameters import ceil_div
from anygemm.cuda.routes import Route, Widening
from anygemm.cuda.scaling import ScaleSplit, scale_splits
from anygemm.cuda.target import Target
from anygemm.forks import lazy
from anygemm.formats.storage import round_up
from anygemm.formats.table import Format

_MOST_CHAINS_BYTES = 1 << 27  # For the sums of single chains, where they only even out the last wave.


@dataclass(frozen=True)
class Side:
    """`a`, or the transpose of `b`."""

    name: str
    widening: Widening
    layout: Layout
    rows: int
    k: int
    batch: tuple[int, ...]  # Without its repeats.
    scales: ScaleSplit
    is_gate: bool = False  # A gate is a second b.

    @property
    def slot(self) -> str:
        """Where a run finds it."""
        return "gate" if self.is_gate else self.name

    @property
    def k_major_order(self) -> Order:
        """The order of a layout that is contiguous along K."""
        return "row" if self.name == "a" else "column"

    @lazy
    def is_k_major(self) -> bool:
        """Whether each row is a bit stream that starts on 16 bytes and has no padding bits."""
        order, axis = self.k_major_order, -1 if self.name == "a" else -2
        source = self.widening.source
        whole = not source.is_packed or (self.layout.packed_axis == axis and self.k * source.bits % 8 == 0)
        return self.layout.order == order and self.layout.alignment >= FULL_ALIGNMENT and whole

    @lazy
    def is_row_major(self) -> bool:
        """Whether it is the transpose of a K-major operand."""
        order = "column" if self.name == "a" else "row"
        return self.layout.order == order and self.layout.alignment >= FULL_ALIGNMENT

    @property
    def is_decoded_across(self) -> bool:
        """Whether it must be decoded, and is contiguous across K, as a layer's weight is in the backward pass."""
        return not self.widening.keeps_bits and self.layout.order not in (self.k_major_order, "strided")

    @lazy
    def decoder(self) -> Decoder | None:
        """What decodes it as weights, scales included, if anything can."""
        return (
            decoder_for(self.widening, self.scales.block) if self.is_k_major and self.layout.bitorder != "big" else None
        )

    @lazy
    def blocks_per_element(self) -> float:
        """How often its scale changes along K."""
        return max(1 / self.scales.block.block[1], 0) if self.scales.block else 0

    @lazy
    def row_bytes(self) -> int:
        """Of one row as it is given, without padding."""
        return ceil_div(self.k * self.widening.source.bits, 8)

    @lazy
    def sizes(self) -> tuple[int, int]:
        """Its bytes as it is given, and as the instruction reads it."""
        rows = math.prod(self.batch) * self.rows
        return rows * self.row_bytes, rows * ceil_div(self.k * self.widening.math.bits, 8)

    @property
    def copy_stride(self) -> int:
        """The bytes from row to row of a converted copy. Long rows start on a cache line."""
        row_bytes = ceil_div(self.k * self.widening.math.bits, 8)
        return round_up(row_bytes, 128 if row_bytes > 1024 else FULL_ALIGNMENT)


@dataclass(frozen=True)
class Task:
    """What every candidate kernel of one pipeline has in common."""

    descriptor: GemmDescriptor
    target: Target
    preference: Preference
    route: Route
    is_one_chain: bool = False  # Each sum must take all of its products one after another, in the order of K.

    @lazy
    def operands(self) -> tuple[Side, Side]:
        """`a` and the transpose of `b`."""
        d = self.descriptor
        a_batch = (1,) if d.grouped else d.a_layout.distinct(d.batch)
        a_scales, b_scales = scale_splits(d)
        return (
            Side("a", self.route.a, d.a_layout, d.m, d.k, a_batch, a_scales),
            Side("b", self.route.b, d.b_layout, d.n, d.k, d.b_layout.distinct(d.batch), b_scales),
        )

    @lazy
    def sides(self) -> tuple[Side, ...]:
        """The operands, and any gate."""
        a, b = self.operands
        return (a, b, dataclasses.replace(b, is_gate=True)) if self.descriptor.epilogue.gate else (a, b)

    @lazy
    def b_count(self) -> int:
        """2 with a gate, which takes half of each tile's columns."""
        return 1 + self.descriptor.epilogue.gate

    @lazy
    def columns(self) -> int:
        """Those of b and any gate together."""
        return self.descriptor.n * self.b_count

    @lazy
    def k_bytes(self) -> int:
        """The bytes of one row, as the instruction reads it."""
        return ceil_div(self.descriptor.k * self.route.a.math.bits, 8)

    @lazy
    def result_batch(self) -> tuple[int, ...]:
        """The batch shape of the result; groups share one matrix."""
        return (1,) if self.descriptor.grouped else self.descriptor.batch

    @lazy
    def result_elements(self) -> int:
        """Of all matrices."""
        return math.prod(self.result_batch) * self.descriptor.m * self.descriptor.n

    @lazy
    def scales_at_promotion(self) -> bool:
        """Whether block scales multiply each step's sums, and not the operands."""
        return any(each.scales.block and not each.widening.scaling for each in self.operands)

    @lazy
    def promotes(self) -> bool:
        """Whether fp8 sums move to float32 registers as they go."""
        wanted = self.scales_at_promotion or not self.preference.fast_accumulate
        return self.route.instruction.has_short_accumulator and wanted

    @property
    def live_share(self) -> float:
        """The most of b that is read. With fewer rows than groups, some groups have none."""
        d = self.descriptor
        return min(d.m / max(d.batch[0], 1), 1) if d.grouped else 1

    @property
    def can_share(self) -> bool:
        """Whether two blocks may fetch an operand together. A group's tiles start on any row."""
        return self.target.multiprocessors > 1 and not self.descriptor.grouped

    def starts_anywhere(self, operand: Side) -> bool:
        """Whether its tiles may start on any row, so that no load of several rows at once is aligned."""
        return self.descriptor.grouped and operand.name == "a"

    @property
    def is_strict(self) -> bool:
        """Whether this is float32 on CUDA cores, whose order of summation is fixed."""
        return self.route.a.math is Format.float32

    @property
    def has_fixed_order(self) -> bool:
        """Whether the order of the sum must not depend on M."""
        return self.is_strict or (self.preference.batch_invariant and not self.route.accumulator.is_integer)

    def is_native(self, operand: Side) -> bool:
        """Whether the instruction can read an operand as it lies, along K."""
        if operand.layout.bitorder == "big" and not all(
            each.layout.bitorder == "big" and each.is_k_major for each in self.operands
        ):
            return False  # The order of bits does not matter, as long as both operands have the same.
        return operand.is_k_major and operand.widening.keeps_bits

    def split_choices(self, step_elements: int, most_useful: int) -> list[tuple[int, int]]:
        """Ways to cut K, as (ranges, steps in each). The first has the fewest ranges that give the right sum."""
        k = self.descriptor.k
        steps = max(ceil_div(k, step_elements), 1)
        longest = steps
        if self.is_one_chain:
            return [(1, steps)]
        has_strict_ranges = self.is_strict and strict.range_count(k) > 1
        if self.b_count > 1:  # The pass that adds the ranges has one sum for each element.
            return [] if has_strict_ranges or k > self.route.longest_sum else [(1, steps)]
        if self.is_strict:
            by_ranges = strict.range_count(k), min(strict.range_length(k) // step_elements, steps)
            by_chains = ceil_div(k, strict.CHAIN), strict.CHAIN // step_elements
            is_useful = most_useful > by_ranges[0] or 4 * self.result_elements * by_chains[0] <= _MOST_CHAINS_BYTES
            return [by_ranges, by_chains] if is_useful and k > strict.CHAIN else [by_ranges]
        if k > self.route.longest_sum:
            longest = int(self.route.longest_sum) // step_elements
        counts = [ceil_div(steps, longest)]
        if not self.has_fixed_order:
            wanted = {2, 3, 4, most_useful // 4, most_useful // 2, most_useful}
            counts += sorted(count for count in wanted if counts[0] < count <= min(most_useful, steps // 2))
        lengths = dict.fromkeys(ceil_div(steps, count) for count in counts)
        return [(ceil_div(steps, length), length) for length in lengths]
