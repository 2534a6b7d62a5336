"""The data of a search of floats, the check of its results, and its two sides on the GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import anygemm as ag
from anygemm.bench.check import WrongResult
from anygemm.bench.search_cases import VectorSearchCase
from anygemm.bench.search_operands import Found, SearchWork
from anygemm.bench.torch_operands import Contender
from anygemm.search.calls import first_program, program_of

_CLUSTERS, _OFFSET, _CLUSTER_NOISE, _DUPLICATE_NOISE = 1000, 5.0, 0.5, 1e-4
_CHECKED_QUERIES, _CHECKED_ROWS_AT_A_TIME = 4, 1 << 16


class VectorSearchWork(SearchWork):
    """The queries, the rows and any mask of one case, as PyTorch's tensors."""

    def __init__(self, case: VectorSearchCase, device: str) -> None:
        self.case, source = case, {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        count, noise = (_CLUSTERS, _CLUSTER_NOISE) if case.vectors == "clustered" else (2, _DUPLICATE_NOISE)
        centres = torch.randn(count, case.k, **source) + _OFFSET * (case.vectors == "clustered")

        def draw(rows: int) -> Any:
            values = torch.randn(rows, case.k, **source)
            if case.vectors != "random":
                values = values.mul_(noise).add_(centres[torch.randint(count, (rows,), **source)])
            return values.to(getattr(torch, str(case.format)))

        self.queries, self.rows, self._mask = draw(case.m), draw(case.n), None
        if case.allowed:
            self._mask = torch.randperm(case.n, **source) < max(case.allowed * case.n, case.best)
        self._program = program_of(self.queries, self.rows, case.best, case.metric)
        if case.indexed:
            index = ag.Index(self.rows, metric=case.metric)
            self._program = first_program(index._request(index._contents, self.queries), index._metric, case.best)

    def ours(self) -> Contender:
        """The public call."""
        return self._our_search("anygemm", self._mask)

    def peer(self) -> Contender:
        """A product and `torch.topk`. The rows' norms, or their copy at unit length, are not timed."""
        case = self.case
        if self._mask is not None:
            return self._our_search("ours with no mask", None)

        def bind(queries: Any, rows: Any) -> Callable[[], Found]:
            if case.metric == "l2":
                negated = -rows.float().square().sum(1).to(rows.dtype)
                return lambda: Found(*torch.topk(torch.addmm(negated, queries, rows.T, alpha=2), case.best))
            if case.metric == "cosine":
                queries, rows = map(torch.nn.functional.normalize, (queries, rows))
            return lambda: Found(*torch.topk(queries @ rows.T, case.best))

        def check(found: Found) -> None:
            self.check(None, found.indices, None, 30 * torch.finfo(self.rows.dtype).eps)
            if not found.data.any():
                raise WrongResult("the scores are all zero")

        return Contender(f"{case.format} mm + torch.topk", (self.queries, self.rows), bind, check)

    def check(self, scores: Any, indices: Any, mask: Any = None, cancelling: float = 0) -> None:
        """Raise unless a few queries have float64's best rows, up to rounding.

        A peer's distances cancel, so they may be off by that share of the squared norms too.
        """
        case, sign = self.case, -1 if self.case.metric == "l2" else 1
        for query in torch.linspace(0, case.m - 1, min(case.m, _CHECKED_QUERIES)).long().tolist():
            asked = self.queries[query].double()
            exact = torch.cat([self._scores(asked, rows.double()) for rows in self.rows.split(_CHECKED_ROWS_AT_A_TIME)])
            exact = exact if mask is None else exact.where(mask, -sign * torch.inf)
            best, size = sign * (sign * exact).topk(case.best).values, 1 if case.metric == "cosine" else asked @ asked
            slack = 4e-6 * (best.abs() if case.metric == "l2" else size) + cancelling * size
            for name, found in (("rows", exact[indices[query]]), ("scores", None if scores is None else scores[query])):
                if found is not None and not ((found - best).abs() <= slack).all():
                    raise WrongResult(f"the {name} of query {query} are not the best")

    def _scores(self, query: Any, rows: Any) -> Any:
        if self.case.metric == "l2":
            return (rows - query).square().sum(1)
        return rows @ query / (rows.norm(dim=1) * query.norm() if self.case.metric == "cosine" else 1)

    def _our_search(self, name: str, mask: Any) -> Contender:
        case = self.case

        def bind(queries: Any, rows: Any) -> Callable[[], Found]:
            search = partial(ag.topk, queries, rows, case.best, metric=case.metric, among=mask)
            if case.indexed:
                search = partial(ag.Index(rows, metric=case.metric).search, queries, case.best, among=mask)
            return lambda: Found(*search())

        return Contender(
            name, (self.queries, self.rows), bind, lambda found: self.check(found.data, found.indices, mask)
        )
