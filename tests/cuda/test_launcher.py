"""What the native launcher hands to the driver, on a GPU that only takes notes."""

import numpy as np
import pytest
from support.devices import clear_caches
from support.recording import CONTEXT, STREAM, DeviceArray, Recorder, empty

import anygemm as ag
from anygemm import api
from anygemm.arrays.buffer import by_slot
from anygemm.arrays.coded import describe
from anygemm.contract.rows import Formula, larger, smaller
from anygemm.cuda.runtime import background
from anygemm.product.call import Options
from anygemm.runtime.paths import Path
from anygemm.tensors import routed
from anygemm.tensors.fused import LayerOptions, QuantizingProduct, layer_product

K = 1024


@pytest.fixture
def gpu(monkeypatch):
    clear_caches()
    yield Recorder(monkeypatch)
    background.wait()
    clear_caches()


def weights(format, n=2048):
    if format != "int4":
        return DeviceArray(empty((n, K), format).host.T)
    return ag.view(empty((n, K // 2), "uint8"), format, scale=empty((n, K // 128), "float32"), block=(1, 128)).T


def geometry(launches):
    """All but addresses, and strides within the workspace."""
    return [(each.source, each.blocks, each.threads, [extents for _, *extents in each.maps]) for each in launches]


@pytest.mark.parametrize(
    ("a", "b", "n"),
    [("bf16", "bf16", 2048), ("bf16", "bf16", 8), ("bf16", "int4", 2048), ("int8", "bf16", 64), ("f32", "f32", 200)],
)
@pytest.mark.parametrize("rows", [6, 11, 18, 100, 130, 1030, 3000])
def test_a_neighbour_of_a_known_m_is_launched_as_if_it_had_come_first(gpu, monkeypatch, a, b, n, rows):
    w, x = weights(b, n), empty((rows, K), a)
    ag.matmul(x, w)
    first = gpu.taken()
    clear_caches()
    ag.matmul(empty((rows + 1, K), a), w)
    gpu.taken()
    monkeypatch.delattr(api, "multiply")
    result = ag.matmul(x, w)
    again = gpu.taken()
    assert result.shape == (rows, n)
    assert geometry(again) == geometry(first)
    for launch, expected in zip(again, first, strict=True):
        assert launch.stream == STREAM
        assert all(word == rows for word, wanted in zip(launch.words, expected.words, strict=True) if wanted == rows)
    assert any(result.host.ctypes.data in each.words for each in again)


def test_rows_may_lie_in_any_leading_axes_that_one_stride_walks(gpu, monkeypatch):
    w = weights("bf16")
    ag.matmul(empty((24, K), "bf16"), w)
    expected, long_way = geometry(gpu.taken()), []
    monkeypatch.setattr(api, "multiply", lambda arguments, *_: long_way.append(arguments[0].shape))
    for leading in ((4, 6), (1, 24), (24, 1), (2, 3, 1, 4)):
        assert ag.matmul(empty((*leading, K), "bf16"), w).shape == (*leading, 2048)
        assert geometry(gpu.taken()) == expected
    room = empty((4, 12, 2 * K), "bf16").host
    for other in (room[:, :6, :K], room[:2, :, :K], room[:2, :, ::2], room.reshape(-1, K)[:33], room[0, 0, :K]):
        ag.matmul(DeviceArray(other), w)
    assert len(long_way) == 5


def test_other_arguments_must_have_the_rows_of_the_first(gpu):
    w = weights("bf16", 64)

    def call(rows, out_rows, c_shape):
        return ag.matmul(empty((rows, K), "bf16"), w, out=empty((out_rows, 64), "bf16"), c=empty(c_shape, "bf16"))

    for c_shape in ((20, 64), (64,), (1, 64)):
        call(20, 20, c_shape)
    assert call(21, 21, (64,)).shape == (21, 64)
    for wrong in ((21, 20, (21, 64)), (21, 21, (20, 64)), (20, 21, (64,)), (21, 21, (1, 1, 64))):
        with pytest.raises(ag.InvalidProblem, match="has shape"):
            call(*wrong)


def test_a_caller_whose_rows_vary_has_the_rungs_between_prepared(gpu, monkeypatch):
    monkeypatch.setattr(background, "thread_limit", lambda: 2)
    w = weights("bf16")
    for rows in (5, 700):
        ag.matmul(empty((rows, K), "bf16"), w)
    background.wait()
    assert len(gpu.linked) < 10
    ag.matmul(empty((100, K), "bf16"), w)
    background.wait()
    monkeypatch.delattr(api, "multiply")
    for rows in range(2, 705, 7):
        assert ag.matmul(empty((rows, K), "bf16"), w).shape == (rows, 2048)


@pytest.mark.parametrize("format", ["int8", "mxfp8", "nvfp4"])
def test_quantizing_and_multiplying_is_one_call_for_any_rows(gpu, format):
    w, path = weights("int4"), Path("test", with_rows=1)

    def the_long_way(x):
        buffers = {"a": describe(x, "a"), "b": describe(w, "b")}
        product = QuantizingProduct(buffers, Options(out_format="bf16"), format, (1, -1) if format == "int8" else None)
        product.run(buffers, 1, 1)
        return product, by_slot(buffers)

    the_long_way(x := empty((2, 65, K), "bf16"))
    expected = gpu.taken()
    product, buffers = the_long_way(other := empty((140, K), "bf16"))
    path.remember(None, (other, w), buffers, product.call, ladder=product.ladder)
    gpu.taken()
    assert path.repeat(None, (x, w), None, None).shape == (2, 65, 2048)
    launches = gpu.taken()
    assert [each.source.file for each in launches] == [each.source.file for each in expected]
    assert launches[0].source.file == "passes/quantize.cuh"
    assert geometry(launches[-2:]) == geometry(expected[-2:])


@pytest.mark.parametrize("format", [None, "e4m3"])
@pytest.mark.parametrize("rows", [1, 5, 100, 3000])
def test_weights_of_one_input_share_a_launch_and_keep_their_own_arrays(gpu, format, rows):
    x, path, widths = empty((rows, K), "bf16"), Path("test", with_rows=1), (4096, 1024, 1000)
    arrays = {"a": x, **{name: weights("int4", n) for name, n in zip(("b", "b1", "b2"), widths, strict=True)}}
    buffers = {name: describe(each, name) for name, each in arrays.items()}
    product = layer_product(buffers, LayerOptions(None, format, format and (1, -1)))
    path.remember(None, tuple(arrays.values()), by_slot(buffers), product.call, ladder=product.ladder)
    for run in (lambda: product.run(buffers, 1, 1), lambda: path.repeat(None, tuple(arrays.values()), None, None)):
        results = run()
        *passes, launch = gpu.taken()
        assert (len(passes), [each.shape for each in results]) == (bool(format), [(rows, n) for n in widths])
        assert launch.blocks <= 132
        for words, name, result in zip(np.split(np.array(launch.words), 3), list(arrays)[1:], results, strict=True):
            assert {buffers[name].pointer, buffers[name].parts["scale"].pointer, result.host.ctypes.data} <= {*words}


@pytest.mark.parametrize(("format", "passes"), [(None, ""), ("int8", "mix_rows quantize")])
@pytest.mark.parametrize("tokens", [1, 40, 2000])
def test_a_layer_of_experts_gathers_in_its_loads_unless_it_quantizes(gpu, format, passes, tokens):
    def call(function, activation, **arrays):
        buffers = {name: describe(each, name) for name, each in arrays.items()}
        results = function(buffers, LayerOptions(activation, format, format and (1, -1))).run(by_slot(buffers))
        return results, [each.source.file.removesuffix(".cuh").rpartition("/")[2] for each in gpu.taken()]

    w = ag.view(empty((32, K, K), "int8"), "int8", scale=empty((32, K, 1), "float32"), block=(1, -1)).mT
    x, chosen, shares = empty((tokens, K), "bf16"), empty((tokens, 4), "int64"), empty((tokens, 4), "float32")
    (rows, offsets, places), files = call(routed.to_experts, "silu", a=x, chosen=chosen, b=w, gate=w)
    assert (rows.shape, offsets.shape, places.shape) == ((4 * tokens, K), (32,), (tokens, 4))
    assert files[:-1] == ["sort_choices", *passes.split()]
    result, files = call(routed.from_experts, None, a=rows, offsets=offsets, places=places, shares=shares, b=w)
    assert (result.shape, files[-1], len(files)) == ((tokens, K), "mix_rows", 2 + bool(format))


def test_a_tensor_map_follows_the_address_and_the_rows(gpu):
    w, first, second = weights("bf16"), empty((256, K), "bf16").host, empty((256, K), "bf16").host
    for x in (first, first, second, second[:200], second[:200], first[:200]):
        ag.matmul(DeviceArray(x), w)
        assert (x.ctypes.data, (2 * K, len(x), 1)) in [(at, sizes) for at, sizes, _ in gpu.taken()[0].maps]


def test_a_thread_with_another_context_gets_its_own_back(gpu):
    x, w = empty((1, K), "bf16"), weights("bf16")
    ag.matmul(x, w)
    assert not gpu.contexts
    gpu.context, gpu.status = 0, 700
    with pytest.raises(ag.DeviceError, match="cuLaunchKernelEx failed with 700"):
        ag.matmul(x, w)
    assert gpu.contexts == [CONTEXT, None]


def test_scalars_reach_the_kernel_with_their_signs(gpu):
    x, w, c = empty((1, K), "bf16"), weights("bf16"), empty((2048,), "bf16")
    for alpha, beta in ((2.0, 3.0), (0.0, 5), (-0.0, np.float32(7)), (4, None)):
        ag.matmul(x, w, alpha=alpha, beta=beta, c=c)
        scalars = np.array([alpha, 0, 1 if beta is None else beta, 0], np.float64).tobytes()
        assert scalars in np.array(gpu.taken()[-1].words).tobytes()


@pytest.mark.parametrize(("dtype", "number"), [("uint64", 2**64 - 1), ("int64", -3), ("float64", -0.5)])
def test_a_number_reaches_an_element_kernel_with_all_its_bits(gpu, monkeypatch, dtype, number):
    monkeypatch.setattr("anygemm.ops.calls.target_of", ag.cuda.target_of)
    ag.ops.less(empty((99,), dtype), number)
    assert np.array(number, dtype).tobytes() in np.array(gpu.taken()[-1].words).tobytes()


def test_a_formula_refuses_to_be_compared():
    rows = Formula.rows(100)
    assert larger(smaller((rows - 1) % 64 + 1, 30) * 2, 3).at_most_rows == 60
    for choice in (lambda: rows > 1, lambda: rows == 100, lambda: bool(rows), lambda: min(rows, 5)):
        with pytest.raises(TypeError):
            choice()
