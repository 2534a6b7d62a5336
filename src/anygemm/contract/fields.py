"""Checks on the fields of the frozen values that callers build."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from anygemm.errors import InvalidProblem


def flag(name: str, value: object, note: str = "") -> bool:
    """True or False. Anything else is a mistake that its truth value would hide."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidProblem(f"{name} is {value!r}; use True or False{note}")
    return bool(value)


def whole_numbers(name: str, values: Iterable[Any]) -> tuple[int, ...]:
    """A tuple of Python integers."""
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise InvalidProblem(f"{name} is {values!r}; use a tuple of whole numbers") from None
