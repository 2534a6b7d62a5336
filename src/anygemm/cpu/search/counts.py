"""Each row's sum of squares. For bits, that is its product with a row of ones."""

from __future__ import annotations

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.operand import Operand
from anygemm.contract.program import Binding, HostStep, run_on_host
from anygemm.cpu.program import CpuProgram
from anygemm.cpu.search.vectors import reader
from anygemm.cpu.settings import get_instruction_set
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


def count_rows(rows: Storage) -> Binding:
    """Sums the squares of each row of small integers."""
    n, k = rows.shape
    if rows.format is not Format.bin:
        read = reader(Operand(rows), "bits")
        return Binding([HostStep(lambda at, *_: read(at).sum_squares(n, at["counts"]))])
    if rows.packed_axis == -1 and k % 8 == 0:
        rows = rows._replace(bitorder="little")  # Whole bytes count the same in either order.
    layout = Layout.of(rows.mT, 0, "column")
    descriptor = GemmDescriptor(1, n, k, Format.bin, Format.bin, b_layout=layout, bit_op="and")
    program = CpuProgram(descriptor, get_instruction_set(), batch_invariant=False)
    storages = {"a": Storage.dense(Format.bin, (1, k)), "b": rows.mT, "out": Storage.dense(Format.int32, (1, n))}
    steps, _ = program.bind({slot: Operand(storage) for slot, storage in storages.items()})
    ones, size = np.full(-(-k // 8), 0xFF, np.uint8), program.workspace_size

    def count(at: dict[str, int], first: complex, second: complex) -> None:
        panels = np.empty(size, np.uint8)
        for step in steps:
            run_on_host(
                step, {"a": ones.ctypes.data, "b": at["bits"], "out": at["counts"], "panels": panels.ctypes.data}
            )

    return Binding([HostStep(count)])
