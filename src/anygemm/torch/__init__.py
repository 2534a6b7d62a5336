"""Quantized linear layers for PyTorch models."""

import torch as _torch

from anygemm.cpu import borrow_threads as _borrow_threads
from anygemm.torch.linear import Linear
from anygemm.torch.loading import from_pretrained, load_
from anygemm.torch.swapping import quantize_

__all__ = ["Linear", "from_pretrained", "load_", "quantize_"]

_borrow_threads(_torch._C.__file__)
