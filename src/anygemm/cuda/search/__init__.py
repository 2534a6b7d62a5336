"""Search on the GPU, as `contract/search.py` describes it."""

from anygemm.cuda.search.passes import merger, row_counter
from anygemm.cuda.search.selection import select

__all__ = ["merger", "row_counter", "select"]
