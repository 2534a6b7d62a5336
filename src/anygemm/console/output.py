"""Which files a command may write."""

from collections.abc import Iterable
from pathlib import Path

from anygemm.errors import InvalidProblem
from anygemm.files.atomic import check_destination
from anygemm.files.paths import kind_of


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot or must not be written, before any work is done."""
    check_destination(path)
    if not path.exists():
        return
    if any(kind_of(source) and path.samefile(source) for source in inputs):
        raise InvalidProblem(f"{path} is an input; choose another name for the output")
    if not force:
        raise InvalidProblem(f"{path} exists; choose another name, or pass --force to replace it")
