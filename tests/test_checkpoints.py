"""`ag.checkpoints.load`: known bytes, random layers, a real writer, and damaged folders."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import compress_with_the_real_writer, gptq_layer, pack_words, tiny_llama, write_checkpoint

import anygemm as ag
from anygemm.checkpoints import load

E4M3 = ml_dtypes.float8_e4m3fn
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def words(word, *shape):
    return np.full(shape, word, np.uint32).view(np.int32)


def values(folder, tensors, settings, name="fc.weight"):
    loaded = load(write_checkpoint(folder, tensors, settings))
    assert list(loaded) == [name]
    return ag.dequantize(loaded[name])


def fp4_values(packed):
    return FP4_VALUES[np.stack((packed & 15, packed >> 4), -1).reshape(*packed.shape[:-1], -1)]


def test_gptq_spot_check(tmp_path):
    tensors = {"fc.qweight": words(0x76543210, 1, 8), "fc.qzeros": words(0, 1, 1), "fc.scales": np.ones((1, 8))}
    assert values(tmp_path, tensors, GPTQ | {"checkpoint_format": "gptq_v2"}).tolist() == [list(range(8))] * 8
    assert values(tmp_path, tensors, GPTQ).tolist() == [list(range(-1, 7))] * 8


def test_awq_spot_check(tmp_path):
    tensors = {"fc.qweight": words(0x75316420, 3, 1), "fc.qzeros": words(0, 1, 1), "fc.scales": np.ones((1, 8))}
    assert values(tmp_path, tensors, AWQ).T.tolist() == [list(range(8))] * 3


def test_compressed_tensors_spot_check(tmp_path):
    tensors = {"fc.weight_packed": words(0xFCBA9870, 1, 1), "fc.weight_scale": [[1.0]], "fc.weight_shape": [1, 8]}
    settings = compressed("pack-quantized", num_bits=4, strategy="channel")
    assert values(tmp_path, tensors, settings).tolist() == [[-8, -1, 0, 1, 2, 3, 4, 7]]


def test_mxfp4_spot_check(tmp_path):
    tensors = {"up_blocks": np.full((1, 1, 1, 16), 0xF1, np.uint8), "up_scales": np.full((1, 1, 1), 128, np.uint8)}
    assert values(tmp_path, tensors, {"quant_method": "mxfp4"}, "up").tolist() == [[[1, -12] * 16]]


def test_modelopt_spot_check(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    scales = {"fc.weight_scale": np.array([[0x40]], np.uint8).view(E4M3), "fc.weight_scale_2": np.float32(0.25)}
    assert values(tmp_path, {"fc.weight": np.full((1, 8), 0x72, np.uint8), **scales}, None).tolist() == [[0.5, 3] * 8]


def test_a_gptq_zero_point_of_0_wraps_within_its_field_and_warns(tmp_path):
    zeros = (np.array([[3, 0, 5, 5, 5, 5, 5, 5]]) - 1) % 16
    tensors = {
        "fc.qweight": words(0x55555555, 4, 8),
        "fc.qzeros": pack_words(zeros, 4),
        "fc.scales": np.ones((1, 8), "f2"),
    }
    with pytest.warns(UserWarning, match=r"model\.safetensors: 'fc\.qzeros'.*all ones"):
        weight = load(write_checkpoint(tmp_path, tensors, GPTQ))["fc.weight"]
    assert ag.matmul(np.ones(32, np.float32), weight.T).tolist() == [64, 160, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (64, True), (-1, False)])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq(tmp_path, bits, group_size, act_order, version):
    options = {"bits": bits, "group_size": group_size}
    tensors, expected = gptq_layer("a.fc", 40, 160, **options, act_order=act_order, zero_offset=int(version == "gptq"))
    settings = GPTQ | options | {"desc_act": act_order, "checkpoint_format": version}
    loaded = load(write_checkpoint(tmp_path, tensors | {"a.fc.bias": np.arange(40.0)}, settings, shards=3))
    assert sorted(loaded) == ["a.fc.bias", "a.fc.weight"]
    assert loaded["a.fc.bias"].tolist() == list(range(40))
    assert (loaded["a.fc.weight"].group_index is not None) == act_order
    np.testing.assert_array_equal(ag.dequantize(loaded["a.fc.weight"]), expected)


def test_gptq_settings_may_lie_in_their_own_file_and_differ_by_layer(tmp_path):
    (narrow, narrow_values), (wide, wide_values) = gptq_layer("q", 8, 64), gptq_layer("k", 8, 64, bits=8, group_size=16)
    settings = {"bits": 4, "group_size": 32, "dynamic": {"+:k": {"bits": 8, "group_size": 16}}}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    loaded = load(write_checkpoint(tmp_path, narrow | wide))
    np.testing.assert_array_equal(ag.dequantize(loaded["q.weight"]), narrow_values)
    np.testing.assert_array_equal(ag.dequantize(loaded["k.weight"]), wide_values)


def test_awq(tmp_path):
    random = np.random.default_rng(1)
    codes, zeros, scales = random.integers(16, size=(96, 24)), random.integers(16, size=(3, 24)), random.random((3, 24))
    order = (np.arange(0, 24, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    scales = scales.astype(np.float16)
    tensors = {"fc.qweight": pack_words(codes[:, order], 4), "fc.qzeros": pack_words(zeros[:, order], 4)}
    expected = (codes - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    np.testing.assert_array_equal(values(tmp_path, tensors | {"fc.scales": scales}, AWQ), expected.T)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_compressed_tensors_with_act_order_zero_points_and_padding(tmp_path, bits):
    random = np.random.default_rng(2)
    codes, zeros = random.integers(2**bits, size=(5, 21)), random.integers(2**bits, size=(5, 3))
    scales, groups = random.random((5, 3)).astype(ml_dtypes.bfloat16), random.permutation(np.arange(21) // 8)
    tensors = {
        "fc.weight_packed": pack_words(codes, bits),
        "fc.weight_zero_point": pack_words(zeros.T, bits).T,
        "fc.weight_scale": scales,
        "fc.weight_g_idx": groups,
        "fc.weight_shape": [5, 21],
    }
    settings = compressed("pack-quantized", num_bits=bits, strategy="group", group_size=8, symmetric=False)
    expected = (codes - zeros[:, groups]) * scales[:, groups].astype(float)
    np.testing.assert_array_equal(values(tmp_path, tensors, settings), expected)


@pytest.mark.parametrize(
    ("settings", "part", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (128, 128)),
        ({"quant_method": "fp8"}, "weight_scale", (192, 260)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (192, 260)),
        (compressed("float-quantized", type="float", strategy="channel"), "weight_scale", (1, 260)),
    ],
)
def test_fp8_with_partial_edge_blocks(tmp_path, settings, part, block):
    random = np.random.default_rng(3)
    codes = random.standard_normal((192, 260)).astype(E4M3)
    scales = random.random((-(-192 // block[0]), -(-260 // block[1])), np.float32)
    expected = codes.astype(np.float32) * scales.repeat(block[0], 0).repeat(block[1], 1)[:192, :260]
    got = values(tmp_path, {"fc.weight": codes, f"fc.{part}": scales.squeeze()}, settings)
    np.testing.assert_array_equal(got, expected)


def test_gpt_oss_experts(tmp_path):
    random = np.random.default_rng(4)
    blocks, scales = random.integers(256, size=(3, 5, 90, 16), dtype="u1"), random.integers(118, 130, (3, 5, 90), "u1")
    expected = (fp4_values(blocks) * 2.0 ** (scales[..., None] - 127.0)).reshape(3, 5, 2880)
    tensors = {"mlp.down_proj_blocks": blocks, "mlp.down_proj_scales": scales}
    np.testing.assert_array_equal(values(tmp_path, tensors, {"quant_method": "mxfp4"}, "mlp.down_proj"), expected)


@pytest.mark.parametrize(
    ("settings", "codes_part", "global_part", "factor"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "weight", "weight_scale_2", 8),
        (
            compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16),
            "weight_packed",
            "weight_global_scale",
            1 / 8,
        ),
    ],
)
def test_one_global_scale_multiplies_and_the_other_divides(tmp_path, settings, codes_part, global_part, factor):
    random = np.random.default_rng(5)
    codes, scales = random.integers(256, size=(5, 24), dtype=np.uint8), random.uniform(1, 9, (5, 3)).astype(E4M3)
    tensors = {f"fc.{codes_part}": codes, "fc.weight_scale": scales, f"fc.{global_part}": np.float32([8])}
    expected = fp4_values(codes) * scales.astype(float).repeat(16, 1) * factor
    np.testing.assert_array_equal(values(tmp_path, tensors, settings), expected)


PRESETS = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16", "MXFP8A16"]


@pytest.mark.parametrize(
    "groups",
    [*({preset: ["Linear"]} for preset in PRESETS), {"W8A16": ["Linear"], "W4A16": ["re:.*mlp"]}],
    ids="+".join,
)
def test_what_compressed_tensors_itself_writes(tmp_path, groups):
    pytest.importorskip("compressed_tensors")
    expected = compress_with_the_real_writer(tiny_llama(), groups, tmp_path)
    loaded = load(tmp_path)
    assert {name for name, value in loaded.items() if isinstance(value, ag.Tensor)} == expected.keys() != set()
    for name, weight in expected.items():
        np.testing.assert_allclose(ag.dequantize(loaded[name]), weight.numpy(), rtol=3e-7)


def test_pytorch_is_not_needed(tmp_path):
    tensors = {"fc.weight": np.full((2, 2), 3, E4M3), "fc.weight_scale": np.array(2, ml_dtypes.bfloat16)}
    write_checkpoint(tmp_path, tensors, {"quant_method": "fp8"})
    script = (
        "import sys; sys.modules['torch'] = None; import anygemm as ag;"
        "print(ag.dequantize(ag.checkpoints.load(sys.argv[1])['fc.weight']).sum())"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True).stdout == "24.0\n"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"fc.scales": None}, GPTQ, r"model\.safetensors has 'fc\.\w+', but .* no tensor 'fc\.scales'"),
        ({"fc.qweight": None}, GPTQ, r"no tensor 'fc\.qweight'"),
        ({"fc.g_idx": None}, GPTQ | {"desc_act": True}, r"no tensor 'fc\.g_idx'"),
        ({"fc.scales": np.ones((8, 2))}, GPTQ, r"model\.safetensors: 'fc\.scales' has shape \[8, 2\].*\[2, 8\]"),
        ({"fc.scales": np.full((2, 8), np.nan)}, GPTQ, r"model\.safetensors: 'fc\.scales' holds nan"),
        ({"norm.weight": np.array([1, np.inf])}, GPTQ, r"model\.safetensors: 'norm\.weight' holds inf at \[1\]"),
        ({"fc.g_idx": np.full(64, 2)}, GPTQ, r"model\.safetensors: 'fc\.g_idx' names group 2"),
        ({"fc.qzeros": np.ones((2, 1))}, GPTQ, r"model\.safetensors: 'fc\.qzeros' is float64"),
        ({}, GPTQ | {"group_size": 16}, r"'fc\.qzeros' has shape \[2, 1\].*\[4, 1\]"),
        ({}, GPTQ | {"group_size": 0}, r"config\.json: 'group_size' is 0"),
        ({}, GPTQ | {"bits": 5}, r"config\.json: 'bits' is 5"),
        ({}, GPTQ | {"checkpoint_format": "marlin"}, r"config\.json: 'checkpoint_format' is 'marlin'"),
        ({}, AWQ | {"version": "gemv"}, r"config\.json: 'version' is 'gemv'"),
        ({}, {"quant_method": "hqq"}, r"config\.json: 'quant_method' is 'hqq'; anygemm reads gptq"),
        ({}, None, r"model\.safetensors: 'fc\.qweight' is part of a quantized layer"),
        ({"up.weight": np.ones((2, 2), E4M3)}, {"quant_method": "fp8"}, r"no tensor 'up\.weight_scale_inv'"),
        ({"up.weight": np.full((2, 2), np.nan, E4M3)}, {"quant_method": "fp8"}, r"'up\.weight' holds nan"),
        (
            {"up_blocks": np.ones((1, 1, 16), np.uint8), "up_scales": np.uint8([[255]])},
            {"quant_method": "mxfp4"},
            r"model\.safetensors: 'up_scales' holds nan",
        ),
    ],
)
def test_a_bad_checkpoint_names_the_file_and_the_tensor(tmp_path, changes, settings, message):
    tensors = {name: array for name, array in (gptq_layer("fc", 8, 64)[0] | changes).items() if array is not None}
    with pytest.raises(ag.Error, match=message):
        load(write_checkpoint(tmp_path, tensors, settings))


@pytest.fixture
def sharded(tmp_path):
    (tmp_path / "model").mkdir()
    return write_checkpoint(tmp_path / "model", {"a": np.arange(4), "b": np.arange(5)}, shards=2)


def test_a_missing_or_truncated_shard_is_named(sharded):
    shard = sharded / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ag.InvalidProblem, match=r"model-1\.safetensors.*truncated in the tensor 'b'"):
        load(sharded)
    shard.unlink()
    with pytest.raises(ag.InvalidProblem, match=r"model-1\.safetensors is missing.*'b'"):
        load(sharded)


def test_an_index_cannot_lead_out_of_its_folder_but_a_link_may(sharded):
    outside = (sharded / "model-1.safetensors").rename(sharded.parent / "blob.safetensors")
    (sharded / "model-1.safetensors").symlink_to(outside)
    assert load(sharded)["b"].tolist() == [0, 1, 2, 3, 4]
    for shard in ("../blob.safetensors", str(outside), "..", "model-0.safetensors", 7):
        (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"b": shard}}))
        with pytest.raises(ag.InvalidProblem, match=r"'b' in .*not a \.safetensors file of that folder|no tensor 'b'"):
            load(sharded)


def test_a_folder_without_one_model_is_refused(sharded):
    (sharded / "config.json").write_text("{")
    with pytest.raises(ag.InvalidProblem, match=r"config\.json: it is not valid JSON"):
        load(sharded)
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(ag.InvalidProblem, match=r"no model\.safetensors\.index\.json"):
        load(sharded)
    (sharded.parent / "pytorch_model.bin").touch()
    with pytest.raises(ag.InvalidProblem, match="never unpickled"):
        load(sharded.parent)
    with pytest.raises(ag.InvalidProblem, match="is not a folder"):
        load(sharded / "absent")
