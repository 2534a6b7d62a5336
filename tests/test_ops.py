"""Element operations on guarded arrays of every layout, against NumPy."""

import numpy as np
import pytest
from support.buffers import DEVICES, Guarded, host_values, on_device

import anygemm as ag
from anygemm import ops
from anygemm.formats import codec
from anygemm.formats.elem import ATOMIC_FORMATS
from anygemm.formats.table import Format

pytestmark = pytest.mark.parametrize("device", DEVICES)

COMPARISONS = ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]
SCANS = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}
SCANS["logcumsumexp"] = np.logaddexp


def rounded(values, format):
    return codec.decode(codec.encode(values, Format(format)), Format(format))


def draw(rng, format, shape, *, special=False):
    """Values of a format. Special ones are few and include its extremes, so that many pairs are equal."""
    format = Format(format)
    if not special:
        if format.is_integer:
            return rng.integers(format.lowest, format.largest, shape, rounded(0, format).dtype, endpoint=True)
        return rounded(rng.standard_normal(shape), format)
    edges = [format.lowest, format.largest, 0, 1, 2, 3, -1, -2]
    edges += [format.largest - 1] if format.is_integer else [np.nan, np.inf, -np.inf, -0.0, format.smallest_step]
    return rng.choice(np.array([rounded(each, format) for each in edges]), shape)


def written(function, *arguments, format, shape, layout, device, rng, **options):
    """What a call writes to a poisoned `out`, after checking that it wrote nothing else."""
    out = Guarded(tuple(shape), format, layout, device, rng=rng)
    assert function(*arguments, out=out.operand, **options) is out.operand
    assert not out.stray_bytes().size
    return out.values()


def check_binary(name, a, b, formats, layouts, device, rng, **options):
    expected = getattr(np, name)(a, b)
    left, right = (Guarded(*each, device).operand for each in zip((a, b), formats, layouts, strict=False))
    place = {"format": formats[2], "shape": expected.shape, "layout": layouts[2], "device": device, "rng": rng}
    np.testing.assert_array_equal(written(getattr(ops, name), left, right, **place, **options), expected)


# ---- Elementwise

ARRANGEMENTS = [
    ((70001,), (70001,), ("row", "row", "row")),
    ((3, 5, 67), (5, 1), ("padded", "row", "padded")),
    ((33, 1), (130,), ("strided", "offset", "offset")),
    ((2, 19, 45), (2, 19, 45), ("column", "reversed", "strided")),
    ((21, 264), (21, 264), ("column", "padded_column", "column")),
]


@pytest.mark.parametrize(
    ("name", "formats", "arrangement"),
    [
        *(("bitwise_xor", ("int32", "int32", "int32"), each) for each in ARRANGEMENTS),
        *(("bitwise_and", ("bin", "bin", "bin"), each) for each in ARRANGEMENTS),
        *(("logical_xor", ("bool", "bool", "bool"), each) for each in ARRANGEMENTS[:3]),
        ("bitwise_or", ("int32", "int64", "int64"), ARRANGEMENTS[1]),
        ("bitwise_and", ("int64", "int64", "int64"), ARRANGEMENTS[0]),
        ("bitwise_or", ("bin", "bin", "bin"), ((9, 77), (9, 77), ("big_endian", "crossed", "words"))),
        ("bitwise_xor", ("bin", "bin", "bin"), ((9, 1), (77,), ("big_endian", "words", "big_endian"))),
        ("bitwise_xor", ("bin", "bin", "bin"), ((40, 64), (40, 64), ("row", "row", "crossed"))),
        ("bitwise_xor", ("bin", "bin", "bin"), ((40, 1), (40, 1), ("row", "column", "row"))),
        ("logical_and", ("bool", "bool", "bool"), ARRANGEMENTS[3]),
        ("logical_or", ("bool", "bool", "bool"), ARRANGEMENTS[4]),
    ],
)
def test_bitwise_and_logical_operations(device, name, formats, arrangement):
    rng = np.random.default_rng(1)
    a, b = (draw(rng, format, shape) for format, shape in zip(formats[:2], arrangement[:2], strict=True))
    check_binary(name, a, b, formats, arrangement[2], device, rng)


@pytest.mark.parametrize("name", ["left_shift", "right_shift"])
@pytest.mark.parametrize("formats", [("int32",) * 3, ("int64",) * 3, ("int32", "int64", "int64")])
def test_shifts_take_oversized_and_negative_counts(device, name, formats):
    rng = np.random.default_rng(2)
    counts = np.array([*range(-2, 70), 256, Format(formats[1]).largest, Format(formats[1]).lowest], formats[1])
    check_binary(name, draw(rng, formats[0], (40, 1)), counts, formats, ("row",) * 3, device, rng)


@pytest.mark.parametrize(("number", "format"), list(enumerate(each for each in Format if each.family != "complex")))
def test_comparisons_of_every_real_format(device, number, format):
    rng = np.random.default_rng(number)
    for turn, out_format in enumerate(("bool", "bin")):
        *shapes, layouts = ARRANGEMENTS[(number + turn) % 5 if turn != number % 2 else 0]
        a, b = (draw(rng, format, shape, special=True) for shape in shapes)
        check_binary(COMPARISONS[(number + 3 * turn) % 6], a, b, (format, format, out_format), layouts, device, rng)


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("less", "int64", "uint64"),
        ("greater_equal", "uint64", "int8"),
        ("equal", "uint32", "int32"),
        ("less_equal", "int32", "float32"),
        ("greater", "float16", "bfloat16"),
        ("not_equal", "int4", "e4m3"),
        ("equal", "float64", "int64"),
    ],
)
def test_comparisons_across_formats(device, name, left, right):
    rng = np.random.default_rng(3)
    a, b = draw(rng, left, (50, 1), special=True), draw(rng, right, (99,), special=True)
    check_binary(name, a, b, (left, right, "bool"), ("row",) * 3, device, rng)


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        ("float32", [0.1, 3, float("nan"), 1e300, np.float64(0.1)]),
        ("int8", [-3, 300, 2**63, -(2**70), 0.5, True]),
        ("uint64", [-1, 2**64 - 1, 2**64]),
    ],
)
def test_a_number_meets_an_array_as_in_numpy(device, dtype, numbers):
    x = np.concatenate([draw(np.random.default_rng(4), dtype, (99,), special=True), np.array([0.1]).astype(dtype)])
    there = on_device(x, device)
    for number in numbers * 2:  # The second call of a kind takes a shorter path.
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(host_values(ops.less_equal(there, number)), x <= number, repr(number))
    np.testing.assert_array_equal(host_values(ops.greater(numbers[0], there)), numbers[0] > x)


def test_a_numpy_number_is_read_at_every_call(device):
    x, count = on_device(np.arange(9, dtype=np.int32), device), np.array(0, np.int32)
    for count[...] in range(3):
        np.testing.assert_array_equal(host_values(ops.left_shift(x, count)), np.arange(9) << count)


@pytest.mark.parametrize(
    ("format", "shape", "layout", "out_layout"),
    [
        ("bin", (300, 1024), "row", "row"),
        ("bin", (3, 7, 1001), "padded", "strided"),
        ("bin", (19, 77), "big_endian", "reversed"),
        ("bin", (19, 1), "big_endian", "row"),
        ("bin", (19, 77), "column", "offset"),
        ("int32", (50, 8), "row", "row"),
        ("int64", (2, 9, 5), "strided", "column"),
    ],
)
def test_popcount_counts_each_row_and_no_padding(device, format, shape, layout, out_layout):
    rng = np.random.default_rng(5)
    x = draw(rng, format, shape)
    place = {"format": "int32", "shape": shape[:-1], "layout": out_layout, "device": device, "rng": rng}
    counts = written(ops.popcount, Guarded(x, format, layout, device).operand, **place)
    np.testing.assert_array_equal(counts, np.unpackbits(x.view(np.uint8), axis=-1).sum(axis=-1))


# ---- Scans


def check_scan(name, x, format, layouts, device, axis, reverse):
    values = x if Format(format).is_integer else x.astype(np.float64)
    values, along = (values.ravel(), 0) if axis is None else (values, axis)
    turn = (lambda each: np.flip(each, along)) if reverse else (lambda each: each)
    with np.errstate(all="ignore"):
        expected = turn(SCANS[name].accumulate(turn(values), along, values.dtype))
    function, operand, options = (
        getattr(ops, name),
        Guarded(x, format, layouts[0], device).operand,
        {"reverse": reverse},
    )
    place = {"format": format, "shape": expected.shape, "layout": layouts[1], "device": device}
    got = written(function, operand, axis, **options, **place, rng=np.random.default_rng(0))
    bound = function.plan(operand, axis, **options).precision_guarantee.error_bound(x)
    if not bound.any():
        np.testing.assert_array_equal(got, expected)
        return
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~is_finite], expected[~is_finite])
    assert np.isfinite(bound[is_finite]).all()
    assert (np.abs(got[is_finite] - expected[is_finite]) <= bound[is_finite]).all()


@pytest.mark.parametrize(
    ("shape", "axis", "reverse", "layouts"),
    [
        ((1,), 0, False, ("row", "row")),
        ((16384 * 33 + 5,), 0, False, ("row", "row")),
        ((16384 * 33 + 5,), -1, True, ("row", "row")),
        ((3, 20001), 1, True, ("offset", "padded")),
        ((1000, 7), 1, False, ("row", "row")),
        ((37, 300), 1, True, ("padded", "strided")),
        ((5000, 45), 0, False, ("row", "row")),
        ((2, 9000, 3), 1, True, ("reversed", "row")),
        ((5, 3, 70), 0, False, ("row", "column")),
        ((40, 300), None, False, ("row", "offset")),
        ((3, 40, 90), None, True, ("column", "strided")),
    ],
)
def test_cumsum_in_every_arrangement(device, shape, axis, reverse, layouts):
    check_scan("cumsum", draw(np.random.default_rng(6), "int32", shape), "int32", layouts, device, axis, reverse)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("cumsum", each) for each in ("int64", "float16", "bfloat16", "tf32", "float32", "float64", "e5m2")),
        *(("cumprod", each) for each in ("int32", "int64", "float16", "float32", "float64")),
        *((name, each) for name in ("cummax", "cummin") for each in ("int32", "int64", "e4m3", "float64")),
        *(("logcumsumexp", each) for each in ("bfloat16", "float32", "float64")),
    ],
)
def test_scans_of_every_type_across_tiles(device, name, format):
    rng, shape, is_integer = np.random.default_rng(7), (2, 40003), Format(format).is_integer
    x = draw(rng, format, shape)
    if name == "cumprod":  # Odd factors never wrap to 0, and those near 1 stay in range.
        x = x | 1 if is_integer else rounded(np.sign(x + 1e-3) * np.exp(rng.normal(0, 0.004, shape)), format)
    elif name in ("cummax", "cummin") and format != "e4m3":  # A drift makes new records all the way.
        x = rounded(np.cumsum(rng.normal(1 if name == "cummax" else -1, 50, shape), axis=1), format)
    check_scan(name, x, format, ("padded", "padded"), device, 1, reverse=format == "float32")


@pytest.mark.parametrize("name", SCANS)
def test_scans_carry_infinities_and_nans(device, name):
    x = np.ones((5, 300), np.float32)
    x[0, 100], x[1, 70], x[2, :90], x[3, [9, 200]], x[4, [9, 200]] = np.nan, np.inf, -np.inf, np.inf, [np.inf, -np.inf]
    check_scan(name, x, "float32", ("row", "row"), device, 1, False)


def test_cumprod_overflows_only_where_a_running_product_does(device):
    x = np.full((2, 300), 1e30, np.float32)
    x[0, 0], x[1] = 0, np.tile(np.float32([2.0**-100, 2.0**100, 2.0**100, 2.0**-100]), 75)
    np.testing.assert_array_equal(host_values(ops.cumprod(on_device(x, device), 1)), np.cumprod(x, 1))


def test_a_long_float_scan_is_accurate_and_repeats_its_bits(device):
    x = np.random.default_rng(8).random(16384 * 1024 + 9000, np.float32)  # Three levels of tiles.
    there = on_device(x, device)
    first = ops.cumsum(there)
    np.testing.assert_allclose(host_values(first), np.cumsum(x, dtype=np.float64), rtol=1e-6)
    for _ in range(1 if device == "cpu" else 5):
        np.testing.assert_array_equal(host_values(ops.cumsum(there)), host_values(first))


# ---- Scatter


def check_scatter(format, shape, index, values_shape, axis, layouts, device):
    rng = np.random.default_rng(9)
    target, values = draw(rng, format, shape), draw(rng, format, values_shape)
    expected = target.copy() if Format(format).is_integer else target.astype(np.float64)
    if index.ndim == 1:
        np.add.at(expected, (*[slice(None)] * (axis % len(shape)), index), values)
    else:
        places = list(np.indices(index.shape, sparse=True))
        places[axis] = index
        np.add.at(expected, tuple(places), values)
    arrays = zip((target, index, values), (format, index.dtype, format), layouts, strict=False)
    arguments = [Guarded(*each, device).operand for each in arrays]
    place = {"format": format, "shape": shape, "layout": layouts[3], "device": device, "rng": rng}
    got = written(ops.scatter_add, *arguments, axis=axis, **place)
    guarantee = ops.scatter_add.plan(*arguments, axis=axis).precision_guarantee
    assert guarantee.deterministic == Format(format).is_integer
    if guarantee.deterministic:
        np.testing.assert_array_equal(got, expected)
    else:
        bound = guarantee.error_bound(target, index, values)
        assert (np.abs(got - expected) <= bound).all()
        assert np.median(bound) < 0.2


@pytest.mark.parametrize("format", ATOMIC_FORMATS)
def test_scatter_add_of_rows(device, format):
    index = np.random.default_rng(10).integers(-50, 50, 150, np.int32)
    check_scatter(format, (50, 66), index, (150, 66), 0, ("row",) * 4, device)


@pytest.mark.parametrize(
    ("format", "shape", "index_shape", "index_type", "values_shape", "axis", "layouts"),
    [
        ("int32", (7,), (5000,), "uint8", (5000,), 0, ("row",) * 4),
        ("float16", (9, 33), (20,), "int64", (20, 33), 0, ("offset", "strided", "column", "offset")),
        ("bfloat16", (4, 30), (4, 50), "int16", (4, 50), -1, ("row", "column", "reversed", "strided")),
        ("int64", (3, 11, 5), (40,), "uint64", (40, 1), 1, ("column", "row", "row", "column")),
    ],
)
def test_scatter_add_along_any_axis(device, format, shape, index_shape, index_type, values_shape, axis, layouts):
    index = np.random.default_rng(11).integers(0, shape[axis], index_shape, index_type)
    check_scatter(format, shape, index, values_shape, axis, layouts, device)


@pytest.mark.parametrize("bad", [np.int64(5), np.int64(-6), np.int64(2**32), np.uint64(2**64 - 1)], ids=repr)
def test_an_index_out_of_range_is_never_written(device, bad):
    target = Guarded(np.arange(5), "int32", device=device)
    arguments = target.operand, on_device(np.array([1, bad, 1], bad.dtype), device), 10
    if device == "cpu":
        with pytest.raises(ag.InvalidProblem, match=f"index holds {bad}"):
            ops.scatter_add(*arguments, out=target.operand)
        assert not target.changed_bytes().size
    else:
        ops.scatter_add(*arguments, out=target.operand)
        assert target.values().tolist() == [0, 21, 2, 3, 4]
        assert not target.stray_bytes().size


# ---- All of them


def test_scatter_add_counts_in_place_or_into_another_array(device):
    index, counts, other = (on_device(np.array(each, np.int32), device) for each in ([2, 0, 2], [0] * 3, [9] * 3))
    for out in (counts, other, counts, other):
        ops.scatter_add(counts, index, 1, out=out)
    assert (host_values(counts).tolist(), host_values(other).tolist()) == ([2, 0, 4], [3, 0, 6])


def test_out_may_be_an_input_but_not_overlap_one(device):
    values = draw(np.random.default_rng(12), "int32", (70001,))
    x = on_device(values.copy(), device)
    for _ in range(3):
        ops.bitwise_xor(x, 5, out=x)
    ops.cumsum(x, out=x)
    np.testing.assert_array_equal(host_values(x), np.cumsum(values ^ 5, dtype=np.int32))
    for _ in range(2):  # The same signatures as in the overlapping call, which must still be refused.
        ops.cumsum(x[:8], out=x[8:16])
    for call in (lambda: ops.cumsum(x[:8], out=x[4:12]), lambda: ops.scatter_add(x, 0, x, out=x)):
        with pytest.raises(ag.InvalidProblem, match="out shares memory"):
            call()


def test_empty_arrays_and_scalars(device):
    empty, one = on_device(np.zeros((3, 0), np.int32), device), on_device(np.array(6, np.int32), device)
    assert ops.less(empty, 1, out_format="bin").shape == ops.cumsum(empty, 1).shape == (3, 0)
    assert host_values(ops.popcount(empty)).tolist() == [0, 0, 0]
    assert host_values(ops.scatter_add(one.reshape(1), empty[0], 1)).tolist() == [6]
    assert ops.scatter_add(empty, 2, 1).shape == (3, 0)
    assert host_values(ops.right_shift(one, 1)).tolist() == 3
    assert host_values(ops.popcount(one)).tolist() == 2
    assert host_values(ops.cumsum(one)).tolist() == [6]
    assert host_values(ops.equal(one, 6, out_format="bin")).tolist() == 1
