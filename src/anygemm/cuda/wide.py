"""The passes of a wide product through int8: `kernels/wide/`."""

import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Callable

from anygemm.contract.descriptor import GemmDescriptor, changed
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.operand import Operands
from anygemm.contract.preference import Preference
from anygemm.contract.residues import FRACTION_BITS, SQUARES_BITS, Plane, nearest_residue, tolerance_of
from anygemm.contract.wide import Lines, WideProgram
from anygemm.cuda import costs
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, numbers_type
from anygemm.cuda.conversion import conversion_launch
from anygemm.cuda.parameters import (
    Placed,
    Problem,
    batch_fields,
    batch_rank,
    ceil_div,
    matrix_fields,
    power_of_two,
)
from anygemm.cuda.pipelines import mma_sync
from anygemm.cuda.program import CudaProgram, finish_launch, scratch_matrix
from anygemm.cuda.routes import find_route
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.cuda.target import Target
from anygemm.cuda.task import Task
from anygemm.forks import lazy
from anygemm.formats.storage import Storage
from anygemm.formats.strides import drop_axis
from anygemm.formats.table import Format

WANTED_BYTES = 1_950_000_000  # Of scratch memory.
_PARTS = {Format.complex64: Format.float32, Format.complex128: Format.float64}
_RUN_BYTES = 64
_THREADS = 256


class CudaWideProgram(WideProgram):
    """Sums that the guard does not pass go to the slot "ordered"."""

    reduces = True
    reads_any_integers = False
    column_step = FULL_ALIGNMENT

    def __init__(
        self, descriptor: GemmDescriptor, target: Target, select: Callable[[GemmDescriptor], CudaProgram]
    ) -> None:
        super().__init__(descriptor, select)
        self._target, d = target, descriptor
        self._ordered, self._ordered_bytes = scratch_matrix(
            "ordered", d.sum_format, (*d.batch, d.m, self.sums.shape[-1])
        )

    @property
    def scratch(self) -> dict[str, int]:
        return super().scratch | {"ordered": self.is_guarded * self._ordered_bytes}

    def cycles(self) -> float:
        """An estimate of its time, if the guard passes."""
        d, cost = self.descriptor, costs.Memory
        moved = self.sums.extent[1] + math.prod(d.batch) * d.m * d.n * d.out_format.bits / 8
        for side in self.sides:
            moved += side.bytes.extent[1] * (1 + side.format.bits / 8 / len(side.planes) * (3 if side.copy else 1))
        passes = 3 * cost.launch + moved / (cost.rate * self._target.multiprocessors)
        return passes + sum(each.kernel.cycles() for each in self.int8_programs if isinstance(each, CudaProgram))

    def split(self, side: Lines, source: Storage) -> list[Launch]:
        d, architecture = self.descriptor, self._target.architecture
        alignment = min((d.a_layout if side.name == "a" else d.b_layout).alignment, FULL_ALIGNMENT)
        given, launches = Placed(source, Address(side.name), alignment), []
        if side.copy:
            copy = _placed(side.copy, side.slot)
            launches.append(conversion_launch(given, copy, architecture, copies=source.format is side.format))
            given = copy
        part = _PARTS.get(side.format, side.format)
        width = min(8 * _RUN_BYTES // side.format.bits, 16)
        team = min(power_of_two(ceil_div(d.k, width)), _THREADS)
        *batch, rows, _ = source.shape
        starts, weights = zip(
            *(_byte_weights(each, part, part is not side.format) for each in side.planes), strict=True
        )
        constants: Constants = {
            "PartFormat": format_type(part),
            "PARTS": side.format.bits // part.bits,
            "WIDTH": width,
            "TEAM": team,
            "THREADS": _THREADS,
            "SQUARES_BITS": SQUARES_BITS.get(side.format, 0),
            "PlaneModuli": numbers_type("int", (each.modulus for each in side.planes)),
            "Starts": numbers_type("int", starts),
            "ByteWeights": numbers_type("int", itertools.chain(*weights)),
            "BATCH_RANK": batch_rank(d.batch),
        }
        stacks = {"planes": side.bytes, "magnitudes": side.magnitudes}
        written = [_placed(drop_axis(each, -3), f"{side.name}.{name}") for name, each in stacks.items()]
        matrices = [field for each in (given, *written, _lines(side)) for field in matrix_fields(each, d.batch)]
        sizes = [*batch_fields(tuple(batch)), math.prod(batch), rows, d.k, side.bytes.strides[-3]]
        blocks = ceil_div(math.prod(batch) * rows, _THREADS // team)
        kernel = KernelSource("wide/split.cuh", config_header(constants), architecture)
        return [*launches, Launch(kernel, blocks, (_THREADS, 1), [*matrices, *sizes])]

    def rebuild(self, operands: Operands) -> list[Launch]:
        d, planes = self.descriptor, self.planes
        # The ordinary program for the operands as the passes read them has the epilogue, and the sums in order.
        frame = self._ordinary.frame(operands, None)
        for side in self.sides:
            if side.copy:
                frame.placed[side.name] = _placed(side.copy, side.slot)
        problem = self._ordinary.problem(frame, self.sums.strides[-3])
        sizes = _placed(drop_axis(self.sizes, -3), "sizes")
        guard = [field for each in (*map(_lines, self.sides), sizes) for field in matrix_fields(each, d.batch)]
        guard += struct.unpack("q", struct.pack("d", tolerance_of(d)))
        constants: Constants = {
            **self._ordinary.epilogue_constants(problem),
            "Sum": SUM_TYPES[d.sum_format],
            "PlaneFormat": format_type(self.sums.format),
            "PLANES": planes.count,
            "FRACTION_BITS": FRACTION_BITS,
            "Weights": numbers_type("int", planes.weight_words),
            "Fractions": numbers_type("int", planes.fractions),
            "Period": numbers_type("int", planes.words(planes.period)),
        }
        sums = problem._replace(a=_placed(drop_axis(self.sums, -3), "plane sums"), b=self._ordered)
        width = 8 if planes.count * self.sums.slot_bytes <= 10 else 4
        last = finish_launch("wide/rebuild.cuh", sums, constants, self._target, width)
        launches = [self._in_order(problem), last] if self.is_guarded else [last]
        return [_with_fields(each, guard) for each in launches]

    @lazy
    def _ordinary(self) -> CudaProgram:
        d, capability = self.descriptor, self._target.capability
        formats = {"a_format": self.sides[0].format, "b_format": self.sides[1].format}
        read = changed(d, a_layout=self.k_major[0], b_layout=self.k_major[1], **formats)
        # Only Hopper's float64 tensor cores have been seen to round as a chain of fused multiply-adds does.
        route = find_route(read, capability, mma_sync.UNITS if capability == 90 else ("cuda cores",))
        assert route is not None
        task = Task(read, self._target, Preference(), route, is_one_chain=True)
        return CudaProgram(min(mma_sync.candidates(task), key=lambda kernel: kernel.cycles()))

    def _in_order(self, problem: Problem) -> Launch:
        constants = self._ordinary.epilogue_constants(problem, raw=True)
        launch = self._ordinary.kernel.launch(problem._replace(out=self._ordered), constants)
        return dataclasses.replace(launch, source=dataclasses.replace(launch.source, file="wide/ordered.cuh"))


def _placed(storage: Storage, slot: str) -> Placed:
    return Placed(storage, Address(slot), FULL_ALIGNMENT)


def _lines(side: Lines) -> Placed:
    return _placed(side.facts, f"{side.name}.lines")


def _with_fields(launch: Launch, fields: list[Field]) -> Launch:
    return dataclasses.replace(launch, fields=[*launch.fields, *fields])


@functools.cache
def _byte_weights(plane: Plane, part: Format, is_complex: bool) -> tuple[int, list[int]]:
    """What `write_planes` starts from, and each byte's weight, four to a word."""
    size, start, words = part.bits // 8, 0, list[int]()
    for factor in (1, plane.root)[: 1 + is_complex]:
        weights = [factor * 256**byte >> 8 * plane.byte for byte in range(size)]
        start -= 128 * weights[-1] * (part.lowest < 0)
        residues = [nearest_residue(each, plane.modulus) for each in weights] + [0] * (-size % 4)
        words += struct.unpack(f"<{len(residues) // 4}i", struct.pack(f"{len(residues)}b", *residues))
    return nearest_residue(start, plane.modulus), words
