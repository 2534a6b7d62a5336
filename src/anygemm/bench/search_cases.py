"""The searches of floats, of small databases and of short codes."""

from dataclasses import dataclass
from typing import Literal

from anygemm.bench.cases import SearchCase
from anygemm.contract.metrics import MetricName
from anygemm.formats.table import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class VectorSearchCase(SearchCase):
    """A search of floats. With `allowed`, a mask lets through that share of the rows, and the peer has no mask.

    "clustered" rows lie around 1,000 centres, with an offset of five times the centres' spread in each column.
    "near-duplicates" are two vectors with noise of 1e-4, which int8 cannot tell apart.
    """

    vectors: Literal["random", "clustered", "near-duplicates"] = "random"
    allowed: float | None = None

    @property
    def name(self) -> str:
        notes = [self.vectors] * (self.vectors != "random") + ["Index"] * self.indexed
        notes += [f"among {self.allowed:.0%}"] if self.allowed else []
        return " ".join([f"search {self.format} {self.metric} top-{self.best} {self.m}x{self.n}x{self.k}", *notes])

    @property
    def operations(self) -> int:
        """None are counted, as the format that is multiplied depends on the data."""
        return 0


@dataclass(frozen=True, slots=True, kw_only=True)
class PairwiseCase(SearchCase):
    """The whole matrix of scores."""

    @property
    def name(self) -> str:
        return f"search {self.metric} matrix {self.m}x{self.n}x{self.k}"


_METRICS: tuple[MetricName, ...] = ("dot", "l2", "cosine")
_ROWS = (2**20, 768)
_MANY = (Format.float32, 1024, *_ROWS)

GPU_SEARCHES = (
    *(VectorSearchCase(*_MANY, 15.0, metric=metric, indexed=True) for metric in _METRICS),
    *(VectorSearchCase(*_MANY, 8.0, metric=metric) for metric in _METRICS),
    *(VectorSearchCase(Format.float32, 1, *_ROWS, 2.2, metric=metric, indexed=True) for metric in _METRICS),
    *(VectorSearchCase(*_MANY, 10.0, metric=metric, indexed=True, vectors="clustered") for metric in _METRICS),
    *(VectorSearchCase(*_MANY, 0.7, metric=metric, indexed=True, vectors="near-duplicates") for metric in _METRICS),
    *(VectorSearchCase(*_MANY, 1 / 1.3, metric="l2", indexed=True, allowed=share) for share in (0.5, 0.01)),
    *(VectorSearchCase(Format.float16, 2**20, 1024, 128, 6.0, metric=metric, best=1) for metric in _METRICS[:2]),
    SearchCase(Format.bin, 100, 10_000, 1024, 2.0, peer="float16"),
)

CPU_SEARCHES = (
    *(
        VectorSearchCase(Format.float32, m, 200_000, 384, plain, metric="l2", indexed=True, avx512_target=with_vnni)
        for m, plain, with_vnni in ((1, 2.5, 2.5), (500, 1.2, 2.0))
    ),
    VectorSearchCase(Format.float32, 100_000, 1024, 128, metric="l2", best=1),
    PairwiseCase(Format.bin, 5000, 5000, 2048, 1.5, metric="tanimoto", avx512_target=1.5),
    *(
        SearchCase(Format.bin, m, 500_000, bits, 1.2, peer="faiss", avx512_target=1.2)
        for bits in (64, 128, 256)
        for m in (1, 4, 16)
    ),
)
