"""The slow, obvious answer to a search, and databases that are hard on a fast one."""

import numpy as np
import pytest

import anygemm as ag
from support.devices import cuda_torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def bit_scores(queries, database, metric):
    """Every score of two bool matrices."""
    shared = (queries.astype(np.float32) @ database.astype(np.float32).T).astype(np.int32)
    either = queries.sum(1, dtype=np.int32)[:, None] + database.sum(1, dtype=np.int32) - shared
    if metric == "tanimoto":
        return shared.astype(np.float32) / np.maximum(either, 1).astype(np.float32)
    return either - shared if metric == "hamming" else shared


def ranked(scores, metric):
    """Each row's columns, best first. NumPy sorts NaN last."""
    keys = scores if metric == "hamming" else -scores if scores.dtype.kind == "f" else ~scores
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
    matches = wide <= threshold if metric == "hamming" else wide >= threshold
    np.testing.assert_array_equal(on_host(found[0]), [0, *np.cumsum(matches.sum(1))])
    np.testing.assert_array_equal(on_host(found[1]), in_order[matches], strict=True)
    np.testing.assert_array_equal(on_host(found[2]), order[matches])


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
