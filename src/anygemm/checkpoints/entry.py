"""One tensor of a checkpoint, before it is read."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.formats.table import Format


class Entry(NamedTuple):
    """How to read an array, or a quantized weight from all its parts."""

    path: Path
    read: Callable[[], Any]
    keys: tuple[str, ...]  # The names under which it is stored.
    nbytes: int
    shape: tuple[int, ...] | None = None  # Of an array. A quantized weight has none.
    is_outputs_first: bool = False  # It is `[..., N, K]` even where the model's own weight is `[..., K, N]`.
    activations: Callable[[], str | None] | None = None  # Reads the format of its layer's inputs.
    format: Format | None = None  # Of an array in a safetensors file.

    @property
    def is_quantized(self) -> bool:
        """Whether `read` gives a Tensor."""
        return self.shape is None
