"""The gradient rules, in PyTorch and in JAX: against finite differences, and against each one's own product."""

import numpy as np
import pytest
from support.frameworks import DEVICES, Jax, Torch

import anygemm as ag

OFFSETS = [1, 1, 8, 9]  # An empty group, one that is over twice the mean, and two rows in no group.
GROUPED = {"a": (11, 3), "b": (4, 3, 2)}
# The shapes of the arrays, and the other arguments.
PRODUCTS = {
    "epilogue": ({"a": (3, 4), "b": (4, 5), "c": (3, 1), "bias": (5,)}, {"alpha": 0.5, "beta": -2.0}),
    "rows by a weight": ({"a": (2, 3, 4), "b": (4, 5), "bias": (5,)}, {"activation": "gelu"}),
    "one matrix by a stack": ({"a": (1, 3, 4), "b": (2, 4, 5), "c": ()}, {"activation": "relu"}),
    "both broadcast": ({"a": (2, 1, 3, 4), "b": (3, 4, 2), "c": (3, 1, 2)}, {"beta": 0}),
    "gate": ({"a": (3, 4), "b": (4, 5), "gate": (4, 5), "c": (5,), "bias": (5,)}, {"activation": "silu", "alpha": 2}),
    "vector by a stack": ({"a": (4,), "b": (2, 4, 5), "gate": (2, 4, 5), "bias": (5,)}, {}),
    "stack by a vector": ({"a": (2, 3, 4), "b": (4,), "c": (3,), "bias": (1,)}, {}),
    "dot": ({"a": (4,), "b": (4,)}, {}),
    "array scalars": ({"a": (3, 4), "b": (4, 5), "c": (5,), "bias": (5,), "alpha": (), "beta": (1,)}, {}),
    "grouped": ({**GROUPED, "c": (2,), "bias": (4, 2)}, {"offsets": OFFSETS, "alpha": 3.0}),
    "grouped gate": ({**GROUPED, "gate": (4, 3, 2), "bias": (2,)}, {"offsets": OFFSETS, "activation": "silu"}),
    "grouped scalars": ({**GROUPED, "c": (11, 2), "bias": (4, 2), "alpha": ()}, {"offsets": OFFSETS}),
}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[Torch, Jax], ids=["torch", "jax"])
def framework(request, device):
    return request.param(device)


def product(**arguments):
    return (ag.grouped_matmul if "offsets" in arguments else ag.matmul)(**arguments)


def check_against_differences(framework, rng, shapes, options, draw):
    values = {name: np.asarray(draw(shape)) for name, shape in shapes.items()}
    expected = product(**values, **options)
    weights = np.asarray(draw(np.shape(expected)))
    with framework.doubles():
        result, found = framework.vjp(
            lambda *arrays: product(**dict(zip(values, arrays, strict=True)), **options),
            [framework.array(each) for each in values.values()],
            framework.array(weights),
        )
    np.testing.assert_allclose(framework.host(result), expected, atol=1e-12)
    for (name, value), gradient in zip(values.items(), found, strict=True):
        assert gradient.shape == value.shape
        for _ in range(3):
            step = 1e-6 * draw(value.shape)
            ahead, behind = (product(**values | {name: value + sign * step}, **options) for sign in (1, -1))
            change = (weights * (ahead - behind)).real.sum() / 2
            assert (framework.host(gradient) * step).real.sum() == pytest.approx(change, rel=1e-5, abs=1e-13), name


@pytest.mark.parametrize("case", PRODUCTS)
def test_gradients_agree_with_finite_differences(framework, rng, case):
    check_against_differences(framework, rng, *PRODUCTS[case], rng.standard_normal)


def test_complex_gradients_follow_each_frameworks_convention(framework, rng):
    def draw(shape):  # `b` is real.
        return rng.standard_normal(shape) + (0 if shape == (4, 5) else 1j * rng.standard_normal(shape))

    shapes = {"a": (2, 3, 4), "b": (4, 5), "c": (3, 5), "bias": (5,)}
    check_against_differences(framework, rng, shapes, {"alpha": 1 - 2j, "beta": 0.5j}, draw)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_a_gated_layer_has_the_gradients_of_the_frameworks_own_product(framework, rng, dtype, tolerance):
    def ours(x, w, g, bias):
        return ag.matmul(x, w.T, gate=g.T, bias=bias, activation="silu")

    def own(x, w, g, bias):
        return framework.activations["silu"](x @ g.T) * (x @ w.T + bias)

    shapes = (2, 24, 64), (48, 64), (48, 64), (48,), (2, 24, 48)
    *arrays, weights = (framework.array(rng.standard_normal(shape) / 4, dtype) for shape in shapes)
    result, found = framework.vjp(ours, arrays, weights)
    with framework.doubles():  # A GPU's own float32 product may keep only 10 bits.
        *wide, weights = (framework.array(framework.host(each)) for each in (*arrays, weights))
        expected, wanted = framework.vjp(own, wide, weights)
    for got, exact in zip((result, *found), (expected, *wanted), strict=True):
        assert got.dtype == arrays[0].dtype
        exact = framework.host(exact)
        np.testing.assert_allclose(framework.host(got), exact, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize("kind", ["int4", "prepared", "signs", "grouped"])
def test_a_quantized_operand_is_a_constant(framework, rng, kind):
    stack = (2,) * (kind == "grouped")
    x, w, weights = (
        framework.array(rng.standard_normal(each), "float32") for each in ((3, 64), (*stack, 8, 64), (3, 8))
    )
    w = ag.cast(w, "bin") if kind == "signs" else ag.quantize(w, "int4", block=(1, 32))
    values = 2.0 * np.asarray(w) - 1 if kind == "signs" else np.asarray(w)
    options = {"signs": {"bit_op": "sign"}, "grouped": {"offsets": [1, 3]}}.get(kind, {})
    w = ag.prepare(w) if kind == "prepared" else w
    _, (found,) = framework.vjp(lambda x: product(a=x, b=w.mT, **options), [x], weights)
    rows = values[[0, 1, 1]] if stack else values
    expected = (framework.host(weights)[:, None] @ rows)[:, 0]
    np.testing.assert_allclose(framework.host(found), expected, atol=1e-4)


def test_a_weight_learns_from_quantized_inputs_and_through_a_view(framework, rng):
    x, w, weights = (framework.array(rng.integers(-4, 5, each), "float32") for each in ((2, 3, 8), (5, 8), (2, 3, 5)))
    codes = ag.cast(x, "int4")
    _, (found,) = framework.vjp(lambda w: codes @ ag.view(w, "tf32").T, [w], weights)
    expected = np.einsum("bmn,bmk->nk", framework.host(weights), framework.host(x))
    np.testing.assert_array_equal(framework.host(found), expected)


def test_the_gradient_of_fake_quantize_is_the_identity(framework, rng):
    x, weights = (framework.array(rng.standard_normal((4, 32)), "float32") for _ in range(2))
    result, (found,) = framework.vjp(lambda x: ag.fake_quantize(x, "mxfp4"), [x], weights)
    np.testing.assert_array_equal(framework.host(result), np.asarray(ag.quantize(x, "mxfp4")))
    np.testing.assert_array_equal(framework.host(found), framework.host(weights))


def test_empty_products_have_zero_gradients(framework):
    a, b = framework.array(np.ones((0, 3), np.float32)), framework.array(np.ones((2, 3, 4), np.float32))
    for function, shape in ((ag.matmul, (2, 0, 4)), (lambda a, b: ag.grouped_matmul(a, b, [0, 0]), (0, 4))):
        _, (for_a, for_b) = framework.vjp(function, [a, b], framework.array(np.ones(shape, np.float32)))
        assert for_a.shape == a.shape
        np.testing.assert_array_equal(framework.host(for_b), np.zeros(b.shape), strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ag.matmul(x, x, out_format="int32"), "a needs a gradient, but a result in int32 has none"),
        (lambda x: ag.matmul(x, x, out_format="e2m1", activation="relu").data, "a result in e2m1 has none"),
        (lambda x: ag.quantize(x, "int8").scale, "x needs a gradient, which quantize does not give.*fake_quantize"),
        (lambda x: ag.cast(x, "float16").data, "x needs a gradient, which cast does not give"),
        (lambda x: ag.topk(x, x, 1, metric="dot")[0], "queries needs a gradient, which topk does not give"),
        (lambda x: ag.fake_quantize(x, "int8", scale=x[0, 0]), "scale needs a gradient"),
        (lambda x: ag.dequantize(ag.view(x > 0, "uint8", scale=x[0, 0])), "a scale of tensor needs a gradient"),
        (lambda x: ag.matmul(x, x, out=x * 0), "out= does not give|out is given, but JAX arrays"),
        (lambda x: ag.prepare(x), "needs a gradient, which this call would drop|tracer, which this call cannot"),
    ],
)
def test_what_has_no_gradient_says_so(framework, function, message):
    x = framework.array(np.ones((2, 2), np.float32))
    with pytest.raises(ag.Error, match=message):
        framework.vjp(function, [x], x)


def test_mistakes_are_the_same_errors_with_a_gradient(framework):
    x = framework.array(np.ones((2, 3), np.float32))
    for mistake, message in (
        (lambda x: ag.matmul(x, x), "K is 3 in a but 2 in b"),
        (lambda x: ag.matmul(x, x.T, gate=x.T[:, :1]), "gate has shape"),
        (lambda x: ag.matmul(x, x.T, activation="tanh"), "activation is 'tanh'"),
        (lambda x: ag.matmul(x, x.T, alpha=x[0]), "use one number"),
        (lambda x: ag.grouped_matmul(x, x.T[None], [3]), "no group may pass the last row"),
    ):
        with pytest.raises(ag.InvalidProblem, match=message):
            framework.vjp(mistake, [x], x)
