"""`PlaneFlowPartition` against the table of warp roles."""

import pytest

from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.errors import InvalidProblem

PLANES = range(5)
# For each of five planes: whether it only loads, its compute index and its load index. None is an error.
ROLES = [
    (PlaneFlowPartition.main_flow_only(), [0, 0, 0, 0, 0], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4], 0),
    (PlaneFlowPartition.load_only_first(2), [1, 1, 0, 0, 0], [None, None, 0, 1, 2], [0, 1, 2, 3, 4], 0),
    (PlaneFlowPartition.load_only_last(3), [0, 0, 0, 1, 1], [0, 1, 2, 3, 4], [None, None, None, 0, 1], 3),
]


def indices(method, *arguments):
    def index(plane):
        try:
            return method(plane, *arguments)
        except InvalidProblem:
            return None

    return [index(plane) for plane in PLANES]


@pytest.mark.parametrize(("partition", "loads", "compute_indices", "load_indices", "leader"), ROLES)
def test_roles_follow_the_table(partition, loads, compute_indices, load_indices, leader):
    assert [partition.is_load_plane(plane) for plane in PLANES] == loads
    assert [not partition.is_compute_plane(plane) for plane in PLANES] == loads
    assert indices(partition.compute_index) == compute_indices
    assert indices(partition.load_index, InputLoadFlow.MAIN_ONLY) == compute_indices
    assert indices(partition.load_index, InputLoadFlow.LOAD_ONLY) == load_indices
    elected = [(plane, lane) for plane in PLANES for lane in range(32) if partition.elect_load_leader(plane, lane)]
    assert elected == [(leader, 0)]


def test_partitions_are_values():
    first, last = PlaneFlowPartition.load_only_first, PlaneFlowPartition.load_only_last
    assert len({first(4), first(4), first(2), last(4)}) == 3


@pytest.mark.parametrize("threshold", [-1, 1.5, True])
def test_a_threshold_counts_planes(threshold):
    with pytest.raises(InvalidProblem, match="threshold"):
        PlaneFlowPartition.load_only_first(threshold)


def test_an_unknown_kind_or_flow_is_refused():
    with pytest.raises(InvalidProblem, match="kind is 'first'"):
        PlaneFlowPartition("first", 4)
    with pytest.raises(InvalidProblem, match="flow is 'main_only'"):
        PlaneFlowPartition.load_only_first(4).load_index(5, "main_only")
