"""The command's standard streams: one line for each complaint, and a tidy end when its output has nowhere to go."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from anygemm.errors import printable


def complain(message: object) -> None:
    """Print an error or a warning."""
    print("anygemm:", printable(" ".join(str(message).splitlines())), file=sys.stderr)


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Exit when standard output fails. As an `OSError`, that would be blamed on whichever file is being written."""
    if sys.stdout is None:  # It was closed before the start, and `print` does nothing.
        yield
        return
    with contextlib.redirect_stdout(_Output(sys.stdout)) as output:
        try:
            yield
        finally:
            output.flush()


class _Output:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> Any:
        return self._attempt(self._stream.write, text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *arguments: str) -> Any:
        try:
            return action(*arguments)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # Python flushes again as it exits.
            if isinstance(error, BrokenPipeError):
                sys.exit(128 + signal.SIGPIPE)
            complain(f"cannot write to standard output: {error.strerror or error}")
            sys.exit(1)
