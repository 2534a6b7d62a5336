"""`ag.distributed` gives one process's answers. Each rank is this file, run as a script."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.devices import cuda_torch
from support.searching import assert_best, bit_scores, draw_bits, on_host, ranked

import anygemm as ag
from anygemm import reference

torch = pytest.importorskip("torch")


def share(array, cut, axis=0):
    """The first rank has the entries before `cut`, and the second the others."""
    if torch.distributed.get_world_size() == 1:
        return array
    return np.split(array, [cut], axis)[torch.distributed.get_rank()]


def check_search(convert):
    queries, database = draw_bits(np.random.default_rng(0), 7, 1500, 77, "few_values")
    for metric, cut, k in [("hamming", 700, 10), ("tanimoto", 3, 400), ("hamming", 0, 5), ("dot", 1200, 1300)]:
        asked, shard = (ag.cast(convert(each), "bin") for each in (queries, share(database, cut)))
        scores = bit_scores(queries, database, metric)
        found = ag.distributed.topk(asked, shard, k, metric=metric)
        assert type(found[0]) is type(found[1]) is type(asked.data)
        assert_best(found, scores, k, metric)
        assert_best(ag.distributed.topk(asked, ag.Index(shard, metric=metric), k), scores, k, metric)
    assert ag.distributed.topk(convert(queries[:0]), convert(share(database, 9)), 4)[1].shape == (0, 4)


def check_ids_and_filters(convert):
    random = np.random.default_rng(2)
    queries, rows = (random.integers(-2, 3, (count, 20)).astype(np.float32) for count in (5, 600))
    scores, ids, mask = (
        reference.scores(queries, rows, "l2"),
        random.permutation(600) * 7 - 3000,
        random.random(600) < 0.1,
    )
    numbers, asked, shard = np.flatnonzero(mask), convert(queries), convert(share(rows, 250))
    order = ranked(scores[:, mask], "l2")[:, :9]
    for among in (mask, share(mask, 250), numbers):
        found = ag.distributed.topk(asked, shard, 9, metric="l2", among=convert(among))
        np.testing.assert_array_equal(on_host(found[1]), numbers[order])
    index = ag.Index(shard, metric="l2", ids=share(ids, 250))
    for found in (
        ag.distributed.topk(asked, index, 9, among=ids[mask]),
        ag.distributed.topk(asked, shard, 9, metric="l2", ids=share(ids, 250), among=mask),
    ):
        np.testing.assert_array_equal(on_host(found[0]), np.take_along_axis(scores[:, mask], order, 1))
        np.testing.assert_array_equal(on_host(found[1]), ids[mask][order])
    distances, found = map(on_host, ag.distributed.topk(asked[0], index, 3, among=ids[[400]], pad=True))
    assert (distances.tolist(), found.tolist()) == ([scores[0, 400], np.inf, np.inf], [ids[400], -1, -1])
    with pytest.raises(ag.InvalidProblem, match="among allows 2 rows"):
        ag.distributed.topk(asked, index, 3, among=ids[[0, 400]])


def check_products(convert):
    random = np.random.default_rng(1)
    a, b = random.integers(-128, 128, (2, 5, 70), np.int8), random.integers(-128, 128, (70, 9), np.int8)
    bias = random.standard_normal(9, np.float32)
    epilogue = {"alpha": 0.003, "bias": bias, "activation": "relu", "out_format": "int8"}
    for left, right, options in [
        (a, b, {}),
        (a, b, {"out_format": "int16"}),
        (a, b, epilogue),
        (a[0, 0], b, epilogue),
        (a.astype(np.float16) / 64, b.astype(np.float16) / 64, {}),  # The float32 sums are exact.
    ]:
        expected = ag.matmul(left, right, **options)
        whole, part = ({"bias": convert(each)} if "bias" in options else {} for each in (bias, share(bias, 2)))
        by_n = ag.distributed.matmul(convert(left), convert(share(right, 2, 1)), split="n", **options | part)
        halves = convert(share(left, 33, -1)), convert(share(right, 33))
        for found in (by_n, ag.distributed.matmul(*halves, split="k", **options | whole)):
            assert type(found) is type(halves[0])
            np.testing.assert_array_equal(on_host(found), expected, strict=True)
    bits = ag.cast(convert(share(a[0], 33, 1)), "bin"), ag.cast(convert(share(b, 33)), "bin", axis=0)
    distances = on_host(ag.distributed.matmul(*bits, split="k"))
    np.testing.assert_array_equal(distances, bit_scores(a[0] > 0, b.T > 0, "hamming"), strict=True)


def check_that_both_ranks_raise():
    rank, codes = torch.distributed.get_rank(), np.zeros((4, 8), np.uint8)
    with pytest.raises(ag.Error, match=("rank 1 failed.*" if rank == 0 else "") + "but 56 in the database"):
        ag.distributed.topk(codes, codes[:, : 8 - rank], 1)
    with pytest.raises(ag.InvalidProblem, match="k is 1 on rank 0, but 2 on rank 1"):
        ag.distributed.topk(codes, codes, 1 + rank)
    with pytest.raises(ag.InvalidProblem, match="from 1 to 8"):
        ag.distributed.topk(codes, codes, 9)
    with pytest.raises(ag.InvalidProblem, match=r"the shape is \(4, 4\) on rank 0, but \(3, 4\) on rank 1"):
        ag.distributed.matmul(codes[rank:], codes.T, split="k")
    with pytest.raises(ag.InvalidProblem, match="split is 'm'"):
        ag.distributed.matmul(codes, codes.T, split="m")


def run_rank(backend, store, rank, ranks):
    options = {"rank": int(rank), "world_size": int(ranks), "timeout": datetime.timedelta(seconds=120)}
    torch.distributed.init_process_group(backend, init_method=store, **options)
    if backend == "gloo":
        check_that_both_ranks_raise()
    for convert in (np.asarray, lambda array: torch.tensor(array, device="cuda" if backend == "nccl" else "cpu")):
        check_search(convert)
        check_ids_and_filters(convert)
        check_products(convert)
    torch.distributed.destroy_process_group()
    print("checked")


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_the_ranks_agree_with_one_process(backend, ranks, tmp_path):
    if backend == "nccl":
        cuda_torch()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, Path(__file__), backend, (tmp_path / "store").as_uri()]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(i), str(ranks)], env=environment, **streams) for i in range(ranks)]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all("checked" in output.splitlines() for output in outputs), "\n".join(outputs)


def test_a_call_outside_a_group_says_how_to_start_one():
    with pytest.raises(ag.InvalidProblem, match="init_process_group"):
        ag.distributed.topk(np.ones((1, 8), bool), np.ones((1, 8), bool), 1)


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
