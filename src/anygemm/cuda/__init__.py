"""The NVIDIA back end. Importing it loads no CUDA library."""

from anygemm.cuda.conversion import convert
from anygemm.cuda.joint import bind_jointly
from anygemm.cuda.ladder import rung_of
from anygemm.cuda.quantization import quantize, quantize_both_ways
from anygemm.cuda.runtime.driver import device_count
from anygemm.cuda.selection import select
from anygemm.cuda.target import Target, target_of

__all__ = [
    "Target",
    "bind_jointly",
    "convert",
    "device_count",
    "quantize",
    "quantize_both_ways",
    "rung_of",
    "select",
    "target_of",
]
