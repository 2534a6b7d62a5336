"""One fast matrix multiply for every number format from 1 bit to 64."""

import sys
import types
from typing import TYPE_CHECKING, Any

from anygemm import forks, product, tensors
from anygemm.api import (
    get_instruction_set,
    get_num_threads,
    grouped_matmul,
    matmul,
    plan,
    set_instruction_set,
    set_num_threads,
)
from anygemm.contract.descriptor import Epilogue, GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.contract.preference import Preference
from anygemm.contract.scaling import Scaling
from anygemm.contract.sku import KernelSku
from anygemm.errors import BufferTooSmall, DeviceError, Error, InvalidProblem, Unsupported, WorkspaceTooSmall
from anygemm.formats.elem import Elem
from anygemm.formats.table import ElementKind, Format
from anygemm.product import GemmArgs, GemmPlan, PrecisionGuarantee
from anygemm.tensors import Tensor, cast, dequantize, fake_quantize, prepare, quantize, view

if TYPE_CHECKING:
    from anygemm.files import load, save
    from anygemm.search import Index, pairwise, topk

__version__ = "0.1.0"

# These load on first use: some bring a framework with them, and a product needs none of them.
_SUBMODULES = ("checkpoints", "distributed", "ops", "sklearn", "torch")
_HOMES = {"Index": "search", "load": "files", "pairwise": "search", "save": "files", "topk": "search"}

__all__ = [
    "BufferTooSmall",
    "DeviceError",
    "Elem",
    "ElementKind",
    "Epilogue",
    "Error",
    "Format",
    "GemmArgs",
    "GemmDescriptor",
    "GemmPlan",
    "Index",
    "InputLoadFlow",
    "InvalidProblem",
    "KernelSku",
    "Layout",
    "PlaneFlowPartition",
    "PrecisionGuarantee",
    "Preference",
    "Scaling",
    "Tensor",
    "Unsupported",
    "WorkspaceTooSmall",
    "__version__",
    "cast",
    "dequantize",
    "fake_quantize",
    "get_instruction_set",
    "get_num_threads",
    "grouped_matmul",
    "load",
    "matmul",
    "pairwise",
    "plan",
    "prepare",
    "quantize",
    "save",
    "set_instruction_set",
    "set_num_threads",
    "topk",
    "view",
]

# Pickles name a class or a function by its module, and those of format version 1 name these.
_STORED_SCALES = types.ModuleType(f"{__name__}.arrays.scales")
vars(_STORED_SCALES)["ScaleArrays"] = lambda *fields: fields  # `Tensor.__setstate__` takes them from here.
_FORMER_MODULES = {
    "arrays.scales": _STORED_SCALES,
    **dict.fromkeys(("arrays.tensor", "operands", "prepared", "quantization"), tensors),
    **dict.fromkeys(("arguments", "contract.precision", "planning"), product),
}
sys.modules.update({f"{__name__}.{name}": module for name, module in _FORMER_MODULES.items()})

if not TYPE_CHECKING:  # A type checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return forks.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(forks.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)  # Without the modules that implement them.
