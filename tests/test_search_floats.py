"""`l2`, `cosine` and `dot` against float64, and the int8 screen against the scan that it stands in for."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.devices import clear_caches, cuda_torch, skip_unless_runnable
from support.searching import (
    DEVICES,
    assert_best,
    assert_nearly_best,
    assert_within,
    draw_vectors,
    on_host,
    placed,
    rounding_of,
)

import anygemm as ag
from anygemm import reference
from anygemm.search.calls import program_of, search_arrays
from anygemm.search.ranking import best_columns

METRICS = ["l2", "cosine", "dot"]
DATA = "random clustered near_duplicates duplicates far any_size one_large_column sparse worst_first not_finite".split()  # noqa: SIM905


@pytest.fixture
def always_copies(monkeypatch):
    """Even a small `topk` then makes an int8 copy."""
    monkeypatch.setattr("anygemm.cuda.search.selection.LEAST_STEPS_TO_COPY", 0)
    monkeypatch.setattr("anygemm.search.calls.LEAST_STEPS_TO_PAIR", 0)
    clear_caches()
    yield
    clear_caches()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("device", DEVICES)
def test_an_index_is_exact_on_hard_data(rng, device, metric):
    for data in DATA:
        queries, rows = draw_vectors(rng, 70, 5003, 48, data)
        index = ag.Index(placed(rows, device), metric=metric)
        for m, k in [(70, 10), (1, 1), (70, 1), (3, 200)]:
            try:
                assert_nearly_best(index.search(placed(queries[:m], device), k), queries[:m], rows, k, metric)
            except AssertionError as error:
                error.add_note(f"{data=} {m=} {k=}")
                raise


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("device", DEVICES)
def test_screening_changes_no_bit(rng, device, metric, monkeypatch):
    """The lists are short, so that some queries of a GPU are proved and others are scanned again."""
    monkeypatch.setattr("anygemm.cuda.search.selection._SCREENED_LIST_BYTES", 10**6)
    clear_caches()
    for data in DATA[::3] if device == "cpu" else DATA:
        (near, rows), (far, others) = (draw_vectors(rng, 100, 10_000, 48, each) for each in (data, "random"))
        queries, rows = (
            placed(np.vstack((near, far)), device),
            placed(rng.permutation(np.vstack((rows, others))), device),
        )
        scores, index = on_host(ag.pairwise(queries, rows, metric=metric)), ag.Index(rows, metric=metric)
        order = best_columns(scores, 150, index._metric)
        for m, k in [(200, 7), (20, 150), (200, 1)]:
            found, indices = map(on_host, index.search(queries[:m], k))
            np.testing.assert_array_equal(indices, order[:m, :k], data)
            np.testing.assert_array_equal(found, np.take_along_axis(scores[:m], indices, 1), data)
    clear_caches()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("device", DEVICES)
def test_topk_copies_to_int8_a_chunk_at_a_time(rng, device, metric, monkeypatch, always_copies):
    monkeypatch.setattr("anygemm.search.scanning.COPY_BYTES", 200_000)
    for data in ("random", "duplicates"):
        queries, rows = draw_vectors(rng, 100, 8000, 48, data)
        operands = placed(queries, device), placed(rows, device)
        program = program_of(*operands, 5, metric)
        assert program.sku.kernel.startswith("certified")
        assert program.scratch["codes"] <= 200_000
        assert_nearly_best(found := ag.topk(*operands, 5, metric=metric), queries, rows, 5, metric)
    first_copies = [np.flatnonzero((rows == rows[each]).all(axis=1))[:5] for each in on_host(found[1])[:, 0]]
    np.testing.assert_array_equal(on_host(found[1]), first_copies)


@pytest.mark.parametrize("length", [1, 3, 17, 100, 384, 1601])
@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_any_length(rng, device, length):
    queries, rows = draw_vectors(rng, 140, 1500 if length < 1000 else 300, length)
    metric = "l2" if length in (1, 3, 100, 1601) else "cosine"
    for found in (
        ag.topk(queries, rows, 9, metric=metric, device=device),
        ag.Index(rows, metric=metric, device=device).search(queries, 9),
    ):
        assert_nearly_best(found, queries, rows, 9, metric)


FORMS = {
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "float64": lambda x: x.astype(np.float64),
    "columns": np.asfortranarray,
    "int16": lambda x: (x * 1000).astype(np.int16),
    "e4m3": lambda x: ag.cast(x, "e4m3"),
    "int8/row": lambda x: ag.quantize(x, "int8", block=(1, -1)),
    "uint4/32": lambda x: ag.quantize(x, "uint4", block=(1, 32), zero_point=True),
    "nvfp4": lambda x: ag.quantize(x, "nvfp4"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", DEVICES)
def test_any_format(rng, device, form, always_copies):
    queries, rows = (FORMS[form](each) for each in draw_vectors(rng, 20, 1100, 64))
    values = [np.asarray(each).astype(np.float64) for each in (queries, rows)]
    metric = "l2" if list(FORMS).index(form) % 2 else "cosine"
    found = ag.topk(queries, rows, 7, metric=metric, device=device)
    assert found[0].dtype == (np.float64 if form in ("float64", "int16") else np.float32)
    assert_nearly_best(found, *values, 7, metric)
    assert_nearly_best(ag.Index(rows, metric=metric, device=device).search(queries, 7), *values, 7, metric)


@pytest.mark.parametrize("pair", ["uint8 uint8", "int8 int4", "bin bin"])
@pytest.mark.parametrize("device", DEVICES)
def test_small_integers_have_exact_distances(rng, device, pair):
    formats = [ag.Format(each) for each in pair.split()]
    a, b = (
        rng.integers(f.lowest, f.largest, (count, 128), endpoint=True)
        for f, count in zip(formats, (40, 3000), strict=True)
    )
    a[1], b[5] = 0, 0
    queries, rows = (ag.cast(placed(each, device), format) for each, format in zip((a, b), formats, strict=True))
    distances, index = reference.scores(a, b, "l2").astype(np.int32), ag.Index(rows, metric="l2")
    assert_best(ag.topk(queries, rows, 10, metric="l2"), distances, 10, "l2")
    assert_best(index.search(queries, 1), distances, 1, "l2")
    threshold = float(np.quantile(distances, 0.01))
    assert_within(index.range_search(queries, threshold), distances, threshold, "l2")
    assert_nearly_best(ag.topk(queries, rows, 10, metric="cosine"), a, b, 10, "cosine")


@pytest.mark.parametrize("device", DEVICES)
def test_extreme_integers_do_not_overflow(device):
    for length in (33_025, 33_026):
        queries, rows = np.zeros((1, length), np.uint8), np.full((2, length), 255, np.uint8)
        assert ag.topk(queries, rows, 1, metric="l2", device=device)[0].item() == length * 255**2


@pytest.mark.parametrize("device", DEVICES)
def test_cosines_of_any_magnitude_and_of_zero(rng, device):
    queries, rows = draw_vectors(rng, 20, 600, 48)
    for each in (queries, rows):
        each *= np.float32(10) ** rng.integers(-30, 31, (len(each), 1)).astype(np.float32)
    queries[0], rows[7] = 0, 0
    scores, indices = found = ag.Index(rows, metric="cosine", device=device).search(queries, 5)
    assert_nearly_best(found, queries, rows, 5, "cosine")
    assert (scores[0].tolist(), indices[0].tolist()) == ([0] * 5, [0, 1, 2, 3, 4])
    assert ag.topk(rows, rows, 1, metric="cosine", device=device)[0].max() == 1


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("device", DEVICES)
def test_ranges_and_a_large_k_have_the_scores_of_the_matrix(rng, device, metric):
    queries, rows = draw_vectors(rng, 17, 2500, 48, "not_finite")
    scores, index = (
        ag.pairwise(queries, rows, metric=metric, device=device),
        ag.Index(rows, metric=metric, device=device),
    )
    for threshold in np.sort(scores[np.isfinite(scores)])[[0, 300, -300]].tolist():
        assert_within(index.range_search(queries, threshold), scores, threshold, metric)
    for m, k in [(17, 1024), (17, 2500), (2, 1100)]:
        assert_best(index.search(queries[:m], k), scores[:m], k, metric)


@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize("device", DEVICES)
def test_many_queries_find_one_of_a_few_rows(rng, device, metric, always_copies):
    queries, rows = (rng.integers(-3, 4, (count, 128)).astype(np.float16) for count in (3000, 300))
    scores = reference.scores(queries, rows, metric).astype(np.float32)
    for n in (300, 5):
        assert_best(
            ag.topk(placed(queries, device), placed(rows[:n], device), 1, metric=metric), scores[:, :n], 1, metric
        )


@pytest.mark.parametrize("metric", [*METRICS, "hamming", "tanimoto", "dice"])
@pytest.mark.parametrize("device", DEVICES)
def test_pairwise(rng, device, metric, monkeypatch):
    monkeypatch.setattr("anygemm.search.chunks.CHUNK_BYTES", 1 << 16)
    a, b = draw_vectors(rng, 150, 333, 72, "far" if metric == "l2" else "sparse")
    a, b = (a, b) if metric in METRICS else (a > 0, b > 0)
    exact = reference.scores(a, b, metric)
    scores = on_host(ag.pairwise(placed(a, device), placed(b, device), metric=metric))
    assert (abs(scores - exact) <= (rounding_of(a, b, exact, metric) if metric in METRICS else 2**-24)).all()
    room = np.full((150, 700), -7, scores.dtype)
    out = room[:, 5:669:2]
    assert ag.pairwise(a, b[:332], metric=metric, out=out, device=device) is out
    np.testing.assert_allclose(out, scores[:, :332], rtol=1e-6)
    out[...] = -7
    assert (room == -7).all()
    assert ag.pairwise(a[:0], b, metric=metric, device=device).shape == (0, 333)
    assert not ag.pairwise(a[:, :0], b[:, :0], metric=metric, device=device).any()


def test_pairwise_refuses_a_bad_out():
    a = np.ones((4, 4), np.float32)
    for out, message in [(a[:3].copy(), "shape"), (a.astype(np.float16), "scores are float32"), (a, "overlaps|shares")]:
        with pytest.raises(ag.InvalidProblem, match=message):
            ag.pairwise(a, a, metric="l2", out=out)
    with pytest.raises(ag.InvalidProblem, match="4 elements in a, but 3 in b"):
        ag.pairwise(a, a[:, :3], metric="l2")


def test_count_fingerprints_get_a_warning_that_names_both_readings():
    first, second = np.uint32([[2, 2, 1]]), np.uint32([[1, 1, 2]])
    for call in (
        ag.topk,
        ag.topk,
        lambda a, b, k, metric: ag.pairwise(a, b, metric=metric),
        lambda a, b, k, metric: ag.Index(b, metric=metric),
    ):
        with pytest.warns(UserWarning, match=r"If they are counts, use ag\.cast.*packed bits.*ag\.view") as caught:
            call(first, second, 1, metric="tanimoto")
        assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_packed_words_get_no_warning(rng):
    words = np.packbits(rng.random((50, 2048)) < 0.01, axis=1)
    for codes in (words, words.view(np.uint32), words.view(np.uint64)):
        assert ag.topk(codes, codes, 1, metric="tanimoto")[0].min() == 1


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_memory_follows_the_rows_and_the_results(rng, monkeypatch):
    monkeypatch.setattr("anygemm.search.scanning.FIRST_CAPACITY", 1000)
    queries, rows = draw_vectors(rng, 100, 10_000, 384)
    index, kept, _ = peak_bytes(lambda: ag.Index(rows, metric="l2", ids=np.arange(10_000)))
    assert kept <= 1.3 * rows.nbytes
    index, queries = ag.Index(rows[:, :32], metric="l2"), queries[:, :32]  # Whose scratch is small.
    for call in (lambda: index.range_search(queries, 64), lambda: index.search(queries, 5000)):
        found, _, peak = peak_bytes(call)
        assert peak <= 2 * sum(each.nbytes for each in found)


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_the_screen_on_the_pipeline_of_other_chips(rng, metric, always_copies):
    skip_unless_runnable(preference := ag.Preference(pipeline="mma_sync"))
    queries, rows = draw_vectors(rng, 150, 20_000, 48, "clustered")
    allowed = rng.random(20_000) < 0.5 if metric == "l2" else None
    for n, k in [(20_000, 10), (1000, 1)]:
        among = None if allowed is None else allowed[:n]
        found = search_arrays(placed(queries, "cuda"), placed(rows[:n], "cuda"), k, metric, None, preference, among)
        assert_nearly_best(found, queries, rows[:n], k, metric, among)


@pytest.mark.gpu
@pytest.mark.parametrize("indexed", [False, True])
def test_a_certified_search_does_not_wait_and_can_be_captured(rng, indexed, always_copies):
    torch = cuda_torch()
    (near, rows), (far, _) = (draw_vectors(rng, 70, 80_000, 48, data) for data in ("near_duplicates", "random"))
    allowed = rng.random(len(rows)) < 0.9
    queries, source, database, among = (placed(each, "cuda") for each in (near, far, rows, np.flatnonzero(allowed)))
    index, stream = ag.Index(database, metric="l2", ids=np.arange(len(rows))), torch.cuda.Stream()

    def search():
        return (
            index.search(queries, 5, among=among)
            if indexed
            else ag.topk(queries, database, 5, metric="l2", among=among)
        )

    with torch.cuda.stream(stream):
        search(), search()
        torch.cuda._sleep(500_000_000)
        found = search()
        assert not stream.query()
        assert_nearly_best(found, near, rows, 5, "l2", allowed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = search()
    queries.copy_(source)
    graph.replay()
    assert_nearly_best(found, far, rows, 5, "l2", allowed)
