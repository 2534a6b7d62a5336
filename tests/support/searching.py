"""The slow, obvious answer to a search, and databases that are hard on a fast one."""

import numpy as np
import pytest

import anygemm as ag
from anygemm import reference
from support.devices import cuda_torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DISTANCES = ("hamming", "l2")


def bit_scores(queries, database, metric):
    """Every score of two bool matrices."""
    shared = (queries.astype(np.float32) @ database.astype(np.float32).T).astype(np.int32)
    either = queries.sum(1, dtype=np.int32)[:, None] + database.sum(1, dtype=np.int32) - shared
    if metric == "tanimoto":
        return shared.astype(np.float32) / np.maximum(either, 1).astype(np.float32)
    if metric == "dice":
        return (2 * shared).astype(np.float32) / np.maximum(either + shared, 1).astype(np.float32)
    return either - shared if metric == "hamming" else shared


def ranked(scores, metric):
    """Each row's columns, best first. NumPy sorts NaN last."""
    keys = scores if metric in DISTANCES else -scores if scores.dtype.kind == "f" else ~scores
    return np.argsort(keys, axis=1, kind="stable")


def on_host(array):
    """A result of any library as a NumPy array."""
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array.get() if hasattr(array, "get") else array)


def assert_best(found, scores, k, metric):
    """`found` is exactly the best `k` of these scores."""
    order = ranked(scores, metric)[:, :k]
    np.testing.assert_array_equal(on_host(found[0]), np.take_along_axis(scores, order, 1), strict=True)
    np.testing.assert_array_equal(on_host(found[1]), order)


def assert_within(found, scores, threshold, metric):
    """`found` is exactly the range search of these scores."""
    order = ranked(scores, metric)
    in_order = np.take_along_axis(scores, order, 1)
    wide = in_order.astype(np.float64)
    matches = wide <= threshold if metric in DISTANCES else wide >= threshold
    np.testing.assert_array_equal(on_host(found[0]), [0, *np.cumsum(matches.sum(1))])
    np.testing.assert_array_equal(on_host(found[1]), in_order[matches], strict=True)
    np.testing.assert_array_equal(on_host(found[2]), order[matches])


def rounding_of(queries, rows, scores, metric):
    """How far float32 may take each score: a share of a distance, and otherwise of the two norms."""
    norms = [np.linalg.norm(np.asarray(each, np.float64), axis=1) for each in (queries, rows)]
    with np.errstate(invalid="ignore"):
        size = {"l2": scores, "cosine": np.ones_like(scores)}.get(metric, norms[0][:, None] * norms[1])
    return np.where(np.isfinite(size), 2.0**-22 * (2 + np.sqrt(np.shape(rows)[1])) * size, 0) + 1e-44


def assert_nearly_best(found, queries, rows, k, metric, allowed=None):
    """`found` is the best `k` of a float64 brute force, up to ties within float32's rounding, and in order."""
    scores, indices = map(on_host, found)
    exact = reference.scores(queries, rows, metric)
    slack = rounding_of(queries, rows, exact, metric)
    columns = np.arange(len(rows)) if allowed is None else np.flatnonzero(allowed)
    order = columns[ranked(exact[:, columns], metric)[:, :k]]
    assert indices.shape == order.shape
    assert np.isin(indices, columns).all()
    assert (np.diff(np.sort(indices, axis=1)) > 0).all()
    own, best = (np.take_along_axis(exact, each, 1) for each in (indices, order))
    room = sum(np.take_along_axis(slack, each, 1) for each in (indices, order))
    for first, second in ((scores, own), (own, best)):
        with np.errstate(invalid="ignore"):
            assert ((first == second) | (abs(first - second) <= room) | (np.isnan(first) & np.isnan(second))).all()
    by_index = np.argsort(indices, axis=1)
    in_order = np.take_along_axis(by_index, ranked(np.take_along_axis(scores, by_index, 1), metric), 1)
    assert (in_order == np.arange(k)).all()


def draw_vectors(rng, m, n, length, data="random"):
    """float32 queries and rows that are hard on an int8 screen, or on float32."""
    values = rng.standard_normal((m + n, length))
    if data in ("clustered", "near_duplicates", "duplicates"):
        count, noise = {"clustered": (30, 0.2), "near_duplicates": (2, 1e-4), "duplicates": (3, 0)}[data]
        values = rng.standard_normal((count, length))[rng.integers(count, size=m + n)] + noise * values + 3
    elif data == "far":
        values += 1e4
    elif data == "any_size":
        values *= 10.0 ** rng.uniform(-12, 12, (m + n, 1))
    elif data == "one_large_column":
        values[:, 3] *= 300
    elif data == "sparse":
        values *= rng.random(values.shape) < 2 / length
    elif data == "worst_first":
        values = values[0] + values * np.r_[np.full(m, 0.01), np.linspace(3, 0.01, n)][:, None]
    elif data == "not_finite":
        for value, share in ((np.nan, 0.1), (np.inf, 0.01), (-np.inf, 0.01)):
            values[rng.random(m + n) < share, rng.integers(length)] = value
    return np.split(values.astype(np.float32), [m])


def draw_bits(rng, m, n, length, data="random"):
    """Queries and a database, as bools."""

    def bits(rows, density=0.5):
        return rng.random((rows, length), np.float32) < density

    if data == "random":
        return bits(m), bits(n)
    if data == "sparse":  # Many rows are empty.
        return bits(m, 1.5 / length), bits(n, 1.5 / length)
    if data in ("identical", "few_values"):
        values = bits(1 if data == "identical" else 5)
        return bits(m), values[rng.integers(len(values), size=n)]
    if data == "clustered":
        centres = bits(8)
        return centres[rng.integers(8, size=m)] ^ bits(m, 0.05), centres[np.arange(n) * 8 // n] ^ bits(n, 0.05)
    noise = bits(n, rng.random((n, 1)))
    noise, centre = noise[np.argsort(-noise.sum(1))], bits(1)
    return centre ^ bits(m, 0.01), centre ^ {"worst_first": noise, "best_first": noise[::-1]}[data]


def placed(array, device):
    """A NumPy array, or its copy in PyTorch on the GPU."""
    return array if device == "cpu" else cuda_torch().from_numpy(np.ascontiguousarray(array)).cuda()


def as_bits(rng, bools, device="cpu", bitorder="little", row_bytes=1):
    """A `bin` Tensor whose rows are padded with random bits, up to a multiple of `row_bytes`."""
    padding = rng.random((len(bools), -bools.shape[1] % (8 * row_bytes))) < 0.5
    packed = np.packbits(np.hstack((bools, padding)), axis=1, bitorder=bitorder)
    return ag.view(placed(packed, device), "bin", shape=bools.shape, bitorder=bitorder)
