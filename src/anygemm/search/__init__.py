"""Exact search: the best rows of a database for each query, with no matrix of all the scores unless it is asked for."""

from anygemm.search.calls import topk
from anygemm.search.index import Index
from anygemm.search.matrix import pairwise

__all__ = ["Index", "pairwise", "topk"]
