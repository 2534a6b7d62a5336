"""`quantize` with `method="search"` and `hessian=`."""

import numpy as np
import pytest
from support.devices import cuda_torch

import anygemm as ag

SCHEMES = {
    "int4": ("int4", {"block": (1, 32), "scale_format": "float16"}),
    "int2 rows": ("int2", {"block": (1, -1)}),
    "int8 whole": ("int8", {}),
    "uint3": ("uint3", {"block": (1, 32), "zero_point": True, "scale_format": "bfloat16"}),
    "int4 squares": ("int4", {"block": (8, 24), "zero_point": True}),
    "e4m3": ("e4m3", {"block": (1, 16)}),
    "nf4": ("nf4", {"block": (1, 64)}),
    "no zero": (ag.Format.from_values([-3, -1, 1, 4]), {"block": (1, 32)}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
}
ROWS, INPUTS = 21, 150


def problem(rng):
    """A weight, and the Hessian of correlated inputs of unequal sizes."""
    x = rng.standard_normal((400, 30)) @ rng.standard_normal((30, INPUTS)) + rng.standard_normal((400, INPUTS))
    x *= rng.lognormal(size=INPUTS)
    return rng.standard_normal((ROWS, INPUTS), np.float32), (x.T @ x).astype(np.float32)


def loss(tensor, weight, hessian):
    errors = np.asarray(tensor, np.float64) - weight
    return ((errors @ hessian) * errors).sum()


def block_errors(tensor, weight, importance=1):
    squares = (np.asarray(tensor, np.float64) - weight) ** 2 * importance
    for axis, size in enumerate(tensor.block or (-1, -1)):
        squares = np.add.reduceat(squares, np.arange(0, weight.shape[axis], size if size > 0 else 10**6), axis)
    return squares


@pytest.fixture(params=["torch", "jax", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda", "cupy"))])
def move(request):
    if request.param == "cuda":
        return lambda array: cuda_torch().tensor(array, device="cuda")
    return pytest.importorskip({"jax": "jax.numpy"}.get(request.param, request.param)).asarray


@pytest.mark.parametrize("name", SCHEMES)
def test_no_block_is_worse_and_the_layout_is_the_same(rng, name):
    (format, options), (weight, hessian) = SCHEMES[name], problem(rng)
    before = weight.copy()
    plain = ag.quantize(weight, format, **options)
    for importance in (None, hessian.diagonal()):
        found = ag.quantize(weight, format, **options, method="search", hessian=importance)
        assert repr(found) == repr(plain)
        errors, limits = (
            block_errors(each, weight, 1 if importance is None else importance) for each in (found, plain)
        )
        assert (errors <= limits * (1 + 1e-4)).all()
        assert errors.sum() < limits.sum()
    np.testing.assert_array_equal(weight, before)


def test_a_signed_scale_uses_the_lowest_code():
    weight = np.float32([[8, -7, 3, 1], [-8, 7, 2, 5]])
    found = ag.quantize(weight, "int4", block=(1, -1), method="search")
    np.testing.assert_allclose(found.scale, [[-1], [1]], rtol=1e-6)
    np.testing.assert_allclose(found, weight, rtol=1e-6)


@pytest.mark.parametrize("name", SCHEMES)
def test_feedback_lowers_the_error_of_the_outputs(rng, name):
    (format, options), (weight, hessian) = SCHEMES[name], problem(rng)
    for method in ("absmax", "search"):
        fed = ag.quantize(weight, format, **options, method=method, hessian=hessian)
        assert fed.group_index is None
        assert loss(fed, weight, hessian) < 0.6 * loss(ag.quantize(weight, format, **options), weight, hessian)


def test_feedback_gives_the_codes_of_the_textbook_algorithm(rng):
    weight, hessian = problem(rng)
    found = ag.quantize(weight, "int4", block=(1, -1), hessian=hessian)
    scale, rest, expected = found.scale[:, 0], weight.astype(float), np.zeros(weight.shape)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(INPUTS))
    for column in np.argsort(-hessian.diagonal()):
        expected[:, column] = np.clip(np.rint(rest[:, column] / scale), -8, 7) * scale
        rest -= np.outer(rest[:, column] - expected[:, column], inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[column], inverse[column]) / inverse[column, column]
    assert np.isclose(found, expected, atol=1e-5).all(1).mean() > 0.9  # A near tie changes the rest of its row.


@pytest.mark.parametrize("name", SCHEMES)
def test_every_library_chooses_the_same_scales_and_as_good_codes(rng, name, move):
    (format, options), (weight, hessian) = SCHEMES[name], problem(rng)
    options = options | {"method": "search"}
    found = ag.quantize(move(weight), format, **options)
    assert repr(found) == repr(ag.quantize(move(weight), format, **SCHEMES[name][1]))
    np.testing.assert_array_equal(np.asarray(found), np.asarray(ag.quantize(weight, format, **options)))
    expected = loss(ag.quantize(weight, format, **options, hessian=hessian), weight, hessian)
    for given in (hessian, move(hessian)):
        fed = ag.quantize(move(weight), format, **options, hessian=given)
        assert loss(fed, weight, hessian) == pytest.approx(expected, rel=0.05)


def test_stacks_vectors_and_either_axis(rng):
    (weights, hessians), options = map(np.stack, zip(problem(rng), problem(rng), strict=True)), {"method": "search"}
    for given in (None, hessians, hessians[0]):
        stack = ag.quantize(weights, "int4", block=(1, 32), hessian=given, **options)
        turned = ag.quantize(weights.mT, "int4", block=(32, 1), axis=-2, hessian=given, **options)
        np.testing.assert_array_equal(np.asarray(turned).mT, np.asarray(stack))
        own = given[1] if given is hessians else given
        np.testing.assert_array_equal(stack[1], ag.quantize(weights[1], "int4", block=(1, 32), hessian=own, **options))
    vector, row = (ag.quantize(each, "int4", block=(1, 32), **options) for each in (weights[0, 0], weights[0, :1]))
    np.testing.assert_array_equal(np.asarray(vector), np.asarray(row)[0])
    assert ag.quantize(weights[:, :0], "int4", **options).shape == (2, 0, INPUTS)


def test_dead_inputs_zero_blocks_and_nan_stay_where_they_are(rng):
    weight, hessian = problem(rng)
    weight[0, :32], weight[1, 40], weight[2], weight[3] = 0, np.nan, weight[2] * 1e-30, weight[3] * 1e30
    hessian[:, 64:100] = hessian[64:100] = 0
    spoiled = np.zeros(weight.shape, bool)
    spoiled[1, 32:64] = True
    for given in (None, hessian, 0 * hessian):
        values = np.asarray(ag.quantize(weight, "int4", block=(1, 32), method="search", hessian=given))
        np.testing.assert_array_equal(np.isnan(values), spoiled)
        errors = np.abs(values - weight)[:, 64:96].max(1) / np.abs(weight[:, 64:96]).max(1)
        assert errors.max() < 0.4


def test_own_scales_take_feedback_and_searched_ones_stochastic_rounding(rng):
    weight, hessian = problem(rng)
    fed, plain = (ag.quantize(weight, "int4", scale=0.5, hessian=given) for given in (hessian, None))
    assert fed.scale.item() == 0.5
    assert loss(fed, weight, hessian) < loss(plain, weight, hessian)
    for values, options in ((weight, {"block": (1, 32)}), (weight.T, {"block": (32, 1), "axis": -2})):
        options |= {"rounding": "stochastic", "seed": 1}
        drawn = ag.quantize(values, "int4", method="search", **options)
        np.testing.assert_array_equal(drawn, ag.quantize(values, "int4", scale=drawn.scale, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gptq"}, "method is 'gptq'"),
        ({"method": "search", "scale": 1.0}, "scale is given"),
        ({"hessian": np.eye(3)}, r"shape \(3, 3\), but x has 4"),
        ({"hessian": np.eye(4, dtype=int)}, "hessian is int64"),
        ({"hessian": np.ones(4)}, "only weights the search"),
        ({"hessian": np.eye(4), "rounding": "stochastic"}, "hessian chooses each code"),
        ({"hessian": np.full((4, 4), np.nan)}, "holds NaN"),
        ({"hessian": -np.eye(4)}, "negative diagonal"),
        ({"hessian": 2 - np.eye(4)}, "not positive semidefinite"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.quantize(np.ones((3, 4)), "int4", **options)


@pytest.mark.parametrize("name", ["uint3", "int4 squares", "mxfp4", "nvfp4"])
def test_a_large_array_is_searched_in_pieces_with_the_same_result(rng, monkeypatch, name, move):
    (format, options), weight = SCHEMES[name], problem(rng)[0]
    for values in (weight, weight.reshape(3, 7, INPUTS)):
        expected = ag.quantize(values, format, **options, method="search")
        with monkeypatch.context() as patch:
            patch.setattr("anygemm.tensors.fitting._PIECE", 8 * INPUTS)
            found = ag.quantize(move(values), format, **options, method="search")
        np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))


@pytest.mark.parametrize("make", [ag.prepare, lambda weight: ag.cast(3 * weight, "int4", axis=0)])
def test_a_large_tensor_that_cannot_be_sliced_is_searched_whole(rng, monkeypatch, make):
    x = make(problem(rng)[0])
    expected = ag.quantize(ag.dequantize(x), "int3", block=(1, 32), method="search")
    monkeypatch.setattr("anygemm.tensors.fitting._PIECE", 3 * INPUTS)
    found = ag.quantize(x, "int3", block=(1, 32), method="search")
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))
