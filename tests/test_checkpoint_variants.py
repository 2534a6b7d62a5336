"""The variants that writers really produce, as tensors and as models."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints import gptq_layer, pack_words, write_checkpoint
from support.families import build, distance, outputs_of, quantized_in, size_of

import anygemm as ag
from anygemm.checkpoints import load

E4M3 = ml_dtypes.float8_e4m3fn
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
pytestmark = pytest.mark.filterwarnings("error:.*(no place|held at full size|does not know)")


def values(folder, tensors, settings):
    return ag.dequantize(load(write_checkpoint(folder, tensors, settings))["fc.weight"])


@pytest.mark.parametrize(("method", "shape"), [("tensor", ()), ("row", (4,)), ("block", (2, 2))])
def test_gptqmodels_fp8_scale_divides(tmp_path, rng, method, shape):
    codes, scale = rng.standard_normal((4, 8)).astype(E4M3), rng.uniform(1e3, 9e3, shape).astype(np.float32)
    settings = {"quant_method": "fp8", "weight_scale_semantics": "inverse", "weight_scale_method": method}
    settings["weight_block_size"] = [2, 4] if method == "block" else None
    spread = scale.repeat(2, 0).repeat(4, 1) if method == "block" else scale.reshape(-1, 1)
    got = values(tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scale}, settings)
    np.testing.assert_allclose(got, codes.astype(float) / spread, rtol=2e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqmodels_zero_points_borrow_from_their_neighbours(tmp_path, bits):
    tensors, expected = gptq_layer("fc", 256, 256, bits=bits, zero_offset=0)
    tensors["fc.qzeros"] = (tensors["fc.qzeros"].view(np.uint32) - pack_words(np.ones((1, 32 // bits)), bits)).astype(
        "i4"
    )
    settings = GPTQ | {"bits": bits, "meta": {"quantizer": ["gptqmodel:2.1.0"]}}
    np.testing.assert_array_equal(values(tmp_path, tensors, settings), expected)


@pytest.mark.parametrize("stored", [np.uint8([[128, 125]]), np.float32([[2, 0.25]])])
def test_deepseeks_newer_scales(tmp_path, stored):
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2], "scale_fmt": "ue8m0"}
    got = values(tmp_path, {"fc.weight": np.full((2, 4), 3, E4M3), "fc.scale": stored}, settings)
    assert got.tolist() == [[6, 6, 0.75, 0.75]] * 2


def test_modelopt_gives_each_layer_its_scheme(tmp_path):
    layers = {"a": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4", "group_size": 16}}
    tensors = {"a.weight": np.full((1, 2), 3, E4M3), "a.weight_scale": np.float32(2)}
    tensors |= {"experts.0.weight": np.full((1, 8), 0x72, np.uint8), "experts.0.weight_scale": np.full((1, 1), 2, E4M3)}
    tensors |= {"experts.0.weight_scale_2": np.float32(0.25)}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    loaded = load(write_checkpoint(tmp_path, tensors, settings))
    assert [ag.dequantize(loaded[f"{name}.weight"]).tolist() for name in ("a", "experts.0")] == [
        [[6, 6]],
        [[0.5, 3] * 8],
    ]
    del layers["a"]
    with pytest.raises(ag.InvalidProblem, match=r"config\.json: the layer 'a'"):
        load(write_checkpoint(tmp_path, tensors, settings))


@pytest.mark.parametrize(
    "key",
    [{"rotation": "hadamard"}, {"is_marlin_format": True}, {"pack_dtype": "int16"}, {"adapter": {"name": "lora"}}],
)
def test_a_key_that_changes_the_codes_is_refused(tmp_path, key):
    with pytest.raises(ag.Unsupported, match=rf"config\.json: '{next(iter(key))}'"):
        values(tmp_path, gptq_layer("fc", 8, 64)[0], GPTQ | key)


def test_another_unknown_key_warns_and_a_part_with_no_meaning_is_refused(tmp_path):
    with pytest.warns(UserWarning, match="does not know 'iters'"):
        values(tmp_path, gptq_layer("fc", 8, 64)[0], GPTQ | {"iters": 200, "rotation": None, "damp_percent": 0.1})
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    tensors = {"fc.weight": np.int8([[3]]), "fc.weight_scale": [[2.0]], "fc.weight_zero_point": np.int8([[0]])}
    assert values(tmp_path, tensors, settings).tolist() == [[6]]
    with pytest.raises(ag.InvalidProblem, match=r"'fc\.weight_zero_point' has no meaning"):
        values(tmp_path, tensors | {"fc.weight_zero_point": np.int8([[1]])}, settings)


def test_the_files_of_a_folder_are_those_that_transformers_would_load(tmp_path):
    write_checkpoint(tmp_path, {"a": [1], "b": [2]}, shards=2)
    save_file({"b": np.array([2]), "unlisted": np.array([3])}, tmp_path / "model-1.safetensors")
    assert load(tmp_path).keys() == {"a", "b", "unlisted"}
    write_checkpoint(tmp_path, {"new": [4]})
    assert load(tmp_path).keys() == {"new"}
    (tmp_path / "model-0.safetensors").unlink()
    assert load(tmp_path).keys() == {"new"}
    (tmp_path / "part").mkdir()
    (tmp_path / "model.safetensors").rename(tmp_path / "part/model-00001-of-00003.safetensors")
    with pytest.raises(ag.InvalidProblem, match=r"00001-of-00003\.safetensors is one shard of 3"):
        load(tmp_path / "part")


def bitsandbytes_layer(name, weight, **options):
    """What bitsandbytes stores, and its own reading of that."""
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(torch.as_tensor(weight).contiguous(), **options)
    tensors = {f"{name}.weight.{part}": each.numpy() for part, each in state.as_dict(packed=True).items()}
    return tensors | {f"{name}.weight": codes.numpy()}, functional.dequantize_4bit(codes, state).numpy()


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((70, 256), {"compress_statistics": True}), ((8, 96), {"quant_storage": torch.float32}), ((3, 25), {})],
)
def test_bitsandbytes(tmp_path, rng, kind, shape, options):
    tensors, expected = bitsandbytes_layer("fc", rng.standard_normal(shape, np.float32), quant_type=kind, **options)
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    weight = load(write_checkpoint(tmp_path, tensors, settings))["fc.weight"]
    assert (weight.format.bits, weight.format == "nf4") == (4, kind == "nf4")
    np.testing.assert_allclose(ag.dequantize(weight), expected, rtol=1e-6)
    with pytest.raises(ag.InvalidProblem, match=r"'fc\.weight' has \d+ bytes"):
        values(tmp_path, tensors | {"fc.weight": tensors["fc.weight"][:-2]}, settings)


def as_gptq(name, weight):
    return gptq_layer(name, *weight.shape, seed=sum(name.encode()))


def as_awq(name, weight):
    tensors, expected = gptq_layer(name, *weight.shape, zero_offset=0, seed=sum(name.encode()))
    zeros = ag.dequantize(ag.view(tensors[f"{name}.qzeros"], "uint4"), "uint8")
    codes = ag.dequantize(ag.view(tensors[f"{name}.qweight"], "uint4", axis=0), "uint8")
    order = (np.arange(0, len(weight), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    parts = {"qweight": pack_words(codes[:, order], 4), "qzeros": pack_words(zeros[:, order], 4)}
    return {f"{name}.{part}": each for part, each in parts.items()} | {
        f"{name}.scales": tensors[f"{name}.scales"]
    }, expected


def as_fp8(name, weight):
    tensor = ag.quantize(weight, "fp8", block=(64, 64))
    return {f"{name}.weight": tensor.data, f"{name}.weight_scale_inv": tensor.scale}, ag.dequantize(tensor)


def as_nvfp4(name, weight):
    tensor = ag.quantize(weight, "nvfp4")
    parts = {"weight": tensor.data, "weight_scale": tensor.scale, "weight_scale_2": tensor.global_scale}
    return {f"{name}.{part}": each for part, each in parts.items()} | {
        f"{name}.input_scale": np.float32(1)
    }, ag.dequantize(tensor)


WRITERS = {
    "gptq": (as_gptq, GPTQ),
    "awq": (as_awq, {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "fp8": (as_fp8, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "nvfp4": (as_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "nf4": (lambda *both: bitsandbytes_layer(*both, quant_type="nf4"), {"quant_method": "bitsandbytes"}),
}


def rewrite(folder, family, write, original_format=True):
    """A checkpoint's tensors with its layers as a writer stores them, and the model that has the writer's values."""
    model = build(family)
    model.save_pretrained(folder, save_original_format=original_format)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, array in plain.items():
        is_inside = any(part.isdigit() for part in name.split(".")) and not name.endswith(
            ("gate.weight", "router.weight", "bias")
        )
        if is_inside and array.ndim > 1:
            is_turned = family == "GPT2LMHeadModel"
            parts, found = write(name.removesuffix(".weight"), array.T if is_turned else array)
            stored, plain[name] = stored | parts, np.ascontiguousarray(found.T if is_turned else found)
        else:
            stored[name] = array
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    return stored, type(model).from_pretrained(folder, disable_mmap=True)


def assert_loads_as(folder, reference, share=0.4):
    family = type(reference).__name__
    for model in (ag.torch.load_(build(family), folder), ag.torch.from_pretrained(folder)):
        assert distance(outputs_of(model), outputs_of(reference)) < 1e-4
        assert size_of(model) < share * size_of(reference)
    model.save_pretrained(folder / "again")
    again = type(model).from_pretrained(folder / "again")
    assert quantized_in(again).keys() == quantized_in(model).keys()
    assert torch.equal(outputs_of(again), outputs_of(model))


@pytest.mark.parametrize(
    ("family", "writer"),
    [*(("Qwen3MoeForCausalLM", each) for each in WRITERS), ("MixtralForCausalLM", "gptq"), ("GPT2LMHeadModel", "gptq")],
)
def test_experts_under_their_own_names_and_turned_layers(tmp_path, family, writer):
    write, settings = WRITERS[writer]
    stored, reference = rewrite(tmp_path, family, write)
    assert_loads_as(write_checkpoint(tmp_path, stored, settings), reference)


def test_stacked_fp8_experts(tmp_path):
    def write(name, weight):
        parts, found = as_fp8(name, weight)
        return {key.replace(".weight", ""): each for key, each in parts.items()} if weight.ndim == 3 else parts, found

    stored, reference = rewrite(tmp_path, "Qwen3MoeForCausalLM", write, original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj_scale_inv" in stored
    assert_loads_as(write_checkpoint(tmp_path, stored, WRITERS["fp8"][1]), reference)


def test_gpt_osss_mxfp4(tmp_path):
    def write(name, weight):
        if weight.ndim == 2:
            return {f"{name}.weight": weight}, weight
        tensor = ag.quantize(weight.mT, "mxfp4")
        parts = {"blocks": tensor.data.reshape(*tensor.scale.shape, 16), "scales": tensor.scale.view(np.uint8)}
        return {f"{name}_{part}": each for part, each in parts.items()}, ag.dequantize(tensor).mT

    stored, reference = rewrite(tmp_path, "GptOssForCausalLM", write)
    assert_loads_as(write_checkpoint(tmp_path, stored, {"quant_method": "mxfp4"}), reference, share=0.45)


def test_awq_divides_the_activation_of_a_falcon(tmp_path, rng):
    stored, reference = rewrite(tmp_path, "FalconForCausalLM", as_awq)
    for number, block in enumerate(reference.transformer.h):
        stored[f"transformer.h.{number}.mlp.act.scales"] = scales = rng.uniform(0.3, 3, 256).astype(np.float32)
        block.mlp.dense_4h_to_h.weight.data /= torch.from_numpy(scales)
    assert_loads_as(write_checkpoint(tmp_path, stored, WRITERS["awq"][1]), reference)


def test_experts_whose_groups_are_in_different_orders_are_right_and_warn(tmp_path):
    def write(name, weight):
        return gptq_layer(name, *weight.shape, act_order=True, seed=sum(name.encode()))

    stored, reference = rewrite(tmp_path, "MixtralForCausalLM", write)
    with pytest.warns(UserWarning, match="gate_up_proj.*held at full size"):
        model = ag.torch.from_pretrained(write_checkpoint(tmp_path, stored, GPTQ | {"desc_act": True}))
    assert distance(outputs_of(model), outputs_of(reference)) < 1e-4


@pytest.mark.parametrize("missing", ["experts.3.", "experts.1.w3"])
def test_a_missing_expert_is_an_error(tmp_path, missing):
    stored, reference = rewrite(tmp_path, "MixtralForCausalLM", as_gptq)
    write_checkpoint(tmp_path, {name: each for name, each in stored.items() if missing not in name}, GPTQ)
    for call in (lambda: ag.torch.load_(reference, tmp_path), lambda: ag.torch.from_pretrained(tmp_path)):
        with pytest.raises(ag.InvalidProblem, match="gate_up_proj"):
            call()


def test_a_stored_config_from_a_later_release_is_refused(tmp_path):
    model = build("LlamaForCausalLM")
    with pytest.warns(UserWarning, match="embed_tokens"):
        ag.torch.quantize_(model).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    write_checkpoint(
        tmp_path, load_file(tmp_path / "model.safetensors"), settings["quantization_config"] | {"rotation": 1}
    )
    for loader in (type(model), ag.torch):
        with pytest.raises(ag.Unsupported, match=r"config\.json.*'rotation'"):
            loader.from_pretrained(tmp_path)
