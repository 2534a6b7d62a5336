"""A search whose scores come from the sums of a product. The operands are prepared as for one."""

import dataclasses

from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import Pass
from anygemm.contract.rows import Formula
from anygemm.contract.search import SearchDescriptor, search_sku
from anygemm.contract.sku import KernelSku
from anygemm.cuda import costs
from anygemm.cuda.parameters import Placed, Problem
from anygemm.cuda.pipelines.kernel import STRIP_ROWS, TiledKernel
from anygemm.cuda.program import Frame, KernelProgram, scratch_matrix
from anygemm.cuda.runtime.launch import Address, Launch, Scalar
from anygemm.cuda.search.passes import Vectors, norms_launch
from anygemm.cuda.search.rounds import Rounds, Stage, scan_rows
from anygemm.cuda.task import Side
from anygemm.forks import lazy
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


def scan_time(kernel: TiledKernel, queries: int) -> float:
    """The microseconds in which these queries meet all the rows. Testing 16 x 8 sums takes about six cycles."""
    task = kernel.task
    multiplying = queries / 128 * (task.k_bytes / 32 * task.route.instruction.cycles + 6)
    cycles = max(multiplying, task.k_bytes / costs.Memory.rate) * task.descriptor.n
    return cycles / task.target.multiprocessors / costs.CYCLES_PER_MICROSECOND


class CudaSearchProgram(KernelProgram):
    """A scanning kernel, and the passes around it."""

    kernel: TiledKernel

    def __init__(self, descriptor: SearchDescriptor, kernel: TiledKernel, rounds: Rounds, strip_queries: int) -> None:
        super().__init__(kernel)
        self.descriptor, self.rounds, self._strip_queries = descriptor, rounds, strip_queries
        self._interleaves = strip_queries < STRIP_ROWS
        self._counts = (descriptor.metric.on_bits or descriptor.metric.needs_norms) and not descriptor.is_paired

    @lazy
    def passes(self) -> list[Pass[Frame]]:
        (queries, rows), passes = self._task.operands, self.operand_passes()
        if self._counts:
            passes.append(self._norms_pass(queries))
            if not (self._interleaves or self.descriptor.has_row_counts):
                passes.append(self._norms_pass(rows))
        scratch = {"interleaved": self._interleaved[1]} if self._interleaves else {}
        return [*passes, Pass(self.rounds.names, self._scans, scratch | self.rounds.scratch)]

    @lazy
    def sku(self) -> KernelSku:
        return search_sku(
            self.descriptor,
            backend="cuda",
            architecture=self._task.target.architecture,
            kernel=self.kernel.name,
            instruction=self.kernel.instruction,
            passes=self.pass_names,
        )

    @lazy
    def _interleaved(self) -> tuple[Placed, int]:
        """A copy of the queries with a row of ones in each strip, and its bytes."""
        shape = scan_rows(self.rounds.block, self._strip_queries), self.descriptor.product.k
        return scratch_matrix("interleaved", Format.bin, shape, self._task.operands[0].copy_stride)

    def _norms_pass(self, side: Side) -> Pass[Frame]:
        if self.descriptor.is_binary:
            return self.counting_pass(side)
        slot = f"{side.name}.counts"
        counts, size = scratch_matrix(slot, Format.int32, (1, side.rows))

        def bind(frame: Frame) -> list[Launch]:
            frame.placed[slot] = counts
            vectors = Vectors(frame.given[side.name], side.name, side.layout.alignment)
            return [norms_launch(vectors, range(side.rows), slot, Format.int32, self._task.target)] if side.rows else []

        return Pass((f"sum the squares of {side.name}",), bind, {slot: size})

    def explain(self) -> list[str]:
        counting = ["a row of ones among the queries counts the bits of b during each scan"] * self._interleaves
        return [*super().explain(), *counting, *self.rounds.explain()]

    def frame(self, operands: Operands, rows: Formula | None) -> Frame:
        unused = Operand(Storage.dense(self.descriptor.score_format, (1, 1)))
        frame = super().frame({**operands, "out": unused}, rows)
        if self._counts and self.descriptor.has_row_counts and not self._interleaves:
            counts = Storage.dense(Format.int32, (1, self.descriptor.product.n))
            frame.placed["b.counts"] = Placed(counts, Address("row_counts"), 4)
        return frame

    def _scans(self, frame: Frame) -> list[Launch]:
        d, whole, rounds, launches = self.descriptor.product, self.problem(frame), self.rounds, []
        if 0 in (d.m, d.n):  # A range search still reports its count.
            return [] if self.descriptor.k else [rounds.start(range(0))]
        assert whole.a is not None
        for queries in rounds.blocks:
            a = self._interleaved[0] if self._interleaves else some_rows(whole.a, queries.start, len(queries))
            launches.append(rounds.start(queries, (whole.a, a, whole.k_bytes) if self._interleaves else None))
            for stage in rounds.stages:
                launches += [self.scan(whole, a, queries, stage), *rounds.select(queries, stage)]
        return launches

    def scan(self, whole: Problem, a: Placed, queries: range, stage: Stage) -> Launch:
        """The product's own launch for these rows, with the search's epilogue in place of its stores."""
        assert whole.b is not None
        descriptor, task, m, n = self.descriptor, self.kernel.task, a.storage.shape[0], self.rounds.rows_in(stage)
        task = dataclasses.replace(task, descriptor=dataclasses.replace(task.descriptor, m=m, n=n))
        constants = {
            **self.epilogue_constants(whole),
            **self.rounds.constants(stage),
            # Told so for a tile of one strip, the compiler leaves a loop rolled and its fragments in local memory.
            "ONE_STEP": self.kernel.split_steps == 1 and self.kernel.tile_m > STRIP_ROWS,
            "Metric": f"struct {'Bound' if descriptor.is_paired else descriptor.metric.name.title()}",
            "USES_ROW_COUNTS": self._counts,
            "STRIP_QUERIES": self._strip_queries,
            "IS_MASKED": descriptor.is_masked,
            "STORES_PAIRS": descriptor.keeps_all and n % 2 == 0,
        }
        problem = whole._replace(m=m, n=n, a=a, b=some_rows(whole.b, 0, n, stage.row_step))
        launch = dataclasses.replace(self.kernel, task=task).launch(problem, constants)
        # Tensor maps align their struct to 64 bytes.
        words = sum(2 if isinstance(field, Scalar) else 1 for field in launch.fields)
        padding = [0] * (-words % 8) if launch.maps else []
        return dataclasses.replace(
            launch,
            source=dataclasses.replace(launch.source, file=f"search/{self.kernel.pipeline}.cuh"),
            maps=launch.maps[1:],
            fields=[*launch.fields, *padding, *whole.fields(), *self.rounds.fields(queries, stage)],
        )


def some_rows(matrix: Placed, first: int, count: int, step: int = 1) -> Placed:
    """`count` rows of a K-major matrix, `step` apart."""
    (row_stride, slot_stride), (slot, offset) = matrix.storage.strides, matrix.address
    storage = matrix.storage._replace(shape=(count, matrix.storage.shape[1]), strides=(row_stride * step, slot_stride))
    return matrix._replace(storage=storage, address=Address(slot, offset + first * row_stride))
