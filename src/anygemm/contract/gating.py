"""A gated product as two plain ones, for wherever no kernel computes both at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from anygemm.contract.accuracy import Accuracy
from anygemm.contract.descriptor import FactorEpilogue, GemmDescriptor, changed
from anygemm.contract.layout import Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Binding, Program, shared_scratch
from anygemm.contract.rows import Formula
from anygemm.contract.scaling import PARTS
from anygemm.contract.sku import KernelSku
from anygemm.formats.storage import Storage
from anygemm.formats.strides import broadcast

_SECOND_SLOTS = {"c": "ungated", "b": "gate", **{f"b.{name}": f"gate.{name}" for name in PARTS}}


class GatedProgram(Program[None]):
    """The product by `b` goes to scratch memory, and the epilogue of the product by the gate multiplies by it."""

    def __init__(self, descriptor: GemmDescriptor, select: Callable[[GemmDescriptor], Program[Any]]) -> None:
        d, epilogue, format = descriptor, descriptor.epilogue, descriptor.epilogue_format
        self._descriptor = d
        self._ungated = Storage.dense(format, (*(() if d.grouped else d.batch), d.m, d.n))
        layout = Layout.dense("row", format, self._ungated.shape)
        rest = dataclasses.replace(epilogue, activation=None, gate=False)
        self._first = select(changed(d, epilogue=rest, out_format=format, out_layout=layout, gate_layout=None))
        factor = FactorEpilogue(c_format=format, activation=epilogue.activation)
        self._second = select(changed(d, epilogue=factor, b_layout=d.gate_layout, c_layout=layout, gate_layout=None))

    @property
    def sku(self) -> KernelSku:
        return dataclasses.replace(self._second.sku, epilogue=self._descriptor.epilogue.steps, passes=self.pass_names)

    @property
    def accuracy(self) -> Accuracy:
        both = self._first.accuracy, self._second.accuracy
        worse = max(both, key=lambda each: each.relative_sum_error)
        return dataclasses.replace(worse, descriptor=self._descriptor, bit_stable=all(each.bit_stable for each in both))

    def explain(self) -> list[str]:
        return [
            *(f"a @ b: {line}" for line in self._first.explain()),
            *(f"a @ gate: {line}" for line in self._second.explain()),
        ]

    @property
    def pass_names(self) -> tuple[str, ...]:
        return *self._first.sku.passes, f"multiply by b with {self._first.sku.kernel}", *self._second.sku.passes

    @property
    def scratch(self) -> dict[str, int]:
        return shared_scratch(self._first.scratch, self._second.scratch) | {"ungated": self._ungated.extent[1]}

    def bind(self, operands: Operands, rows: Formula | None = None) -> Binding:
        ungated = Operand(broadcast(self._ungated, operands["out"].storage.shape))
        plain = {name: each for name, each in operands.items() if name != "gate"}
        first = self._first.bind(plain | {"out": ungated}, rows).renamed({"out": "ungated"})
        plain.pop("bias", None)
        second = self._second.bind(plain | {"b": operands["gate"], "c": ungated}, rows).renamed(_SECOND_SLOTS)
        return Binding([*first.steps, *second.steps], self.scratch)
