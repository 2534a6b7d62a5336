"""Search on every usable instruction set, against a stable sort of exact scores."""

import numpy as np
import pytest
from support.kernels import run_at
from support.searching import assert_nearly_best, draw_vectors

import anygemm as ag
from anygemm import reference
from anygemm.contract.metrics import METRICS
from anygemm.contract.search import MergeDescriptor, SearchDescriptor
from anygemm.cpu import search
from anygemm.cpu.search import keeping


def exact_scores(queries, rows, metric):
    queries, rows = queries.astype(np.float64), rows.astype(np.float64)
    with np.errstate(invalid="ignore"):
        both = queries @ rows.T
    if metric == "dot":
        return both
    either = queries.sum(1)[:, None] + rows.sum(1) - both
    return either - both if metric == "hamming" else np.float32(both) / np.float32(np.maximum(either, 1))


def assert_best(result, scores, k, metric):
    order = np.argsort(scores if metric == "hamming" else -scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(result[1], order)
    np.testing.assert_array_equal(result[0], np.take_along_axis(scores, order, axis=1))


def check_bits(queries, rows, k, metric):
    result = ag.topk(ag.cast(queries, "bin"), ag.cast(rows, "bin"), k, metric=metric)
    assert_best(result, exact_scores(queries, rows, metric), k, metric)


@pytest.mark.parametrize("metric", ["hamming", "tanimoto", "dot"])
def test_bits(rng, instruction_set, metric):
    for m, n, bits, k in ((1, 1, 1, 1), (3, 5000, 1024, 10), (37, 4321, 77, 1024), (18, 70, 2051, 70)):
        queries, rows = (rng.random((count, bits)) < rng.random((count, 1)) for count in (m, n))
        queries[0], rows[n // 2] = False, False
        check_bits(queries, rows, k, metric)


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("m", [2, 40])
def test_ties_and_order_do_not_depend_on_the_threads(rng, threads, m):
    ag.set_num_threads(threads)
    queries, rows = np.tile(rng.random(256) < 0.5, (m, 1)), rng.random((30_000, 256)) < 0.5
    worst_first = rows[np.argsort(-(rows ^ queries[0]).sum(1))]
    for database in (worst_first, rows[rng.integers(3, size=len(rows))], np.tile(rows[0], (len(rows), 1))):
        check_bits(queries, database, 300, "hamming")
        check_bits(queries, database, 7, "tanimoto")


@pytest.mark.parametrize("m", [1, 35])
@pytest.mark.parametrize("formats", ["int8 int8", "uint8 int4", "int16 int8", "float32 e4m3", "bfloat16 bin"])
def test_dot(rng, instruction_set, formats, m):
    a, b = (
        ag.cast(rng.integers(-7, 8, (count, 45)), name) for count, name in zip((m, 2500), formats.split(), strict=True)
    )
    assert_best(ag.topk(a, b, 20, metric="dot"), exact_scores(np.asarray(a), np.asarray(b), "dot"), 20, "dot")


@pytest.mark.parametrize("m", [1, 35])
@pytest.mark.parametrize("block", [(1, -1), (1, 32), (3, 10)], ids=str)
def test_scaled_dot(rng, instruction_set, block, m):
    def scaled(count, block):
        shape = -(-count // block[0]), 1 if block[1] < 0 else -(-96 // block[1])
        scale = np.float32(2.0 ** rng.integers(-2, 3, shape))
        return ag.view(rng.integers(-9, 9, (count, 96), np.int8), "int8", scale=scale, block=block)

    a, b = scaled(m, (1, -1)), scaled(2500, block)
    assert_best(ag.topk(a, b, 20, metric="dot"), exact_scores(np.asarray(a), np.asarray(b), "dot"), 20, "dot")


def test_nan_is_last_and_the_zeros_are_equal():
    rows = np.float32([np.nan, -0.0, -np.inf, 0.0, np.inf, -0.0, np.nan, -1e-45, 1e-45])[:, None]
    scores, indices = ag.topk(np.ones((1, 1), np.float32), rows, len(rows), metric="dot")
    assert indices.tolist() == [[4, 8, 1, 3, 5, 7, 2, 0, 6]]
    np.testing.assert_array_equal(scores[0], rows[indices[0], 0])


def test_queries_take_several_passes_when_their_lists_are_too_large(rng, monkeypatch):
    monkeypatch.setattr(keeping, "LISTS_BYTES", 3000)
    check_bits(rng.random((101, 99)) < 0.5, rng.random((2345, 99)) < 0.5, 11, "tanimoto")


def test_scratch_does_not_grow_with_the_database():
    def workspace(n):
        product = ag.GemmDescriptor(4096, n, 1024, "bin", "bin", b_layout="column")
        return search.select(
            SearchDescriptor(product=product, metric=METRICS["hamming"], k=10), ag.Preference()
        ).workspace_size

    assert max(workspace(10**power) for power in range(3, 10)) < 20 << 20


@pytest.mark.parametrize(
    ("format", "metric", "values"),
    [
        ("int32", "hamming", [0, 1, 2]),
        ("int64", "dot", [-(2**63), 0, 5]),
        ("uint64", "dot", [0, 1, 2**64 - 1]),
        ("float64", "dot", [np.nan, -0.0, 0.0, 1]),
    ],
)
def test_merge(rng, format, metric, values):
    scores = rng.choice(np.array(values, format), (4, 30))

    def best(row, columns):
        sign = 1 if metric == "hamming" else -1
        return sorted(columns, key=lambda j: (np.inf if np.isnan(row[j]) else sign * row[j].item(), j))

    parts = []
    for columns in (range(1, 30, 3), [j for j in range(30) if j % 3 != 1]):
        indices = np.array([best(row, columns) for row in scores])
        parts += [np.take_along_axis(scores, indices, axis=1), indices]
    merged = [np.empty((4, 25), format), np.empty((4, 25), np.int64)]
    descriptor = MergeDescriptor(m=4, widths=(10, 20), k=25, metric=METRICS[metric], score_format=ag.Format(format))
    slots = [f"{result}.{field}" for result in ("first", "second", "merged") for field in ("scores", "indices")]
    run_at(
        search.merge(descriptor), -1, {slot: each.ctypes.data for slot, each in zip(slots, parts + merged, strict=True)}
    )
    assert merged[1].tolist() == [best(row, range(30))[:25] for row in scores]
    np.testing.assert_array_equal(merged[0], np.take_along_axis(scores, merged[1], axis=1))


@pytest.mark.parametrize("metric", ["hamming", "tanimoto", "dot", "float dot"])
def test_range(rng, metric):
    queries, rows = rng.random((21, 12)) < 0.5, rng.random((1500, 12)) < 0.5
    if metric == "float dot":
        metric, format, queries = "dot", "float32", queries * -0.25
    else:
        format = "bin"
    scores, index = exact_scores(queries, rows, metric), ag.Index(ag.cast(rows, format), metric=metric)
    for threshold in (-np.inf, -0.25, -0.3, -1e-60, 0, 1 / 3, float(np.float32(1 / 3)), 3, 3.5, 1e300):
        starts, found, indices = index.range_search(ag.cast(queries, format), threshold)
        expected = np.float64(scores) <= threshold if metric == "hamming" else np.float64(scores) >= threshold
        owners, matched = np.repeat(np.arange(len(queries)), np.diff(starts)), np.zeros_like(expected)
        matched[owners, indices] = True
        assert len(indices) == expected.sum()
        np.testing.assert_array_equal(matched, expected)
        np.testing.assert_array_equal(found, scores[owners, indices])


@pytest.mark.parametrize("bits", [64, 128, 256, 512])
def test_short_codes(rng, instruction_set, bits):
    for m, n, metric in ((1, 4099, "hamming"), (24, 2100, "tanimoto"), (3, 15, "hamming")):
        check_bits(rng.random((m, bits)) < 0.5, rng.random((n, bits)) < 0.5, 10, metric)


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_floats(rng, instruction_set, metric):
    for length, data in ((5, "far"), (16, "not_finite"), (45, "near_duplicates"), (130, "any_size")):
        queries, rows = draw_vectors(rng, 35, 1301, length, data)
        index = ag.Index(rows, metric=metric)
        for m, k in ((1, 10), (35, 1), (35, 10), (6, 1301)):
            assert_nearly_best(index.search(queries[:m], k), queries[:m], rows, k, metric)
        wide = ag.pairwise(queries.astype(np.float64), rows, metric=metric)
        np.testing.assert_allclose(wide, reference.scores(queries, rows, metric), rtol=1e-9)
