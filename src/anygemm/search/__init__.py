"""Exact search: the best rows of a database for each query, with no matrix of all the scores unless it is asked for."""

from anygemm.runtime.following import untraced
from anygemm.search.calls import topk
from anygemm.search.index import Index
from anygemm.search.matrix import pairwise

__all__ = ["Index", "pairwise", "topk"]

for _name in ("__init__", "add", "remove", "search", "range_search", "save", "_restore"):
    setattr(Index, _name, untraced(getattr(Index, _name)))
