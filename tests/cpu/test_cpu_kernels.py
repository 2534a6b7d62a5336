"""Every kernel of every usable instruction set, at the edges of its tiles and blocks."""

import numpy as np
import pytest
from support.buffers import LAYOUTS, host_values
from support.problems import check_product

import anygemm as ag
from anygemm.formats.codec import code_dtype, decode
from anygemm.formats.table import Format

pytestmark = pytest.mark.usefixtures("instruction_set")

FIXED_ORDER = ag.Preference(batch_invariant=True)
WEIGHTS = ["int8", "uint8", "int4", "uint4", "int2", "bool", "bin"]
FLOAT_WEIGHTS = ["e4m3", "e5m2", "e2m1", "e2m3", "e8m0", "float16", "bfloat16", "tf32", "float32", "int16"]


def kernel_of(rng, *problem, **options):
    return check_product(rng, *problem, device="cpu", **{"data": ("random",)} | options).sku.kernel


@pytest.mark.parametrize("bit_op", ["xor", "and", "sign"])
def test_bit_tiles(rng, bit_op):
    for m, n, k in ((17, 17, 1), (37, 131, 252), (33, 64, 253), (70, 530, 1024), (19, 70, 9001)):
        assert kernel_of(rng, "bin", "bin", m, n, k, bit_op=bit_op).startswith("tile")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [3, 35])
def test_bits_in_every_layout(rng, layout, rows):
    for k in (1160, 8301):
        kernel = kernel_of(rng, "bin", "bin", rows, 77, k, a_layout=layout, b_layout=layout)
        assert kernel.startswith("dot" if rows == 3 else "tile")


@pytest.mark.parametrize("bit_op", ["xor", "and"])
def test_few_rows_of_bits_end_anywhere_in_a_vector(rng, bit_op):
    for size in (16, 24, 33, 63, 64, 65, 96, 128, 130, 192, 255, 256, 257, 400):
        assert kernel_of(rng, "bin", "bin", 2, 83, 8 * size, b_layout="column", bit_op=bit_op).startswith("dot")


@pytest.mark.parametrize(("bit_op", "expected"), [("xor", 0), ("and", 70_000), ("sign", 70_000)])
def test_counts_past_sixteen_bits(bit_op, expected):
    ones = ag.view(np.full((20, 70_000 // 8), 255, np.uint8), "bin")
    zeros = ag.view(np.zeros((20, 70_000 // 8), np.uint8), "bin")
    assert (ag.matmul(ones, ones.T, bit_op=bit_op) == expected).all()
    assert (ag.matmul(ones, zeros.T) == 70_000).all()


@pytest.mark.parametrize("a_format", ["int8", "uint8", "uint4"])
@pytest.mark.parametrize("b_format", ["int8", "uint8", "int4"])
@pytest.mark.parametrize("layouts", [("row", "column"), ("column", "row")], ids="-".join)
def test_byte_tiles(rng, a_format, b_format, layouts):
    kind = ("tile", "panel")
    for m, n, k in ((17, 17, 1), (32, 64, 128), (67, 139, 1157), (270, 70, 501)):
        assert kernel_of(rng, a_format, b_format, m, n, k, a_layout=layouts[0], b_layout=layouts[1]).startswith(kind)


@pytest.mark.parametrize("rows", [2, 40])
def test_signs_against_bytes(rng, rows):
    for pair in (("bin", "uint8"), ("int8", "bin"), ("bin", "bfloat16"), ("int32", "bin")):
        kernel_of(rng, *pair, rows, 45, 77, bit_op="sign")


@pytest.mark.parametrize("name", ["int64", "uint32", "bfloat16", "float32", "float64", "complex64", "complex128"])
def test_wide_tiles(rng, name):
    for m, n, k, layout in ((1, 1, 1, "row"), (29, 75, 3, "row"), (53, 67, 531, "column"), (70, 33, 300, "row")):
        options = {"preference": FIXED_ORDER, "b_layout": layout, "data": ("small", "random")}
        assert kernel_of(rng, name, name, m, n, k, **options).startswith("tile")


@pytest.mark.parametrize(("layout", "kind"), [("offset_column", "dot"), ("offset", "axpy")])
@pytest.mark.parametrize(
    "pair",
    [
        *(("int8", each) for each in WEIGHTS),
        ("uint8", "uint8"),
        *(("float32", each) for each in WEIGHTS + FLOAT_WEIGHTS),
    ],
    ids="-".join,
)
def test_few_rows(rng, pair, layout, kind):
    for m, n, k in ((1, 16, 5), (2, 64, 128), (7, 83, 167), (16, 37, 99)):
        kernel = kernel_of(rng, *pair, m, n, k, b_layout=layout, data=("special", "random"))
        assert kernel.startswith((kind, "panel") if m > 4 and kind == "dot" else kind)


@pytest.mark.parametrize(
    "name", ["int2", "int8", "e3m2", "e4m3", "int32", "int64", "float64", "complex64", "complex128"]
)
def test_few_rows_or_columns_over_many_blocks(rng, name):
    for layout in ("row", "column"):
        for m, n, k in ((3, 19, 4301), (4, 4301, 19), (4301, 2, 19), (19, 1, 4301)):
            kernel = kernel_of(rng, name, name, m, n, k, a_layout=layout, b_layout=layout, data=("small",))
            assert not kernel.startswith("tile")


@pytest.mark.parametrize("name", [str(each) for each in Format if each.bits <= 8] + ["float16", "bfloat16"])
def test_every_code_is_decoded(name):
    format = Format(name)
    count = max(1 << format.bits, 256)
    codes = np.zeros((count, 40), np.uint16 if format.bits == 16 else np.uint8)
    codes[np.arange(count), np.arange(count) % 40] = np.arange(count) % (1 << format.bits)
    with np.errstate(invalid="ignore"):  # Some codes are signalling NaNs.
        expected = (
            decode(codes.view(code_dtype(format)), format).astype(np.float64).sum(axis=1).astype(np.float32)[None]
        )

    def weights(codes):
        return ag.cast(decode(codes, format), name) if format.is_packed else ag.view(codes, name)

    for b in (weights(codes).T, weights(np.ascontiguousarray(codes.T))):
        for preference in (None, FIXED_ORDER):
            got = ag.matmul(np.ones((1, 40), np.float32), b, preference=preference)
            np.testing.assert_allclose(
                got, expected, rtol=1e-5 if format in (Format.e8m0, Format.nf4) else 0
            )  # 0 is not 0.


@pytest.mark.parametrize("k", [40, 64, 4100])
def test_a_nan_weight_spoils_only_its_own_column(rng, k):
    codes = rng.integers(0, 0x7F, (11, k), np.uint8)
    codes[[1, 6, 10], [0, 33, k - 1]] = 0x7F, 0xFF, 0xFF
    got = ag.matmul(np.zeros((5, k), np.float32), ag.view(codes, "e4m3").T)
    np.testing.assert_array_equal(got, np.tile(np.where(np.isin(np.arange(11), [1, 6, 10]), np.nan, 0), (5, 1)))


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("a_value", "b_value"),
    [
        (np.int8(-128), np.int8(-128)),
        (np.uint8(255), np.uint8(255)),
        (np.uint8(255), np.int8(-128)),
        (np.int8(127), np.uint8(255)),
    ],
)
def test_sums_at_the_edge_of_int32(rows, order, a_value, b_value):
    term = int(a_value) * int(b_value)
    longest = (2**31 - 1) // abs(term)
    for k in (longest, longest + 1, 2 * longest + 77):
        a, b = np.full((rows, k), a_value), np.full((k, 18), b_value, order=order)
        assert (ag.matmul(a, b, out_format="int64") == k * term).all()
        assert (ag.matmul(a, b) == np.clip(k * term, -(2**31), 2**31 - 1)).all()


@pytest.mark.parametrize("rows", [2, 19])
def test_long_random_sums(rng, rows):
    plan = check_product(rng, "uint8", "uint8", rows, 21, 40_001, device="cpu", out_format="int64", data=("random",))
    assert plan.precision_guarantee.accumulator is Format.int64


@pytest.mark.parametrize("name", ["bfloat16", "float32", "complex64"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(rng, name):
    a, b = (ag.cast(rng.standard_normal(shape), name) for shape in ((130, 1100), (150, 1100)))
    whole = host_values(ag.matmul(a, b.T, preference=FIXED_ORDER))
    for threads, rows in ((1, 1), (3, 2), (5, 17), (7, 130)):
        ag.set_num_threads(threads)
        np.testing.assert_array_equal(host_values(ag.matmul(a[:rows], b.T, preference=FIXED_ORDER)), whole[:rows])
