"""The set bits of each row, as its product with a row of ones."""

from __future__ import annotations

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.program import Geometry
from anygemm.contract.search import RowCounter
from anygemm.cpu.program import CpuProgram
from anygemm.cpu.settings import get_instruction_set
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


def row_counter(rows: Storage) -> RowCounter:
    """What counts the bits of each row of a `bin` matrix."""
    n, k = rows.shape
    if rows.packed_axis == -1 and k % 8 == 0:
        rows = rows._replace(bitorder="little")  # Whole bytes count the same in either order.
    layout = Layout.of(rows.mT, 0, "column")
    descriptor = GemmDescriptor(1, n, k, Format.bin, Format.bin, b_layout=layout, bit_op="and")
    program = CpuProgram(descriptor, get_instruction_set(), batch_invariant=False)
    run = program.bind(
        Geometry(Storage.dense(Format.bin, (1, k)), rows.mT, Storage.dense(Format.int32, (1, n)), None, None, None)
    )
    ones = np.full(-(-k // 8), 0xFF, np.uint8)

    def count(bits: int, counts: int, stream: int) -> None:
        workspace = np.empty(program.workspace_size, np.uint8)
        run((ones.ctypes.data, bits, counts, 0, 0, 0, workspace.ctypes.data), 1, 0, stream)

    return count
