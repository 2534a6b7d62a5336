"""Search without its data, and what a back end hands over for it.

Each back end has a `search` package with these functions. On a GPU each takes a `Target` second.

- `select(descriptor, preference) -> Program`, whose operands are "a", the queries `[m, K]`, and "b", the rows `[K, n]`
- `count_rows(rows: Storage) -> Binding`, from the small integers "bits" `[n, K]` to their sums of squares, the dense
  int32 "counts". On a GPU, an alignment is third
- `merge(descriptor: MergeDescriptor) -> Binding`, from "first" and "second" to "merged",
  each with ".scores" and ".indices"
- `gather(descriptor: GatherDescriptor)` and `mark(descriptor: MarkDescriptor)`, which serve ids and filters
- `find_centre` and `encode`: see `screening.py`

Top-k writes the dense slots "scores" and "indices" as `[m, k]`. Where fewer than `k` rows are allowed, the rest have
index -1 and the worst score. A range search writes the first `min(matches, capacity)` entries of "scores", "indices"
and the int32 "query_indices", in any order, and sets the int64 "matches" to their true number. A run's first scalar is
added to each index. Its second is the threshold, which is compared in float64 and which a match may equal.

The order is the same everywhere: best score first, then NaN, then what is missing. -0.0 equals 0.0, and ties go to the
lower index. `m` may be 0, and so may `n` in a range search.
"""

from dataclasses import dataclass

from anygemm.contract import screening
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.metrics import Metric
from anygemm.contract.sku import KernelSku
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.table import Format

MISSING = -1


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchDescriptor:
    """The best `k` rows for each query or, where `k` is None, the rows within a threshold.

    A score comes from the sums of a product, or else is paired: taken from the values of its two rows, in an order
    that depends on nothing else. Only paired scores can be screened in int8, and screening changes none of their bits.

    Attributes:
        product: Queries `[m, K]` times the transposed database `[K, n]`, with no batch and no epilogue.
            Its `bit_op`, `out_format` and `out_layout` are not read.
        metric: What is scored.
        k: 1 or more.
        capacity: How many matches the buffers of a range search hold.
        keeps_all: With no `k`, every score is written to the dense "scores" `[m, n]`, and there are no indices.
        has_row_counts: Each run brings the rows' sums of squares, as "row_counts". A program may ignore them.
        has_codes: Each run brings the rows' int8 copy.
        is_masked: Each run brings "allowed", a byte for each row, and finds no row whose byte is zero.
        pairs_dot: Even float32 dot products are paired.
        ranks_bounds: The scores are the bounds that the int8 copy gives, and "b" is not read. For a GPU.
        index_format: int64 or int32.
    """

    product: GemmDescriptor
    metric: Metric
    k: int | None
    capacity: int = 0
    keeps_all: bool = False
    has_row_counts: bool = False
    has_codes: bool = False
    is_masked: bool = False
    pairs_dot: bool = False
    ranks_bounds: bool = False
    index_format: Format = Format.int64

    def __post_init__(self) -> None:
        product = self.product
        if self.metric.on_bits and not self.is_binary:
            pair = f"{product.a_format} and {product.b_format}"
            raise InvalidProblem(f"{self.metric} needs unscaled bits, but got {pair}; use ag.cast(x, 'bin')")
        if product.batch or product.epilogue:
            raise InvalidProblem("a search takes two matrices, with no batch and no epilogue")
        if self.k is not None and self.k < 1:
            raise InvalidProblem(f"k is {self.k}; use 1 or more")

    @property
    def is_binary(self) -> bool:
        """Whether both operands are bits with no scales."""
        return self.product.a_format is self.product.b_format is Format.bin and not self.product.scaled

    @property
    def is_paired(self) -> bool:
        """Whether scores come from values. Norms would cancel against a product, unless all three are exact."""
        product = self.product
        if not self.metric.needs_norms:
            return self.pairs_dot and product.sum_format is Format.float32
        formats = product.a_format, product.b_format
        return not self.metric.on_bits and (product.scaled or not has_exact_norms(product.k, *formats))

    @property
    def can_screen(self) -> bool:
        """Whether an int8 copy can tell which rows are worth scoring."""
        fits = self.score_format is Format.float32 and self.product.k in screening.LENGTHS
        return self.is_paired and fits and not self.keeps_all

    @property
    def score_format(self) -> Format:
        """int32 for an integer sum that cannot overflow it, and otherwise the sum's format or a float that wide."""
        product = self.product
        if self.is_paired:
            return Format.float32 if product.sum_format is Format.float32 else Format.float64
        if self.metric.needs_norms:
            return Format.float32 if self.metric.is_ratio else Format.int32
        if not product.sum_format.is_integer:
            return product.sum_format
        a, b = (int(max(each.largest, -each.lowest)) for each in (product.a_format, product.b_format))
        return Format.int32 if a * b * product.k <= Format.int32.largest else product.sum_format

    def check_fusable(self) -> None:
        """Raise `Unsupported` for what no back end fuses. A back end's `select` may refuse more, in the same way.

        The caller then selects from blocks of all the scores.
        """
        if self.score_format.bits != 32 and not (self.keeps_all and self.is_paired):
            raise Unsupported(f"the scores are {self.score_format}; the fused search ranks int32 and float32")
        if self.product.k == 0:
            raise Unsupported("the rows are empty, so the fused search has nothing to multiply")


def has_exact_norms(length: int, *formats: Format) -> bool:
    """Whether these are small integers, of which every squared distance fits int32."""
    if not all(each.is_integer and each.bits <= 8 for each in formats):
        return False
    span = max(each.largest for each in formats) - min(each.lowest for each in formats)
    return span * span * length <= Format.int32.largest


@dataclass(frozen=True, slots=True, kw_only=True)
class GatherDescriptor:
    """Row i of "destination" is row `places[i]` of "source", or bytes of `fill` where that is negative.

    The dense "places" may be the destination itself. Sizes are in bytes.
    """

    count: int
    row_bytes: int
    source_stride: int
    destination_stride: int
    place_format: Format = Format.int64
    fill: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class MarkDescriptor:
    """Sets the byte of "allowed" for each row whose id is among the `count` integers "wanted", if it is "alive".

    The `size` int64 "ids" are sorted, and "rows" has their rows. With `is_numbered`, there are neither, and each id
    below `size` is its row. Without "alive", all rows are.
    """

    count: int
    stride: int
    format: Format
    size: int
    is_numbered: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class MergeDescriptor:
    """Two dense results in order, `[m, widths[0]]` and `[m, widths[1]]`, with no index in common, and their best `k`.

    `k` may have any size up to the sum of the widths, and the scores any real format of 32 or 64 bits.
    """

    m: int
    widths: tuple[int, int]
    k: int
    metric: Metric
    score_format: Format
    index_format: Format = Format.int64


def search_sku(
    descriptor: SearchDescriptor,
    *,
    backend: str,
    architecture: str,
    kernel: str,
    instruction: str,
    passes: tuple[str, ...],
) -> KernelSku:
    """The SKU of a search, given what its back end chose."""
    product = descriptor.product
    return KernelSku(
        category="search",
        op=f"{'pairwise' if descriptor.keeps_all else 'topk' if descriptor.k else 'range'}_{descriptor.metric}",
        formats=(product.a_format, product.b_format, descriptor.score_format),
        layout=(product.a_layout.order, product.b_layout.order, "row"),
        epilogue=(),
        architecture=architecture,
        backend=backend,
        kernel=kernel,
        instruction=instruction,
        passes=passes,
    )
