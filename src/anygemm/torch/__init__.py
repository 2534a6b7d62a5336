"""Quantized PyTorch models. Importing this also teaches transformers, if it is installed, to read and write them."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch as _torch

from anygemm.cpu import borrow_threads as _borrow_threads
from anygemm.errors import Unsupported
from anygemm.torch.exporting import export
from anygemm.torch.generating import generate
from anygemm.torch.linear import Linear
from anygemm.torch.loading import from_pretrained, load_
from anygemm.torch.pretrained import with_transformers
from anygemm.torch.quantizing import dequantize_, quantize_
from anygemm.torch.trainable import TrainableLinear
from anygemm.torch.training import freeze_, quantize_training_

__all__ = [
    "Config",
    "Linear",
    "TrainableLinear",
    "dequantize_",
    "export",
    "freeze_",
    "from_pretrained",
    "generate",
    "load_",
    "quantize_",
    "quantize_training_",
]

if TYPE_CHECKING:
    from anygemm.torch.hub.config import Config
else:
    with contextlib.suppress(Unsupported):
        Config = with_transformers("quantizer").Config

    def __getattr__(name: str) -> Any:
        if name == "Config":
            return with_transformers("quantizer").Config  # It says what to install.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_borrow_threads(_torch._C.__file__)
