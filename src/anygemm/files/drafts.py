"""The hidden folder in which a file is written, which does not outlast its writer for long however that ends."""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".anygemm-draft-"


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. It holds a file of its own name, which is locked for as long as the writer lives."""
    _clear_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name:
        folder = Path(name)
        with _removed_on_termination(folder), (folder / folder.name).open("wb", buffering=0) as lock:
            with contextlib.suppress(OSError):  # Without locks, the file stays empty and nobody clears the folder.
                fcntl.flock(lock, fcntl.LOCK_EX)
                lock.write(b"locked")
            yield folder


def _clear_abandoned(parent: Path) -> None:
    names = []
    with contextlib.suppress(OSError):  # A folder may allow writing but not listing.
        names = [name for name in os.listdir(parent) if name.startswith(_PREFIX)]
    for name in names:
        with contextlib.suppress(OSError), (parent / name / name).open("r+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock.fileno()).st_size:  # The writer of an empty one has yet to lock it.
                shutil.rmtree(parent / name)


@contextlib.contextmanager
def _removed_on_termination(folder: Path) -> Iterator[None]:
    """The process still dies of the signal. A program's own handler is left alone."""
    process, is_main = os.getpid(), threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(each) == signal.SIG_DFL]

    def terminate(number: int, _: object) -> None:
        if os.getpid() == process:  # A forked child inherits the handler.
            shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # A container's first process is immune to its own signals.

    for each in fatal:
        signal.signal(each, terminate)
    try:
        yield
    finally:
        for each in fatal:
            if signal.getsignal(each) is terminate:
                signal.signal(each, signal.SIG_DFL)
