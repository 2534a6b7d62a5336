"""The order in which every kernel adds strict float32, which depends on K alone.

A chain is `CHAIN` products, added one after another. A range is its chains, added in order. A long K has several
ranges: `finish_teams` threads take turns at them, and those threads are added in order.
"""

from anygemm.cuda.parameters import ceil_div, power_of_two

CHAIN = 512
_RANGE = 16384
_MOST_TEAMS = 64


def range_length(k: int) -> int:
    """The elements of each range but the last."""
    return _RANGE if k > 2 * _RANGE else 2 * _RANGE


def range_count(k: int) -> int:
    """At least one."""
    return max(ceil_div(k, range_length(k)), 1)


def finish_teams(ranges: int) -> int:
    """How many threads share the adding of that many ranges. Other sums are cut at will, and then added likewise."""
    return 1 if ranges <= 8 else min(power_of_two(ceil_div(ranges, 4)), _MOST_TEAMS)
