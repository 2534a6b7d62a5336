"""Inputs that break other libraries, with their right answers, on every back end."""

import numpy as np
import pytest
from support.buffers import DEVICES, Guarded, host_values, on_device
from support.devices import cuda_torch
from support.problems import assert_everywhere, check_product, random_values

import anygemm as ag

ROUTES = [
    pytest.param("cpu", None, id="cpu"),
    pytest.param("cuda", None, id="cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", ag.Preference(pipeline="mma_sync"), id="mma_sync", marks=pytest.mark.gpu),
]
every_route = pytest.mark.parametrize(("device", "preference"), ROUTES)
both_pipelines = pytest.mark.parametrize("preference", [None, ag.Preference(pipeline="mma_sync")], ids=["cuda", "mma"])


def filled(value, format, shape, device, layout="padded"):
    return Guarded(np.broadcast_to(value, shape), format, layout, device).operand


def constant_product(a, b, m, k, device, **options):
    """The distinct results of an `m` by `k` matrix of one value times three columns of another."""
    b_operand = filled(*b, (k, 3), device, "padded_column")
    return np.unique(host_values(ag.matmul(filled(*a, (m, k), device), b_operand, **options))).tolist()


@every_route
@pytest.mark.parametrize("m", [1, 64])
def test_8_bit_sums_do_not_saturate_at_16_bits(device, preference, m):
    for a, b, expected in (
        ((255, "uint8"), 127, 2072640),
        ((127, "int8"), 127, 1032256),
        ((-128, "int8"), -128, 2**20),
    ):
        assert constant_product(a, (b, "int8"), m, 64, device, preference=preference) == [expected]


@pytest.mark.parametrize("device", DEVICES)
def test_vectors_give_a_scalar_that_does_not_wrap(device):
    for values, expected in (([100, 100], 20000), (range(1, 11), 385)):
        vector = on_device(np.array(values, np.int8), device)
        assert host_values(ag.matmul(vector, vector)).tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["int8", "bfloat16"])
@pytest.mark.parametrize("m", [1, 16, 17])
def test_odd_shapes(device, name, m):
    rng = np.random.default_rng(m)
    layouts = {"a_layout": "offset", "b_layout": "offset_column", "out_layout": "offset"}
    for k in (1, 10, 33):
        for n in (1, 7, 51865) if k == {1: 33, 16: 1, 17: 10}[m] else (1, 7):
            check_product(rng, name, name, m, n, k, device=device, data=("small",), **layouts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_views(device, dtype):
    x = np.arange(24, dtype=dtype).reshape(4, 6)
    views = [
        on_device(x, device),
        on_device(x.T.copy(), device).T,
        on_device(x[::-1, ::-1].copy(), device)[::-1, ::-1],
        on_device(np.arange(-1, 24, dtype=dtype), device)[1:].reshape(4, 6),
    ]
    for view in views:
        out = on_device(np.full((4, 6), -1, np.int32), device)
        ag.matmul(view[::2, 1::2], view[:3, :2], out=out[::2, ::3])
        expected = np.full((4, 6), -1)
        expected[::2, ::3] = [[78, 87], [294, 339]]
        np.testing.assert_array_equal(host_values(out), expected)


def test_host_floats_may_be_off_by_one_byte():
    x, out = (np.zeros(size + 1, np.uint8)[1:].view(np.float32) for size in (96, 16))
    x[:] = np.arange(24)
    ag.matmul(x.reshape(4, 6)[::2, 1::2], x.reshape(4, 6)[:3, :2], out=out.reshape(2, 2))
    assert out.tolist() == [78, 87, 294, 339]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["bin", "int8", "bfloat16", "float32"])
def test_an_empty_sum_overwrites_nan_with_zeros(device, name):
    out = on_device(np.full((3, 4), np.nan, np.float32), device)
    ag.matmul(filled(1, name, (3, 0), device), filled(1, name, (0, 4), device), out=out)
    assert host_values(out).tolist() == [[0] * 4] * 3


@every_route
def test_an_empty_group_is_skipped(device, preference):
    a, b = filled(1, "bfloat16", (3, 32), device), filled([[[1]], [[2]], [[3]]], "bfloat16", (3, 32, 5), device)
    result = ag.grouped_matmul(a, b, on_device(np.array([2, 2, 3], np.int32), device), preference=preference)
    assert host_values(result).tolist() == [[32] * 5, [32] * 5, [96] * 5]


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_saturates_on_overflow(device):
    values, expected = on_device(np.array([448, 464, 465, 1000, -1000], np.float16), device), [448] * 4 + [-448]
    assert host_values(ag.cast(values, "e4m3")).tolist() == expected
    one = on_device(np.ones((1, 1), np.float16), device)
    result = ag.matmul(one, values.reshape(1, 5), out_format="e4m3")
    assert host_values(result).tolist() == [expected]


@every_route
@pytest.mark.parametrize("m", [1, 64])
def test_fp8_sums_keep_small_terms_after_a_large_one(device, preference, m):
    row = np.array([256] + [1] * 4095)
    a, b = filled(row, "e4m3", (m, 4096), device), filled(row[:, None], "e4m3", (4096, m), device, "padded_column")
    result = host_values(ag.matmul(a, b, preference=preference))
    bound = ag.plan(a, b, preference=preference).precision_guarantee.error_bound(a, b)
    assert_everywhere(np.abs(result - 69631) <= bound, "within the bound of 69631", got=result, bound=bound)
    assert bound.max() < 2048  # Otherwise the bound would excuse losing most of the ones.


@pytest.mark.parametrize("device", DEVICES)
def test_three_bit_orders_agree(device):
    ours = ag.cast(on_device(np.array([[1, -1, -1, -1, -1, -1, -1, 0, 1, 1]], np.float32), device), "bin")
    assert host_values(ours.data).tolist() == [[1, 3]]
    ubinary = ag.view(on_device(np.array([[128, 192]], np.uint8), device), "ubinary", shape=(1, 10))
    binary = ag.view(on_device(np.array([[0, 64]], np.int8), device), "binary", shape=(1, 10))
    for a, b in ((ours, ubinary), (ubinary, binary), (binary, ours)):
        assert host_values(ag.matmul(a, b.T)).tolist() == [[0]]


@every_route
@pytest.mark.parametrize(
    ("a", "b", "k"), [((-128, "int8"), (-128, "int8"), 131_072), ((255, "uint8"), (255, "uint8"), 70_001)]
)
def test_sums_past_int32_clamp_or_stay_exact(device, preference, a, b, k):
    assert constant_product(a, b, 17, k, device, preference=preference) == [2**31 - 1]
    assert constant_product(a, b, 17, k, device, preference=preference, out_format="int64") == [a[0] * b[0] * k]


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_may_leave_int32_and_come_back(device):
    k = 140_000
    a = filled(255, "uint8", (2, k), device)
    b = filled(
        np.repeat([[127, -128], [-127, -128]], [70_001, 69_999], axis=0), "int8", (k, 2), device, "padded_column"
    )
    assert host_values(ag.matmul(a, b)).tolist() == [[2 * 255 * 127, -(2**31)]] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_signed_bits_against_wide_unsigned_integers_may_be_negative(device):
    assert constant_product((0, "bin"), (300, "uint16"), 2, 5, device, bit_op="sign") == [-1500]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_a_row_does_not_depend_on_its_batch(device, name):
    rng, size = np.random.default_rng(0), 4096
    rows = random_values(rng, name, (257, size))
    weights = ag.cast(on_device(rng.random((size, size), np.float32) - 0.5, device), name).T
    options = {"out_format": "float32", "preference": ag.Preference(batch_invariant=True)}
    alone = host_values(ag.matmul(Guarded(rows[:1], name, "row", device).operand, weights, **options))[0]
    assert alone.all()
    for count in (2, 17, 257):
        batch = Guarded(rows[count - 1 :: -1], name, "row", device).operand
        got = host_values(ag.matmul(batch, weights, **options))[-1]
        assert_everywhere(got == alone, f"the same in a batch of {count}", got=got, alone=alone)


@pytest.mark.gpu
@both_pipelines
@pytest.mark.parametrize(("m", "n", "k"), [(32769, 65536, 16), (32769, 32, 65536), (32769, 8, 65537)])
def test_offsets_past_2_to_the_31(preference, m, n, k):
    torch = cuda_torch()
    row_values = torch.arange(m, dtype=torch.int32, device="cuda") % 127 + 1
    a = row_values.to(torch.int8)[:, None].expand(m, k).contiguous()
    b = torch.ones((n, k), dtype=torch.int8, device="cuda").T
    out = torch.full((m, n), -1, dtype=torch.int32, device="cuda")
    ag.matmul(a, b, out=out, preference=preference)
    lowest, highest, expected = (host_values(each) for each in (out.amin(1), out.amax(1), row_values * k))
    del a, out
    torch.cuda.empty_cache()  # Other test processes share the GPU.
    assert lowest[[0, 32767, 32768]].tolist() == [k, 2 * k, 3 * k]
    passed = (lowest == expected) & (highest == expected)
    assert_everywhere(passed[:, None], "right all along their row", lowest=lowest[:, None], highest=highest[:, None])


@pytest.mark.gpu
@both_pipelines
@pytest.mark.parametrize(("dtype", "m", "k"), [("int8", 2, 16), ("int8", 17, 5), ("float32", 2, 3)])
def test_more_than_65535_batches(preference, dtype, m, k):
    torch, rng = cuda_torch(), np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, (66_000, rows, k), np.int8) for rows in (m, m + 1))
    operands = [torch.from_numpy(each.astype(dtype)).cuda() for each in (a, b)]
    got = ag.matmul(operands[0], operands[1].mT, preference=preference).cpu().numpy()
    expected = a.astype(np.float32) @ b.astype(np.float32).mT
    assert_everywhere(got == expected, "exact", got=got, expected=expected)


def test_the_bound_of_rows_past_the_last_group_allows_for_a_result_with_no_zero(rng):
    book = str(ag.Format.from_values([-1, 0.25, 2]))
    check_product(rng, "int8", "int8", 5, 3, 8, device="cpu", groups=(2, 1), out_format=book, epilogue=("alpha",))
