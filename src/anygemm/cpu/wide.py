"""The passes of a wide product through int8: `native/residues.cpp`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.operand import Operands
from anygemm.contract.program import HostStep
from anygemm.contract.residues import FRACTION_BITS, SQUARES_BITS, may_split_integers, planes_for, tolerance_of
from anygemm.contract.wide import Lines, WideProgram
from anygemm.cpu import matrices
from anygemm.cpu.program import CpuProgram
from anygemm.cpu.settings import get_num_threads, instruction_sets
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native

WANTED_BYTES = 128 << 20  # Of scratch memory. Each call has fresh pages, so more would be slower.
# More products, or smaller ones, take longer than one of 64-bit integers does with AVX-512.
_MOST_PRODUCTS, _LEAST_SIDE = 4, 512


def planes_are_faster(descriptor: GemmDescriptor, instruction_set: str) -> bool:
    """For a product of wide integers."""
    d = descriptor
    if not may_split_integers(d) or min(d.m, d.n, d.k) < _LEAST_SIDE:
        return False
    return instruction_set != "portable" and planes_for(d).count <= _MOST_PRODUCTS


class CpuWideProgram(WideProgram):
    """The last pass takes the residues, and any sums in order."""

    reduces = False
    reads_any_integers = True
    column_step = 1

    def __init__(self, descriptor: GemmDescriptor, instruction_set: str) -> None:
        super().__init__(descriptor, lambda each: CpuProgram(each, instruction_set, batch_invariant=False))
        self._uses_avx2 = instruction_set != "portable" and "avx2" in instruction_sets()
        self._number = native.Number[descriptor.sum_format]

    def split(self, side: Lines, source: Storage) -> list[HostStep]:
        splitter = native.Splitter(
            planes=side.planes,
            squares_bits=SQUARES_BITS.get(side.format, 0),
            is_signed=side.format.lowest < 0,
            uses_avx2=self._uses_avx2,
        )
        matrix, values = matrices.matrix(source), side.copy or source
        arrays = {
            side.name: source,
            side.slot: values,
            f"{side.name}.planes": side.bytes,
            f"{side.name}.magnitudes": side.magnitudes,
            f"{side.name}.lines": side.facts,
        }
        get_num_threads()  # The first call tells the native module.

        def run(bases: dict[str, int], alpha: complex, beta: complex) -> None:
            for at in _each_matrix(source.shape[:-2], arrays, bases):
                splitter.split(
                    matrix,
                    at[side.name],
                    self._number,
                    source.shape[-2:],
                    (at[side.slot] if self.is_guarded else 0, values.strides[-2]),
                    (at[f"{side.name}.planes"], side.bytes.strides[-2]),
                    side.bytes.strides[-3],
                    (at[f"{side.name}.magnitudes"], side.magnitudes.strides[-2]),
                    at[f"{side.name}.lines"],
                )

        return [HostStep(run)]

    def rebuild(self, operands: Operands) -> list[HostStep]:
        d, planes, epilogue = self.descriptor, self.planes, matrices.epilogue(self.descriptor, operands)
        rebuilder = native.Rebuilder(
            moduli=[each.modulus for each in planes.a if planes.period],
            weights=planes.weight_words,
            fractions=planes.fractions,
            period=planes.words(planes.period),
            fraction_bits=FRACTION_BITS,
            has_long_sums=self.sums.format is Format.int64,
            tolerance=tolerance_of(d),
            uses_avx2=self._uses_avx2,
        )
        arrays = {name: operands[name].storage for name in ("out", "c", "bias") if name in operands}
        arrays |= {"plane sums": self.sums, "sizes": self.sizes}
        for side in self.sides:
            arrays |= {side.slot: side.copy or side.source(operands), f"{side.name}.lines": side.facts}

        def run(bases: dict[str, int], alpha: complex, beta: complex) -> None:
            for at in _each_matrix(d.batch, arrays, bases):
                rebuilder.rebuild(
                    epilogue,
                    self._number,
                    (d.m, d.n, d.k),
                    (at["plane sums"], self.sums.strides[-2]),
                    self.sums.strides[-3],
                    (at["sizes"], self.sizes.strides[-2]),
                    (at["a.lines"], at["b.lines"]),
                    [(at[side.slot], arrays[side.slot].strides[-2]) for side in self.sides],
                    (at["out"], at.get("c", 0), at.get("bias", 0)),
                    alpha,
                    beta,
                )

        return [HostStep(run)]


def _each_matrix(batch: tuple[int, ...], arrays: dict[str, Storage], bases: dict[str, int]) -> Iterator[dict[str, int]]:
    """The addresses of each product's arrays. An axis of one entry repeats."""
    for index in np.ndindex(batch):
        yield {
            slot: bases.get(slot, 0)
            + sum(i % size * stride for i, size, stride in zip(index, each.shape, each.strides, strict=False))
            for slot, each in arrays.items()
        }
