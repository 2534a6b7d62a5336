"""The passes of one product: conversions, row counts, the main kernel, and the one that finishes its sums."""

import math

from anygemm.contract.descriptor import Epilogue
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.program import Geometry, Runner
from anygemm.contract.scaling import NO_SCALES, Scales
from anygemm.contract.sku import gemm_sku
from anygemm.cuda.accuracy import precision_guarantee
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, scaling_type
from anygemm.cuda.conversion import conversion_launch, row_counts_launch
from anygemm.cuda.parameters import Placed, PlacedScales, Problem, batch_rank, ceil_div
from anygemm.cuda.pipelines.kernel import Kernel
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Launch, Launcher
from anygemm.cuda.task import Operand
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format

_WORKSPACE = len(Geometry._fields)  # Its place among the pointers.
_FINISH_THREADS = 256
_FINISH_RUN = 8  # Elements that end on a byte in every format.


class CudaProgram:
    """A kernel, the passes around it, and the workspace that joins them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        task = self._task = kernel.task
        d = task.descriptor
        self._is_empty = 0 in (d.m, d.n, *task.result_batch)
        self._multiplies = not self._is_empty and d.k > 0 and 0 not in d.batch
        self.workspace_size = 0
        self._copies: dict[str, Placed] = {}
        self._counts: dict[str, Placed] = {}
        self._sums: Placed | None = None
        self._split_stride = 0

        passes = []
        for operand in task.operands if self._multiplies else ():
            if not kernel.reads(operand):
                math_format, shape = operand.widening.math, (*operand.batch, operand.rows, d.k)
                self._copies[operand.name] = self.reserve(math_format, shape, operand.copy_stride)
                verb = "dequantize" if operand.widening.scaling else "convert"
                passes.append(f"{verb} {operand.name} to K-major {math_format}")
            if task.route.uses_row_counts:
                self._counts[operand.name] = self.reserve(Format.int32, (*operand.batch, 1, operand.rows))
                passes.append(f"count the bits of {operand.name}")
        if self._multiplies and kernel.needs_finish:
            start = round_up(self.workspace_size, 256)
            self._sums = self.reserve(task.route.accumulator, (*task.result_batch, d.m, round_up(d.n, _FINISH_RUN)))
            self._split_stride = self.workspace_size - start
            self.workspace_size = start + kernel.splits * self._split_stride
            passes.append(f"finish the sums of {kernel.splits} range(s) of K")

        self.precision_guarantee = precision_guarantee(kernel)
        self.sku = gemm_sku(
            d,
            backend="cuda",
            architecture=task.target.architecture,
            kernel=kernel.name,
            instruction=kernel.instruction,
            passes=tuple(passes),
        )

    def reserve(self, format: Format, shape: tuple[int, ...], row_stride: int | None = None) -> Placed:
        """A stack of matrices at the end of the workspace."""
        storage = Storage.dense(format, shape)
        row_stride = row_stride or storage.strides[-2]
        padded = Storage.dense(Format.uint8, (*shape[:-1], row_stride))
        offset = round_up(self.workspace_size, 256)
        self.workspace_size = offset + math.prod(padded.shape)
        storage = storage._replace(strides=(*padded.strides[:-1], storage.slot_bytes))
        return Placed(storage, Address(_WORKSPACE, offset), FULL_ALIGNMENT)

    def explain(self) -> list[str]:
        """One line for each choice made."""
        task = self._task
        lines = [
            f"target: {task.target.name} ({task.target.architecture}, {task.target.multiprocessors} SMs)",
            f"kernel: {self.sku.kernel}, with {self.sku.instruction}",
            *self.kernel.explain(),
            *(f"pass: {each}" for each in self.sku.passes),
        ]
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

    def bind(self, geometry: Geometry, scales: tuple[Scales, Scales] = NO_SCALES) -> Runner:
        """Fix the strides, and compile and load the kernels."""
        target = self._task.target
        if target.device is None:
            raise Unsupported(f"this plan is for sm_{target.capability} in general; select it for 'cuda' to run it")
        return Launcher(target.device, self.launches(geometry, scales))

    def launches(self, geometry: Geometry, scales: tuple[Scales, Scales] = NO_SCALES) -> list[Launch]:
        """The launches of one run, in order."""
        if self._is_empty:
            return []
        launches, problem = self.preparation(geometry, scales)
        if not self._multiplies:
            return [self._finish(problem._replace(a=None, b=None))]
        if self._sums is None:
            return [*launches, self.kernel.launch(problem, self.epilogue_constants(problem))]
        sums = self._sums.repeated(problem.batch)
        main = self.kernel.launch(problem._replace(out=sums), self.epilogue_constants(problem, raw=True))
        return [*launches, main, self._finish(problem._replace(a=sums, b=None))]

    def preparation(self, geometry: Geometry, scales: tuple[Scales, Scales]) -> tuple[list[Launch], Problem]:
        """The launches before the main kernel, and the problem that they leave for it."""
        task, kernel, d = self._task, self.kernel, self._task.descriptor
        layouts = {"a": d.a_layout, "b": d.b_layout, "out": d.out_layout, "c": d.c_layout}
        given = {
            name: Placed(storage, Address(index), min(layout.alignment, 16) if (layout := layouts.get(name)) else 1)
            for index, (name, storage) in enumerate(zip(Geometry._fields, geometry, strict=True))
            if storage is not None
        }
        launches: list[Launch] = []
        a, b = given["a"], given["b"].mT
        a_scales = PlacedScales(d.a_scaling, scales[0], _WORKSPACE + 1) if d.a_scaling else None
        b_scales = (
            PlacedScales(d.b_scaling, scales[1], _WORKSPACE + 1 + len(Scales._fields)).mT if d.b_scaling else None
        )
        if self._multiplies:
            a = self._prepare(task.operands[0], a, a_scales, launches)
            b = self._prepare(task.operands[1], b, b_scales, launches)
        counts = {name: each.repeated(d.batch) for name, each in self._counts.items()}
        return launches, Problem(
            d.m,
            d.n,
            d.k,
            task.k_bytes,
            d.batch,
            kernel.splits if self._multiplies else 0,
            kernel.split_steps,
            self._split_stride,
            a,
            b,
            given["out"],
            given.get("c"),
            given.get("bias"),
            counts.get("a"),
            counts.get("b"),
            given.get("offsets"),
            a_scales,
            b_scales,
        )

    def _prepare(self, operand: Operand, matrix: Placed, scales: PlacedScales | None, launches: list[Launch]) -> Placed:
        """Add an operand's passes, and return what the main kernel reads."""
        architecture, widening = self._task.target.architecture, operand.widening
        matrix = matrix._replace(storage=matrix.storage._replace(shape=(*operand.batch, operand.rows, operand.k)))
        if copy := self._copies.get(operand.name):
            applied = scales._replace(scaling=widening.scaling) if scales and widening.scaling else None
            launches.append(
                conversion_launch(
                    matrix, copy, architecture, copies=widening.keeps_bits, reading=widening.reading, scales=applied
                )
            )
            matrix = copy
        if counts := self._counts.get(operand.name):
            launches.append(row_counts_launch(matrix, counts, architecture))
        return matrix.repeated(self._task.descriptor.batch)

    def epilogue_constants(self, problem: Problem, raw: bool = False) -> Constants:
        """The constants of `problem.cuh` and `epilogue.cuh`. With `raw`, the sums are stored as they are."""
        route, d = self._task.route, self._task.descriptor
        epilogue = Epilogue() if raw else d.epilogue
        c = problem.c if epilogue.c_format else None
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
            "HAS_BIAS": epilogue.bias_format is not None,
            "C_ALIGNMENT": c.element_alignment if c else 1,
            "ACTIVATION": f"Activation::{(epilogue.activation or 'none').upper()}",
            "USES_ROW_COUNTS": bool(self._counts) and not raw,
            "SIGN_PRODUCT": route.bit_op == "sign" and not raw,
            "SUM_EXPONENT": 0 if raw else route.sum_exponent,
            "GROUPED": d.grouped,
            "BATCH_RANK": batch_rank(d.batch),
        }

    def _finish(self, problem: Problem) -> Launch:
        task, d = self._task, self._task.descriptor
        accumulator, packs = task.route.accumulator, problem.out.storage.packed_axis is not None
        width = _FINISH_RUN if packs else 128 // accumulator.bits
        constants = {
            **self.epilogue_constants(problem),
            "SumFormat": format_type(accumulator),
            "TotalFormat": format_type(Format.int64 if d.k > task.route.longest_sum else accumulator),
            # ml_dtypes gives each narrow value a byte.
            "OutSlot": format_type(Format.uint8 if d.out_format.is_packed and not packs else d.out_format),
            "OUT_ALIGNMENT": problem.out.element_alignment,
            "WIDTH": width,
            "THREADS": _FINISH_THREADS,
        }
        threads = math.prod(task.result_batch) * d.m * ceil_div(d.n, width)
        source = KernelSource("finish.cuh", config_header(constants), task.target.architecture)
        return Launch(source, ceil_div(threads, _FINISH_THREADS), (_FINISH_THREADS, 1), problem.fields())
