"""`Tensor`, and the calls that make one or read it back."""

from anygemm.tensors.casting import cast, dequantize
from anygemm.tensors.prepared import Prepared, prepare
from anygemm.tensors.quantization import fake_quantize, quantize
from anygemm.tensors.tensor import Tensor
from anygemm.tensors.views import view

__all__ = ["Prepared", "Tensor", "cast", "dequantize", "fake_quantize", "prepare", "quantize", "view"]
