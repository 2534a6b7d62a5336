"""Search without its data, and what a back end hands over for it.

Each back end has a `search` package with three functions. On a GPU each takes a `Target` second.

- `select(descriptor, preference) -> SearchProgram`
- `row_counter(rows: Storage) -> RowCounter`, for a `bin` matrix `[n, K]` (on a GPU, its pointer's alignment is third)
- `merger(descriptor: MergeDescriptor) -> Merger`

The order is the same everywhere: best score first, NaN last, -0.0 equal to 0.0, and ties to the lower index.
Every runner trusts its pointers, takes a CUDA stream handle last (0 on the CPU), and is thread-safe.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.sku import KernelSku
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

# hamming: the popcount of XOR, smallest first.
# tanimoto: float32(|and|) / float32(|or|), correctly rounded, and 0 for two empty rows; largest first.
# dot: the product's sum, scales applied; largest first. For two unscaled bin operands, the popcount of AND.
Metric = Literal["hamming", "tanimoto", "dot"]
MOST_FUSED_K = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchDescriptor:
    """The best `k` rows for each query or, where `k` is None, the rows within a threshold.

    Attributes:
        product: Queries `[m, K]` times the transposed database `[K, n]`, with no batch and no epilogue.
            Its `bit_op`, `out_format` and `out_layout` are not read.
        metric: What is scored.
        k: From 1 to `n`.
        capacity: How many matches the buffers of a range search hold.
        has_row_counts: Whether each run brings the popcounts of the database's rows. A program may ignore them.
        index_format: int64 or int32.
    """

    product: GemmDescriptor
    metric: Metric
    k: int | None
    capacity: int = 0
    has_row_counts: bool = False
    index_format: Format = Format.int64

    def __post_init__(self) -> None:
        product = self.product
        if self.metric not in get_args(Metric):
            raise InvalidProblem(f"metric is {self.metric!r}; use 'hamming', 'tanimoto' or 'dot'")
        if self.metric != "dot" and not self.is_binary:
            pair = f"{product.a_format} and {product.b_format}"
            raise InvalidProblem(f"{self.metric} needs unscaled bits, but got {pair}; use ag.cast(x, 'bin')")
        if product.batch or product.epilogue:
            raise InvalidProblem("a search takes two matrices, with no batch and no epilogue")
        if self.k is not None and not 1 <= self.k <= product.n:
            raise InvalidProblem(f"k is {self.k}; use a number from 1 to the {product.n:,} rows of the database")

    @property
    def is_binary(self) -> bool:
        """Whether both operands are bits with no scales."""
        return self.product.a_format is self.product.b_format is Format.bin and not self.product.scaled

    @property
    def score_format(self) -> Format:
        """int32 for an integer sum that cannot overflow it, and otherwise the sum's format."""
        product = self.product
        if self.metric == "tanimoto":
            return Format.float32
        if not product.sum_format.is_integer:
            return product.sum_format
        a, b = (int(max(each.largest, -each.lowest)) for each in (product.a_format, product.b_format))
        return Format.int32 if a * b * product.k <= Format.int32.largest else product.sum_format

    def check_fusable(self) -> None:
        """Raise `Unsupported` for what no back end fuses. A back end's `select` may refuse more, in the same way.

        The caller then selects from chunks of the plain product.
        """
        if self.k is not None and self.k > MOST_FUSED_K:
            raise Unsupported(f"k is {self.k:,}; the fused search stops at {MOST_FUSED_K:,}")
        if self.score_format.bits != 32:
            raise Unsupported(f"the scores are {self.score_format}; the fused search ranks int32 and float32")
        if self.product.k == 0:
            raise Unsupported("the rows are empty, so the fused search has nothing to multiply")


class SearchPointers(NamedTuple):
    """The addresses of one run, 0 where absent. Results are dense, and aligned to their elements.

    Top-k writes `scores` and `indices` as `[m, k]`. A range search writes the first `min(count, capacity)` entries
    of `scores`, `indices` and `query_indices`, each `[capacity]`, in any order. It sets `count` to the true number
    of matches, so that a caller whose buffers were too small knows what to run again with.
    """

    queries: int
    database: int
    scores: int  # In `score_format`.
    indices: int  # In `index_format`: the row, plus the run's index base.
    workspace: int = 0
    row_counts: int = 0  # int32 [n]
    query_indices: int = 0  # In `index_format`.
    count: int = 0  # type: ignore[assignment]  # int64 [1]; it hides `tuple.count`.


# Takes the addresses, the index base, the threshold (0 for top-k) and the stream. In a scaled product,
# `SearchPointers` are followed by one address for each field of the queries' `Scales`, and then of the database's.
# A match has `score <= threshold` for hamming and `score >= threshold` otherwise, compared in float64.
SearchRunner = Callable[[tuple[int, ...], int, float, int], None]
# Takes the address of the bits, that of the dense int32 counts, and the stream. Padding bits are not counted.
RowCounter = Callable[[int, int, int], None]


class SearchProgram(Protocol):
    """The passes that a back end selected for one search. `m` may be 0, and so may `n` in a range search."""

    @property
    def sku(self) -> KernelSku:
        """What runs."""

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that a run needs, at an address aligned to `WORKSPACE_ALIGNMENT`."""

    def explain(self) -> list[str]:
        """One line for each choice made."""

    def bind(self, queries: Storage, database: Storage, scales: tuple[Scales, Scales] = NO_SCALES) -> SearchRunner:
        """Fix the strides of `[m, K]` and `[K, n]`, and of their scales in those same axes."""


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


# Takes the addresses of the first result's scores and indices, the second's and the merged one's, and the stream.
# The merged result overlaps neither of the others.
Merger = Callable[[tuple[int, ...], int], None]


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
        op=f"{'range' if descriptor.k is None else 'topk'}_{descriptor.metric}",
        formats=(product.a_format, product.b_format, descriptor.score_format),
        layout=(product.a_layout.order, product.b_layout.order, "row"),
        epilogue=(),
        architecture=architecture,
        backend=backend,
        kernel=kernel,
        instruction=instruction,
        passes=passes,
    )
