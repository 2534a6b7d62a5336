"""One fast matrix multiply for every number format from 1 bit to 64."""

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
from anygemm.contract.sku import KernelSku
from anygemm.errors import BufferTooSmall, DeviceError, Error, InvalidProblem, Unsupported, WorkspaceTooSmall
from anygemm.formats.table import ElementKind, Format
from anygemm.operands import cast, dequantize, view
from anygemm.planning import GemmPlan

__version__ = "0.1.0"

__all__ = [
    "BufferTooSmall",
    "DeviceError",
    "ElementKind",
    "Epilogue",
    "Error",
    "Format",
    "GemmArgs",
    "GemmDescriptor",
    "GemmPlan",
    "InputLoadFlow",
    "InvalidProblem",
    "KernelSku",
    "Layout",
    "PlaneFlowPartition",
    "PrecisionGuarantee",
    "Preference",
    "Tensor",
    "Unsupported",
    "WorkspaceTooSmall",
    "__version__",
    "cast",
    "dequantize",
    "get_instruction_set",
    "get_num_threads",
    "grouped_matmul",
    "matmul",
    "plan",
    "set_instruction_set",
    "set_num_threads",
    "view",
]
