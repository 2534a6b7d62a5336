"""`ag.Index`: its own copy, growth, ranges and rescoring."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.searching import DEVICES, as_bits, assert_best, assert_within, bit_scores, draw_bits, on_host, placed

import anygemm as ag

RANDOM = np.random.default_rng(0)
QUERIES, DATABASE = draw_bits(RANDOM, 5, 400, 70)
DISTANCES = bit_scores(QUERIES, DATABASE, "hamming")
ASKED, VECTORS = (RANDOM.integers(-7, 8, (rows, 32)).astype(np.float32) for rows in (5, 400))
VECTORS[:, 0] = 7  # Every row's int4 scale is then exact.


@pytest.mark.parametrize("metric", ["hamming", "tanimoto", "dice"])
@pytest.mark.parametrize("device", DEVICES)
def test_rows_are_added_in_any_form(device, metric):
    index, scores = ag.Index(DATABASE[:0], metric=metric, device=device), bit_scores(QUERIES, DATABASE, metric)
    assert_within(index.range_search(QUERIES, 0.5), scores[:, :0], 0.5, metric)
    forms = [np.asarray, lambda rows: as_bits(RANDOM, rows, device), lambda rows: as_bits(RANDOM, rows, "cpu", "big")]
    for step, stop in enumerate([1, 1, 2, 3, 100, 101, 140, 400]):
        index.add(forms[step % 3](DATABASE[len(index) : stop]))
        assert len(index) == stop
        for k in (1, 1, min(stop, 30)):
            assert_best(index.search(as_bits(RANDOM, QUERIES, device), k), scores[:, :stop], k, metric)
    assert repr(index) == f"Index(bin, shape=(400, 70), {metric}, on {index.device})"
    assert_best(index.search(QUERIES[:0], 3), scores[:0], 3, metric)
    assert_within(index.range_search(QUERIES[:0], 3), scores[:0], 3, metric)


def test_it_keeps_its_own_copy():
    codes = np.packbits(DATABASE, axis=1)
    index = ag.Index(codes)
    codes[...] = 0
    assert_best(index.search(np.packbits(QUERIES, axis=1), 9), DISTANCES, 9, "hamming")


def test_adding_a_row_at_a_time_seldom_moves_the_others():
    index, rooms = ag.Index(DATABASE[:1]), set()
    for row in DATABASE[1:]:
        index.add(row[None])
        rooms.add(index._contents.segments[0].room.rows.storage.shape)
    assert len(rooms) < 20
    assert_best(index.search(QUERIES, 400), DISTANCES, 400, "hamming")


def test_threads_search_while_another_adds():
    index = ag.Index(DATABASE[:10])
    with ThreadPoolExecutor(3) as pool:
        adding = pool.submit(lambda: [index.add(row[None]) for row in DATABASE[10:]])
        for starts, scores, indices in pool.map(lambda _: index.range_search(QUERIES, 70), range(30)):
            assert_within((starts, scores, indices), DISTANCES[:, : starts[1]], 70, "hamming")
        adding.result()


@pytest.mark.parametrize("block", [(1, -1), (1, 16), (8, -1), None])
@pytest.mark.parametrize("device", DEVICES)
def test_each_batch_keeps_its_own_scales(device, block):
    values = VECTORS * np.float32([1, 0.5, 4, 2]).repeat(100)[:, None]
    values[:, 16] = values[:, 0]
    batches = [ag.quantize(placed(each, device), "int4", block=block) for each in np.split(values, 4)]
    index = ag.Index(batches[0], metric="dot")
    for count, batch in enumerate([*batches[1:], None], 1):
        scores = ASKED @ values[: 100 * count].T
        for _ in range(2):
            assert_best(index.search(placed(ASKED, device), 20), scores, 20, "dot")
        assert_within(index.range_search(ASKED, 50), scores, 50, "dot")
        if batch is not None:
            index.add(batch)


@pytest.mark.parametrize("device", DEVICES)
def test_a_range_search_of_wide_sums(device):
    index = ag.Index(VECTORS.astype(np.float64), metric="dot", device=device)
    assert_within(index.range_search(ASKED, 30), ASKED @ VECTORS.T.astype(np.float64), 30, "dot")


@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8", "int4", "scaled", "prepared", "mapped"])
def test_candidates_are_rescored(form, tmp_path, monkeypatch):
    monkeypatch.setattr("anygemm.search.rescoring.GATHERED_ELEMENTS", 2000)
    values = VECTORS * np.float32(2) ** RANDOM.integers(3, size=100).repeat(4)[:, None].astype(np.float32)
    values = values if form in ("scaled", "prepared") else VECTORS
    np.save(tmp_path / "vectors.npy", values.astype(np.int8))
    vectors = {
        "float32": lambda: values,
        "bfloat16": lambda: values.astype(ml_dtypes.bfloat16),
        "int8": lambda: values.astype(np.int8),
        "int4": lambda: ag.cast(values, "int4"),
        "scaled": lambda: ag.quantize(values, "int4", block=(4, -1)),
        "prepared": lambda: ag.prepare(ag.quantize(values, "int4", block=(1, -1))),
        "mapped": lambda: np.load(tmp_path / "vectors.npy", mmap_mode="r"),
    }[form]()
    index = ag.Index(DATABASE)
    for candidates, count in [(None, 30), (3, 3), (1000, 400)]:
        scores = np.full(DISTANCES.shape, -np.inf, np.float32)
        found = on_host(index.search(QUERIES, count)[1])
        np.put_along_axis(scores, found, np.take_along_axis(ASKED @ values.T, found, 1), 1)
        assert_best(index.search(QUERIES, 3, rescore=(ASKED, vectors), candidates=candidates), scores, 3, "dot")
    assert index.search(QUERIES[:0], 3, rescore=(ASKED[:0], vectors))[1].shape == (0, 3)


def test_a_tanimoto_equal_to_the_threshold_matches():
    rows = np.tri(101, 100, -1, bool)  # Row i scores i / 100 against the last, which float32 may round down.
    index = ag.Index(rows, metric="tanimoto")
    for shared in range(101):
        assert index.range_search(rows[-1:], shared / 100)[2].tolist() == list(range(100, shared - 1, -1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.add(DATABASE[:, :60]), "K is 60 bits in rows"),
        (lambda index: index.add(np.packbits(DATABASE, axis=1)), r"rows is plain uint8.*ag\.cast\(rows, 'bin'\)"),
        (lambda index: ag.Index(1024), r"shape \(0, K\)"),
        (lambda index: index.add(VECTORS), r"ag\.cast\(rows, 'bin'\)"),
        (lambda index: index.search(QUERIES, 401), "from 1 to 400"),
        (lambda index: index.search(QUERIES, 5, candidates=50), "nothing to rescore"),
        (lambda index: index.search(QUERIES, 5, rescore=VECTORS), r"\(query_vectors, row_vectors\)"),
        (lambda index: index.search(QUERIES, 5, rescore=(ASKED, VECTORS[1:])), r"\(400, D\)"),
        (lambda index: index.search(QUERIES, 5, rescore=(ASKED, VECTORS), candidates=4), "fewer than k"),
        (lambda index: index.search(QUERIES, 5, rescore=(ASKED, ag.cast(VECTORS.T, "int4").T)), "by columns"),
        (lambda index: index.range_search(QUERIES, float("nan")), "threshold is nan"),
        (lambda index: index.range_search(QUERIES, "3"), "threshold is '3'"),
        (lambda index: ag.Index(VECTORS, metric="dot").add(VECTORS.astype(np.int8)), "the index holds float32"),
        (lambda index: ag.Index(DATABASE[:0]).search(QUERIES, 1), "add some first"),
    ],
)
def test_bad_input_leaves_the_index_as_it_was(call, message):
    index = ag.Index(DATABASE)
    with pytest.raises(ag.Error, match=message):
        call(index)
    assert_best(index.search(QUERIES, 400), DISTANCES, 400, "hamming")
