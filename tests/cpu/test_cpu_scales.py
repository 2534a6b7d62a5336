"""Each place where scales are applied, on every usable instruction set."""

import numpy as np
import pytest
from support.scaled import ScaleKind, check_scaled_product

import anygemm as ag
from anygemm.cpu import blas, nest

ROWS = ScaleKind((1, -1))


def kernel_of(rng, *problem, **options):
    return check_scaled_product(rng, *problem, device="cpu", **{"b_layout": "column"} | options).sku.kernel


@pytest.mark.parametrize(
    ("format", "zero"),
    [
        *((each, zero) for each in ("int4", "uint4", "int8", "uint8") for zero in (None, "uint8")),
        *((each, None) for each in ("e2m1", "e4m3", "e5m2")),
    ],
)
def test_few_rows_decode_groups_in_registers(rng, instruction_set, format, zero):
    expected = "dot float32" if instruction_set == "portable" else f"dot {'affine' if zero else 'scaled'} {format}"
    for m, n, k, block in ((1, 37, 416, (1, 128)), (7, 21, 96, (5, 32)), (2, 5, 4192, (1, 32))):
        scales = ScaleKind(block, zero=zero, global_scale="float32" if m == 7 else None)
        assert kernel_of(rng, "float32", format, m, n, k, b_scales=scales).startswith(expected)


def test_groups_that_suit_fewer_kernels(rng, instruction_set):
    nvfp4 = ScaleKind((1, 16), "e4m3", global_scale="float32")
    kernel = kernel_of(rng, "bfloat16", "e2m1", 3, 19, 80, b_scales=nvfp4)
    assert kernel.startswith("dot float32" if instruction_set == "portable" else "dot scaled e2m1")
    kernel_of(rng, "float32", "uint4", 1, 19, 8256, b_scales=ScaleKind((1, -1), zero="int8"))
    kernel_of(rng, "uint4", "float32", 40, 2, 64, a_scales=ScaleKind((1, 32)), b_scales=ROWS)
    for k, scales in ((100, ScaleKind((1, 20))), (1200, ScaleKind((1, 2), group_index="int32"))):
        assert kernel_of(rng, "float32", "int4", 3, 19, k, b_scales=scales) == "dot float32 float32"


@pytest.mark.parametrize(("m", "n"), [(2, 300), (300, 2), (40, 300)])
@pytest.mark.parametrize(("format", "product"), [("int8", "int8"), ("uint4", "int8"), ("bin", "and")])
def test_row_and_column_scales_keep_the_integer_kernels(rng, instruction_set, format, product, m, n):
    kernel = kernel_of(rng, format, format, m, n, 264, a_scales=ROWS, b_scales=ScaleKind((7, -1), "bfloat16"))
    assert kernel.split()[1] == product


@pytest.mark.parametrize("layout", ["row", "column"])
def test_blocks_cross_the_pieces_of_both_routes(rng, monkeypatch, layout):
    monkeypatch.setattr(blas, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(nest, "PIECE_BYTES", 20_000)
    options = {"a_scales": ScaleKind((3, 21)), "b_scales": ScaleKind((50, 7), zero="int8"), "b_layout": layout}
    assert kernel_of(rng, "e4m3", "int4", 261, 259, 61, **options) == "numpy.matmul"
    assert kernel_of(rng, "e4m3", "int4", 131, 259, 61, **options).startswith("tile")


@pytest.mark.parametrize("m", [1, 40])
def test_a_batch_may_share_its_codes_and_not_its_scales(rng, m):
    codes = np.broadcast_to(rng.integers(-9, 9, (70, 64), np.int8), (5, 70, 64))
    w = ag.view(codes, "int8", scale=np.float32(rng.integers(1, 9, (5, 70, 2))), block=(1, 32))
    x = np.float32(rng.integers(-3, 4, (m, 64)))
    np.testing.assert_array_equal(ag.matmul(x, w.mT), x @ np.asarray(w).mT)
    np.testing.assert_array_equal(ag.matmul(w, x.T), np.asarray(w) @ x.T)
