"""Under `torch.compile`, a call that has no operator runs between the graphs, and Dynamo reads none of our code."""

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")


@pytest.fixture
def operations():
    """A back end, and the name of each operation that reaches it."""
    names = []

    def backend(graph, _):
        names.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=2):
        yield backend, names


def test_calls_with_no_operator_break_the_graph(operations, tmp_path):
    (backend, names), rows = operations, torch.randn(9, 16)
    index = ag.Index(rows, metric="l2")

    def calls(x):
        y = x * 2
        sums = ag.ops.cumsum(y)
        scores = ag.pairwise(y, rows, metric="l2")
        best = index.search(y, 2)
        near = index.range_search(y, 80.0)
        weight = ag.prepare(y)
        ag.save(tmp_path / "rows", {"y": y})
        index.save(tmp_path / "index")
        assert len(ag.Index.load(tmp_path / "index")) + len(ag.load(tmp_path / "rows")["y"]) == 12
        return sums + 1, scores, *best, *near, weight._array

    for x in torch.randn(2, 3, 16):  # The second time, the launcher knows the calls.
        assert all(map(torch.equal, torch.compile(calls, backend=backend)(x), calls(x)))
    assert set(names) == {"mul", "add"}  # Another number of matches may compile the last graph again.
    with pytest.raises(torch._dynamo.exc.Unsupported, match="outside the graph"):
        torch.compile(lambda x: ag.ops.cumsum(x), backend=backend, fullgraph=True)(x)


def test_a_loop_that_dynamo_gives_up_on_still_calls_past_it(operations):
    (backend, names), bits = operations, ag.cast(torch.randn(7, 72), "bin")

    def loop(x):
        for _ in range(2):  # No argument here is a torch tensor, so Dynamo would go on to what the functions call.
            found = ag.ops.popcount(bits), ag.topk(bits, bits, 3)[1], ag.matmul(bits, bits.T)
        return x, *found

    assert all(map(torch.equal, torch.compile(loop, backend=backend)(torch.ones(1)), loop(torch.ones(1))))
    assert not names
