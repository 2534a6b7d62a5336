"""The public calls under JAX's transforms."""

import pickle

import numpy as np
import pytest
from support.frameworks import DEVICES, Jax
from support.processes import run_python

import anygemm as ag

jax = pytest.importorskip("jax")
jnp = jax.numpy

BOOK = ag.Format.from_values([-1.0, -0.25, 0.0, 0.5, 1.0])


@pytest.fixture(params=DEVICES)
def normal(request, rng):
    """Makes arrays on the device, with so few bits that no order of summing rounds them."""
    framework = Jax(request.param)
    with jax.default_device(framework.device):
        yield lambda *shape: framework.array(rng.integers(-16, 17, shape) / 4, "float32")


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(np.asarray(got).astype(float), np.asarray(wanted).astype(float), 1e-5, 1e-5)


def test_jit_gives_what_the_same_calls_give_outside(normal):
    def calls(x, w, stack, offsets):
        narrow, bits = ag.quantize(w, "int4", block=(1, 32), zero_point=True), ag.cast(w, "bin")
        return {
            "epilogue": ag.matmul(x, w.T, alpha=0.5, c=x[:, :1], bias=w[:, 0], activation="relu", out_format="bf16"),
            "gate": ag.matmul(x, narrow.T, gate=narrow.T, activation="silu"),
            "operator": x @ narrow.T,
            "packed": ag.matmul(x, w.T, out_format="int4"),
            "jax's int4": ag.matmul(x.astype(jnp.int8), w.astype(jnp.int4).T),
            "grouped": ag.grouped_matmul(x, stack.mT, offsets),
            "quantized": (narrow, ag.quantize(x, "nvfp4"), ag.quantize(w, "mxfp8", axis=0), ag.quantize(x[0], BOOK)),
            "own scale": ag.quantize(narrow, "e4m3", scale=0.5),
            "cast": (bits, ag.cast(x, "e3m2", axis=0), ag.cast(x, "int2", rounding="stochastic", seed=3)),
            "values": (ag.dequantize(narrow.T, "bfloat16"), ag.fake_quantize(x, "int8", block=(1, -1))),
            "view": ag.dequantize(ag.view(narrow.data, "uint4", scale=narrow.scale, zero=8, block=(1, 32))),
            "search": (ag.topk(ag.cast(x, "bin"), bits, 3), ag.topk(x[0], w, 2, metric="l2", among=[1, 4, 5])),
            "empty": (ag.matmul(x[:0], w.T), ag.matmul(x[:, :0], w.T[:0])),
        }

    arguments = normal(5, 64), normal(16, 64), normal(2, 8, 64), jnp.array([2, 4])
    assert_same(jax.jit(calls)(*arguments), calls(*arguments))


def test_tensors_and_prepared_weights_are_pytrees(normal):
    x, w = normal(3, 40), ag.quantize(normal(8, 40), "int3", block=(1, 16))
    for weight in (w, ag.prepare(w), ag.quantize(np.asarray(w), "nvfp4")):
        assert_same(
            jax.jit(lambda x, weight: ag.matmul(x, weight))(x, weight.T), ag.matmul(x, jax.device_put(weight).T)
        )
        back = jax.jit(lambda weight: weight)(weight)
        assert (type(back), back.shape, back.format) == (type(weight), (8, 40), weight.format)
        assert jax.eval_shape(lambda weight: weight.T, weight).shape == (40, 8)
        assert jax.tree.structure(jax.tree.map(lambda _: 0, weight)) == jax.tree.structure(weight)
        assert str(weight.format) in repr(jax.tree.map(jnp.shape, weight))
    assert b"jax_trees" not in pickle.dumps(w)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)] == [".data", ".scale"]


def test_scan_takes_a_stack_of_quantized_layers_and_has_a_gradient(normal):
    x, stack = normal(2, 32), normal(3, 32, 32) / 8
    layers = jax.vmap(lambda w: ag.quantize(w, "nvfp4"))(stack)
    values = ag.dequantize(layers)
    assert_same(values, jnp.stack([ag.dequantize(ag.quantize(w, "nvfp4")) for w in stack]))

    def run(multiply, layers):
        step = jax.checkpoint(lambda x, w: (multiply(x, w.T), None))
        return jax.jit(jax.value_and_grad(lambda x, layers: jax.lax.scan(step, x, layers)[0].sum()))(x, layers)

    with jax.default_matmul_precision("highest"):
        expected = run(jnp.matmul, values)
    for got, wanted in zip(run(ag.matmul, layers), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-3)


# A function, the shapes of one entry's arguments, their mapped axes, and whether it must loop.
MAPPED = {
    "rows": (lambda a, b: ag.matmul(a, ag.quantize(b, "int8").T), [(16,), (4, 16)], (1, None), False),
    "layers": (lambda a, b, v: ag.matmul(a, b, gate=b, bias=v), [(2, 5, 16), (16, 4), (4,)], (None, 2, 0), False),
    "vectors": (lambda a, b, c: ag.matmul(a, b, c=c), [(2, 5, 16), (16,), (5,)], (None, 0, 0), False),
    "addend": (lambda a, b, c: ag.matmul(a, b, c=c), [(16,), (2, 16, 4), (2, 1)], (None, None, 0), False),
    "quantized": (lambda a, b: ag.quantize(a, "int4") @ ag.quantize(b, "mxfp8", axis=0), [(32,), (32, 4)], 0, False),
    "search": (lambda q, rows: ag.topk(ag.cast(q, "bin"), ag.cast(rows, "bin"), 2), [(16,), (6, 16)], (0, None), False),
    "dice": (lambda x: ag.cast(x, "int2", rounding="stochastic", seed=1), [(4, 16)], 0, True),
    "grouped": (lambda a, b: ag.grouped_matmul(a, b, [1, 3]), [(3, 16), (2, 16, 4)], (0, None), True),
}


@pytest.mark.parametrize("case", MAPPED)
def test_vmap_gives_what_a_loop_gives(normal, case):
    function, shapes, axes, loops = MAPPED[case]
    axes = axes or (0,) * len(shapes)
    arrays = [normal(*(s if axis is None else (*s[:axis], 3, *s[axis:]))) for s, axis in zip(shapes, axes, strict=True)]
    hosts = list(zip(map(np.asarray, arrays), axes, strict=True))
    each = [function(*(x if axis is None else x.take(i, axis) for x, axis in hosts)) for i in range(3)]
    traced = jax.jit(jax.vmap(function, axes)).trace(*arrays)
    found, expected = traced.lower().compile()(*arrays), jax.tree.map(lambda *all: np.stack(all), *each)
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)
    assert ("scan" in str(traced.jaxpr)) == loops


def test_forward_mode_second_derivatives_and_gradients_for_each_example(normal):
    def derivatives(layer, x, w, bias):
        def loss(x, w, bias):
            return (layer(x, w, bias) ** 2).sum()

        each = jax.vmap(jax.grad(loss, 1), (0, None, None))(x, w, bias)
        return each, jax.hessian(loss, 1)(x, w, bias), jax.jacfwd(layer, 2)(x, w, bias)

    arguments, run = (normal(2, 3) / 4, normal(3, 2) / 4, normal(2)), jax.jit(derivatives, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        expected = run(lambda x, w, bias: jax.nn.silu(x @ w + bias), *arguments)
    assert_same(run(lambda x, w, bias: ag.matmul(x, w, bias=bias, activation="silu"), *arguments), expected)


def test_only_a_linear_call_has_a_transpose():
    x = np.eye(2, dtype=np.float32)
    with pytest.raises(ag.Unsupported, match="not linear in a, so it has no transpose"):
        jax.linear_transpose(lambda a: ag.matmul(a, x, activation="relu"), x)(x)


def test_grad_needs_no_jit(normal):
    x, w = normal(2, 3), normal(3, 4)
    assert_same(jax.grad(lambda w: ag.matmul(x, w).sum())(w), np.asarray(x).T @ np.ones((2, 4), np.float32))


def test_a_seed_may_be_a_traced_number_or_a_key(normal):
    x = normal(8, 32) / 3

    def rounded(x, seed):
        return ag.fake_quantize(x, "mxfp4", rounding="stochastic", seed=seed)

    compiled = jax.jit(rounded)
    for seed, number in ((5, 5), (6, 6), (jax.random.key(7), 7), (jnp.uint32([1, 2]), 2**32 + 2)):
        np.testing.assert_array_equal(compiled(x, seed), rounded(np.asarray(x), number))
    np.testing.assert_array_equal(rounded(x, jax.random.key(7)), rounded(np.asarray(x), 7))
    assert (compiled(x, 5) != compiled(x, 6)).any()


def test_a_transpose_is_read_where_it_lies(normal):
    x, w = normal(4, 64), normal(32, 2, 64)
    compiled = jax.jit(lambda x, w: ag.matmul(x, w.transpose(1, 0, 2).mT)).lower(x, w).compile()
    assert " copy(" not in compiled.as_text()
    assert " transpose(" not in compiled.as_text()
    assert_same(compiled(x, w), np.asarray(x) @ np.asarray(w).transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ag.quantize(x, "int9"), ag.InvalidProblem, "int9"),
        (lambda x: ag.quantize(x, "mxfp4", block=(1, 8)), ag.InvalidProblem, "leave block out"),
        (lambda x: ag.topk(x, x, 3, metric="dot"), ag.InvalidProblem, "k is 3, but the database has 2 rows"),
        (lambda x: ag.topk(x, x, x[0, 0], metric="dot"), ag.InvalidProblem, "k is"),
        (lambda x: ag.cast(x, "int4", rounding="stochastic"), ag.InvalidProblem, "every run .* would round alike"),
        (lambda x: ag.cast(x, "int4", rounding="stochastic", seed=x), ag.InvalidProblem, "seed is float32"),
        (lambda x: ag.matmul(x, x.T, out_format="float64"), ag.Unsupported, "jax_enable_x64"),
        (lambda x: ag.matmul(x, x.T, device="cuda"), ag.Unsupported, "runs where JAX puts it"),
        (lambda x: ag.matmul(x, x.T, preference=ag.Preference(pipeline="wgmma")), ag.Unsupported, "wgmma"),
    ],
)
def test_mistakes_are_typed_errors_before_anything_runs(function, error, message):
    x = jax.ShapeDtypeStruct((2, 32), np.float32, sharding=jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]))
    with pytest.raises(error, match=message):
        jax.jit(function).lower(x)


def test_a_failure_inside_xlas_call_is_an_exception_and_the_next_call_works():
    grouped, cpu = jax.jit(ag.grouped_matmul), Jax("cpu")
    a, b = cpu.array(np.ones((3, 2)), "float32"), cpu.array(np.ones((2, 2, 1)), "float32")
    with pytest.raises(Exception, match=r"anygemm: InvalidProblem: offsets\[1\] is 1"):
        grouped(a, b, cpu.array([2, 1], "int32")).block_until_ready()
    assert grouped(a, b, cpu.array([1, 2], "int32")).tolist() == [[2], [2], [0]]


def test_xlas_threads_do_not_flush_subnormal_numbers():
    tiny = np.float32([[1e-40]])
    assert np.asarray(jax.jit(ag.matmul)(Jax("cpu").array(tiny), np.float32([[2]]))) == 2 * tiny


def test_shard_map_on_two_devices_and_no_framework_on_import():
    code = """
        import os, sys
        assert not {"jax", "torch"} & sys.modules.keys()
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax
        from jax.sharding import NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        rng, mesh = np.random.default_rng(0), jax.make_mesh((2,), ("i",))
        x, v = rng.standard_normal((4, 64), np.float32), rng.standard_normal((6, 8), np.float32)
        w = ag.quantize(rng.standard_normal((8, 64), np.float32), "int4", block=(1, 32))

        def loss(x, w, v):  # K is split, and then the rows.
            rows = jax.lax.psum_scatter(ag.matmul(x, w.T), "i", tiled=True)
            return jax.lax.psum(ag.matmul(rows, v.T).sum(), "i")

        split = jax.shard_map(loss, mesh=mesh, in_specs=(P(None, "i"), P(None, "i"), P()), out_specs=P())
        placed = jax.device_put((x, w), NamedSharding(mesh, P(None, "i")))
        with jax.set_mesh(mesh):
            for_x, for_v = jax.jit(jax.grad(split, (0, 2)))(*placed, v)
            whole = jax.jit(jax.grad(lambda x, w: ag.matmul(x, w.T).sum()))(*placed)
        values = np.asarray(w)
        print(np.allclose(for_x, v.sum(0) @ values, atol=1e-4), np.allclose(for_v, (x @ values.T).sum(0), atol=1e-4))
        print(np.allclose(whole, values.sum(0), atol=1e-4))
    """
    assert run_python(code) == ["True", "True", "True"]


@pytest.mark.gpu
def test_a_chain_on_the_gpu_follows_new_buffers(rng):
    gpu = Jax("cuda")
    w = ag.prepare(ag.quantize(gpu.array(rng.standard_normal((512, 512)) / 23, "bfloat16"), "int4", block=(1, 128)))

    def chain(x, w):
        for _ in range(8):  # Enough for a command buffer.
            x = ag.matmul(x, w.T)
        return x

    compiled, inputs = jax.jit(chain), [gpu.array(rng.standard_normal((300, 512)), "bfloat16") for _ in range(4)]
    for x, found in zip(inputs, [compiled(x, w) for x in inputs], strict=True):
        np.testing.assert_array_equal(gpu.host(found), gpu.host(chain(x, w)))


@pytest.mark.gpu
def test_shard_map_and_what_would_wait_on_the_gpu(rng):
    gpu, spec = Jax("cuda"), jax.sharding.PartitionSpec("i")
    mesh, x = jax.make_mesh((1,), ("i",), devices=[gpu.device]), rng.integers(-4, 5, (8, 32)).astype(np.float32)
    split = jax.shard_map(lambda x: ag.matmul(x, x.T), mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_array_equal(jax.jit(split)(jax.device_put(x, jax.NamedSharding(mesh, spec))), x @ x.T)
    with pytest.raises(ag.Unsupported, match="wait for the GPU"):
        jax.jit(lambda x: ag.quantize(x, "int4", method="search"))(gpu.array(x))
