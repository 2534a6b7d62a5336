"""Exact search: the best rows of a database for each query, with no matrix of all the scores."""

from anygemm.search.calls import topk
from anygemm.search.index import Index

__all__ = ["Index", "topk"]
