"""The exceptions that anygemm raises."""


class Error(Exception):
    """The base of every anygemm error."""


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

    def __str__(self) -> str:
        return str(self.args[0])


class BufferTooSmall(_TooSmall):
    """A buffer or a leading dimension holds `got` where `needed` are required."""


class WorkspaceTooSmall(_TooSmall):
    """The workspace has `got` bytes where `needed` are required."""
