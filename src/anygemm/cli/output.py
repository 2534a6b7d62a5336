"""Writing files so that a failure or an interruption leaves nothing half-written."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from anygemm.errors import InvalidProblem


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot or must not be written, before any work is done."""
    if not path.parent.is_dir():
        raise InvalidProblem(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists():
        return
    if not path.is_file():
        raise InvalidProblem(f"cannot write {path}: it is not a regular file")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InvalidProblem(f"{path} is an input; choose another name for the output")
    if not force:
        raise InvalidProblem(f"{path} exists; choose another name, or pass --force to replace it")


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a temporary file, which then takes the place of `path`, or of what it links to."""
    destination = path.resolve()
    try:
        # A file in a temporary folder gets the usual permissions; a temporary file would be private.
        with tempfile.TemporaryDirectory(prefix=".anygemm-", dir=destination.parent) as folder:
            temporary = Path(folder, path.name)
            write(temporary)
            os.replace(temporary, destination)
    except OSError as error:
        raise InvalidProblem(f"cannot write {path}: {error.strerror or error}") from error
