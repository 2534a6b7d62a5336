"""Search on the GPU, as `contract/search.py` describes it."""

from anygemm.cuda.search.encoding import encode, find_centre
from anygemm.cuda.search.passes import count_rows, gather, mark, merge
from anygemm.cuda.search.rounds import MOST_FUSED_K
from anygemm.cuda.search.selection import select

__all__ = ["MOST_FUSED_K", "count_rows", "encode", "find_centre", "gather", "mark", "merge", "select"]
