"""`export`."""

from __future__ import annotations

import os
from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.files.atomic import check_new_folder, write_atomically
from anygemm.files.paths import as_path
from anygemm.torch.pretrained import is_pretrained, with_transformers


def export(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a quantized transformers model as a compressed-tensors folder, which opens with no anygemm.

    The folder must be new or empty, and appears whole or not at all. A scheme that the format lacks is `Unsupported`.
    """
    folder = as_path(folder, "folder")
    if not is_pretrained(model):
        raise InvalidProblem(
            f"model is a {type(model).__name__}; use a model of transformers, with any adapters merged"
        )
    check_new_folder(folder)
    write_atomically(folder, with_transformers("compressed").writer(model))
