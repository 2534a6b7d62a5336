"""Writing so that a failure or an interruption leaves nothing half-written."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from anygemm.errors import InvalidProblem
from anygemm.files.drafts import draft_folder
from anygemm.files.paths import kind_of


def check_destination(path: Path) -> None:
    """Refuse a path where no file can be written, before any work is done."""
    if kind_of(path.parent) != "folder":
        raise InvalidProblem(f"cannot write {path}: there is no folder {path.parent}")
    if kind_of(path) not in (None, "file"):
        raise InvalidProblem(f"cannot write {path}: it is not a regular file")


def check_new_folder(path: Path) -> None:
    """The same for a folder, which must be new or empty."""
    if kind_of(path.parent) != "folder":
        raise InvalidProblem(f"cannot write {path}: there is no folder {path.parent}")
    if (kind := kind_of(path)) and (kind != "folder" or any(path.iterdir())):
        raise InvalidProblem(f"{path} exists, and a folder never replaces anything; choose another name")


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a temporary file or folder, which then takes the place of `path`, or of what it links to."""
    destination = Path(os.path.realpath(path))
    try:
        # A file in a temporary folder gets the usual permissions; a temporary file would be private.
        with draft_folder(destination.parent) as folder:
            temporary = folder / destination.name
            write(temporary)
            if temporary.is_file():
                with temporary.open("r+b") as file:  # After a power cut, the name must not lead to unwritten blocks.
                    os.fsync(file)
            if destination.exists():
                shutil.copymode(destination, temporary)
            os.replace(temporary, destination)
    except OSError as error:
        raise InvalidProblem(f"cannot write {path}: {error.strerror or error}") from error
