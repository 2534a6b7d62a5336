"""One fast matrix multiply for every number format from 1 bit to 64."""

import importlib
from typing import TYPE_CHECKING, Any

from anygemm.api import (
    get_instruction_set,
    get_num_threads,
    grouped_matmul,
    matmul,
    plan,
    set_instruction_set,
    set_num_threads,
)
from anygemm.arguments import GemmArgs
from anygemm.arrays.tensor import Tensor
from anygemm.contract.descriptor import Epilogue, GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.contract.precision import PrecisionGuarantee
from anygemm.contract.preference import Preference
from anygemm.contract.scaling import Scaling
from anygemm.contract.sku import KernelSku
from anygemm.errors import BufferTooSmall, DeviceError, Error, InvalidProblem, Unsupported, WorkspaceTooSmall
from anygemm.formats.elem import Elem
from anygemm.formats.table import ElementKind, Format
from anygemm.operands import cast, dequantize, view
from anygemm.planning import GemmPlan
from anygemm.prepared import prepare

if TYPE_CHECKING:
    from anygemm.files import load, save
    from anygemm.quantization import quantize
    from anygemm.search import Index, topk

__version__ = "0.1.0"

# These load on first use: some bring a framework with them, and a product needs none of them.
_SUBMODULES = ("checkpoints", "distributed", "ops", "torch")
_HOMES = {"Index": "search", "load": "files", "quantize": "quantization", "save": "files", "topk": "search"}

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
    "get_instruction_set",
    "get_num_threads",
    "grouped_matmul",
    "load",
    "matmul",
    "plan",
    "prepare",
    "quantize",
    "save",
    "set_instruction_set",
    "set_num_threads",
    "topk",
    "view",
]

if not TYPE_CHECKING:  # A type checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)  # Without the modules that implement them.
