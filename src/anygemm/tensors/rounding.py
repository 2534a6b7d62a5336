"""The `rounding` and `seed` arguments."""

from __future__ import annotations

import os
from typing import Any

from anygemm.arrays.libraries.registry import library_of
from anygemm.contract.fields import whole_number
from anygemm.errors import InvalidProblem
from anygemm.formats import stochastic
from anygemm.formats.table import Format


def read_seed(rounding: Any, seed: Any) -> tuple[float, ...]:
    """The two scalars of a stochastic run, or none for rounding to nearest."""
    if not isinstance(rounding, str) or rounding not in ("nearest", "stochastic"):
        raise InvalidProblem(f"rounding is {rounding!r}; use 'nearest' or 'stochastic'")
    if rounding == "nearest":
        if seed is not None:
            raise InvalidProblem(f"seed is {seed!r}, but rounding is 'nearest'; pass rounding='stochastic', or no seed")
        return ()
    if hasattr(seed, "dtype"):
        library_of(seed).check_seed(seed)
    seed = int.from_bytes(os.urandom(8)) if seed is None else whole_number("seed", seed, 0)
    if seed >> 64:
        raise InvalidProblem(f"seed is {seed}; use a whole number below 2**64")
    return stochastic.scalars_of(seed)


def check_neighbours(format: Format) -> None:
    """Refuse a format that stochastic rounding cannot choose in."""
    if not stochastic.has_neighbours(format):
        raise InvalidProblem(
            f"rounding is 'stochastic', but {format} has no neighbouring values to choose from; "
            "use rounding='nearest', or a format of numbers, such as uint1 for 0 and 1"
        )
