"""Compiled kernels on disk, shared among processes."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """`ANYGEMM_CACHE_DIR`, or `anygemm` in the user's cache folder."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ANYGEMM_CACHE_DIR") or Path(shared, "anygemm"))


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key`. They are built and stored if their file is missing or damaged."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(content).digest():
            return content
    content = build()
    try:
        _publish(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        message = f"kernels cannot be cached in {path.parent} ({error.strerror}); set ANYGEMM_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return content


def _publish(path: Path, content: bytes) -> None:
    """Write by renaming, so that another process sees all of the file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(content)
        draft.replace(path)
