"""`KNeighborsTransformer`, over an `Index`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from anygemm.contract.metrics import METRICS, MetricName
from anygemm.errors import InvalidProblem
from anygemm.search import Index
from anygemm.search.inputs import read_count
from anygemm.tensors import cast

Array = NDArray[Any]


class _Distance(NamedTuple):
    """One of scikit-learn's metrics: what is searched, and the distances of its scores for rows of some length."""

    searched: MetricName
    of_scores: Callable[[Array, int], Array]


_DISTANCES = {
    **dict.fromkeys(("minkowski", "euclidean", "l2"), _Distance("l2", lambda scores, _: np.sqrt(scores))),
    "sqeuclidean": _Distance("l2", lambda scores, _: scores),
    "cosine": _Distance("cosine", lambda scores, _: 1 - scores),
    "hamming": _Distance("hamming", lambda scores, length: scores / length),
    "jaccard": _Distance("tanimoto", lambda scores, _: 1 - scores),
    "dice": _Distance("dice", lambda scores, _: 1 - scores),
}


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns dense rows into the sparse graph of their nearest fitted rows, as scikit-learn's own class does.

    Args:
        mode: "distance" or "connectivity". The first gives `n_neighbors + 1` rows, as a row is its own neighbour.
        n_neighbors: How many neighbours each row has.
        metric: "minkowski" with `p=2`, "euclidean", "l2", "sqeuclidean" or "cosine"; or for rows of zeros and ones,
            "hamming", "jaccard" or "dice". The names and the distances are scikit-learn's.
        device: "cuda" or "cuda:N" searches on a GPU.
        algorithm, leaf_size, n_jobs: Accepted, with no effect: the search is exact, on `ag.get_num_threads()` threads.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: Any = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Any, y: Any = None) -> KNeighborsTransformer:
        """Keep a copy of the rows. float32 is searched several times faster than float64."""
        _check_mode(self.mode)
        read_count(self.n_neighbors, "n_neighbors")
        if not isinstance(self.metric, str) or self.metric not in _DISTANCES:
            raise InvalidProblem(f"metric is {self.metric!r}; use one of {', '.join(_DISTANCES)}")
        if (self.metric == "minkowski" and self.p != 2) or self.metric_params:
            raise InvalidProblem(f"p is {self.p!r} and metric_params is {self.metric_params!r}; use 2 and None")
        self.effective_metric_ = "euclidean" if self.metric == "minkowski" else self.metric
        rows = self._read(X, reset=True)
        self.index_ = Index(rows, metric=_DISTANCES[self.effective_metric_].searched, device=self.device)
        self.n_samples_fit_ = self._n_features_out = len(self.index_)
        return self

    def transform(self, X: Any) -> Any:
        """The CSR graph `[len(X), n_samples_fit_]`, with each row's entries from nearest to farthest."""
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """`(distances, indices)`, or the indices alone. With no `X`, those of each fitted row, without itself."""
        check_is_fitted(self)
        k = read_count(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        queries = None if X is None else self._read(X, reset=False)
        if k > self.n_samples_fit_ - (X is None):
            raise InvalidProblem(f"{k} neighbours are needed, but n_samples = {self.n_samples_fit_}; lower n_neighbors")
        scores, indices = self.index_.search(queries, k)
        if not return_distance:
            return indices
        return _DISTANCES[self.effective_metric_].of_scores(scores.astype(np.float64), self.n_features_in_), indices

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """The same as a CSR graph, of ones or of distances."""
        _check_mode(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        weights = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        graph = sparse.csr_matrix((weights, indices.ravel(), starts), shape=(len(indices), self.n_samples_fit_))
        return sparse.csr_array(graph) if get_config().get("sparse_interface") == "sparray" else graph

    def _read(self, X: Any, *, reset: bool) -> Any:
        metric = METRICS[_DISTANCES[self.effective_metric_].searched]
        if not metric.on_bits:
            return validate_data(self, X, reset=reset, dtype=[np.float64, np.float32])
        values = validate_data(self, X, reset=reset)
        bits = values != 0
        if not metric.is_ratio and (values != bits).any():
            raise InvalidProblem("X has values other than 0 and 1, but 'hamming' compares bits here")
        if metric.is_ratio:  # Empty rows get a bit of their own, so that two of them are at distance 0.
            bits = np.column_stack((bits, ~bits.any(axis=1)))
        return cast(bits, "bin")


def _check_mode(mode: Any) -> None:
    if mode not in ("distance", "connectivity"):
        raise InvalidProblem(f"mode is {mode!r}; use 'distance' or 'connectivity'")
