"""`ag.topk` as users call it: their libraries, their ways to store bits, and their mistakes."""

import tracemalloc

import numpy as np
import pytest
from support.devices import cuda_torch
from support.searching import DEVICES, as_bits, assert_best, bit_scores, draw_bits, on_host, placed

import anygemm as ag

RANDOM = np.random.default_rng(0)
QUERIES, DATABASE = draw_bits(RANDOM, 6, 200, 64)
DISTANCES = bit_scores(QUERIES, DATABASE, "hamming")
Q, DB = np.packbits(QUERIES, axis=1), np.packbits(DATABASE, axis=1)
LIBRARIES = ["torch", "jax", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("torch-gpu", "cupy", "jax-gpu"))]


def converter(library):
    module = pytest.importorskip(library.removesuffix("-gpu"))
    if library.startswith("jax"):
        try:
            device = module.devices("gpu" if library.endswith("gpu") else "cpu")[0]
        except RuntimeError:
            pytest.fail("there is a GPU, but this JAX cannot use it; `make test` installs one that can")
        return lambda array: module.device_put(array, device)
    return (lambda array: placed(array, "cuda")) if library == "torch-gpu" else module.asarray


@pytest.mark.parametrize("library", LIBRARIES)
def test_results_belong_to_the_operands_library(library):
    convert = converter(library)
    queries, database = convert(Q), convert(DB)
    index = ag.Index(database)
    for found in [search() for search in (lambda: ag.topk(queries, database, 7), lambda: index.search(queries, 7)) * 2]:
        assert_best(found, DISTANCES, 7, "hamming")
        assert {(type(each), str(each.device)) for each in found} == {(type(queries), str(queries.device))}
        assert on_host(found[1]).dtype == (np.int32 if "jax" in library else np.int64)
    assert_best(index.search(Q, 7), DISTANCES, 7, "hamming")
    assert_best(ag.topk(convert(QUERIES), convert(DATABASE), 7), DISTANCES, 7, "hamming")
    assert {type(each) for each in index.range_search(queries, 25)} == {type(queries)}
    vectors = convert(QUERIES.astype(np.int8)), convert(DATABASE.astype(np.int8))
    found = index.search(queries, 7, rescore=vectors, candidates=200)
    assert_best(found, bit_scores(QUERIES, DATABASE, "dot"), 7, "dot")


def test_jax_has_wide_results_only_in_its_64_bit_mode():
    jax, convert = pytest.importorskip("jax"), converter("jax")
    with pytest.raises(ag.Unsupported, match="jax_enable_x64"):
        ag.topk(convert(Q.astype(np.int32)), convert(DB.astype(np.int32)), 3, metric="dot")
    with jax.enable_x64(True):
        assert ag.topk(convert(Q), convert(DB), 3)[1].dtype == np.int64


@pytest.mark.parametrize("device", DEVICES)
def test_bit_orders_mix_at_distance_zero(device):
    values = np.float32([[1, -1, -1, -1, -1, -1, -1, 0, 1, 1]])
    forms = [
        ag.cast(values, "bin"),
        values > 0,
        ag.view(np.uint8([[1, 3]]), "bin", shape=(1, 10)),
        ag.view(np.uint8([[128, 192]]), "ubinary", shape=(1, 10)),
        ag.view(np.int8([[0, 64]]), "binary", shape=(1, 10)),
    ]
    for database in forms:
        index = ag.Index(database, device=device)
        for queries in forms:
            assert ag.topk(queries, database, 1, device=device)[0].item() == index.search(queries, 1)[0].item() == 0


@pytest.mark.parametrize("device", DEVICES)
def test_empty_fingerprints_score_zero(device):
    scores, indices = ag.topk(np.uint8([[0x0F], [0]]), np.uint8([[0], [0x3C]]), 2, metric="tanimoto", device=device)
    np.testing.assert_array_equal(scores, np.float32([[1 / 3, 0], [0, 0]]), strict=True)
    np.testing.assert_array_equal(indices, [[1, 0], [0, 1]], strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_any_layout_of_codes(device):
    for queries, database in [
        (Q.view(np.uint64), DB.view(np.uint64)),
        (np.asfortranarray(Q), np.asfortranarray(DB)),
        (Q[::-1].copy()[::-1], DB.repeat(2, axis=1)[:, ::2]),
        (ag.view(Q, "ubinary"), ag.view(DB, "ubinary")),
        (ag.cast(QUERIES, "bin", axis=0), ag.cast(DATABASE.T, "bin").T),
        (QUERIES.tolist(), ag.prepare(ag.cast(DATABASE, "bin"))),
    ]:
        assert_best(ag.topk(queries, database, 5, device=device), DISTANCES, 5, "hamming")
        assert_best(ag.Index(database, device=device).search(queries, 5), DISTANCES, 5, "hamming")


def test_distances_equal_those_of_faiss():
    index = pytest.importorskip("faiss").IndexBinaryFlat(64)
    index.add(DB)
    np.testing.assert_array_equal(ag.topk(Q, DB, 20)[0], index.search(Q, 20)[0], strict=True)


def test_tanimoto_equals_scipys_jaccard():
    distance = pytest.importorskip("scipy.spatial.distance")
    scores, indices = ag.topk(QUERIES, DATABASE, 200, metric="tanimoto")
    expected = np.take_along_axis(1 - distance.cdist(QUERIES, DATABASE, "jaccard"), indices, 1)
    np.testing.assert_array_equal(scores, expected.astype(np.float32))


@pytest.mark.parametrize("device", DEVICES)
def test_zero_sizes(device):
    for metric in ("hamming", "tanimoto"):
        found = ag.topk(placed(Q[:0], device), placed(DB, device), 100, metric=metric)
        assert_best(found, bit_scores(QUERIES[:0], DATABASE, metric), 100, metric)
        found = ag.topk(Q[:, :0], DB[:, :0], 3, metric=metric, device=device)
        assert_best(found, bit_scores(QUERIES[:, :0], DATABASE[:, :0], metric), 3, metric)


def test_a_repeated_call_sees_new_contents_and_settings():
    database = DB.copy()
    ag.topk(Q, database, 1)
    database[150] = Q[2]
    assert [each[2, 0] for each in ag.topk(Q, database, 1)] == [0, 150]
    threads = ag.get_num_threads()
    try:
        ag.set_num_threads(threads + 3)
        assert [each[2, 0] for each in ag.topk(Q, database, 1)] == [0, 150]
    finally:
        ag.set_num_threads(threads)
    with pytest.raises(ag.InvalidProblem, match=r"k is 1\.0"):
        ag.topk(Q, database, 1.0)


@pytest.mark.parametrize("k", [10, 1025])
def test_memory_does_not_grow_with_queries_times_rows(k, monkeypatch):
    monkeypatch.setattr("anygemm.search.unfused.BLOCK_SCORES", 1 << 17)
    monkeypatch.setattr("anygemm.search.unfused.BLOCK_ROWS", 1 << 11)
    queries, database = (RANDOM.integers(256, size=(rows, 16), dtype=np.uint8) for rows in (128, 100_000))
    tracemalloc.start()
    try:
        ag.topk(queries, database, k)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(queries) * len(database) / 3


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Q[:, :7], DB, 1), {}, "K is 56 bits in queries, but 64 in the database"),
        ((QUERIES[:, :60], ag.view(DB, "ubinary"), 1), {}, r"if the longer is padded.*shape="),
        ((Q[:, :7], DB, 1), {"metric": "dot"}, "K is 7 elements"),
        *(((Q, DB, k), {}, f"k is {k!r}; use a whole number") for k in (0, -1, 2.5, "3", None, True)),
        ((Q, DB, 201), {}, "k is 201, but the database has 200 rows"),
        ((Q, DB[:0], 1), {}, "has 0 rows"),
        ((Q.astype(np.float32), DB, 1), {}, r"queries is float32.*ag\.cast\(queries, 'bin'\)"),
        ((Q, DB.view(np.int8), 1), {}, r"database is int8.*ag\.view\(database, 'binary'\)"),
        ((Q, DATABASE, 1), {}, "queries is plain uint8, whose bit order"),
        ((ag.view(Q, "bin"), DB, 1), {}, "database is plain uint8.*'ubinary'"),
        ((Q, DB.view(np.uint64), 1), {}, "bit order"),
        ((ag.view(Q, "bin", scale=np.float32(2)), DATABASE, 1), {}, "queries has scales"),
        ((Q, DB[0], 1), {}, r"database\[None\]"),
        ((Q, DB[None], 1), {}, r"database has shape \(1, 200, 8\)"),
        ((Q * 1j, DB, 1), {"metric": "dot"}, "complex scores have no order"),
        ((Q, DB, 1), {"metric": "euclidean"}, "metric is 'euclidean'; use 'l2'"),
        ((Q, DB, 1), {"metric": ["dot"]}, "metric is"),
        ((Q, DB, 1), {"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.topk(*arguments, **options)


@pytest.mark.gpu
def test_operands_on_two_devices_are_refused():
    with pytest.raises(ag.InvalidProblem, match="queries is on cuda:0, but database is on cpu"):
        ag.topk(placed(Q, "cuda"), DB, 1)
    with pytest.raises(ag.InvalidProblem, match="the index is on cpu"):
        ag.Index(DB).search(placed(Q, "cuda"), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("indexed", [False, True])
def test_a_search_joins_the_callers_stream_and_can_be_captured(indexed):
    torch = cuda_torch()
    queries, database = torch.zeros(Q.shape, dtype=torch.uint8, device="cuda"), placed(DB, "cuda")
    source, index, stream = placed(Q, "cuda"), ag.Index(database), torch.cuda.Stream()

    def search():
        return index.search(queries, 5) if indexed else ag.topk(queries, database, 5)

    search()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        search()
        torch.cuda._sleep(500_000_000)
        queries.copy_(source)
        found = search()
        assert not stream.query()
        assert_best(found, DISTANCES, 5, "hamming")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = search()
    queries.copy_(source.flip(0))
    graph.replay()
    assert_best(found, DISTANCES[::-1], 5, "hamming")


@pytest.mark.gpu
def test_a_resident_database_that_needs_converting_goes_by_in_chunks(monkeypatch):
    monkeypatch.setattr("anygemm.search.chunks.CHUNK_BYTES", 1 << 16)
    queries, database = draw_bits(RANDOM, 40, 30_000, 166)
    found = ag.topk(as_bits(RANDOM, queries, "cuda"), as_bits(RANDOM, database, "cuda", "big"), 10)
    assert_best(found, bit_scores(queries, database, "hamming"), 10, "hamming")
