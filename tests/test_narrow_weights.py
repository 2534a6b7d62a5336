"""Every format of up to 8 bits, as weights: right on each pipeline, and decoded in registers there."""

import numpy as np
import pytest
from support.devices import preferring, steered
from support.draws import K_MAJOR, OWN, REAL_FORMATS, pick, resolve
from support.scaled import ScaleKind, check_scaled_product

import anygemm as ag
from anygemm import Format

TERNARY = str(Format.from_values([-1, 0, 1]))
NARROW = [name for name in REAL_FORMATS if Format(name).bits <= 8]
HALVES = ["bfloat16", "bfloat16", "float16"]
SCALES = [*HALVES, "float32"]
DECODING = ["skinny", "weight_only", "mma_sync"]


def on(*pipelines):
    return pytest.mark.parametrize(
        ("device", "pipeline"),
        [pytest.param("cpu", None, id="cpu")]
        + [pytest.param("cuda", name, marks=pytest.mark.gpu, id=name or "cuda") for name in pipelines],
    )


def check_weights(rng, activations, name, scales, device, pipeline, rows=None, steering=None, **options):
    most = 17 if pipeline == "skinny" else pick(rng, [17, 65, 200] if pipeline == "weight_only" else [65])
    rows = rows or int(rng.integers(17 if pipeline == "mma_sync" else 1, most))
    n, k = int(rng.integers(17, 300)), 64 * int(rng.integers(1, 10 if device == "cpu" else 40))
    if activations == "float32" or Format(name).bits == 1:
        k += k % 128  # Their rows are read 16 bytes at a time.
    options |= {"device": device, "preference": preferring(pipeline), "b_scales": scales, **K_MAJOR}
    with steered(steering if device == "cuda" else None, int(rng.integers(1000))):
        return check_scaled_product(rng, activations, name, rows, n, k, **options)


def draw_kind(rng, **parts):
    return ScaleKind((1, pick(rng, [16, 32, 64, 128, 128, 256, -1])), pick(rng, SCALES), **parts)


@on(*DECODING)
@pytest.mark.parametrize("name", [*NARROW, pytest.param(TERNARY, id="ternary"), OWN + " 1", OWN + " 2", OWN + " 3"])
def test_every_format(rng, device, pipeline, name):
    name = resolve(rng, name.split()[0])
    scales = None if name == "e8m0" else ScaleKind((1, pick(rng, [32, 64, 128, 128, 256])), pick(rng, SCALES))
    activations = "bfloat16" if Format(name).largest > Format.float16.largest else pick(rng, HALVES)
    check_weights(rng, activations, name, scales, device, pipeline, steering="decoding", out_format="float32")


@on(*DECODING)
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("uint4", {"offset": "float16"}),
        ("uint5", {"offset": "float32"}),
        ("nf4", {"offset": "bfloat16"}),
        ("uint2", {"zero": "uint8"}),
        ("uint3", {"zero": "float16"}),
        ("int4", {"zero": "float32", "offset": "float32"}),
        ("uint8", {"zero": "int32"}),
        ("bin", {"zero": "float32"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_zero_points_and_offsets(rng, device, pipeline, name, parts):
    scales = ScaleKind((1, pick(rng, [32, 64, 128])), pick(rng, SCALES), **parts)
    check_weights(rng, pick(rng, HALVES), name, scales, device, pipeline, steering="decoding", out_format="float32")


@on(*DECODING)
@pytest.mark.parametrize(("size", "scale"), [(32, "e8m0"), (16, "e4m3")], ids=["mxfp4", "nvfp4"])
def test_scales_that_join_the_decoding(rng, device, pipeline, size, scale):
    check_weights(rng, "bfloat16", "e2m1", ScaleKind((1, size), scale), device, pipeline, steering="decoding")


@on("skinny")
@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize("name", ["int2", "uint3", "uint4", "nf4", "e2m1", "e2m3", "int8", "e5m2"])
def test_one_or_two_rows_with_short_blocks(rng, device, pipeline, name, size):
    scales = ScaleKind((1, size), pick(rng, SCALES), zero="uint8" if name == "uint4" else None)
    options = {
        "steering": "decoding",
        "out_format": "float32",
        "epilogue": pick(rng, [(), ("bias",), ("gate", "silu")]),
    }
    check_weights(rng, pick(rng, HALVES), name, scales, device, pipeline, pick(rng, [1, 2]), **options)


@on(*DECODING)
def test_bits_as_signs(rng, device, pipeline):
    check_weights(rng, "bfloat16", "bin", draw_kind(rng), device, pipeline, steering="decoding", bit_op="sign")


@on("weight_only", None)
@pytest.mark.parametrize("block", [128, 256, -1])
@pytest.mark.parametrize(
    ("activations", "name"), [("e4m3", "int4"), ("int8", "int4"), ("int8", "e2m1"), ("e4m3", "e2m1")]
)
def test_4_bit_weights_by_8_bit_activations(rng, device, pipeline, activations, name, block):
    scales, rows = ScaleKind((1, block), pick(rng, ["bfloat16", "float32"])), int(rng.integers(1, 300))
    steering = pick(rng, ["two_sms", "any_tile"]) if pipeline else None
    plan = check_weights(rng, activations, name, scales, device, pipeline, rows, steering, a_scales=ScaleKind((1, -1)))
    if pipeline:
        assert [each.bits for each in plan.precision_guarantee.math_precision] == [8, 8]
        assert not any("convert" in each or "dequantize" in each for each in plan.sku.passes)


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 2, 5, 11])
@pytest.mark.parametrize(("activations", "epilogue"), [("e4m3", ()), ("e4m3", ("gate", "silu")), ("int8", ("bias",))])
def test_tall_tiles_whose_sums_are_scaled_in_two_shares(rng, activations, epilogue, steps):
    options = {"a_scales": ScaleKind((1, -1)), "b_scales": ScaleKind((1, 128)), "epilogue": epilogue, **K_MAJOR}
    options |= {"device": "cuda", "preference": preferring("weight_only")}
    with steered("two_sms"):
        plan = check_scaled_product(rng, activations, "int4", 760, 500, 128 * steps + pick(rng, [0, 32]), **options)
    assert steps == 1 or plan.sku.kernel in ("weight_only 256x128", "weight_only 192x128")


@on("skinny")
@pytest.mark.parametrize(
    ("name", "parts"), [("int4", {}), ("uint3", {"zero": "uint8"}), ("nf4", {"offset": "float16"})]
)
def test_rows_of_strict_float32(rng, device, pipeline, name, parts):
    check_weights(rng, "float32", name, draw_kind(rng, **parts), device, pipeline, pick(rng, [1, 1, 3, 16]))


@pytest.mark.gpu
def test_few_float32_rows_get_the_bits_that_many_do(rng, cupy):
    x, w = (cupy.asarray(rng.standard_normal((rows, 1024), np.float32)) for rows in (300, 200))
    weight = ag.quantize(w, "int4", block=(1, 128)).mT
    assert ag.plan(x[:2], weight).sku.kernel.startswith("skinny")
    np.testing.assert_array_equal(ag.matmul(x[:2], weight).get(), ag.matmul(x, weight)[:2].get())


@on("skinny", None)
@pytest.mark.parametrize("name", ["int4", "int3", "bfloat16"])
@pytest.mark.parametrize(("experts", "rows"), [(5, 70), (150, 8), (40, 100)])
def test_experts_with_few_rows(rng, device, pipeline, name, experts, rows):
    groups = tuple(rng.multinomial(rows - pick(rng, [0, 3]), rng.dirichlet([0.3] * experts)).tolist())
    options = {"device": device, "preference": preferring(pipeline), "groups": groups, **K_MAJOR}
    options["epilogue"] = pick(rng, [(), ("bias",), ("gate", "silu")])
    scales = None if name == "bfloat16" else ScaleKind((1, 128), "bfloat16")
    check_scaled_product(rng, "bfloat16", name, rows, 40, 256, b_scales=scales, **options)


@on(*DECODING, "wgmma")
@pytest.mark.parametrize("name", ["bfloat16", "int4", "int3", "nf4"])
@pytest.mark.parametrize("epilogue", [("gate", "silu"), ("gate", "alpha", "c", "bias", "relu")], ids="-".join)
def test_a_gate_takes_one_launch(rng, device, pipeline, name, epilogue):
    if (pipeline, name) == ("weight_only", "bfloat16"):
        name = "e4m3"
    scales = None if name == "bfloat16" else draw_kind(rng)
    rows = int(rng.integers(100, 300)) if pipeline == "wgmma" else None
    plan = check_weights(rng, "bfloat16", name, scales, device, pipeline, rows, "any_tile", epilogue=epilogue)
    assert "gate" in plan.sku.epilogue
