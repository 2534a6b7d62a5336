"""Compiled kernels on disk, shared among processes."""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_NAME_DIGITS = 32
_MOST_BYTES = 1 << 30  # Each release and each NVRTC leaves its own kernels behind.


def folder() -> Path:
    """`ANYGEMM_CACHE_DIR`, or `anygemm` in the user's cache folder."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ANYGEMM_CACHE_DIR") or Path(shared, "anygemm"))


def read(key: str) -> bytes | None:
    """The bytes stored for `key`, or None if their file is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == _digest(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store the bytes for `key`, or warn that they cannot be."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _drop_oldest(path.parent, _MOST_BYTES - len(content))
        _publish(path, _digest(key, content) + content)
    except OSError as error:
        message = f"kernels cannot be cached in {path.parent} ({error.strerror}); set ANYGEMM_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:_NAME_DIGITS]}.kernel"


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _publish(path: Path, content: bytes) -> None:
    """Write by renaming, so that another process sees all of the file or none."""
    draft = path.with_suffix(f".{os.urandom(8).hex()}.kernel")  # If a killed process leaves it, it ages out.
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _drop_oldest(parent: Path, room: int) -> None:
    """Delete all but the newest kernels that fit the room. The folder may hold other files, which are left alone."""
    with contextlib.suppress(OSError):  # Another process is deleting too, or owns the files.
        entries = [(path.stat(), path) for path in parent.glob("[0-9a-f]" * _NAME_DIGITS + "*.kernel")]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                path.unlink()
