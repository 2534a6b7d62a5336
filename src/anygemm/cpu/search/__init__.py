"""Search on the host, as `contract.search` describes it."""

from anygemm.cpu.search.counts import count_rows
from anygemm.cpu.search.lookups import gather, mark
from anygemm.cpu.search.merging import merge, order_matches
from anygemm.cpu.search.paired import rescore
from anygemm.cpu.search.selection import select
from anygemm.cpu.search.vectors import encode, find_centre

__all__ = ["count_rows", "encode", "find_centre", "gather", "mark", "merge", "order_matches", "rescore", "select"]
