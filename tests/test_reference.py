"""The reference against sums worked by hand, since every other test trusts it."""

import ml_dtypes
import numpy as np
import pytest

from anygemm import reference
from anygemm.contract.descriptor import Epilogue, GemmDescriptor
from anygemm.formats.table import Format


def dot(a_format, b_format, a, b, *, out_format=None, bit_op=None, activation=None, **terms):
    """The exact and the stepwise result of one row with one column."""
    epilogue = Epilogue(
        alpha="alpha" in terms,
        c_format="float32" if "c" in terms else None,
        bias_format="float32" if "bias" in terms else None,
        activation=activation,
    )
    described = GemmDescriptor(
        1, 1, len(a), a_format, b_format, out_format=out_format, epilogue=epilogue, bit_op=bit_op
    )
    return tuple(each.item() for each in reference.matmul(described, np.array([a]), np.array([b]).T, **terms))


@pytest.mark.parametrize(
    ("a", "b", "plain", "with_epilogue"),
    [
        ("int4", "uint8", "int32", "float32"),
        ("bool", "bin", "int32", "float32"),
        ("int16", "uint8", "int64", "float32"),
        ("uint32", "uint8", "uint64", "float32"),
        ("e4m3", "e2m1", "float32", "float32"),
        ("int4", "bfloat16", "bfloat16", "bfloat16"),
        ("float16", "e5m2", "float16", "float16"),
        ("float16", "bfloat16", "float32", "float32"),
        ("tf32", "float16", "float32", "float32"),
        ("float64", "int8", "float64", "float64"),
        ("complex64", "float32", "complex64", "complex64"),
        ("complex64", "float64", "complex128", "complex128"),
    ],
)
def test_default_result_formats(a, b, plain, with_epilogue):
    for pair in ((a, b), (b, a)):
        assert GemmDescriptor(1, 1, 1, *pair).out_format == plain
        assert GemmDescriptor(1, 1, 1, *pair, epilogue=Epilogue(alpha=True)).out_format == with_epilogue


@pytest.mark.parametrize(("bit_op", "expected"), [(None, 2), ("xor", 2), ("and", 2), ("sign", 1)])
def test_bit_operations(bit_op, expected):
    assert dot("bin", "bin", [1, 1, 0, 0, 1], [1, 0, 1, 0, 1], bit_op=bit_op) == (expected, expected)


@pytest.mark.parametrize(("bit_op", "expected"), [(None, 8), ("sign", 4)])
def test_bits_against_numbers(bit_op, expected):
    assert dot("bin", "e4m3", [1, 0, 1], [3, 4, 5], bit_op=bit_op) == (expected, expected)


def test_wide_integers_wrap_and_then_saturate():
    assert dot("int64", "int64", [2**62, 3], [6, 5]) == (15 - 2**63,) * 2
    assert dot("uint32", "uint32", [2**32 - 1] * 2, [2**32 - 1] * 2)[1] == 2 * (2**32 - 1) ** 2 % 2**64
    assert dot("int64", "int64", [2**62, 3], [6, 5], out_format="int16")[1] == -32768


def test_an_integer_sum_meets_a_float_only_in_an_epilogue():
    a, b = [4096, 1], [4096, 1]
    assert dot("int16", "int16", a, b, out_format="int32") == (2**24 + 1, 2**24 + 1)
    assert dot("int16", "int16", a, b, out_format="int32", alpha=1) == (2**24 + 1, 2**24)


def test_each_step_of_the_epilogue_is_rounded_by_itself():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (9, 50)), rng.integers(-128, 128, (50, 7))
    c, bias = rng.standard_normal((9, 7), np.float32), rng.standard_normal(7, np.float32)
    epilogue = Epilogue(alpha=True, c_format="float32", bias_format="float32", activation="relu")
    descriptor = GemmDescriptor(9, 7, 50, "int8", "int8", epilogue=epilogue)
    exact, stepwise = reference.matmul(descriptor, a, b, alpha=1e-5, beta=0.3, c=c, bias=bias)
    in_float32 = (a @ b).astype(np.float32) * np.float32(1e-5) + np.float32(0.3) * c + bias
    np.testing.assert_array_equal(stepwise, np.maximum(in_float32, 0))
    np.testing.assert_array_equal(exact, np.maximum(a @ b * 1e-5 + 0.3 * c.astype(np.float64) + bias, 0))


def test_beta_defaults_to_one_and_zero_leaves_c_unread():
    assert dot("int8", "int8", [2], [3], c=4.0) == (10, 10)
    assert dot("int8", "int8", [2], [3], c=np.nan, beta=0) == (6, 6)


@pytest.mark.parametrize(("activation", "expected"), [("relu", 0), ("gelu", -0.15865525393), ("silu", -0.26894142137)])
def test_activations(activation, expected):
    assert dot("float64", "float64", [1], [-1], activation=activation) == pytest.approx((expected, expected))
    assert np.isnan(dot("float32", "float32", [1], [np.nan], activation=activation)).all()


def test_a_complex_multiply_rounds_its_real_products():
    x = complex(1 + 2**-12, 1)
    exact, stepwise = dot("complex64", "complex64", [x], [1], alpha=x)
    assert (exact.real, stepwise.real) == (2**-11 + 2**-24, 2**-11)


def test_rows_past_the_last_group_are_zero_whatever_the_bias():
    descriptor = GemmDescriptor(
        4, 1, 2, "int8", "int8", batch=(3,), grouped=True, epilogue=Epilogue(bias_format="int8")
    )
    b = np.arange(1, 4).reshape(3, 1, 1).repeat(2, axis=1)
    result = reference.matmul(descriptor, np.ones((4, 2), int), b, bias=[[10], [20], [30]], offsets=[2, 2, 3])
    assert result.exact.tolist() == result.stepwise.tolist() == [[12], [12], [36], [0]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_conversion_agrees_with_numpy_on_random_bits(dtype):
    values = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(reference.convert(values, Format(dtype)), values.astype(dtype).astype(np.float64))
