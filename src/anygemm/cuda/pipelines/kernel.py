"""What the pipelines have in common."""

import abc
import math
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal, Self, TypeVar

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.contract.preference import Pipeline, Preference
from anygemm.contract.rows import Count
from anygemm.contract.scaling import Scaling
from anygemm.cuda import costs, strict
from anygemm.cuda.constants import Constants
from anygemm.cuda.decoders import Decoder
from anygemm.cuda.parameters import Placed, Problem, ceil_div
from anygemm.cuda.runtime.launch import Launch
from anygemm.cuda.task import Side, Task
from anygemm.errors import Unsupported
from anygemm.formats.table import Format

Axis = Literal["M", "N", "K"]
_Count = TypeVar("_Count", int, Count)

STEP_BYTES = 128  # Of K, in one stage.
STRIP_ROWS = 16
MOST_ROWS = 2**31 - 2**16  # Kernels count rows in 32 bits, and run a tile past the edge.
LOAD_PLANES = 4  # After the threshold of `load_only_last`.

_CACHE_BYTES = 32 * 2**20  # What Hopper's L2 can be counted on to keep.


@dataclass(frozen=True, kw_only=True)
class Kernel(abc.ABC):
    """One candidate for a task's main loop."""

    pipeline: ClassVar[Pipeline]

    task: Task
    splits: int
    split_steps: int
    cluster: int = 1
    cluster_axis: Axis = "M"
    turned_copies: tuple[str, ...] = ()  # The operands that a pass makes contiguous along M or N.

    @abc.abstractmethod
    def reads(self, operand: Side) -> bool:
        """Whether it takes the operand with no conversion pass."""

    @abc.abstractmethod
    def busy_cycles(self) -> float:
        """The time of the busiest SM, if memory kept up."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The pipeline and the tile."""

    @property
    @abc.abstractmethod
    def instruction(self) -> str:
        """The instruction, as PTX spells it."""

    @abc.abstractmethod
    def explain(self) -> list[str]:
        """Its other choices."""

    @abc.abstractmethod
    def launch(self, problem: Problem, epilogue: Constants) -> Launch:
        """The launch, for operands that it reads."""

    @property
    def decoder(self) -> Decoder | None:
        """What decodes weights in its main loop."""
        return None

    @property
    def needs_finish(self) -> bool:
        """Whether it leaves raw sums in the workspace, for `passes/finish.cuh`."""
        return self.splits != 1 or self.task.is_one_chain or self.task.descriptor.out_format.is_packed

    @property
    def run_splits(self) -> int:
        """How many neighbouring splits that pass adds first: the chains of a range of strict float32."""
        k = self.task.descriptor.k
        cuts_chains = self.task.is_strict and self.splits > strict.range_count(k)
        return strict.range_length(k) // strict.CHAIN if cuts_chains else 1

    @property
    def stored_format(self) -> Format:
        """What it writes."""
        return self.task.route.accumulator if self.needs_finish else self.task.descriptor.out_format

    @property
    def resident_blocks(self) -> int:
        """How many blocks run at once, if each fills an SM."""
        multiprocessors = self.task.target.multiprocessors
        # A cluster lies in one group of SMs, and groups differ in size. An H100's 132 SMs hold 30 clusters of four.
        usable = multiprocessors if self.cluster <= 2 else multiprocessors * 10 // 11
        return usable // self.cluster * self.cluster

    @property
    def persistent_blocks(self) -> int | None:
        """The most blocks of a launch, if each goes on to further tiles."""
        return None

    @property
    def joint_columns(self) -> int | None:
        """The columns that its blocks take at a time, if several products can share a launch of it."""
        return None

    @property
    def can_index_a(self) -> bool:
        """Whether its loads can take the rows of a grouped `a` from a list."""
        return False

    @property
    def cluster_constants(self) -> Constants:
        """Those of `gemm/schedule.cuh` and `gemm/ring.cuh`."""
        return {"CLUSTER": self.cluster, "CLUSTER_AXIS": f"Axis::{self.cluster_axis}"}

    @property
    def cluster_text(self) -> str:
        """For `explain`."""
        return f"blocks in a cluster: {self.cluster}" + (f", along {self.cluster_axis}" if self.cluster > 1 else "")

    def for_descriptor(self, descriptor: GemmDescriptor) -> Self:
        """The same choices, for a product with other M or N."""
        return replace(self, task=replace(self.task, descriptor=descriptor))

    def blocks_along(self, axis: Axis) -> int:
        """The extent of a cluster."""
        return self.cluster if axis == self.cluster_axis else 1

    @property
    def variant(self) -> Hashable:
        """Its choices, apart from how K is cut. In one layer, kernels of one variant share their machine code."""
        ignored = ("task", "splits", "split_steps")
        return (
            type(self),
            self.splits > 1,
            *(getattr(self, each.name) for each in fields(self) if each.name not in ignored),
        )

    def tiles_of(self, m: _Count, tile_m: int, tile_n: int) -> _Count:
        """All blocks' shares of all tiles of all ranges of K, for `m` rows; for groups, the most that there can be."""
        rows, columns = tile_m * self.blocks_along("M"), tile_n * self.blocks_along("N")
        return count_tiles(self.task, m, rows, columns) * (self.splits * self.cluster)

    def block_scaling(self, operand: Side) -> Scaling | None:
        """The scales that it applies in its main loop: those that no conversion pass has."""
        return operand.scales.block if self.reads(operand) or not operand.widening.scaling else None

    @property
    @abc.abstractmethod
    def start_cycles(self) -> float:
        """The time in which neither memory nor the tensor cores are busy."""

    @property
    def group_cycles(self) -> float:
        """The time that a block spends on finding its groups."""
        d = self.task.descriptor
        return costs.Schedule.group * d.batch[0] if d.grouped else 0

    def lines_per_row(self, operand: Side) -> float:
        """What 128 bytes of a row cost TMA, against one aligned line, if the rows lie densely."""
        alignment, cost = math.gcd(128, operand.row_bytes) if self.reads(operand) else 128, costs.Memory
        return {128: 1, 64: cost.aligned_64, 32: cost.aligned_32}.get(alignment, cost.aligned_16)

    def waves(self, tiles: int, least_share: float) -> float:
        """A last wave that leaves SMs idle is a little faster, down to `least_share` of a full one."""
        full, rest = divmod(tiles, self.resident_blocks)
        return full + (rest and least_share + (1 - least_share) * rest / self.resident_blocks)

    def cycles(self) -> float:
        """An estimate of the whole product's time, passes included."""
        task, cost = self.task, costs.Memory
        bandwidth = cost.rate * task.target.multiprocessors
        stored = task.result_elements * self.splits * self.stored_format.bits / 8
        moved, passes = cost.stored * stored, 0.0
        if self.needs_finish:
            teams = strict.finish_teams(ceil_div(self.splits, self.run_splits))
            passes += cost.finish + cost.range * self.splits / teams + cost.finished * stored / bandwidth
        for operand in task.sides:
            own, widened = operand.sizes
            reads = self.reads(operand)
            moved += (own if reads else widened) * (task.live_share if operand.name == "b" else 1)
            if not reads:
                short_rows = (operand.row_bytes < 128) * own / max(operand.row_bytes, 1)
                unpacks = operand.widening.source.is_packed and operand.widening.math.bits == 8
                crosses = operand.is_decoded_across and operand.name not in self.turned_copies
                written = widened * (cost.decoded_across if crosses else cost.unpacked if unpacks else 1)
                passes += cost.launch + (own + written + cost.short_row * cost.rate * short_rows) / bandwidth
            passes += cost.launch + widened / bandwidth if task.route.uses_row_counts else 0
        return (
            overlapped(self.busy_cycles(), moved / bandwidth, cost.overlap)
            + self.start_cycles
            + self.group_cycles
            + passes
        )


@dataclass(frozen=True)
class Roles:
    """A block's planes and what each does."""

    partition: PlaneFlowPartition
    flows: tuple[InputLoadFlow, InputLoadFlow]

    @classmethod
    def preferred(cls, preference: Preference, specialised: PlaneFlowPartition, by_default: bool) -> "Roles":
        """The caller's partition and flows. If both are left open, `by_default` says whether to specialise."""
        partition, flows = preference.partition, preference.load_flows
        if partition is None:
            wanted = InputLoadFlow.LOAD_ONLY in flows if flows else by_default
            partition = specialised if wanted else PlaneFlowPartition.main_flow_only()
        if partition.kind == "main_flow_only":
            if flows and InputLoadFlow.LOAD_ONLY in flows:
                raise Unsupported("load_flows asks for LOAD_ONLY, but main_flow_only() has no load planes")
            return cls(partition, (InputLoadFlow.MAIN_ONLY,) * 2)
        if partition.threshold == 0:
            raise Unsupported(f"{partition} leaves one role with no plane; use main_flow_only()")
        return cls(partition, flows or (InputLoadFlow.LOAD_ONLY,) * 2)

    @property
    def load_planes(self) -> int:
        """How many planes only load."""
        kind = self.partition.kind
        return self.partition.threshold if kind == "load_only_first" else LOAD_PLANES if kind == "load_only_last" else 0

    @property
    def fixed_compute_planes(self) -> int | None:
        """How many planes compute, where the partition says so."""
        return self.partition.threshold if self.partition.kind == "load_only_last" else None


@dataclass(frozen=True, kw_only=True)
class TiledKernel(Kernel):
    """A kernel of persistent blocks that stage tiles in shared memory and store strips."""

    roles: Roles
    tile_m: int
    tile_n: int
    stages: int

    @property
    @abc.abstractmethod
    def compute_planes(self) -> int:
        """How many planes multiply."""

    @property
    def planes(self) -> int:
        """The planes of a block."""
        return self.compute_planes + self.roles.load_planes

    @property
    def name(self) -> str:
        return f"{self.pipeline} {self.tile_m}x{self.tile_n}"

    @property
    def persistent_blocks(self) -> int:
        return self.resident_blocks

    @property
    def joint_columns(self) -> int:
        return self.tile_n * self.blocks_along("N")

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one stage."""
        return (self.tile_m + self.tile_n) * STEP_BYTES

    @property
    def tiles(self) -> int:
        """See `tiles_of`."""
        return self.tiles_of(self.task.descriptor.m, self.tile_m, self.tile_n)

    def explain(self) -> list[str]:
        a_flow, b_flow = (flow.name for flow in self.roles.flows)
        return [
            f"stages: {self.stages} of {STEP_BYTES} bytes of K; {self.cluster_text}",
            f"planes: {self.compute_planes} compute and {self.roles.load_planes} only load, by {self.roles.partition}; "
            f"a is {a_flow} and b is {b_flow}",
        ]

    def slab_row_bytes(self, strip_columns: int) -> int:
        """The width of the slabs in which a strip of that many columns of sums leaves."""
        return math.gcd(128, strip_columns // self.task.b_count * self.stored_format.bits // 8)

    def tile_constants(self, out: Placed, strip_columns: int) -> Constants:
        """The constants of `gemm/schedule.cuh`, `gemm/strip.cuh` and the roles."""
        return {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "STEP_BYTES": STEP_BYTES,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            **self.cluster_constants,
            "COMPUTE_PLANES": self.compute_planes,
            "LOAD_PLANES": self.roles.load_planes,
            "PARTITION": f"Partition::{self.roles.partition.kind.upper()}",
            "THRESHOLD": self.roles.partition.threshold,
            "A_FLOW": f"Flow::{self.roles.flows[0].name}",
            "B_FLOW": f"Flow::{self.roles.flows[1].name}",
            "SLAB_ROW_BYTES": self.slab_row_bytes(strip_columns),
            "STORE_BYTES": store_bytes(out),
        }


def with_cache_hints(task: Task, problem: Problem, rows_at_once: int) -> Problem:
    """The order of the tiles, and what L2 need not keep, where `rows_at_once` rows of the result share a load of b."""
    result_bytes = math.prod(task.result_batch) * task.descriptor.m * problem.out.row_bytes
    b_stays = task.operands[1].sizes[1] * task.b_count <= _CACHE_BYTES // 4
    return problem._replace(
        band_rows=1 if b_stays and result_bytes > _CACHE_BYTES else problem.band_rows,  # Memory likes whole rows.
        b_streams=task.descriptor.m <= rows_at_once and task.operands[1].batch == task.descriptor.batch,
        out_streams=result_bytes > _CACHE_BYTES,
    )


def store_bytes(out: Placed) -> int:
    """The widest store that never crosses the end of a row."""
    return math.gcd(out.unit, out.row_bytes if out.has_contiguous_rows else out.storage.slot_bytes)


def count_tiles(task: Task, m: _Count, tile_m: int, tile_n: int) -> _Count:
    """The tiles of a result of `m` rows. Each group may end in a part of one, and groups are never left open."""
    d = task.descriptor
    if d.grouped:
        return min(d.m // tile_m + d.batch[0] + 1, d.m) * ceil_div(task.columns, tile_n)
    return ceil_div(m, tile_m) * (math.prod(d.batch) * ceil_div(task.columns, tile_n))


def tile_splits(task: Task, tile_m: int, tile_n: int) -> list[tuple[int, int]]:
    """The ways to cut K for a tile: cutting is useful while SMs would idle."""
    idle_factor = task.target.multiprocessors // max(count_tiles(task, task.descriptor.m, tile_m, tile_n), 1)
    return task.split_choices(8 * STEP_BYTES // task.route.a.math.bits, idle_factor)


def registers_per_thread(planes: int) -> int:
    """Each quarter of an SM shares 16,384 registers among its planes."""
    return min(16384 // 32 // ceil_div(planes, 4) // 8 * 8, 255)


def overlapped(first: float, second: float, sharpness: float) -> float:
    """The time of two things that run together: their sum if `sharpness` is 1, and the longer as it grows."""
    shorter, longer = (first, second) if first < second else (second, first)
    return longer and longer * math.pow(1 + (shorter / longer) ** sharpness, 1 / sharpness)
