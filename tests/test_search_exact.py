"""Every back end's search equals NumPy's, score for score and index for index."""

import numpy as np
import pytest
from support.devices import skip_unless_runnable
from support.searching import (
    DEVICES,
    as_bits,
    assert_best,
    assert_within,
    bit_scores,
    draw_bits,
    on_host,
    placed,
    ranked,
)

import anygemm as ag
from anygemm.search.calls import program_of, search_arrays

# A GPU pipeline, or None for the back end's own choice.
PLACES = [
    pytest.param("cpu", None, id="cpu"),
    *(pytest.param("cuda", each, marks=pytest.mark.gpu, id=each or "cuda") for each in (None, "wgmma", "mma_sync")),
]
BIT_METRICS = ["hamming", "tanimoto", "dice", "dot"]


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def fused_search(queries, database, k, metric, pipeline):
    """The results of a first call, which a repeated one must equal."""
    preference = ag.Preference(pipeline=pipeline)
    skip_unless_runnable(preference)
    assert program_of(queries, database, k, metric, preference) is not None
    first, second = (search_arrays(queries, database, k, metric, None, preference) for _ in range(2))
    for once, again in zip(first, second, strict=True):
        np.testing.assert_array_equal(on_host(once), on_host(again), strict=True)
    return first


def check_bits(rng, device, pipeline, metric, m, n, length, ks, data="random", row_bytes=16):
    queries, database = draw_bits(rng, m, n, length, data)
    scores = bit_scores(queries, database, metric)
    operands = [as_bits(rng, each, device, row_bytes=row_bytes) for each in (queries, database)]
    for k in ks:
        try:
            assert_best(fused_search(*operands, k, metric, pipeline), scores, k, metric)
        except AssertionError as error:
            error.add_note(f"{m=} {n=} {length=} {k=} {data=}")
            raise


@pytest.mark.parametrize("metric", BIT_METRICS)
@pytest.mark.parametrize(("device", "pipeline"), PLACES)
def test_bits_in_many_shapes(rng, device, pipeline, metric):
    check_bits(rng, device, pipeline, metric, 131, 3001, 1024, (1, 10, 100))
    check_bits(rng, device, pipeline, metric, 1, 20011, 384, (1, 10, 1024))
    check_bits(rng, device, pipeline, metric, 17, 1024, 256, (33, 1023, 1024))
    check_bits(rng, device, pipeline, metric, 5, 1, 128, (1,))
    check_bits(rng, device, pipeline, metric, 300, 7, 6272, (7,))


@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
@pytest.mark.parametrize(("device", "pipeline"), PLACES)
def test_odd_lengths_ignore_their_padding(rng, device, pipeline, metric):
    for m, length, row_bytes in [(3, 1, 1), (40, 7, 1), (2, 166, 1), (70, 881, 16), (1, 1025, 16), (9, 2049, 1)]:
        check_bits(rng, device, pipeline, metric, m, 777, length, (10,), row_bytes=row_bytes)


@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
@pytest.mark.parametrize(("device", "pipeline"), PLACES)
def test_ties_and_sorted_databases(rng, device, pipeline, metric):
    for data in ("identical", "few_values", "sparse", "clustered", "worst_first", "best_first"):
        for m in (2, 33):
            check_bits(rng, device, pipeline, metric, m, 9001, 128, (10, 300), data)


@pytest.mark.parametrize("data", ["random", "identical", "worst_first"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_database_of_many_tiles(rng, device, data):
    for m in (1, 20):
        check_bits(rng, device, None, "hamming", m, 150_001, 128, (10,), data)


def small_values(rng, format, rows, length, device):
    """Whole numbers that the format holds and whose sums are exact, with many ties. Also as a Tensor."""
    format = ag.Format(format)
    values = rng.integers(max(format.lowest, -3), min(format.largest, 3), (rows, length), endpoint=True)
    return values, ag.cast(placed(values.astype(np.float32), device), format)


@pytest.mark.parametrize(
    "pair", ["int8 int8", "uint8 int4", "e4m3 e4m3", "bfloat16 bfloat16", "float16 e2m1", "float32 float32", "int8 bin"]
)
@pytest.mark.parametrize(("device", "pipeline"), [PLACES[0], PLACES[1], PLACES[3]])
def test_dot_in_any_format(rng, device, pipeline, pair):
    formats = pair.split()
    dtype = np.int32 if all(ag.Format(each).is_integer for each in formats) else np.float32
    for m, n, length, k in [(70, 1501, 144, 10), (2, 700, 37, 200)]:
        (a, queries), (b, database) = (
            small_values(rng, format, rows, length, device) for format, rows in zip(formats, (m, n), strict=True)
        )
        assert_best(fused_search(queries, database, k, "dot", pipeline), (a @ b.T).astype(dtype), k, "dot")


def scaled_values(rng, format, rows, length, block, device, has_zero=False):
    """Scales are powers of two, of either sign, so that every sum is exact."""
    codes, tensor = small_values(rng, format, rows, length, device)
    if block is None:
        return codes, tensor
    height, width = (total if size == -1 else size for size, total in zip(block, codes.shape, strict=True))
    counts = -(-rows // height), -(-length // width)
    scale = rng.choice(np.float32([-1, 0.25, 0.5, 1, 2]), counts)
    zero = rng.integers(3, size=counts, dtype=np.uint8) * has_zero
    each_scale, each_zero = (part.repeat(height, 0).repeat(width, 1)[:rows, :length] for part in (scale, zero))
    scales = {"scale": placed(scale, device), "zero": placed(zero, device) if has_zero else None, "block": block}
    return (codes - each_zero) * each_scale, ag.view(tensor.data, format, shape=codes.shape, **scales)


@pytest.mark.parametrize(
    ("queries_scheme", "rows_scheme"),
    [
        (("int8", (1, -1)), ("int8", (1, -1), False)),
        (("bfloat16", None), ("uint4", (1, 32), True)),
        (("e4m3", (1, 128)), ("e4m3", (128, 128), False)),
        (("int8", (-1, -1)), ("bin", (3, 50), False)),
    ],
    ids=["rows", "groups", "blocks", "ragged"],
)
@pytest.mark.parametrize(("device", "pipeline"), PLACES[:2])
def test_dot_with_scales(rng, device, pipeline, queries_scheme, rows_scheme):
    b, database = scaled_values(rng, rows_scheme[0], 1301, 256, rows_scheme[1], device, rows_scheme[2])
    for m, k in [(45, 10), (45, 1100), (1, 1100)]:
        a, queries = scaled_values(rng, queries_scheme[0], m, 256, queries_scheme[1], device)
        for _ in range(2):
            assert_best(ag.topk(queries, database, k, metric="dot"), (a @ b.T).astype(np.float32), k, "dot")


@pytest.mark.parametrize(("device", "pipeline"), PLACES[:2])
def test_random_floats_are_ranked_within_their_rounding(rng, device, pipeline):
    a, b = rng.standard_normal((19, 100), np.float32), rng.standard_normal((2000, 100), np.float32)
    exact, slack = a.astype(np.float64) @ b.T, 100 * 2.0**-23 * (np.abs(a) @ np.abs(b).T).max()
    scores, indices = map(on_host, fused_search(placed(a, device), placed(b, device), 25, "dot", pipeline))
    assert np.abs(scores - np.take_along_axis(exact, indices, 1)).max() <= slack
    assert np.abs(scores - np.take_along_axis(exact, ranked(exact, "dot")[:, :25], 1)).max() <= slack
    assert all(len(set(row)) == 25 for row in indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("device", DEVICES)
def test_nan_comes_last_and_zeros_are_equal(rng, device, dtype):
    database = rng.choice(np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], dtype), (300, 1))
    queries = np.array([[1], [-1], [np.nan]], dtype)
    for k in (60, 300):
        found = ag.topk(placed(queries, device), placed(database, device), k, metric="dot")
        assert_best(found, queries * database.T, k, "dot")


@pytest.mark.parametrize("device", DEVICES)
def test_the_slower_path(rng, device, monkeypatch):
    monkeypatch.setattr("anygemm.search.unfused.BLOCK_ROWS", 1000)
    monkeypatch.setattr("anygemm.search.unfused.BLOCK_SCORES", 70_000)
    queries, database = draw_bits(rng, 70, 3000, 77)
    for metric in BIT_METRICS:
        operands = as_bits(rng, queries, device), as_bits(rng, database, device)
        scores = bit_scores(queries, database, metric)
        for m, k in [(70, 1025), (70, 3000), (3, 1100)]:
            assert_best(ag.topk(operands[0][:m], operands[1], k, metric=metric), scores[:m], k, metric)
    for dtype, wide, limit in [(np.int32, np.int64, 2**28), (np.float64, np.float64, 2**20)]:
        a, b = (rng.integers(-limit, limit, (rows, 9)).astype(dtype) for rows in (70, 2500))
        found = ag.topk(placed(a, device), placed(b, device), 10, metric="dot")
        assert_best(found, a.astype(wide) @ b.astype(wide).T, 10, "dot")


@pytest.mark.parametrize("metric", BIT_METRICS)
@pytest.mark.parametrize("device", DEVICES)
def test_an_index_of_bits(rng, device, metric, monkeypatch):
    monkeypatch.setattr("anygemm.search.scanning.FIRST_CAPACITY", 500)
    for m, length in [(1, 1024), (37, 166)]:
        queries, database = draw_bits(rng, m, 2500, length)
        index, asked = ag.Index(as_bits(rng, database, device), metric=metric), as_bits(rng, queries, device)
        scores = bit_scores(queries, database, metric)
        for k in (10, 10, 1030):
            assert_best(index.search(asked, k), scores, k, metric)
        attained = np.sort(scores, axis=None)[[0, 100, scores.size // 2, -100, -1]].tolist()
        for threshold in (*attained, attained[2] + 0.001, -1, np.inf):
            assert_within(index.range_search(asked, threshold), scores, threshold, metric)


@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_mapped_file_streams_through_in_chunks(rng, device, metric, tmp_path, monkeypatch):
    monkeypatch.setattr("anygemm.search.chunks.CHUNK_BYTES", 16 * 700)
    queries, database = draw_bits(rng, 9, 2563, 128, "few_values")
    np.save(tmp_path / "codes.npy", np.packbits(database, axis=1))
    mapped, scores = np.load(tmp_path / "codes.npy", mmap_mode="r"), bit_scores(queries, database, metric)
    for k in (1, 10, 1000, 2563):
        assert_best(ag.topk(np.packbits(queries, axis=1), mapped, k, metric=metric, device=device), scores, k, metric)
    assert_best(ag.topk(queries, database, 10, metric=metric, device=device), scores, 10, metric)
    assert_best(ag.topk(queries, ag.view(mapped, "ubinary"), 10, metric=metric, device=device), scores, 10, metric)


@pytest.mark.parametrize("device", DEVICES)
def test_scaled_rows_stream_through_in_chunks(rng, device, monkeypatch):
    monkeypatch.setattr("anygemm.search.chunks.CHUNK_BYTES", 20_000)
    (a, queries), (b, database) = (scaled_values(rng, "int8", rows, 64, (3, 32), "cpu") for rows in (4, 1000))
    assert_best(ag.topk(queries, database, 9, metric="dot", device=device), (a @ b.T).astype(np.float32), 9, "dot")
