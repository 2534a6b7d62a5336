"""Choosing the program of a search."""

from __future__ import annotations

from anygemm.contract.preference import Preference
from anygemm.contract.search import SearchDescriptor
from anygemm.cpu.search.paired import CpuPairedSearch
from anygemm.cpu.search.program import CpuSearch
from anygemm.cpu.selection import check_preference
from anygemm.cpu.settings import get_instruction_set
from anygemm.errors import Unsupported

_MOST_ROWS = (1 << 32) - 1  # A key has 32 bits for its row.
# With less, scoring all the values takes no longer than copying them to int8.
LEAST_QUERIES_TO_COPY, LEAST_ROWS_TO_COPY = 32, 64
_MOST_K_TO_COPY = 1024  # A copy is made in chunks, each of which has results of its own.
_LEAST_ROWS_PER_RESULT = 16  # With fewer, most rows are rescored anyway.


def select(descriptor: SearchDescriptor, preference: Preference) -> CpuSearch | CpuPairedSearch:
    """The program for a search on the current instruction set. It runs nothing."""
    check_preference(preference)
    descriptor.check_fusable()
    m, n, k = descriptor.product.m, descriptor.product.n, descriptor.k or 1
    if n > _MOST_ROWS:
        raise Unsupported(f"the database has {n:,} rows; the fused search stops at {_MOST_ROWS:,}")
    if not descriptor.is_paired:
        return CpuSearch(descriptor, get_instruction_set(), preference.batch_invariant)
    pays = descriptor.has_codes or (m >= LEAST_QUERIES_TO_COPY and n >= LEAST_ROWS_TO_COPY and k <= _MOST_K_TO_COPY)
    screens = descriptor.can_screen and pays and m > 0 and n >= _LEAST_ROWS_PER_RESULT * k
    return CpuPairedSearch(descriptor, get_instruction_set(), screens=screens)
