"""`quantize` on the host against a block-by-block statement of the contract, and its errors."""

import itertools
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.buffers import DEVICES, LAYOUTS, Guarded, host_values, on_device

import anygemm as ag
from anygemm.formats import slabs

F32 = np.float32
RECIPES = {"mxfp4": ("e2m1", 32), "mxfp6": ("e2m3", 32), "mxfp8": ("e4m3", 32), "nvfp4": ("e2m1", 16)}
BLOCKS = [None, (1, -1), (-1, 1), (1, 16), (8, 1), (4, 8), (3, 5), (100, 100)]


def draw(shape, seed=0):
    """Rows and columns of unlike sizes and centres, so that a wrong scale shows."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.normal(size=(*shape[:-1], 1))) * np.exp(rng.normal(size=shape[-1]))
    return ((rng.normal(size=shape) + rng.normal(size=shape[-1])) * sizes).astype(F32)


def rounded(values, format):
    """By NumPy and ml_dtypes, which share nothing with our encoder."""
    format = ag.Format(format)
    values = np.clip(values, format.lowest, format.largest)
    if format.is_integer:
        return np.rint(values)
    return np.asarray(values).astype(getattr(ml_dtypes, format.dtype_name, format.dtype_name)).astype(F32)


def codes_of(tensor, axis=-1):
    return np.asarray(ag.view(tensor.data, tensor.format, shape=tensor.shape, axis=axis)).astype(F32)


def each_block(shape, block):
    """The index of each block's scale, and of its elements."""
    rows, columns = (extent if size == -1 else size for size, extent in zip(block or (-1, -1), shape[-2:], strict=True))
    for *batch, i, j in np.ndindex(*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / columns)):
        yield (*batch, i, j), (*batch, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns))


def check(x, format, *, block=None, axis=-1, zero_point=False, scale_format="float32"):
    tensor = ag.quantize(x, format, block=block, axis=axis, zero_point=zero_point, scale_format=scale_format)
    format, scales, codes = ag.Format(format), tensor.scale.astype(F32), codes_of(tensor, axis)
    assert (tensor.format, tensor.shape, tensor.block) == (format, x.shape, block)
    assert ag.Format(tensor.scale.dtype) is ag.Format(scale_format)
    assert tensor.global_scale is None
    assert (tensor.zero is not None) == zero_point
    for at, elements in each_block(x.shape, block):
        values, zero = x[elements], 0
        low, high = min(values.min(), F32(0)), max(values.max(), F32(0))
        scale = (high - low) / F32(format.largest - format.lowest) if zero_point else max(high, -low) / format.largest
        if scale_format == "e8m0":
            scale = F32(2 ** np.ceil(np.log2(float(scale))))
        scale = rounded(max(scale, F32(ag.Format(scale_format).smallest_step)), scale_format)
        assert scales[at] == scale
        if zero_point:
            zero = min(format.lowest - np.rint(low / scale), format.largest)
            assert tensor.zero[at] == zero
        quotients = np.rint(values / scale) + zero if zero_point else values / scale
        np.testing.assert_array_equal(codes[elements], rounded(quotients, format))
    assert scales.shape == tuple(index + 1 for index in at)
    return tensor


@pytest.mark.parametrize("format", ["int2", "int4", "int8", "int16", "e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
def test_symmetric_scales_and_codes(format):
    for block, axis in itertools.product(BLOCKS, (-1, -2)):
        check(draw((2, 11, 37)), format, block=block, axis=axis)


@pytest.mark.parametrize("format", ["int2", "uint2", "int4", "uint4", "int8", "uint8", "uint16"])
def test_zero_points(format):
    x = draw((11, 37))
    x[1], x[2] = np.abs(x[1]), -np.abs(x[2])
    for block, axis in itertools.product(BLOCKS, (-1, -2)):
        tensor = check(x, format, block=block, axis=axis, zero_point=True)
    assert tensor.zero.dtype == ("uint16" if format == "uint16" else "uint8" if format[0] == "u" else "int8")


@pytest.mark.parametrize("scale_format", ["float16", "bfloat16", "e4m3", "e8m0"])
def test_codes_come_from_the_stored_scale(scale_format):
    for format, zero_point in [("int8", False), ("uint4", True), ("e4m3", False)]:
        check(draw((9, 70)), format, block=(1, 16), zero_point=zero_point, scale_format=scale_format)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(recipe, axis):
    x, (format, size) = draw((2, 37, 70)), RECIPES[recipe]
    tensor, largest = ag.quantize(x, recipe.upper(), axis=axis), ag.Format(format).largest
    assert (tensor.format, tensor.block) == (format, (1, size) if axis == -1 else (size, 1))
    assert ag.Format(tensor.scale.dtype) == ("e4m3" if recipe == "nvfp4" else "e8m0")
    overall, codes = F32(1), codes_of(tensor, axis)
    if recipe == "nvfp4":
        overall = np.abs(x).max() / F32(6 * 448)
        assert (tensor.global_scale.dtype, tensor.global_scale) == (F32, overall)
    for at, elements in each_block(x.shape, tensor.block):
        absmax = np.abs(x[elements]).max()
        scale = F32(2.0 ** (math.frexp(absmax)[1] - math.frexp(largest)[1]))
        if recipe == "nvfp4":
            scale = rounded(absmax / F32(6) / overall, "e4m3")
        assert F32(tensor.scale[at]) == scale
        np.testing.assert_array_equal(codes[elements], rounded(x[elements] / (scale * overall), format))


@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1), (3, 5), (7, 48)])
def test_blocks_that_span_slabs(block, monkeypatch):
    for elements in (16, 256, 2048):
        monkeypatch.setattr(slabs, "SLAB_ELEMENTS", elements)
        check(draw((3, 11, 70)), "e2m3", block=block)
        check(draw((3, 11, 70)), "uint4", block=block, zero_point=True)


def test_temporaries_are_small_beside_the_input():
    x = np.ones((2048, 2048), ml_dtypes.bfloat16)
    tracemalloc.start()
    ag.quantize(x, "int4", block=(1, 128))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * x.nbytes


@pytest.mark.parametrize("format", ["float32", "bfloat16", "float64", "int32", "e4m3", "int4"])
def test_any_input_is_read_as_float32(format):
    values = np.asarray(ag.cast(draw((2, 9, 21)) * 3, format))
    expected = check(values.astype(F32), "int4", block=(2, 8))
    for layout in LAYOUTS:
        tensor = ag.quantize(Guarded(values, format, layout).operand, "int4", block=(2, 8))
        np.testing.assert_array_equal(tensor.data, expected.data)
        np.testing.assert_array_equal(tensor.scale, expected.scale)


def test_a_scaled_tensor_is_quantized_by_its_values():
    for seed in range(2):
        first = ag.quantize(draw((5, 64), seed), "mxfp8")
        again, expected = (ag.quantize(each, "int8", block=(1, -1)) for each in (first, ag.dequantize(first)))
        np.testing.assert_array_equal(np.asarray(again), np.asarray(expected))


@pytest.mark.parametrize(("block", "count"), [(None, 1), ((16,), 3), ((1, 16), 3), ([1, -1], 1)])
def test_a_vector_is_a_row(block, count):
    x = draw((1, 37))
    tensor = ag.quantize(x[0], "int4", block=block)
    assert (tensor.shape, tensor.scale.shape) == ((37,), (count,))
    row = ag.quantize(x, "int4", block=block and (1, block[-1]))
    np.testing.assert_array_equal(np.asarray(tensor), np.asarray(row)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 3, 5), (0,)])
def test_zero_sizes(shape, device):
    for format, block in [("int4", None), ("int4", (-1, 1)), ("int8", (1, -1)), ("mxfp4", None), ("nvfp4", None)]:
        tensor = ag.quantize(on_device(np.empty(shape, F32), device), format, block=block)
        assert np.asarray(tensor).shape == shape
        for scale in (tensor.scale, tensor.global_scale):
            assert scale is None or (host_values(scale) == host_values(scale).clip(2.0**-127, 2.0**-9)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_zero_block_times_ones(device):
    x = np.repeat(F32([[0, 448], [1e-37, 1e-37]]), 128, axis=1)
    tensor = ag.quantize(on_device(x, device), "e4m3", block=(1, 128))
    product = host_values(ag.matmul(tensor, on_device(np.ones((256, 1), F32), device)))
    assert product[0, 0] == 57344
    assert product[1, 0] == pytest.approx(256e-37, rel=0.07, abs=0)


@pytest.mark.parametrize("scale_format", ["float32", "float16", "bfloat16", "e4m3", "e8m0"])
@pytest.mark.parametrize(("format", "zero_point"), [("int8", False), ("uint4", True), ("e5m2", False)])
def test_zero_tiny_and_huge_blocks_stay_finite(format, zero_point, scale_format):
    x = F32([0, 1e-45, 1e-37, 1e-12, 1e12, 2e38])[:, None] * F32([1, -1, 0.5, 0])
    tensor = ag.quantize(x, format, block=(1, -1), zero_point=zero_point, scale_format=scale_format)
    values = np.asarray(tensor)
    assert (tensor.scale.astype(F32) > 0).all()
    assert np.isfinite(values).all()
    assert (values[x == 0] == 0).all()
    assert (np.sign(values) * np.sign(x) >= 0).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-37, 3e38])
def test_recipes_stay_finite(recipe, size):
    x = np.zeros((2, 64), F32)
    x[1, :3] = size
    values = np.asarray(ag.quantize(x, recipe))
    np.testing.assert_allclose(values, x, rtol=0.25, atol=1e-40)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format", ["int8", "uint4", "e4m3", *RECIPES])
def test_nan_or_infinity_spoils_only_its_block(format, poison):
    options = {} if format in RECIPES else {"block": (1, 32), "zero_point": format == "uint4"}
    clean = draw((3, 96))
    clean[1, 32:64] = 0
    x = clean.copy()
    x[1, 40] = poison
    tensor, expected = ag.quantize(x, format, **options), np.asarray(ag.quantize(clean, format, **options))
    size = tensor.block[1]
    assert np.argwhere(np.isnan(tensor.scale.astype(F32))).tolist() == [[1, 40 // size]]
    expected[1, 32 : 32 + size] = np.nan
    np.testing.assert_array_equal(np.asarray(tensor), expected)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize(("format", "options"), [("uint4", {"block": (1, 8), "zero_point": True}), ("nvfp4", {})])
def test_results_belong_to_the_library(library, format, options):
    module = pytest.importorskip(library)
    for seed in range(2):  # The second call is cached.
        x = draw((5, 37), seed)
        given = module.asarray(x)
        tensor = ag.quantize(given, format, **options)
        parts = [tensor.data, tensor.scale, tensor.zero if options else tensor.global_scale]
        assert {type(part) for part in parts} == {type(given)}
        np.testing.assert_array_equal(np.asarray(tensor), np.asarray(ag.quantize(x, format, **options)))


def test_a_gradient_is_never_dropped_silently():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 8, requires_grad=True)
    with torch.no_grad():
        assert ag.quantize(x, "int8").data.tolist() == [[127] * 8] * 2
    with pytest.raises(ag.Unsupported, match="x needs a gradient"):
        ag.quantize(x, "int8")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("uint4", {}, "zero_point=True, or use int4"),
        ("e4m3", {"zero_point": True}, "zero_point is True"),
        ("int4", {"zero_point": 8}, "zero_point is 8"),
        ("int4", {"zero_point": np.zeros(4)}, "zero_point is array"),
        ("bin", {}, "ag.cast"),
        ("float16", {}, "format is float16"),
        ("int32", {}, "format is int32"),
        ("e8m0", {}, "format is e8m0"),
        ("mxfp5", {}, "the recipes are mxfp4"),
        (None, {}, "unknown format"),
        ("int4", {"block": 128}, "block is 128"),
        ("int4", {"block": (1, 0)}, r"block is \(1, 0\)"),
        ("int4", {"block": (1, 1, 8)}, "block is"),
        ("int4", {"axis": 0}, "axis is 0"),
        ("int4", {"axis": 3}, "axis is 3"),
        ("int4", {"axis": None}, "axis is None"),
        ("int4", {"scale_format": "int8"}, "scale_format is int8"),
        ("mxfp4", {"block": (1, 16)}, "leave block out"),
        ("mxfp4", {"block": (1, 32), "axis": -2}, "leave block out"),
        ("mxfp4", {"zero_point": True}, "leave zero_point out"),
        ("nvfp4", {"scale_format": "e8m0"}, "leave scale_format out"),
    ],
)
def test_bad_options(format, options, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.quantize(np.ones((2, 3, 8), F32), format, **options)


@pytest.mark.parametrize(("x", "message"), [(1.0, "scalar"), ([1j], "imaginary"), (None, "x is"), (["a"], "dtype")])
def test_bad_input(x, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.quantize(x, "int8")
