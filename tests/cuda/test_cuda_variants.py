"""Every tile, team and cluster that selection can list on Hopper, on shapes that end inside a tile."""

import dataclasses

import numpy as np
import pytest
from support.devices import skip_unless_runnable
from support.draws import pick
from support.problems import Problem, check
from support.scaled import ScaledProblem, ScaleKind, check_scaled
from support.variants import forced, kernels_for

import anygemm as ag

pytestmark = pytest.mark.gpu
ALIGNED = {"device": "cuda", "a_layout": "padded", "b_layout": "padded_column"}
WGMMA, WEIGHT_ONLY = ag.Preference(pipeline="wgmma"), ag.Preference(pipeline="weight_only")
WEIGHTS = {
    "int4": ("bfloat16", "int4", ScaleKind((1, 128), "bfloat16")),
    "awq": ("float16", "uint4", ScaleKind((1, 128), "float16", zero="uint8")),
    "zero points": ("bfloat16", "int4", ScaleKind((1, 64), zero="int8")),
    "long blocks": ("bfloat16", "uint4", ScaleKind((1, 384), zero="uint8")),
    "mxfp4": ("bfloat16", "e2m1", ScaleKind((1, 32), "e8m0")),
    "nvfp4": ("float16", "e2m1", ScaleKind((1, 16), "e4m3", global_scale="float32")),
    "int8": ("bfloat16", "int8", ScaleKind((1, 64))),
    "fp8 blocks": ("bfloat16", "e4m3", ScaleKind((128, 128))),
    "fp8 activations": ("e4m3", "int4", ScaleKind((1, 128))),
    "rows": ("bfloat16", "int4", ScaleKind((1, -1))),
}


def variants(problem, checker, tile_m):
    """One kernel of this height for each width, team and cluster, on this GPU or one with two SMs."""
    skip_unless_runnable(problem.preference)
    descriptor = checker(np.random.default_rng(0), problem).descriptor
    found = {
        (kernel.tile_n, getattr(kernel, "teams", 1), kernel.cluster, kernel.cluster_axis): kernel
        for multiprocessors in (None, 2)
        for kernel in kernels_for(descriptor, problem.preference, multiprocessors)
        if kernel.tile_m == tile_m and kernel.splits == 1
    }
    assert found
    return list(found.values())


@pytest.mark.parametrize("axis", [None, "M", "N"])
@pytest.mark.parametrize("tile_m", [64, 128, 192])
def test_every_wgmma_tile(tile_m, axis):
    # A cluster's last block has no rows, or fewer than half a box.
    problem = Problem("bfloat16", "bfloat16", 2 * tile_m + 9, 520, 200, preference=WGMMA, **ALIGNED)
    for kernel in variants(problem, check, tile_m):
        if (kernel.cluster_axis if kernel.cluster > 1 else None) == axis:
            with forced(kernel):
                check(np.random.default_rng(kernel.tile_n), problem)


@pytest.mark.parametrize("tile_m", [64, 128, 192])
def test_every_tile_that_promotes_its_sums(tile_m):
    problem = Problem("e4m3", "e4m3", 2 * tile_m + 9, 520, 400, preference=WGMMA, **ALIGNED)
    for kernel in variants(problem, check, tile_m):
        if kernel.cluster == 1:
            with forced(kernel):
                check(np.random.default_rng(kernel.tile_n), problem)


@pytest.mark.parametrize("tile_m", [64, 128, 192])
def test_clusters_share_transposed_operands(tile_m):
    layouts = {"a_layout": "padded_column", "b_layout": "padded"}
    problem = Problem("float16", "float16", 2 * tile_m + 9, 200, 200, preference=WGMMA, **ALIGNED | layouts)
    for kernel in variants(problem, check, tile_m):
        if kernel.tile_n == 128:
            with forced(kernel):
                check(np.random.default_rng(0), problem)


@pytest.mark.parametrize("name", ["int4", "awq", "nvfp4", "fp8 blocks", "rows"])
def test_weights_that_run_along_n_are_decoded_in_that_order(rng, name):
    skip_unless_runnable(WGMMA)
    a, b, scales = WEIGHTS[name]
    for kind in (scales, dataclasses.replace(scales, block=scales.block[::-1])):
        problem = ScaledProblem(a, b, 70, 267, 300, b_scales=kind, preference=WGMMA, **ALIGNED | {"b_layout": "padded"})
        assert "N-major" in check_scaled(rng, problem).sku.passes[0]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("tile_m", [16, 32, 64, 96, 128, 192, 256])
def test_every_weight_only_tile(tile_m, name):
    a, b, scales = WEIGHTS[name]
    # K gives each team more turns than one fetch of scales lasts, and then leaves some with none.
    k = 11 * 1024 + 40 if tile_m == 16 else 21 * 128 + 40
    problem = ScaledProblem(a, b, tile_m + 5, 267, k, b_scales=scales, preference=WEIGHT_ONLY, **ALIGNED)
    kernels, rng = variants(problem, check_scaled, tile_m), np.random.default_rng(tile_m + len(name))
    for kernel in kernels if name in ("int4", "fp8 activations") else [pick(rng, kernels), pick(rng, kernels)]:
        with forced(kernel):
            check_scaled(rng, problem)


@pytest.mark.parametrize("rows", [16, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("format", "zeros"), [("int4", range(-128, 128)), ("uint4", range(256))])
def test_every_byte_of_weights_decodes_exactly_with_every_zero_point(format, zeros, dtype, rows):
    skip_unless_runnable(WEIGHT_ONLY)
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    zero = np.repeat(np.array(zeros, np.int8 if zeros.start else np.uint8)[:, None], 4, axis=1)
    scale = np.float32([[1, -2, 2.0**-14, 2.0**7]] * 256)
    weights = ag.view(codes, format, scale=scale, zero=zero, block=(1, 128))
    # Each row of a picks one column of the weights, so that no sum is rounded.
    options = {"out_format": "float32", "device": "cuda", "preference": WEIGHT_ONLY}
    picks = np.eye(512, dtype=np.float32).reshape(-1, rows, 512)
    results = [ag.matmul(ag.cast(each, dtype), weights.T, **options) for each in picks]
    np.testing.assert_array_equal(np.concatenate(results), ag.dequantize(weights).T)
