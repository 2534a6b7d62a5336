"""Search on the host, as `contract.search` describes it. Importing it loads the native module."""

from anygemm.cpu.search.counts import row_counter
from anygemm.cpu.search.merge import merger
from anygemm.cpu.search.program import select

__all__ = ["merger", "row_counter", "select"]
