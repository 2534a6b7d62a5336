"""`fake_quantize` against `dequantize(quantize(x))`, and the two ways of one read against two calls of `quantize`."""

import itertools
import random

import numpy as np
import pytest
from support.buffers import DEVICES, LAYOUTS, Guarded
from support.devices import cuda_torch
from support.kernels import compile_cleanly
from support.quantizing import assert_same_bits, both_ways_launches, check_both_ways, check_fake, hostile

import anygemm as ag
from anygemm import cuda
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.tensors.quantization import arrays_of

ROWS = Scheme(Format.e4m3, (1, -1), Format.float32)
FORMATS = ["int2", "int3", "uint4", "int4", "int8", "int16", "e2m1", "e2m3", "e4m3", "e5m2", "nf4", "e3m4"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(48))
def test_random_schemes_give_the_values_of_two_calls(seed, device):
    chance = random.Random(seed)
    format, options = chance.choice([*FORMATS, *RECIPES]), {"axis": chance.choice([-1, -1, -2])}
    if format not in RECIPES:
        options |= {
            "block": chance.choice([None, *itertools.product([1, 1, 3, 32, -1], [1, 6, 8, 20, 64, 128, -1])]),
            "zero_point": format[0] == "u" or (format[0] == "i" and chance.random() < 0.5),
            "scale_format": chance.choice(["float32", "float32", "float16", "e4m3", "e8m0"]),
        }
    if chance.random() < 0.3:
        options |= {"rounding": "stochastic", "seed": seed}
    shape = (*chance.choice([(), (), (3,)]), chance.choice([1, 7, 130]), chance.choice([1, 37, 256, 523]))
    source = chance.choice(["bfloat16", "bfloat16", "float16", "float32", "float64"])
    check_fake(shape, source, chance.choice(["row"] * 4 + list(LAYOUTS)), format, seed, device, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "format", "block"),
    [
        ((300, 8192), "e4m3", (1, -1)),
        ((9, 28672), "int8", (1, -1)),
        ((2, 1100, 1024), "e5m2", None),
        *(((300, 1008), recipe, None) for recipe in ("mxfp4", "nvfp4")),
    ],
)
@pytest.mark.parametrize(("source", "seed"), [("bfloat16", 2), ("float32", 3)])
def test_usual_schemes_give_the_hosts_values(shape, format, block, source, seed):
    check_fake(shape, source, "row", format, seed, "cuda", block=block)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.25},
        {"method": "search", "block": (1, 16)},
        {"hessian": np.eye(48, dtype=np.float32) + 0.5, "block": (1, -1)},
    ],
    ids=["scale", "search", "hessian"],
)
def test_given_and_fitted_scales(options, device, rng):
    x = Guarded(rng.standard_normal((20, 48)).astype(np.float16), "float16", "row", device).operand
    got, tensor = ag.fake_quantize(x, "int4", **options), ag.quantize(x, "int4", **options)
    assert_same_bits(ag.cast(got, "float16"), ag.cast(tensor, "float16"))


def test_a_scale_for_each_block_is_in_the_callers_axes(rng):
    x, options = rng.standard_normal((8, 6), np.float32), {"block": (4, 2), "axis": -2}
    options["scale"] = rng.uniform(0.1, 1, (2, 3)).astype(np.float32)
    expected = ag.dequantize(ag.quantize(x, "int4", **options))
    np.testing.assert_array_equal(ag.fake_quantize(x, "int4", **options), expected)


@pytest.mark.parametrize("shape", [(5,), (0,), (0, 8), (3, 0), (0, 2, 8)])
@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_vectors_and_empty_arrays(shape, format, rng):
    x = rng.standard_normal(shape, np.float32)
    np.testing.assert_array_equal(ag.fake_quantize(x, format), ag.dequantize(ag.quantize(x, format)), strict=True)


def test_a_repeated_call_reads_new_values_and_a_new_seed(rng):
    for seed in range(3):
        x, dice = rng.standard_normal((4, 64), np.float32), {"rounding": "stochastic", "seed": seed}
        for options in ({}, dice):
            expected = ag.dequantize(ag.quantize(x, "mxfp4", **options))
            np.testing.assert_array_equal(ag.fake_quantize(x, "mxfp4", **options), expected)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_the_result_is_of_the_callers_library_and_type(library, rng):
    xp, values = pytest.importorskip(library), rng.standard_normal((4, 64), np.float32)
    x = xp.asarray(values, dtype=xp.bfloat16)
    result = ag.fake_quantize(x, "mxfp4")
    assert (type(result), result.dtype) == (type(x), x.dtype)
    assert (result == ag.dequantize(ag.quantize(x, "mxfp4"), "bfloat16")).all()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(4, np.int32), {}, "x is int32, which cannot hold"),
        (np.ones(4, np.complex64), {"method": "search"}, "x is complex64"),
        (ag.quantize(np.ones(4), "int8"), {}, "x has scales"),
        (np.float32(1), {}, "x is a scalar"),
        (np.ones(4), {"axis": -2}, "axis is -2"),
        (np.ones(4), {"seed": 1}, "rounding is 'nearest'"),
        (np.ones(4), {"method": "best"}, "method is 'best'"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.fake_quantize(x, "int8", **options)


@pytest.mark.parametrize(
    ("scheme", "chip"),
    [(ROWS, "sm_90a"), (RECIPES["mxfp4"], "sm_80"), (ROWS._replace(block=(128, 128), is_stochastic=True), "sm_120")],
    ids=range(3),
)
def test_values_take_one_launch_and_no_scratch(scheme, chip):
    pytest.importorskip("cuda.bindings")
    source = Storage.dense(Format.bfloat16, (8192, 8192))
    (launch,), scratch = cuda.quantize(scheme, arrays_of(scheme, source) | {"values": source}, 16, chip)
    assert not any(scratch.values())
    assert compile_cleanly(launch.source)


@pytest.mark.parametrize(
    ("scheme", "chip", "count"), [(ROWS, "sm_90a", 3), (RECIPES["mxfp4"], "sm_80", 1)], ids=range(2)
)
def test_the_kernels_of_both_ways_compile_cleanly(scheme, chip, count):
    pytest.importorskip("cuda.bindings")
    launches = both_ways_launches(scheme, chip)
    assert len(launches) == count
    assert all(compile_cleanly(launch.source) for launch in launches)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "source", "format", "block", "is_stochastic"),
    [
        ((400, 528), "bfloat16", "e4m3", (1, -1), False),
        ((301, 264), "float32", "e5m2", (1, -1), True),
        ((5, 136), "float16", "int8", (1, 128), False),
        ((300, 264), "bfloat16", "e4m3", (128, 128), False),
        ((144, 256), "float32", "int3", (32, 32), True),
        ((300, 136), "bfloat16", "nf4", None, False),
        ((272, 136), "bfloat16", "mxfp4", None, True),
        ((130, 260), "float32", "mxfp6", None, False),
        ((300, 264), "bfloat16", "nvfp4", None, False),
        ((30, 37), "bfloat16", "nvfp4", None, True),  # Unaligned rows and odd blocks take one way after the other.
        ((30, 40), "float32", "int4", (3, 5), False),
    ],
)
def test_both_ways_equal_two_calls(shape, source, format, block, is_stochastic, device):
    for seed in (2, 3):
        check_both_ways(shape, source, format, block, is_stochastic, seed, device)


@pytest.mark.gpu
def test_side_streams_and_graphs():
    torch = cuda_torch()
    first, second = (torch.from_numpy(hostile((40, 1024), "float32", seed)) for seed in (2, 4))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = first.cuda()
        assert torch.equal(ag.fake_quantize(x, "nvfp4").cpu(), ag.fake_quantize(first, "nvfp4"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            result = ag.fake_quantize(x, "nvfp4")
        x.copy_(second)
        graph.replay()
        assert torch.equal(result.cpu(), ag.fake_quantize(second, "nvfp4"))
