"""Looking at a path. pathlib takes a loop of links for a missing file, and lets other faults out untyped."""

import os
import stat
from pathlib import Path
from typing import Any, Literal

from anygemm.errors import InvalidProblem


def as_path(value: Any, name: str) -> Path:
    """The argument `name`, which is a string or a path that the system can look up."""
    if not isinstance(value, str | os.PathLike):
        raise InvalidProblem(f"{name} is a {type(value).__name__}; use a string or a path")
    kind_of(path := Path(os.fsdecode(value)))
    return path


def kind_of(path: Path) -> Literal["file", "folder", "other"] | None:
    """What the path leads to, if anything."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise InvalidProblem(f"cannot open {path}: {getattr(error, 'strerror', None) or error}") from error
    return "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"
