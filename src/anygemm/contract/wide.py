"""The route of a wide product through int8: split each operand into planes, multiply those, and rebuild the sums.

A back end supplies the first and last passes. The products between them are its ordinary int8 programs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from anygemm.contract.accuracy import Accuracy, rounded_sum_error
from anygemm.contract.descriptor import GemmDescriptor, ResidueEpilogue
from anygemm.contract.layout import FULL_ALIGNMENT, Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.panels import Panel
from anygemm.contract.program import Binding, Program, Step, shared_scratch
from anygemm.contract.residues import Plane, Products, planes_for
from anygemm.contract.sku import KernelSku, gemm_sku
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.strides import broadcast
from anygemm.formats.table import Format


class Lines(NamedTuple):
    """The rows of `a`, or the columns of `b`, with none of their repeated matrices.

    Its scratch slots are "a.planes", for floats "a.magnitudes" and "a.lines", and "a.copy" if the passes cannot read it
    where it lies.
    """

    name: Literal["a", "b"]
    format: Format  # As the passes read it.
    planes: tuple[Plane, ...]
    copy: Storage | None
    bytes: Storage  # [*batch, planes, lines, K].
    magnitudes: Storage  # [*batch, 1, lines, K / 4], of elements 0, 5, 10 and 15 of each 16. Past K they are zeros.
    facts: Storage  # [*batch, 1, lines], of 8 bytes each: what the guard and the last pass know of a line.

    def source(self, operands: Operands) -> Storage:
        """The caller's array, as `[*batch, lines, K]`."""
        storage = operands["a"].storage if self.name == "a" else operands["b"].storage.mT
        return storage._replace(shape=(*self.facts.shape[:-2], *storage.shape[-2:]))

    @property
    def slot(self) -> str:
        """Where the passes read it."""
        return f"{self.name}.copy" if self.copy else self.name


class _Multiplication(NamedTuple):
    program: Program[Any]
    descriptor: GemmDescriptor
    products: Products
    slot: str
    sums: Storage
    offset: int


class WideProgram(Panel):
    """One panel. Its planes' sums go to the slot "plane sums", and the product of the magnitudes to "sizes"."""

    reduces: ClassVar[bool]  # Whether the int8 programs' epilogue can take residues.
    reads_any_integers: ClassVar[bool]  # In any layout, with no copy.
    column_step: ClassVar[int]  # Rows of sums are padded to a multiple of it.

    def __init__(self, descriptor: GemmDescriptor, select: Callable[[GemmDescriptor], Program[Any]]) -> None:
        d = self.descriptor = descriptor
        planes = self.planes = planes_for(d)
        self.is_guarded = not d.sum_format.is_integer
        self.k_major = (
            Layout("row", FULL_ALIGNMENT, broadcast=d.a_layout.broadcast),
            Layout("column", FULL_ALIGNMENT, broadcast=d.b_layout.broadcast),
        )
        columns = round_up(d.n, self.column_step)
        n = columns if d.n > 4 * self.column_step else d.n  # Whole rows of sums leave faster.
        self.sides = self._lines("a", planes.a, d.m, d.m), self._lines("b", planes.b, d.n, n)

        moduli = tuple(each.modulus for each in planes.a) if self.reduces and planes.period else ()
        largest = d.k * (128 if planes.period else 255) ** 2
        format = Format.int8 if moduli else Format.int32 if largest <= Format.int32.largest else Format.int64
        self.sums = Storage.dense(format, (*d.batch, planes.count, d.m, columns))
        self.sizes = Storage.dense(Format.bfloat16, (*d.batch, 1, d.m, columns))

        def multiplication(products: Products, slot: str, sums: Storage, first: int = 0) -> _Multiplication:
            own = GemmDescriptor(
                d.m,
                n,
                self.sides[0].magnitudes.shape[-1] if slot == "sizes" else d.k,
                *products.formats,
                out_format=sums.format,
                a_layout=self.k_major[0],
                b_layout=self.k_major[1],
                batch=(*d.batch, products.count),
                epilogue=ResidueEpilogue(moduli=moduli) if sums.format is Format.int8 else None,
            )
            return _Multiplication(select(own), own, products, slot, sums, first * sums.strides[-3])

        self._multiplications = [
            multiplication(each, "plane sums", self.sums, place) for place, each in enumerate(planes.products)
        ]
        if self.is_guarded:
            self._multiplications.append(multiplication(Products((0, 0), 1), "sizes", self.sizes))

    def split(self, side: Lines, source: Storage) -> Sequence[Step]:
        """The steps that fill an operand's slots."""
        raise NotImplementedError

    def rebuild(self, operands: Operands) -> Sequence[Step]:
        """The steps from the planes' sums to the result."""
        raise NotImplementedError

    @property
    def int8_programs(self) -> list[Program[Any]]:
        """In order."""
        return [each.program for each in self._multiplications]

    @property
    def pass_names(self) -> tuple[str, ...]:
        kind = "residues" if self.planes.period else "bytes"
        names = [f"convert {side.name} to K-major {side.format}" for side in self.sides if side.copy]
        names += [f"split {side.name} into {len(side.planes)} planes of {kind}" for side in self.sides]
        guard = ["multiply the magnitudes", "sum in order where the guard fails"]
        return *names, *guard * self.is_guarded, f"rebuild the sums from {self.planes.count} int8 products"

    @property
    def sku(self) -> KernelSku:
        own = self.int8_programs[0].sku
        return gemm_sku(
            self.descriptor,
            backend=own.backend,
            architecture=own.architecture,
            kernel=own.kernel,
            instruction=own.instruction,
            passes=self.pass_names,
        )

    @property
    def accuracy(self) -> Accuracy:
        return dataclasses.replace(
            self.int8_programs[0].accuracy,
            descriptor=self.descriptor,
            bit_stable=True,
            relative_sum_error=rounded_sum_error(self.descriptor),
        )

    def explain(self) -> list[str]:
        own = [line for line in self.int8_programs[0].explain() if not line.lower().startswith(("pass", "workspace"))]
        return [*own, *(f"pass: {each}" for each in self.pass_names)]

    @property
    def scratch(self) -> dict[str, int]:
        slots = {"plane sums": self.sums.extent[1], "sizes": self.is_guarded * self.sizes.extent[1]}
        for side in self.sides:
            arrays = {"planes": side.bytes, "copy": side.copy}
            arrays |= {"magnitudes": side.magnitudes, "lines": side.facts} if self.is_guarded else {}
            slots |= {f"{side.name}.{name}": _padded_bytes(each) for name, each in arrays.items() if each}
        return shared_scratch(slots, *(program.scratch for program in self.int8_programs))

    def bind_apart(self, operands: Operands) -> tuple[Binding, Binding]:
        for_a, for_b = (self.split(side, side.source(operands)) for side in self.sides)
        products = [step for each in self._multiplications for step in self._multiply(each).steps]
        return Binding(for_b), Binding([*for_a, *products, *self.rebuild(operands)])

    def _multiply(self, multiplication: _Multiplication) -> Binding:
        program, d, products, slot, sums, offset = multiplication
        arrays, offsets = {"out": sums._replace(shape=(*d.batch, d.m, d.n))}, {"out": offset}
        for side, format, first in zip(self.sides, products.formats, products.first, strict=True):
            stack = side.magnitudes if slot == "sizes" else side.bytes
            *batch, _, lines, k = stack.shape
            planes = stack._replace(format=format, shape=(*batch, products.count, lines, k))
            planes = broadcast(planes, (*d.batch, lines, k))
            arrays[side.name] = planes if side.name == "a" else planes.mT
            offsets[side.name] = first * stack.strides[-3]
        binding = program.bind({name: Operand(each) for name, each in arrays.items()})
        kind = "magnitudes" if slot == "sizes" else "planes"
        return binding.shifted(offsets).renamed({"a": f"a.{kind}", "b": f"b.{kind}", "out": slot})

    def _lines(self, name: Literal["a", "b"], planes: tuple[Plane, ...], lines: int, padded_lines: int) -> Lines:
        d = self.descriptor
        given, layout = (d.a_format, d.a_layout) if name == "a" else (d.b_format, d.b_layout)
        format, batch = d.sum_format if self.is_guarded else given, layout.distinct(d.batch)
        is_readable = format is given and self.k_major[name == "b"].admits(layout)
        is_readable |= self.reads_any_integers and not self.is_guarded
        return Lines(
            name,
            format,
            planes,
            None if is_readable else _padded(format, (*batch, lines, d.k)),
            _padded(Format.int8, (*batch, len(planes), padded_lines, d.k)),
            _padded(Format.int8, (*batch, 1, padded_lines, -(-d.k // 4))),
            Storage.dense(Format.int64, (*batch, 1, round_up(lines, self.column_step))),
        )


def _padded(format: Format, shape: tuple[int, ...]) -> Storage:
    """Long rows start on a cache line."""
    size = format.bits // 8
    columns = round_up(shape[-1] * size, 128 if shape[-1] * size > 1024 else FULL_ALIGNMENT) // size
    return Storage.dense(format, (*shape[:-1], columns))._replace(shape=shape)


def _padded_bytes(storage: Storage) -> int:
    return math.prod(storage.shape[:-1]) * storage.strides[-2]
