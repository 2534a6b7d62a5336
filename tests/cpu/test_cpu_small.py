"""Batches of tiny products, long dot products, and products of a matrix with its own transpose."""

import tracemalloc

import numpy as np
import pytest
from support.problems import check_product

import anygemm as ag
from anygemm.cpu import nest

pytestmark = pytest.mark.usefixtures("instruction_set")


def kernel_of(rng, *problem, **options):
    return check_product(rng, *problem, device="cpu", **options).sku.kernel


@pytest.mark.parametrize("name", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["row", "column", "offset", "reversed"])
def test_tiny_matrices_of_every_width(rng, name, layout):
    for m, n, k in ((3, 3, 3), (5, 16, 8), (4, 1, 37), (7, 23, 12), (32, 32, 32), (2, 71, 5)):
        options = {"a_layout": layout, "b_layout": layout, "out_layout": layout, "data": ("random",)}
        assert kernel_of(rng, name, name, m, n, k, batch=(3,), **options) == f"small {name}"


@pytest.mark.parametrize(
    "pair", [("bfloat16", "int4"), ("int8", "uint8"), ("int64", "int32"), ("complex64", "float16")], ids="-".join
)
def test_tiny_matrices_in_other_formats_and_with_an_epilogue(rng, pair):
    for epilogue in ((), ("alpha", "c_is_out", "bias")):
        assert kernel_of(rng, *pair, 4, 5, 6, batch=(3, 1), b_batch=(4,), epilogue=epilogue).startswith("small")


def test_a_long_batch_is_shared_out_and_takes_no_table(rng):
    ag.set_num_threads(3)
    a, b = rng.integers(-9, 9, (2, 7, 9001, 3, 3)).astype(np.float32)
    out = np.empty_like(a[:, 1:])
    tracemalloc.start()
    ag.matmul(a[:, 1:], b[:, :-1], out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out, a[:, 1:] @ b[:, :-1])
    assert peak < 1 << 20


@pytest.mark.parametrize(("name", "kernel"), [("float32", "small float32"), ("float64", "numpy.matmul")])
def test_a_long_dot_product_copies_nothing(rng, name, kernel):
    plan = check_product(rng, name, name, 1, 1, 70_003, device="cpu")
    assert (plan.sku.kernel, plan.workspace_size) == (kernel, 0)


@pytest.mark.parametrize("piece_bytes", [150_000, nest.PIECE_BYTES])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_matrix_by_its_own_transpose(rng, monkeypatch, dtype, threads, piece_bytes):
    monkeypatch.setattr(nest, "PIECE_BYTES", piece_bytes)
    ag.set_num_threads(threads)
    x, other = rng.integers(256, size=(2, 331, 1030), dtype=np.uint8).view(dtype)
    exact = x.astype(np.float64) @ x.T.astype(np.float64)
    np.testing.assert_array_equal(ag.matmul(x, x.T), exact)
    np.testing.assert_array_equal(ag.matmul(x, other.T), x.astype(np.float64) @ other.T.astype(np.float64))

    # Only the sums are symmetric.
    c, bias = rng.standard_normal((331, 331), np.float32) * 1e5, rng.standard_normal(331, np.float32) * 1e5
    expected = np.float32(exact) + c + bias
    np.testing.assert_array_equal(ag.matmul(x, x.T, c=c, bias=bias, out=c), expected)
