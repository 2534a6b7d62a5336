"""Quantized checkpoints of other libraries, read without PyTorch."""

from anygemm.checkpoints.loading import load

__all__ = ["load"]
