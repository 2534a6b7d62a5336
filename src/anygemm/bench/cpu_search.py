"""Measures the search cases on the CPU."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

import anygemm as ag
from anygemm.bench.cases import SearchCase
from anygemm.bench.check import WrongResult
from anygemm.bench.cpu_peers import _in_parallel, _split
from anygemm.bench.row import Row
from anygemm.bench.search_cases import PairwiseCase, VectorSearchCase
from anygemm.bench.search_data import Answers, Array, make_codes
from anygemm.bench.timing import Timer, compare, wall_clock
from anygemm.search.calls import program_of


def measure_search(row: Row, case: SearchCase, burst_seconds: float) -> None:
    """Check and time the row's case."""
    if isinstance(case, VectorSearchCase | PairwiseCase):
        ours, name, make_peer = _vectors(case) if isinstance(case, VectorSearchCase) else _matrix(case)
        try:
            row.peer, peer = name, make_peer()
        except ModuleNotFoundError as error:
            peer = None
            row.peer_faults.append(f"{name}: {error.name} is not installed")
        row.timing = compare(ours, peer, burst_seconds, 2 * burst_seconds)
        return
    queries, database = make_codes(case)
    answers = Answers(case, queries, database, np.asarray)
    program = program_of(queries, database, case.best, case.metric)
    if program:
        row.kernel, row.passes = f"{program.sku.kernel} [{program.sku.instruction}]", program.sku.passes
        row.scratch_bytes = program.workspace_size
    ours, peer = _ours(case, queries, database, answers), None
    if case.peer == "random":
        plain = dataclasses.replace(case, data="random")
        queries, database = make_codes(plain)
        row.peer = "ours on random data"
        peer = _ours(plain, queries, database, Answers(plain, queries, database, np.asarray))
    else:
        try:
            row.peer, peer = "faiss IndexBinaryFlat", _faiss(case, queries, database, answers)
        except ModuleNotFoundError as error:
            row.peer_faults.append(f"faiss: {error.name} is not installed")
    row.timing = compare(ours, peer, burst_seconds, 2 * burst_seconds)


def _ours(case: SearchCase, queries: Array, database: Array, answers: Answers) -> Timer:
    call = partial(ag.topk, queries, database, case.best, metric=case.metric)
    answers.check(*call())
    return wall_clock(call)


def _faiss(case: SearchCase, queries: Array, database: Array, answers: Answers) -> Timer:
    import faiss

    faiss.omp_set_num_threads(ag.get_num_threads())
    index = faiss.IndexBinaryFlat(case.k)
    index.add(database)
    call = partial(index.search, queries, case.best)
    answers.check(call()[0])
    return wall_clock(call)


def _vectors(case: VectorSearchCase) -> tuple[Timer, str, Callable[[], Timer]]:
    """Squared distances of random floats. Building either index is not timed."""
    random = np.random.default_rng(0)
    queries, rows = (random.standard_normal((count, case.k), np.float32) for count in (case.m, case.n))
    exact = np.concatenate([np.square(some - np.float64(queries[-1])).sum(1) for some in np.array_split(rows, 16)])

    def timer(call: Callable[[], tuple[Array, Array]]) -> Timer:
        scores, indices = call()
        if not np.allclose([scores[-1], exact[indices[-1]]], np.sort(exact)[: case.best], rtol=1e-5):
            raise WrongResult("the last query's rows are not the nearest")
        return wall_clock(call)

    def peer() -> Timer:
        import faiss

        faiss.omp_set_num_threads(ag.get_num_threads())
        index = faiss.IndexFlatL2(case.k)
        index.add(rows)
        return timer(partial(index.search, queries, case.best))

    ours = partial(ag.topk, queries, rows, case.best, metric="l2")
    if case.indexed:
        ours = partial(ag.Index(rows, metric="l2").search, queries, case.best)
    return timer(ours), "faiss IndexFlatL2", peer


def _matrix(case: PairwiseCase) -> tuple[Timer, str, Callable[[], Timer]]:
    """Tanimoto scores, into a matrix that exists. NumKong's packing is not timed."""
    a, b = make_codes(case)
    out = np.empty((case.m, case.n), np.float32)
    exact = np.bitwise_count(a[-1] & b).sum(1) / np.bitwise_count(a[-1] | b).sum(1)

    def timer(call: Callable[[], object], last_row: Callable[[], Array]) -> Timer:
        call()
        if not np.allclose(last_row(), exact):
            raise WrongResult("the last row's scores are wrong")
        return wall_clock(call)

    def peer() -> Timer:
        import numkong

        packed = numkong.hammings_pack(b)
        pieces = [(a[rows], packed) for rows in _split(len(a), min(ag.get_num_threads(), len(a)))]
        outs = [numkong.jaccards_packed(*piece) for piece in pieces]
        tasks = [partial(numkong.jaccards_packed, *piece, out=each) for piece, each in zip(pieces, outs, strict=True)]
        return timer(_in_parallel(tasks), lambda: 1 - np.asarray(outs[-1])[-1])

    return timer(partial(ag.pairwise, a, b, metric="tanimoto", out=out), lambda: out[-1]), "NumKong", peer
