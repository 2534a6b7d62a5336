"""Choosing layers and tensors by name."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from anygemm.errors import InvalidProblem


def skipped(names: Collection[str], patterns: Iterable[str]) -> set[str]:
    """The names in which a glob pattern matches a run of whole dotted parts. A pattern that matches none is refused."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            examples = ", ".join(map(repr, list(names)[-3:]))
            raise InvalidProblem(
                f"skip has {pattern!r}, which matches nothing; use a part of a name such as {examples}"
            )
        found |= matches
    return found
