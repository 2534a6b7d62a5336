"""An index that people keep: ids, removal, filters, its own neighbours, files and threads."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, safe_open, save_file
from support.searching import DEVICES, assert_nearly_best, draw_vectors, on_host, placed, ranked

import anygemm as ag
from anygemm import reference

RANDOM = np.random.default_rng(0)
QUERIES, ROWS = (RANDOM.integers(-2, 3, (count, 48)).astype(np.float32) for count in (5, 1200))  # Exact, with ties.
IDS = RANDOM.permutation(1200) * 10**10 - 5 * 10**12
STORED = Path(__file__).parent / "data/index-version-1.safetensors"
KINDS = {
    "float32": ("l2", lambda x: x),
    "bits": ("hamming", lambda x: x > 0),
    "int8": ("dot", lambda x: x.astype(np.int8)),
    "float64": ("l2", lambda x: x.astype(np.float64)),
}


def assert_finds(found, scores, labels, k, metric):
    """`scores` has a column for each label. Missing results follow."""
    order, (best, ids) = ranked(scores, metric)[:, :k], map(on_host, found)
    width, limits = order.shape[1], np.iinfo(best.dtype) if best.dtype.kind == "i" else None
    np.testing.assert_array_equal(ids[:, :width], labels[order])
    np.testing.assert_array_equal(best[:, :width], np.take_along_axis(scores, order, 1))
    worst = (limits.max if limits else np.inf) if metric in ("l2", "hamming") else limits.min if limits else -np.inf
    assert ids.shape[1] == k
    assert (ids[:, width:] == -1).all()
    assert (best[:, width:] == worst).all()


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_any_sequence_of_changes(rng, device, kind, has_ids):
    metric, form = KINDS[kind]
    queries, rows, ids = form(QUERIES), form(ROWS), IDS if has_ids else np.arange(1200)
    scores, asked = reference.scores(queries, rows, metric), placed(queries, device)
    index, live, added = ag.Index(rows[:0], metric=metric, device=device), np.arange(0), 0
    for step in range(16):
        new = np.arange(added, added := added + rng.integers(1, 75))
        if has_ids and step % 3 == 2:  # A removed id comes back.
            new = np.r_[np.setdiff1d(np.arange(new[0]), live)[:5], new]
        index.add(placed(rows[new], device), ids[new] if has_ids else None)
        live = np.r_[live, new]
        goes = rng.random(len(live)) < [0, 0.1, 0.1, 0.5, 1][step % 5]
        removed = index.remove(np.r_[ids[live[goes]], ids[live[goes]][:2], 99_999, -1])
        assert removed == goes.sum()
        live = live[~goes]
        np.testing.assert_array_equal(index.ids, ids[live])
        for _ in range(2):
            assert_finds(index.search(asked, 20, pad=True), scores[:, live], ids[live], 20, metric)
        mask = rng.random(len(live)) < 0.3
        wanted = np.r_[ids[live[mask]][::-1], np.setdiff1d(ids, ids[live])]
        by_number = [] if has_ids else [np.isin(np.arange(added), live[mask])]
        for among in (mask, placed(mask, device), placed(wanted, device), set(wanted.tolist()), *by_number):
            assert_finds(
                index.search(asked, 20, among=among, pad=True), scores[:, live[mask]], ids[live[mask]], 20, metric
            )
        starts, _, found = map(on_host, index.range_search(asked, 1e9 if metric != "dot" else -1e9, among=mask))
        np.testing.assert_array_equal(found[: starts[1]], ids[live[mask]][ranked(scores[:1, live[mask]], metric)[0]])
        if step % 4 == 2:
            index = pickle.loads(pickle.dumps(index))
            assert index.device.startswith(device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_topk_takes_filters_and_pads(rng, device, kind, monkeypatch):
    metric, form = KINDS[kind]
    queries, rows = form(QUERIES).repeat(4, axis=0), form(ROWS)
    scores, operands = reference.scores(queries, rows, metric), (placed(queries, device), placed(rows, device))
    for share, k in [(0.5, 10), (0.5, 10), (0.01, 1), (0.01, 50), (0, 1), (0.5, 1100), (1, 1300)]:
        numbers = np.flatnonzero(mask := rng.random(1200) < share)
        for among in (placed(mask, device), mask[::-1].copy()[::-1], np.r_[numbers, -1, 1200].astype(np.int16)):
            assert_finds(
                ag.topk(*operands, k, metric=metric, among=among, pad=True), scores[:, mask], numbers, k, metric
            )
    monkeypatch.setattr("anygemm.search.chunks.CHUNK_BYTES", 1 << 13)
    found = ag.topk(queries, rows, 5, metric=metric, among=[1199, 3, 700], pad=True, device=device)
    assert_finds(found, scores[:, [3, 700, 1199]], np.array([3, 700, 1199]), 5, metric)
    assert_finds(
        ag.topk(queries, rows[:0], 2, metric=metric, pad=True, device=device), scores[:, :0], IDS[:0], 2, metric
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_filter_of_many_rows_with_nan_among_them(rng, device):
    queries, rows = draw_vectors(rng, 3, 70_000, 48, "not_finite")
    index = ag.Index(rows, metric="l2", device=device)
    for allowed in (rng.random(70_000) < 0.01, np.arange(70_000) > 69_988, np.isnan(rows).any(axis=1)):
        assert_nearly_best(index.search(queries, 11, among=allowed), queries, rows, 11, "l2", allowed)


@pytest.mark.parametrize("device", DEVICES)
def test_one_query_may_be_a_vector(device):
    index, asked = ag.Index(ROWS, metric="l2", ids=IDS, device=device), placed(QUERIES, device)
    for search in (
        lambda queries: index.search(queries, 4),
        lambda queries: index.search(queries, 4, among=IDS[:100]),
        lambda queries: index.search(queries, 4, rescore=(queries, placed(ROWS, device))),
        lambda queries: ag.topk(ag.cast(queries, "bin"), ag.cast(placed(ROWS, device), "bin"), 4),
        lambda queries: ag.topk(ag.quantize(queries, "int8"), placed(ROWS, device), 4, metric="cosine"),
    ):
        for _ in range(2):
            for one, many in zip(search(asked[2]), search(asked[2:3]), strict=True):
                np.testing.assert_array_equal(on_host(one), on_host(many)[0], strict=True)


@pytest.mark.parametrize("kind", ["float32", "bits"])
@pytest.mark.parametrize("device", DEVICES)
def test_each_rows_own_neighbours_include_its_copies(device, kind, monkeypatch):
    monkeypatch.setattr("anygemm.search.neighbours._RESULTS_AT_ONCE", 500)
    metric, form = KINDS[kind]
    rows = form(ROWS[RANDOM.integers(40, size=300)])
    index = ag.Index(placed(rows, device), metric=metric, ids=IDS[:300])
    index.remove(IDS[:300:9])
    rows, ids = np.delete(rows, np.s_[::9], 0), index.ids
    scores = reference.scores(rows, rows, metric) + np.diag([np.inf] * len(rows))
    assert_finds(found := index.search(None, 4), scores, ids, 4, metric)
    assert type(found[0]) is type(placed(rows, device))
    assert on_host(index.search(None, 2, among=ids[:1], pad=True)[1])[:2].tolist() == [[-1, -1], [ids[0], -1]]
    with pytest.raises(ag.InvalidProblem, match=f"from 1 to {len(rows) - 1}"):
        index.search(None, len(rows))


def test_rescoring_follows_removals_and_filters():
    index = ag.Index(ROWS > 0)
    index.remove(range(0, 1200, 2))
    for vectors in (ROWS, ROWS[1::2]):
        found = index.search(QUERIES > 0, 6, rescore=(QUERIES, vectors), among=[1, 2, 7, 1199], pad=True)
        assert_finds(found, QUERIES @ ROWS[[1, 7, 1199]].T, np.array([1, 7, 1199]), 6, "dot")


SCHEMES = {
    "nvfp4": lambda x: ag.quantize(x, "nvfp4"),
    "one scale": lambda x: ag.quantize(x, "int8"),
    "blocks": lambda x: ag.quantize(x, "uint4", block=(2, 16), zero_point=True),
    "mxfp8": lambda x: ag.quantize(x, "mxfp8"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("device", DEVICES)
def test_batches_with_their_own_scales_join_one_segment(rng, device, scheme, tmp_path):
    queries, rows = draw_vectors(rng, 4, 120, 64)
    batches = [SCHEMES[scheme](each * rng.uniform(0.5, 2)) for each in np.split(rows, 40)]
    index, values = ag.Index(batches[0], metric="l2", device=device), np.vstack([np.asarray(each) for each in batches])
    for batch in batches[1:]:
        index.add(batch)
    assert len(index._contents.segments) == 1
    assert_nearly_best(index.search(queries, 9), queries, values, 9, "l2")
    whole = SCHEMES[scheme](rows)
    for each, held in ((index, values), (ag.Index(whole, metric="l2", device=device), np.asarray(whole))):
        for gone in (5, 60):
            each.remove(range(gone))
            each.save(tmp_path / "index")
            found = ag.Index.load(tmp_path / "index", device=device).search(queries, 9)
            assert_nearly_best(found, queries, held, 9, "l2", np.arange(120) >= gone)


@pytest.mark.parametrize(
    ("metric", "form"),
    [
        ("cosine", lambda x: x.astype(ml_dtypes.bfloat16)),
        ("dice", lambda x: np.packbits(x[:, :32] > 0, axis=1).view(np.uint16)),
        ("tanimoto", lambda x: x[:, :43] > 0),
        ("l2", lambda x: ag.cast(x[:, :47], "int3")),
        ("dot", lambda x: ag.quantize(np.where(x[:, :1] == 2, np.nan, x), "int8", block=(1, -1))),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_saved_index_opens_on_any_device(device, metric, form, tmp_path):
    index = ag.Index(form(ROWS), metric=metric, ids=IDS, device=device)
    index.save(tmp_path / "index.safetensors")
    expected = index.search(form(QUERIES), 1200)
    for opened in (ag.Index.load(tmp_path / "index.safetensors", device=device), copy.deepcopy(index)):
        assert repr(opened) == repr(index)
        np.testing.assert_equal(opened.search(form(QUERIES), 1200), expected)
    on_cpu = ag.Index.load(tmp_path / "index.safetensors")
    np.testing.assert_allclose(on_cpu.search(form(QUERIES), 1200)[0], expected[0], atol=1e-4)


def test_a_file_of_version_1_opens():
    index = ag.Index.load(STORED)
    index.add(np.full((1, 16), 100, np.float32))
    assert (index.metric, index.ids.tolist()) == ("l2", [0, 2, 4])
    assert index.search(np.zeros(16, np.float32), 3)[0].tolist() == [0, 64, 160_000]


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_floats_may_stay_on_the_host_or_in_a_file(rng, device, metric, tmp_path):
    (near, rows), (far, others) = (draw_vectors(rng, 10, 2000, 48, each) for each in ("near_duplicates", "not_finite"))
    queries, rows, allowed = np.vstack((near, far)), np.vstack((rows, others)), rng.random(4000) < 0.5
    np.save(tmp_path / "rows.npy", rows[:3000])
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    for first in (mapped, placed(rows[:3000], device)):
        index = ag.Index(first, metric=metric, device=device, offload=True)
        assert (index._contents.stretches[0].rows.pointer == mapped.ctypes.data) == (first is mapped)
        index.add(rows[3000:])
        assert_nearly_best(index.search(placed(queries, device), 10), queries, rows, 10, metric)
        index.remove(np.flatnonzero(~allowed))
        assert_nearly_best(index.search(queries, 600), queries, rows, 600, metric, allowed)
        index.save(tmp_path / "index")
        opened = ag.Index.load(tmp_path / "index", device=device, offload=True)
        assert opened._contents.segments[0].is_borrowed
        for each in (index, opened):
            assert_nearly_best(each.search(queries, 1), queries, rows, 1, metric, allowed)


@pytest.mark.parametrize("device", DEVICES)
def test_searches_stay_right_while_threads_add_and_remove(device):
    """Rows come and go in pairs that are equal, so a search that saw half of a change would find one alone."""
    scores, index = (
        reference.scores(QUERIES, ROWS, "l2"),
        ag.Index(ROWS[:20].repeat(2, 0), metric="l2", ids=range(40), device=device),
    )

    def change(first):
        for row in range(first, 220, 2):
            index.add(ROWS[[row, row]], [2 * row, 2 * row + 1])
            assert row < 60 or index.remove([2 * row - 80, 2 * row - 79]) == 2

    with ThreadPoolExecutor(4) as pool:
        changes = [pool.submit(change, first) for first in (20, 21)]
        for best, ids in pool.map(lambda _: index.search(QUERIES, 40), range(150)):
            np.testing.assert_array_equal(best, np.take_along_axis(scores, ids // 2, 1))
            np.testing.assert_array_equal(ids[:, ::2] + 1, ids[:, 1::2])
        assert [each.result() for each in changes] == [None, None]
    assert sorted(index.ids) == [*range(40), *range(360, 440)]


def test_jax_gets_ids_that_fit_its_indices():
    asked = pytest.importorskip("jax.numpy").asarray(QUERIES)
    found = ag.Index(ROWS, metric="l2", ids=-2 - np.arange(1200)).search(asked, 3, among=[-9], pad=True)[1]
    assert found.tolist() == [[-9, -1, -1]] * 5
    with pytest.raises(ag.Unsupported, match="jax_enable_x64"):
        ag.Index(ROWS, metric="l2", ids=IDS).search(asked, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.add(ROWS[:3], [7, 8, 7]), "ids has 7 more than once"),
        (lambda index: index.add(ROWS[:2], [7, IDS[5]]), f"already has the id {IDS[5]}"),
        (lambda index: index.add(ROWS[:2], [7, -1]), "ids has -1"),
        (lambda index: index.add(ROWS[:2], [7]), "1 entries for 2 rows"),
        (lambda index: index.add(ROWS[:2]), "pass ids="),
        (lambda index: index.add(ROWS[:2], [1.0, 2.0]), "ids is float64"),
        (lambda index: index.add(ROWS[:1], np.uint64([2**63])), "int64 does not hold"),
        (lambda index: index.add(ROWS[:1], ["a"]), "ids has dtype"),
        (lambda index: index.add(ROWS[:1, :5], [7]), "K is 5"),
        (lambda index: index.remove(IDS > 0), r"index\.ids\[mask\]"),
        (lambda index: index.search(QUERIES, 3, among=np.ones(1199, bool)), "mask of length 1,199.*1,200"),
        (lambda index: index.search(QUERIES, 3, among=np.ones((5, 1200), bool)), r"among is bool of shape \(5, 1200\)"),
        (lambda index: index.search(QUERIES, 3, among=np.ones(1200, np.uint8)), "make it bool"),
        (lambda index: index.search(QUERIES, 3, among=[IDS[0], IDS[0], 7]), "among allows 1 rows.*pad=True"),
        (lambda index: index.search(QUERIES, 3, among=[]), "among allows 0 rows"),
        (lambda index: index.search(QUERIES, 3, pad="yes"), "pad is 'yes'"),
        (lambda index: index.save("/no/such/folder/index"), "there is no folder"),
        (lambda index: ag.Index(ROWS > 0, offload=True), "offload needs"),
    ],
)
def test_bad_input_leaves_the_index_as_it_was(call, message):
    index = ag.Index(ROWS, metric="l2", ids=IDS)
    with pytest.raises(ag.InvalidProblem, match=message):
        call(index)
    assert_finds(index.search(QUERIES, 1200), reference.scores(QUERIES, ROWS, "l2"), IDS, 1200, "l2")
    index.add(ROWS[:1], [7])


def test_damaged_and_newer_files_are_named(tmp_path):
    path = tmp_path / "my-index"
    ag.Index(ROWS, metric="l2", ids=IDS).save(path)
    whole, arrays = path.read_bytes(), load_file(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()

    def changed(**fields):
        return metadata | {"anygemm.index": json.dumps(json.loads(metadata["anygemm.index"]) | fields)}

    for size in (0, 20, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ag.InvalidProblem, match=r"my-index.*damaged"):
            ag.Index.load(path)
    for tensors, strings, message in [
        (arrays, metadata | {"anygemm.index.version": "2"}, "version is '2'.*upgrade"),
        (arrays, None, "holds no index"),
        (arrays, metadata | {"anygemm.index": "[]"}, "damaged"),
        (arrays, changed(rows=[]), "damaged"),
        (arrays, changed(metric="l3"), "metric is 'l3'"),
        (arrays, changed(numbered=5), "damaged"),
        ({"ids": IDS}, metadata, "damaged"),
        (arrays | {"ids": IDS[1:]}, metadata, "ids of shape"),
        (arrays | {"ids": IDS * 0}, metadata, "more than once"),
        (arrays | {"rows.0:codes": ROWS[1:]}, metadata, "damaged"),
    ]:
        save_file(tensors, path, strings)
        with pytest.raises(ag.Error, match=f"my-index.*{message}"):
            ag.Index.load(path)
