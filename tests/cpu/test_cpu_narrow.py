"""Weights of up to 8 bits, read where they lie, against floats and against bytes."""

import numpy as np
import pytest
from support.problems import check_product
from support.scaled import ScaleKind, check_scaled_product

import anygemm as ag
from anygemm.formats.table import Format

pytestmark = pytest.mark.usefixtures("vector_set")

INTEGERS = ["bin", "int2", "uint2", "int3", "int4", "uint4", "uint5", "int6", "int7", "int8", "uint8"]
BOOKS = [
    Format.from_values(np.random.default_rng(bits).standard_normal(2**bits - 1 + (bits == 1))) for bits in range(1, 9)
]
TABLES = ["nf4", "e2m1", "e2m3", "e4m3fnuz", Format.from_fields(3, 1), Format.from_fields(3, 3), *BOOKS]
ROWS = ScaleKind((1, -1))


@pytest.fixture
def vector_set(every_set):
    if every_set == "portable":
        pytest.skip("the portable set decodes through a buffer")


def skip_where_floats_are_borrowed(name):
    if name in ("amx", "avx512_bf16", "avx_vnni", "i8mm"):
        pytest.skip("it has no such kernels of its own")


def kernel_of(rng, *problem, **options):
    return check_scaled_product(rng, *problem, device="cpu", **options).sku.kernel


@pytest.mark.parametrize("format", INTEGERS)
def test_groups_stay_in_integers(rng, format):
    for m, n, k, a_scales, b_scales in (
        (1, 37, 1179, ROWS, ScaleKind((1, 32))),
        (3, 5, 581, None, ScaleKind((1, 96), "float16", zero="uint8", offset="float32")),
        (2, 21, 640, ScaleKind((1, 64), "e8m0"), ScaleKind((4, 128), zero="float32")),
        (7, 67, 1098, ROWS, ScaleKind((1, 32), layout="padded")),
        (19, 35, 707, ScaleKind((1, 32)), ScaleKind((1, 192), "bfloat16", zero="int8", offset="float16")),
        (66, 70, 577, ROWS, ScaleKind((1, -1), zero="uint8", global_scale="float32")),
    ):
        kernel = kernel_of(rng, "int8", format, m, n, k, a_scales=a_scales, b_scales=b_scales)
        assert kernel == f"{'dot' if m <= 4 else 'panel'} groups {format}"


@pytest.mark.parametrize("format", INTEGERS)
def test_exact_sums_of_narrow_weights(rng, every_set, format):
    for m, n, k in ((1, 9, 1179), (3, 18, 64), (6, 70, 98), (67, 67, 1123)):
        plan = check_product(rng, "int8", format, m, n, k, device="cpu", b_layout="offset_column", data=("random",))
        if Format(format).bits < 8 or every_set not in ("avx2", "neon", "i8mm"):
            assert plan.sku.kernel == f"{'dot' if m <= 4 else 'panel'} int8 {format}"


@pytest.mark.parametrize("format", INTEGERS + TABLES, ids=lambda each: f"{Format(each).bits}-{each}"[:12])
def test_every_narrow_format_is_decoded_in_registers(rng, every_set, format):
    skip_where_floats_are_borrowed(every_set)
    for m, k, scales in (
        (1, 1179, ScaleKind((1, 32))),
        (6, 581, ScaleKind((1, 96), "float16", zero="int8", offset="float32")),
        (3, 77, None),
        (2, 96, ScaleKind((1, 32), "bfloat16")),
    ):
        plan = check_scaled_product(rng, "float32", format, m, 21, k, device="cpu", b_scales=scales)
        assert "decoded in registers" in plan.explain()


@pytest.mark.parametrize("format", INTEGERS + TABLES, ids=lambda each: f"{Format(each).bits}-{each}"[:12])
def test_many_rows_of_floats_take_panels_of_any_narrow_format(rng, every_set, format):
    skip_where_floats_are_borrowed(every_set)
    scales = ScaleKind((1, 96 if Format(format).bits < 3 else 24), zero="int8", offset="float32")
    assert kernel_of(rng, "float32", format, 65, 67, 677, b_scales=scales, data=("random",)).startswith("panel affine")


def test_groups_of_sixteen_and_long_lines(rng):
    assert kernel_of(rng, "int8", "int4", 17, 20, 4500, b_scales=ScaleKind((1, 16), "e4m3")) == "panel groups int4"
    assert kernel_of(rng, "int8", "int4", 17, 20, 4500, b_scales=ScaleKind((1, 8))) == "dot groups int4"
    assert kernel_of(rng, "int4", "int8", 40, 2, 4500, a_scales=ScaleKind((1, 32))).startswith("dot groups")
    assert kernel_of(rng, "int8", "int4", 530, 70, 160, b_scales=ScaleKind((1, 32))) == "panel groups int4"


def test_long_lines_of_float_panels_and_weights_on_the_left(rng):
    assert kernel_of(rng, "float32", "int4", 17, 20, 4500, b_scales=ScaleKind((1, 24))) == "panel scaled int4"
    assert kernel_of(rng, "int4", "float32", 70, 66, 96, a_scales=ScaleKind((1, 32))) == "panel scaled int4"


def test_experts_with_groups(rng):
    options = {"groups": (3, 0, 40, 1, 7), "epilogue": ("bias", "silu"), "a_scales": ROWS}
    assert kernel_of(rng, "int8", "int4", 55, 70, 192, b_scales=ScaleKind((1, 64)), **options) == "panel groups int4"


@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("format", ["int2", "int4", "uint4", "uint7", "int8", "uint8"])
def test_extreme_codes_never_saturate(format, rows):
    format, k = Format(format), 1024
    for a_code in (-128, 127):
        a = np.full((rows, k), a_code, np.int8)
        for code, zero in ((format.lowest, format.largest), (format.largest, format.lowest), (format.lowest, 255)):
            codes = ag.cast(np.full((17, k), code), format)
            assert (ag.matmul(a, codes.T) == k * a_code * code).all()
            for group in (32, k):
                ones = np.ones((17, k // group), np.float32)
                w = ag.view(codes, format, scale=ones, zero=ones * zero, block=(1, group))
                assert (ag.matmul(a, w.T) == k * a_code * (code - zero)).all()


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_nan_scale_spoils_only_its_own_column(rng, dtype, rows):
    scale = np.ones((40, 5), np.float32)
    scale[[3, 39], [0, 4]] = np.nan
    w = ag.view(rng.integers(256, size=(40, 80), dtype=np.uint8), "int4", scale=scale, block=(1, 32))
    got = ag.matmul(np.ones((rows, 160), dtype), w.T)
    np.testing.assert_array_equal(got, np.tile(np.asarray(w).sum(1), (rows, 1)))
