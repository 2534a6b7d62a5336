"""The GPU's `quantize`: its launches and machine code with no GPU, and its bits against the host's with one."""

import itertools
import random

import numpy as np
import pytest
from support.buffers import LAYOUTS, Guarded
from support.devices import cuda_torch
from support.kernels import compile_cleanly
from support.quantizing import assert_same_bits, hostile

import anygemm as ag
from anygemm.cuda import quantization
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.tensors.quantization import outputs_of

ROWS = Scheme(Format.int8, (1, -1), Format.float32)
GROUPS = Scheme(Format.e4m3, (1, 128), Format.float32)
TILES = GROUPS._replace(block=(128, 128))
TENSOR = GROUPS._replace(block=(-1, -1))
ODD = Scheme(Format.uint4, (3, 5), Format.float16, Format.uint8)


def launches_for(scheme, shape=(8192, 8192), source=Format.bfloat16, chip="sm_90a"):
    arrays = {"source": Storage.dense(source, shape), **outputs_of(scheme, shape)}
    return quantization.quantize(scheme, arrays, 16, chip).steps


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("scheme", [ROWS, TILES, TENSOR, ODD, RECIPES["mxfp6"], RECIPES["nvfp4"]], ids=range(6))
def test_kernels_compile_cleanly(scheme, chip):
    pytest.importorskip("cuda.bindings")
    for launch in launches_for(scheme, chip=chip):
        assert compile_cleanly(launch.source)


@pytest.mark.parametrize("source", [Format.float16, Format.bfloat16, Format.float32])
@pytest.mark.parametrize("columns", [576, 4099, 28672])
def test_activations_take_one_launch_and_one_kernel_for_any_rows(source, columns):
    for scheme in (ROWS, GROUPS, TILES, RECIPES["mxfp4"], RECIPES["mxfp6"], RECIPES["mxfp8"]):
        launches = [launches_for(scheme, (rows, columns), source) for rows in (2, 17, 4096)]
        assert len({launch.source for (launch,) in launches}) == 1


def compare(shape, source, layout, format, seed, **options):
    values = hostile(shape, source, seed)
    on_gpu, on_host = (Guarded(values, source, layout, device) for device in ("cuda", "cpu"))
    assert_same_bits(ag.quantize(on_gpu.operand, format, **options), ag.quantize(on_host.operand, format, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "format", "options"),
    [
        ((300, 8192), "int8", {"block": (1, -1)}),
        ((33, 28672), "e4m3", {"block": (1, -1)}),
        ((5, 70001), "uint8", {"block": (1, -1), "zero_point": True}),
        ((300, 1000), "e4m3", {"block": (1, 128)}),
        ((300, 1008), "e4m3", {"block": (128, 128)}),
        ((2, 1100, 4096), "e5m2", {}),
        ((2200, 4096), "int8", {}),
        ((5000, 70), "int4", {"block": (-1, 1)}),
        ((2, 1100, 4096), "nvfp4", {}),
        ((600, 3, 20), "nvfp4", {}),
        ((70000, 2, 3), "int8", {}),
        *(((300, 1008), recipe, {"axis": axis}) for recipe in RECIPES for axis in (-1, -2)),
    ],
)
@pytest.mark.parametrize(("source", "seed"), [("bfloat16", 2), ("float32", 3)])
def test_usual_schemes_equal_the_hosts(shape, format, options, source, seed):
    compare(shape, source, "row", format, seed, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(96))
def test_random_schemes_equal_the_hosts(seed):
    chance = random.Random(seed)
    formats = ["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "e2m1", "e2m3", "e3m2", "e4m3", "e5m2"]
    format = chance.choice([*formats, "int3", "uint5", "nf4", "e4m3fnuz", "e3m4", str(Format.from_fields(3, 1))])
    compare(
        (*chance.choice([(), (), (3,), (2, 3)]), chance.choice([1, 7, 130, 200]), chance.choice([1, 37, 256, 523])),
        chance.choice(["bfloat16", "float16", "float32"] * 3 + ["float64", "int32", "e4m3", "int4"]),
        chance.choice(list(LAYOUTS)),
        format,
        seed,
        block=chance.choice(list(itertools.product([1, 1, 3, 32, 128, -1], [1, 6, 8, 20, 64, 128, -1]))),
        axis=chance.choice([-1, -1, -2]),
        zero_point=format[0] == "u" or (format[0] == "i" and chance.random() < 0.5),
        scale_format=chance.choice(["float32", "float32", "float16", "bfloat16", "e4m3", "e8m0"]),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "int16", "e5m2", "e2m3"])
def test_quotients_beside_a_tie_round_as_a_division_does(format):
    rng, largest = np.random.default_rng(0), Format(format).largest
    codes = np.unique(np.asarray(ag.cast(rng.uniform(-1, 1, 999) ** 9 * largest, format))).astype(np.float32)
    neighbours = codes[:-1] + 1 if Format(format).is_integer else codes[1:]
    ties = rng.choice((codes[:-1] + neighbours) / 2, (4096, 256))
    sizes = (rng.uniform(1, 2, (4096, 1)) * 2.0 ** rng.integers(-120, 126, (4096, 1))).astype(np.float32)
    x = ties * (sizes / np.float32(largest))
    x = (x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32) * (x != 0)).view(np.float32)
    x[:, :1] = sizes
    on_gpu = pytest.importorskip("cupy").asarray(x)
    assert_same_bits(ag.quantize(on_gpu, format, block=(1, -1)), ag.quantize(x, format, block=(1, -1)))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block"), [("int8", (1, -1)), ("e4m3", None), ("nvfp4", None)])
def test_side_streams_and_graphs(format, block):
    torch = cuda_torch()
    first, second = (torch.from_numpy(hostile((40, 1024), "float32", seed)) for seed in (2, 4))
    x, staged = torch.zeros_like(first, device="cuda"), first.cuda()
    ag.quantize(x, format, block=block)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensor = ag.quantize(x.copy_(staged), format, block=block)
        assert not side.query()
    side.synchronize()
    assert_same_bits(tensor, ag.quantize(first, format, block=block))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor = ag.quantize(x, format, block=block)
    x.copy_(second)
    graph.replay()
    assert_same_bits(tensor, ag.quantize(second, format, block=block))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_jax_arrays(format):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.fail("there is a GPU, but this JAX cannot use it; `make test` installs one that can")
    x = hostile((40, 1024), "float32", 2)
    assert_same_bits(ag.quantize(jax.numpy.asarray(x), format), ag.quantize(x, format))


@pytest.mark.gpu
def test_offsets_past_two_to_the_32():
    torch = cuda_torch()
    x = torch.zeros((2**19 + 1, 8192), dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.from_numpy(hostile((1, 8192), "bfloat16", 2))[0]
    for format, block in [("int8", (1, -1)), ("int8", None), ("mxfp4", None)]:
        assert_same_bits(ag.quantize(x, format, block=block)[-1:], ag.quantize(x[-1:].cpu(), format, block=block))
