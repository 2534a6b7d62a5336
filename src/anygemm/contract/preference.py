"""What a caller may ask of a plan."""

from dataclasses import dataclass
from typing import Literal, get_args

from anygemm.contract.fields import flag, grown, whole_number
from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.errors import InvalidProblem

Pipeline = Literal["wgmma", "mma_sync", "skinny", "weight_only", "direct"]


@grown
@dataclass(frozen=True, slots=True, kw_only=True)
class Preference:
    """Limits on the choice of kernel. One that cannot be met raises `Unsupported`; none is ignored.

    Attributes:
        max_workspace_bytes: The most scratch memory that the plan may need.
        pipeline: "wgmma" (Hopper), "mma_sync" (any GPU), "skinny" (any GPU; M or N up to 16), "weight_only"
            (Hopper; narrow weights as `b`) or "direct" (any GPU; CUDA cores, for thin and tiny products).
        partition: Which warps load and which compute.
        load_flows: Who loads `a`, and who loads `b`.
        fast_accumulate: Allow fp8 sums to stay in the tensor core's short accumulator.
        batch_invariant: A row's bits do not depend on the rows that come with it.
        reproducible: For float32, float64 and complex: an element's bits depend only on its row and column, on every
            CPU and GPU. The sums are taken exactly, on the int8 units.
    """

    max_workspace_bytes: int | None = None
    pipeline: Pipeline | None = None
    partition: PlaneFlowPartition | None = None
    load_flows: tuple[InputLoadFlow, InputLoadFlow] | None = None
    fast_accumulate: bool = False
    batch_invariant: bool = False
    reproducible: bool = False

    def __post_init__(self) -> None:
        for name in ("fast_accumulate", "batch_invariant", "reproducible"):
            object.__setattr__(self, name, flag(name, getattr(self, name)))
        if self.max_workspace_bytes is not None:
            limit = whole_number("max_workspace_bytes", self.max_workspace_bytes, 0)
            object.__setattr__(self, "max_workspace_bytes", limit)
        if self.pipeline not in (None, *get_args(Pipeline)):
            raise InvalidProblem(f"pipeline is {self.pipeline!r}; use one of {get_args(Pipeline)}")
        if not isinstance(self.partition, PlaneFlowPartition | None):
            raise InvalidProblem(f"partition is {self.partition!r}; use a PlaneFlowPartition")
        if (flows := self.load_flows) is not None:
            if not isinstance(flows, tuple | list) or [type(flow) for flow in flows] != [InputLoadFlow] * 2:
                raise InvalidProblem(f"load_flows is {flows!r}; use two InputLoadFlow members, for a and for b")
            object.__setattr__(self, "load_flows", tuple(flows))
