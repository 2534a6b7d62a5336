"""`Tensor`, and the calls that make one or read it back, as frameworks can follow them."""

from anygemm.runtime.following import followed
from anygemm.tensors import casting, quantization, views
from anygemm.tensors.prepared import Prepared, prepare
from anygemm.tensors.tensor import Tensor

__all__ = ["Prepared", "Tensor", "cast", "dequantize", "fake_quantize", "prepare", "quantize", "view"]

cast = followed("cast")(casting.cast)
dequantize = followed("dequantize")(casting.dequantize)
fake_quantize = followed("fake_quantize")(quantization.fake_quantize)
quantize = followed("quantize")(quantization.quantize)
view = followed("view")(views.view)
