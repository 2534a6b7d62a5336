"""Which samples of the database are scanned before all of it, and how much room their candidates need.

Each scan takes every so many rows, and keeps those that beat the k-th best of the scan before it. The rows of a sample
are spread evenly, so a scan that is `ratio` times as dense finds about `ratio * k` candidates for each query,
whether the database is shuffled, sorted or clustered.
"""

import itertools
import math
from typing import NamedTuple

from anygemm.cuda.parameters import ceil_div

# Primes, so that a period in the data seldom hides its best rows from a sample.
_RATIOS = (3, 5, 7, 11, 13, 17, 23, 31, 43, 61, 83, 127, 179, 251)
_TIES = 256  # A limit's own tile may add all of its columns.
# The cost model, in microseconds of an H100: one scan's launches, one candidate, and one key of the first scan.
_SCAN_TIME = 30.0
_CANDIDATE_TIME = 1e-4
_KEY_TIME = 1.2e-5


class Sampling(NamedTuple):
    """`row_steps` has each scan's distance from row to row, and ends in 1. `capacity` counts one query's candidates."""

    row_steps: tuple[int, ...]
    capacity: int


def choose_sampling(queries: int, rows: int, k: int, whole_time: float, most_capacity: int) -> Sampling:
    """The fastest sampling whose candidates fit, or else the smallest. A scan of all rows takes `whole_time`."""

    def time(sampling: Sampling) -> float:
        sizes = [ceil_div(rows, step) for step in sampling.row_steps]
        candidates = sum(k * size / earlier for earlier, size in itertools.pairwise(sizes))
        # A few queries leave most of the GPU idle, so their candidates take no less time than those of many.
        keeping = max(queries, 64) * (_KEY_TIME * sizes[0] + _CANDIDATE_TIME * candidates)
        return whole_time * sum(sizes) / rows + _SCAN_TIME * len(sizes) + keeping

    samplings = [each for ratio in _RATIOS for each in _samplings(rows, k, ratio)]
    fitting = [each for each in samplings if each.capacity <= most_capacity]
    return min(fitting, key=time) if fitting else min(samplings, key=lambda each: each.capacity)


def _samplings(rows: int, k: int, ratio: int) -> list[Sampling]:
    """One for each number of scans. The first scan has no limit, so it keeps all its rows, which are k or more."""
    # The number of candidates is negative binomial. One past this is very rare, and is only slow.
    room = ratio * (k + 5 * math.isqrt(k) + 16) + _TIES
    steps, samplings = [1], [Sampling((1,), rows)]
    while steps[0] < rows and (first_rows := ceil_div(rows, steps[0] * ratio)) >= k:
        steps.insert(0, steps[0] * ratio)
        samplings.append(Sampling(tuple(steps), max(first_rows, min(room, rows))))
    return samplings
