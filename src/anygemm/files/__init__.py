"""Arrays and Tensors in safetensors files. Nothing is unpickled."""

from anygemm.files.stored import load, save

__all__ = ["load", "save"]
