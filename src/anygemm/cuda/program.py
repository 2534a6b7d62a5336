"""The passes around a main kernel: conversions and row counts before it, and after it one that finishes its sums."""

import functools
import math
from typing import NamedTuple

from anygemm.contract.accuracy import Accuracy
from anygemm.contract.descriptor import Epilogue, ResidueEpilogue
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.operand import Operands
from anygemm.contract.program import Pass, Program
from anygemm.contract.rows import Count, Formula
from anygemm.contract.sku import KernelSku, gemm_sku
from anygemm.cuda import strict
from anygemm.cuda.accuracy import accuracy_of
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, numbers_type, scaling_type
from anygemm.cuda.conversion import conversion_launch, row_counts_launch
from anygemm.cuda.parameters import Placed, Problem, batch_rank, ceil_div, problem_traits
from anygemm.cuda.pipelines.kernel import Kernel
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Launch
from anygemm.cuda.target import Target
from anygemm.cuda.task import Side
from anygemm.forks import lazy
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format

_FINISH_THREADS = 256
_FINISH_RUN = 8  # Elements that end on a byte in every format.


class Frame(NamedTuple):
    """The arrays of a run, with "b" and "gate" as `[n, k]`. A pass leaves what it makes in `placed`."""

    given: Operands
    placed: dict[str, Placed]
    m: Count


def scratch_matrix(slot: str, format: Format, shape: tuple[int, ...], row_stride: int = 0) -> tuple[Placed, int]:
    """A stack of matrices in a scratch slot, and its bytes."""
    storage = Storage.dense(format, shape)
    padded = Storage.dense(Format.uint8, (*shape[:-1], row_stride or storage.strides[-2]))
    storage = storage._replace(strides=(*padded.strides[:-1], storage.slot_bytes))
    return Placed(storage, Address(slot), FULL_ALIGNMENT), math.prod(padded.shape)


class KernelProgram(Program[Frame]):
    """What products and searches share: a main kernel, and the passes that ready its operands."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        task = self._task = kernel.task
        d = task.descriptor
        self._is_empty = 0 in (d.m, d.n, *task.result_batch)
        self._multiplies = not self._is_empty and d.k > 0 and 0 not in d.batch

    def explain(self) -> list[str]:
        target = self._task.target
        return [
            f"target: {target.name} ({target.architecture}, {target.multiprocessors} SMs)",
            f"kernel: {self.sku.kernel}, with {self.sku.instruction}",
            *self.kernel.explain(),
            *(f"pass: {each}" for each in self.sku.passes),
        ]

    def frame(self, operands: Operands, rows: Formula | None) -> Frame:
        d = self._task.descriptor
        given = {name: each.mT if name in ("b", "gate") else each for name, each in operands.items()}
        layouts = {"a": d.a_layout, "b": d.b_layout, "out": d.out_layout, "c": d.c_layout, "gate": d.gate_layout}
        placed = {}
        for name, operand in given.items():
            alignment = min(layout.alignment, FULL_ALIGNMENT) if (layout := layouts.get(name)) else 1
            placed[name] = Placed(operand.storage, Address(name), alignment, rows if name in ("a", "out") else None)
        return Frame(given, placed, d.m if rows is None else rows)

    def operand_passes(self) -> list[Pass[Frame]]:
        """Each operand's conversion and row counts, where the kernel needs them."""
        passes = []
        for side in self._task.sides if self._multiplies else ():
            if not self.kernel.reads(side):
                shape, math_format = (*side.batch, side.rows, side.k), side.widening.math
                slot, order = f"{side.slot}.copy", "K"
                if side.name in self.kernel.turned_copies:
                    stride = round_up(side.rows * math_format.bits // 8, 128)
                    turned, size = scratch_matrix(slot, math_format, (*side.batch, side.k, side.rows), stride)
                    copy, order = turned.mT, "M" if side.name == "a" else "N"
                else:
                    copy, size = scratch_matrix(slot, math_format, shape, side.copy_stride)
                verb = "dequantize" if side.widening.scaling else "convert"
                name = f"{verb} {side.slot} to {order}-major {math_format}"
                passes.append(Pass((name,), functools.partial(self._convert, side, copy), {copy.address.slot: size}))
            if self._task.route.uses_row_counts:
                passes.append(self.counting_pass(side))
        return passes

    def counting_pass(self, side: Side) -> Pass[Frame]:
        """Counts the set bits of each row, into the slot "a.counts" or "b.counts"."""
        slot, architecture = f"{side.name}.counts", self._task.target.architecture
        counts, size = scratch_matrix(slot, Format.int32, (*side.batch, 1, side.rows))

        def bind(frame: Frame) -> list[Launch]:
            frame.placed[slot] = counts
            return [row_counts_launch(_distinct(side, frame), counts, architecture)] if self._multiplies else []

        return Pass((f"count the bits of {side.name}",), bind, {slot: size})

    def _convert(self, side: Side, copy: Placed, frame: Frame) -> list[Launch]:
        source, widening = _distinct(side, frame), side.widening
        scales = frame.given[side.slot]._replace(scaling=widening.scaling) if widening.scaling else None
        copy = frame.placed[side.slot] = copy._replace(open_rows=source.open_rows)
        launch = conversion_launch(
            source,
            copy,
            self._task.target.architecture,
            copies=widening.keeps_bits,
            meaning=widening.meaning,
            scales=scales,
            writes_columns=side.name in self.kernel.turned_copies,
        )
        return [launch]

    def problem(self, frame: Frame, split_stride: int = 0) -> Problem:
        """The arguments of the main kernel, once the passes before it are bound."""
        d, kernel, placed = self._task.descriptor, self.kernel, frame.placed
        slots = "a", "b", "gate", "a.counts", "b.counts"
        a, b, gate, a_counts, b_counts = (placed[slot].repeated(d.batch) if slot in placed else None for slot in slots)
        return Problem(
            m=frame.m,
            n=d.n,
            k=d.k,
            k_bytes=self._task.k_bytes,
            batch=d.batch,
            splits=kernel.splits if self._multiplies else 0,
            split_steps=kernel.split_steps,
            split_stride=split_stride,
            a=a,
            b=b,
            out=placed["out"],
            c=placed.get("c"),
            bias=placed.get("bias"),
            a_counts=a_counts,
            b_counts=b_counts,
            offsets=placed.get("offsets"),
            a_scales=frame.given["a"],
            b_scales=frame.given["b"],
            gate=gate,
            gate_scales=frame.given.get("gate"),
            a_rows=placed["a_rows"].address if "a_rows" in placed else None,
        )

    def epilogue_constants(self, problem: Problem, raw: bool = False) -> Constants:
        """The constants of `gemm/problem.cuh` and `gemm/epilogue.cuh`. With `raw`, the sums are stored as they are."""
        route, d = self._task.route, self._task.descriptor
        epilogue = Epilogue() if raw else d.epilogue
        c = problem.c if epilogue.c_format else None
        moduli = epilogue.moduli if isinstance(epilogue, ResidueEpilogue) else (0,)
        scalings = {}
        for operand in self._task.operands:
            # With K = 0 there may be no scales to read, and the sum is zero anyway.
            late = operand.scales.late if self._multiplies and not raw else None
            scalings[f"{operand.name.upper()}LateScaling"] = scaling_type(late)
            scalings[f"{operand.name.upper()}BlockScaling"] = scaling_type(self.kernel.block_scaling(operand))
        return {
            **scalings,
            "Sum": SUM_TYPES[route.accumulator],
            "OutFormat": format_type(route.accumulator if raw else d.out_format),
            "EpilogueFormat": format_type(d.epilogue_format),
            "CFormat": format_type(epilogue.c_format or Format.float32),
            "BiasFormat": format_type(epilogue.bias_format or Format.float32),
            "HAS_ALPHA": epilogue.alpha,
            "HAS_C": c is not None,
            "C_IS_FACTOR": epilogue._c_is_factor,
            "HAS_BIAS": epilogue.bias_format is not None,
            "C_ALIGNMENT": c.element_alignment if c else 1,
            "ACTIVATION": f"Activation::{(epilogue.activation or 'none').upper()}",
            "USES_ROW_COUNTS": route.uses_row_counts and self._multiplies and not raw,
            "SIGN_PRODUCT": route.bit_op == "sign" and not raw,
            "Moduli": numbers_type("int", moduli),
            "Inverses": numbers_type("int", (each and round(2**32 / each) for each in moduli)),
            "SUM_EXPONENT": 0 if raw else route.sum_exponent,
            **problem_traits(d.epilogue.gate, problem.a_rows is not None),
            "GROUPED": d.grouped,
            "BATCH_RANK": batch_rank(d.batch),
        }


class CudaProgram(KernelProgram):
    """A product."""

    @lazy
    def passes(self) -> list[Pass[Frame]]:
        if not self._multiplies:  # With K = 0, all that is left is the epilogue of a zero sum.
            return [] if self._is_empty else [Pass((), self._finish_nothing)]
        if not self.kernel.needs_finish:
            return [*self.operand_passes(), Pass((), self._multiply)]
        task, d, splits = self._task, self._task.descriptor, self.kernel.splits
        shape = (*task.result_batch, d.m, round_up(d.n, _FINISH_RUN))
        sums, size = scratch_matrix("sums", task.route.accumulator, shape)
        return [
            *self.operand_passes(),
            Pass((), functools.partial(self._sum, sums, size), {"sums": splits * size}),
            Pass((f"finish the sums of {splits} range(s) of K",), functools.partial(self._finish, size)),
        ]

    @lazy
    def sku(self) -> KernelSku:
        return gemm_sku(
            self._task.descriptor,
            backend="cuda",
            architecture=self._task.target.architecture,
            kernel=self.kernel.name,
            instruction=self.kernel.instruction,
            passes=self.pass_names,
        )

    @property
    def accuracy(self) -> Accuracy:
        return accuracy_of(self.kernel)

    def explain(self) -> list[str]:
        task, lines = self._task, super().explain()
        for operand in task.operands:
            if self.kernel.block_scaling(operand):
                place = "at each promotion" if task.scales_at_promotion else "in registers"
                lines.append(f"{operand.name}: block scales apply {place}")
            if operand.scales.late:
                lines.append(f"{operand.name}: scales that are constant along K apply in the epilogue")
        if task.route.sum_exponent:
            lines.append(f"narrow floats are summed exactly, as whole multiples of 2^{task.route.sum_exponent}")
        if task.promotes:
            lines.append("fp8 sums move to float32 at least every 128 elements")
        return lines

    def _multiply(self, frame: Frame) -> list[Launch]:
        problem = self.problem(frame)
        return [self.kernel.launch(problem, self.epilogue_constants(problem))]

    def _sum(self, sums: Placed, split_stride: int, frame: Frame) -> list[Launch]:
        """The main kernel, which leaves the raw sums of each range of K."""
        problem = self.problem(frame, split_stride)
        sums = frame.placed["sums"] = sums.repeated(problem.batch)._replace(open_rows=problem.out.open_rows)
        return [self.kernel.launch(problem._replace(out=sums), self.epilogue_constants(problem, raw=True))]

    def _finish(self, split_stride: int, frame: Frame) -> list[Launch]:
        return [self._finish_launch(self.problem(frame, split_stride)._replace(a=frame.placed["sums"], b=None))]

    def _finish_nothing(self, frame: Frame) -> list[Launch]:
        return [self._finish_launch(self.problem(frame)._replace(a=None, b=None))]

    def _finish_launch(self, problem: Problem) -> Launch:
        task, accumulator, run = self._task, self._task.route.accumulator, self.kernel.run_splits
        teams = strict.finish_teams(ceil_div(problem.splits, run))
        constants = {
            **self.epilogue_constants(problem),
            "SumFormat": format_type(accumulator),
            "TotalFormat": format_type(Format.int64 if problem.k > task.route.longest_sum else accumulator),
            "RUN_SPLITS": run,
            "TEAMS": teams,
        }
        return finish_launch("passes/finish.cuh", problem, constants, task.target, 128 // accumulator.bits, teams)


def finish_launch(
    file: str, problem: Problem, constants: Constants, target: Target, width: int, teams: int = 1
) -> Launch:
    """A launch of a kernel that is built on `passes/result_run.cuh`. `teams` threads share each run."""
    out, packs = problem.out.storage.format, problem.out.storage.packed_axis is not None
    width = _FINISH_RUN if packs else width
    constants = {
        **constants,
        # ml_dtypes gives each narrow value a byte.
        "OutSlot": format_type(Format.uint8 if out.is_packed and not packs else out),
        **problem.out.run_constants(),
        "WIDTH": width,
        "THREADS": _FINISH_THREADS,
    }
    runs = (1 if problem.offsets else math.prod(problem.batch)) * problem.m * ceil_div(problem.n, width)
    source, across = KernelSource(file, config_header(constants), target.architecture), _FINISH_THREADS // teams
    return Launch(source, ceil_div(runs, across), (across, teams), problem.fields())


def _distinct(side: Side, frame: Frame) -> Placed:
    """An operand without the matrices that repeat."""
    matrix = frame.placed[side.slot]
    return matrix._replace(storage=matrix.storage._replace(shape=(*side.batch, side.rows, side.k)))
