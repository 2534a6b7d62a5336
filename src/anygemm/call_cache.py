"""What every repeated call looks itself up in: by the signatures of its arrays, and by its options."""

import contextlib
from collections.abc import Hashable
from typing import TypeVar

MOST_CALLS = 4096
# What making or looking up a key raises for a type with no signer, an unhashable option, or a tensor with no memory.
UNSIGNED = (KeyError, TypeError, RuntimeError)
# An argument that is left out, as a signature or an array, and an address.
ABSENT = (None, 0)
# The addresses of the scales of an operand that has none.
NO_SCALES = (0, 0, 0, 0)

Call = TypeVar("Call")


class CallCache(dict[Hashable, Call]):
    """The calls that were prepared last. It is a dict, read with `get` and no lock, so that a hit runs no Python."""

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int = MOST_CALLS) -> None:
        self._capacity = capacity

    def remember(self, key: Hashable, call: Call) -> None:
        """Add a call, and forget the oldest if there is no room."""
        self[key] = call
        while len(self) > self._capacity:
            with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # Another thread is changing it too.
                del self[next(iter(self))]
