"""The command `anygemm`."""

from anygemm.cli.app import main

__all__ = ["main"]
