"""The GPU's search programs against NumPy, at the interface of `contract/search.py`."""

import dataclasses
import math

import numpy as np
import pytest
from support.buffers import Guarded
from support.devices import skip_unless_runnable
from support.kernels import run_at

from anygemm import cuda
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.metrics import METRICS
from anygemm.contract.operand import Operand, Parts
from anygemm.contract.preference import Preference
from anygemm.contract.scaling import Scaling
from anygemm.contract.search import MergeDescriptor, SearchDescriptor
from anygemm.cuda import search
from anygemm.cuda.search import rounds
from anygemm.cuda.search.sampling import Sampling
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

pytestmark = pytest.mark.gpu
INDEX_BASE = 3_000_000_000


@pytest.fixture(params=["wgmma", "mma_sync"])
def preference(request):
    preference = Preference(pipeline=request.param)
    skip_unless_runnable(preference)
    return preference


def upload(array):
    return pytest.importorskip("cupy").asarray(array)


def placed(values, format, order="row", bitorder="little"):
    """The storage of `[rows, K]` values, and their bytes on the GPU."""
    shape = values.shape
    storage = Storage.dense(Format(format), shape) if order == "row" else Storage.dense(Format(format), shape[::-1]).mT
    storage = storage._replace(bitorder=bitorder)
    memory = np.zeros(storage.extent[1] + 1, np.uint8)
    codec.write(values, storage, memory.ctypes.data)
    return storage, upload(memory)


def all_scores(queries, rows, metric):
    both = queries.astype(np.float64) @ rows.astype(np.float64).T
    if metric == "dot":
        return both
    either = queries.sum(1)[:, None] + rows.sum(1) - both
    return either - both if metric == "hamming" else both.astype("f4") / np.maximum(either, 1).astype("f4")


def run(queries, rows, metric, k, preference, *, format="bin", counts=False, scaled=None, within=(0, 0), **layout):
    """The results of one run, with the guards around them checked."""
    (a, a_memory), (b, b_memory) = placed(queries, format, **layout), placed(rows, format, **layout)
    a_scaling, a_scale, b_scaling, b_scale = scaled or (None,) * 4
    product = GemmDescriptor(
        *(len(queries), len(rows), rows.shape[1], format, format),
        a_layout=Layout.of(a, 0),
        b_layout=Layout.of(b.mT, 0, "column"),
        a_scaling=a_scaling,
        b_scaling=b_scaling and b_scaling.mT,
    )
    threshold, capacity = within
    descriptor = SearchDescriptor(
        product=product, metric=METRICS[metric], k=k, capacity=capacity, has_row_counts=counts
    )
    program = search.select(descriptor, cuda.target_of(0), preference)
    shape, rng = (len(queries), k) if k else (capacity,), np.random.default_rng(0)
    kinds = (shape, descriptor.score_format), (shape, "int64"), ((program.workspace_size,), "uint8")
    buffers = [Guarded(*kind, device="cuda", rng=rng) for kind in (*kinds, (shape, "int32"), ((1,), "int64"))]
    scores, indices, workspace, query_indices, count = (each.operand.data.ptr for each in buffers)
    row_counts = upload(rows.sum(1).astype(np.int32)) if counts else None
    at = {"a": a_memory.data.ptr, "b": b_memory.data.ptr, "scores": scores, "indices": indices}
    at |= {"row_counts": row_counts.data.ptr if counts else 0, "query_indices": query_indices, "matches": count}
    a, b = Operand(a), Operand(b)
    if scaled:
        (first, first_memory), (second, second_memory) = placed(a_scale, "float32"), placed(b_scale, "float32")
        a, b = Operand(a.storage, a_scaling, Parts(scale=first)), Operand(b.storage, b_scaling, Parts(scale=second))
        at |= {"a.scale": first_memory.data.ptr, "b.scale": second_memory.data.ptr}
    for _ in range(2):  # The second run finds the first one's scratch.
        run_at(program.bind({"a": a, "b": b.mT}), 0, at, workspace, INDEX_BASE, threshold)
    assert not any(each.stray_bytes().size for each in buffers)
    return [each.operand.get() for each in (*buffers[:2], *buffers[3:])]


def check_top(queries, rows, metric, k, preference, scores=None, **options):
    scores = all_scores(queries, rows, metric) if scores is None else scores
    order = np.argsort(scores if metric == "hamming" else -scores, axis=1, kind="stable")[:, :k]
    found, indices, *_ = run(queries, rows, metric, k, preference, **options)
    np.testing.assert_array_equal(indices - INDEX_BASE, order)
    np.testing.assert_array_equal(found, np.take_along_axis(scores, order, 1))


def random_bits(rng, rows, length):
    """Rows of every density, empty ones among them."""
    return (rng.random((rows, length), np.float32) < rng.uniform(-0.05, 1, (rows, 1))).astype(np.int64)


def sample_with(monkeypatch, *row_steps, capacity):
    monkeypatch.setattr(rounds, "choose_sampling", lambda *_: Sampling(row_steps, capacity))


@pytest.mark.parametrize("metric", ["hamming", "tanimoto", "dot"])
@pytest.mark.parametrize(
    ("m", "n", "length", "k", "counts"),
    [
        (1, 40_000, 128, 10, False),
        (3, 1, 1, 1, False),
        (2100, 1000, 256, 1, True),
        (70, 515, 1024, 1, False),
        (17, 9001, 77, 1024, True),
        (100, 5003, 1024, 100, False),
        (300, 7001, 1024, 7, True),
        (1001, 700, 2056, 700, False),
        (4100, 1500, 64, 3, True),
    ],
)
def test_bits(preference, metric, m, n, length, k, counts):
    rng = np.random.default_rng(m)
    check_top(random_bits(rng, m, length), random_bits(rng, n, length), metric, k, preference, counts=counts)


@pytest.mark.parametrize("layout", [{"bitorder": "big"}, {"order": "column"}])
def test_layouts_of_bits(preference, layout):
    rng = np.random.default_rng(1)
    check_top(random_bits(rng, 20, 256), random_bits(rng, 3000, 256), "hamming", 5, preference, **layout)


@pytest.mark.parametrize("metric", ["hamming", "tanimoto", "dot"])
@pytest.mark.parametrize("capacity", [1, 2000])
@pytest.mark.parametrize("kind", ["identical", "empty", "sorted", "periodic"])
def test_hard_databases_with_and_without_room(preference, monkeypatch, metric, capacity, kind):
    sample_with(monkeypatch, 49, 7, 1, capacity=capacity)
    rng = np.random.default_rng(2)
    queries, rows = random_bits(rng, 130, 256), random_bits(rng, 6000, 256)
    if kind in ("identical", "empty"):
        rows[:] = rows[1] * (kind == "identical")
    elif kind == "sorted":
        rows = rows[np.argsort(rows.sum(1))]
    else:
        rows[::7] = 0
    check_top(queries, rows, metric, 20, preference, counts=True)


@pytest.mark.parametrize("m", [2, 150])
@pytest.mark.parametrize("format", ["int8", "int4", "int16", "e2m1", "e4m3", "bfloat16", "float32"])
def test_dot(preference, monkeypatch, format, m):
    if format in ("int16", "float32") and preference.pipeline == "wgmma":
        pytest.skip("wgmma has no instruction for it")
    sample_with(monkeypatch, 25, 5, 1, capacity=500)
    rng, length = np.random.default_rng(3), 1 if format == "int16" else 200
    queries, rows = (rng.integers(-4, 5, (count, length)) for count in (m, 4000))
    check_top(queries, rows, "dot", 12, preference, format=format, order="row" if m == 2 else "column")


@pytest.mark.parametrize("k", [1, 5, 1000])
def test_nan_ranks_last_and_zeros_tie(preference, k):
    rng = np.random.default_rng(4)
    queries, rows = (rng.choice([-1.0, -0.0, 0.0, 1.0], (count, 8)) for count in (20, 1000))
    rows[rng.random(1000) < 0.3, 0], rows[::9, 1], queries[3, 2], queries[4] = np.nan, np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        scores = (queries[:, None] * rows).sum(-1)
    check_top(queries, rows, "dot", k, preference, scores, format="float16")


@pytest.mark.parametrize(
    ("format", "block"), [("int8", (1, -1)), ("int8", (3, -1)), ("int4", (1, 32)), ("e4m3", (128, 128))]
)
def test_scaled_dot(preference, monkeypatch, format, block):
    sample_with(monkeypatch, 25, 5, 1, capacity=500)
    rng, scaling = np.random.default_rng(5), Scaling(block=block, scale_format="float32")
    codes, scales, values = [], [], []
    for count in (140, 3000):
        codes.append(rng.integers(-4, 5, (count, 256)))
        scales.append(rng.choice([-0.5, 0.25, 0.75, 1.0, 1.5], scaling.blocks(count, 256)))
        values.append(codes[-1] * scales[-1].repeat(block[0], 0)[:count].repeat(256 // scales[-1].shape[1], 1))
    scaled = scaling, scales[0], scaling, scales[1]
    check_top(*codes, "dot", 9, preference, all_scores(*values, "dot"), format=format, scaled=scaled)


@pytest.mark.parametrize(("m", "n"), [(5, 3000), (4100, 300), (0, 5), (5, 0)])
@pytest.mark.parametrize(
    ("metric", "thresholds"),
    [("hamming", [9.5, 10, -1, math.inf]), ("tanimoto", [0.75, 2 / 3, 1e-60, 0, 2]), ("dot", [50.5, math.nan, 1e30])],
)
def test_range(preference, metric, thresholds, m, n):
    rng = np.random.default_rng(6)
    queries, rows = random_bits(rng, m, 64), random_bits(rng, n, 64)
    scores, capacity = all_scores(queries, rows, metric).astype(np.float64), 50_000
    for threshold in thresholds:
        matches = scores <= threshold if metric == "hamming" else scores >= threshold
        *results, (count,) = run(queries, rows, metric, None, preference, within=(threshold, capacity))
        found, indices, query_indices = (each[:count] for each in results)
        places = query_indices.astype(np.int64), indices - INDEX_BASE
        assert count == matches.sum()
        assert np.unique(places[0] * n + places[1]).size == min(count, capacity)
        assert matches[places].all()
        np.testing.assert_array_equal(found, scores[places])


def test_tanimoto_rounds_every_fraction_correctly(preference):
    nested = np.tri(2049, 2048, -1, np.int64)
    scores = all_scores(nested, nested, "tanimoto")
    found, indices, query_indices, _ = run(nested, nested, "tanimoto", None, preference, within=(0, scores.size))
    np.testing.assert_array_equal(found, scores[query_indices, indices - INDEX_BASE])


@pytest.mark.parametrize(("length", "order"), [(1024, "row"), (77, "row"), (128, "column"), (0, "row")])
def test_row_counter(length, order):
    bits = random_bits(np.random.default_rng(7), 1001, length)
    storage, memory = placed(bits, "bin", order)
    counts = Guarded((1001,), "int32", device="cuda")
    run_at(
        search.count_rows(storage, cuda.target_of(0), 16),
        0,
        {"bits": memory.data.ptr, "counts": counts.operand.data.ptr},
    )
    np.testing.assert_array_equal(counts.values(), bits.sum(1))
    assert not counts.stray_bytes().size


@pytest.mark.parametrize(("metric", "dtype"), [("hamming", "int32"), ("dot", "float32"), ("dot", "uint64")])
@pytest.mark.parametrize(("widths", "k"), [((10, 10), 10), ((3, 2000), 2003), ((0, 4), 2)])
def test_merger(metric, dtype, widths, k):
    rng = np.random.default_rng(8)
    scores = rng.choice([0, 1, 2, 5, np.nan if dtype == "float32" else 9], (7, sum(widths)))
    indices = rng.permuted(np.tile(np.arange(sum(widths), dtype=np.int32), (7, 1)), axis=1)

    def best(columns):
        order = np.lexsort((indices[:, columns], scores[:, columns] * (1 if metric == "hamming" else -1)))
        return [np.take_along_axis(each[:, columns], order, 1) for each in (scores.astype(dtype), indices)]

    given = [upload(each) for each in (*best(slice(widths[0])), *best(slice(widths[0], None)))]
    merged = [Guarded((7, k), format, device="cuda") for format in (dtype, "int32")]
    descriptor = MergeDescriptor(m=7, widths=widths, k=k, metric=METRICS[metric], score_format=Format(dtype))
    merge = search.merge(dataclasses.replace(descriptor, index_format=Format.int32), cuda.target_of(0))
    slots = [f"{result}.{field}" for result in ("first", "second", "merged") for field in ("scores", "indices")]
    arrays = (*given, *(each.operand for each in merged))
    run_at(merge, 0, {slot: each.data.ptr for slot, each in zip(slots, arrays, strict=True)})
    for result, expected in zip(merged, best(slice(None)), strict=True):
        np.testing.assert_array_equal(result.operand.get(), expected[:, :k])
        assert not result.stray_bytes().size
