"""The exceptions that anygemm raises."""


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name from a file cannot drive a terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Error(Exception):
    """The base of every anygemm error. Its message is its first argument."""

    def __str__(self) -> str:
        return "\n".join(map(printable, str(self.args[0]).split("\n"))) if self.args else ""


class InvalidProblem(Error, ValueError):
    """The arguments do not describe a computation."""


class Unsupported(Error):
    """The computation is valid, but not on this device or with these preferences."""


class DeviceError(Error):
    """The GPU, its driver or its compiler is missing or has failed."""


class _TooSmall(Error):
    def __init__(self, message: str, needed: int, got: int) -> None:
        super().__init__(message, needed, got)  # All three, so that the error survives pickling.
        self.needed = needed
        self.got = got


class BufferTooSmall(_TooSmall):
    """A buffer or a leading dimension holds `got` where `needed` are required."""


class WorkspaceTooSmall(_TooSmall):
    """The workspace has `got` bytes where `needed` are required."""
