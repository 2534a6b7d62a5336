"""Quantized linear layers for PyTorch models."""

from anygemm.torch.linear import Linear
from anygemm.torch.loading import from_pretrained, load_
from anygemm.torch.swapping import quantize_

__all__ = ["Linear", "from_pretrained", "load_", "quantize_"]
