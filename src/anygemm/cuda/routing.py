"""The passes that take tokens to their experts and back."""

import math
from typing import Any

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.operand import Operands
from anygemm.contract.program import Binding, Program
from anygemm.contract.rows import Formula
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type
from anygemm.cuda.parameters import Placed, ceil_div
from anygemm.cuda.program import CudaProgram, Frame
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.cuda.target import Target
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format

_SORT_THREADS, _MIX_THREADS = 1024, 128


def sort_choices(chosen: Storage, experts: int, target: Target) -> Binding:
    """Fill the slots "offsets", "a_rows" and "places" from "chosen", which is `[tokens, choices]` of int32 or int64."""
    count, strides = math.prod(chosen.shape), (stride // chosen.slot_bytes for stride in chosen.strides)
    constants: Constants = {"ExpertNumber": SUM_TYPES[chosen.format], "THREADS": _SORT_THREADS}
    fields: list[Field] = [Address("chosen"), *strides, chosen.shape[1], count, experts]
    fields += map(Address, ("offsets", "a_rows", "places"))
    source = KernelSource("passes/sort_choices.cuh", config_header(constants), target.architecture)
    return Binding([Launch(source, experts + 1, (min(round_up(count, 32), _SORT_THREADS), 1), fields)])


def mix_rows(source: Storage, pointer: int, rows: int, shares: Storage | None, target: Target) -> Binding:
    """Fill "out" with the rows of "source" that "places" lists, times "shares". Without those, it is a gather."""
    row_bytes = source.shape[1] * source.slot_bytes
    run_bytes = math.gcd(FULL_ALIGNMENT, pointer, source.strides[0], row_bytes)
    constants: Constants = {
        "RowFormat": format_type(source.format),
        "ShareFormat": format_type((shares or source).format),
        "Real": SUM_TYPES[Format.float64 if source.format is Format.float64 else Format.float32],
        "HAS_SHARES": shares is not None,
        "CHOICES": shares.shape[1] if shares else 1,
        "WIDTH": run_bytes // source.slot_bytes,
        "THREADS": _MIX_THREADS,
    }
    fields: list[Field] = [*map(Address, ("source", "shares", "places", "out")), source.strides[0], row_bytes]
    fields += [*(shares.strides if shares else (0, 0)), rows, runs := row_bytes // run_bytes]
    kernel = KernelSource("passes/mix_rows.cuh", config_header(constants), target.architecture)
    return Binding([Launch(kernel, ceil_div(rows * runs, _MIX_THREADS), (_MIX_THREADS, 1), fields)])


class _IndexedProgram(CudaProgram):
    def frame(self, operands: Operands, rows: Formula | None) -> Frame:
        frame, indices = super().frame(operands, rows), Storage.dense(Format.int32, (self._task.descriptor.m,))
        frame.placed["a_rows"] = Placed(indices, Address("a_rows"), FULL_ALIGNMENT)
        return frame


def with_indexed_a(program: Program[Any]) -> Program[Any] | None:
    """The grouped product whose loads take the rows of `a` that the slot "a_rows" lists, if its kernel can."""
    if type(program) is not CudaProgram:
        return None
    kernel, a = program.kernel, program.kernel.task.operands[0]
    is_plain = kernel.reads(a) and not (kernel.task.descriptor.a_scaling or kernel.task.route.uses_row_counts)
    return _IndexedProgram(kernel) if kernel.can_index_a and is_plain else None
