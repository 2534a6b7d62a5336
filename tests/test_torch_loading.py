"""Quantized checkpoints in transformers models."""

import copy
import json

import numpy as np
import pytest
from support.checkpoints import compress_with_the_real_writer, gptq_layer, tiny_llama, write_checkpoint
from support.devices import cuda_torch

import anygemm as ag
from anygemm.cli import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
TOKENS = torch.arange(14).reshape(2, 7)


@torch.no_grad()
def assert_same_logits(model, reference, tolerance=1e-4):
    got = model(TOKENS.to(model.device)).logits.float().cpu()
    torch.testing.assert_close(got, reference(TOKENS).logits, rtol=0, atol=tolerance)


def count_quantized(model):
    return sum(isinstance(module, ag.torch.Linear) for module in model.modules())


def gptq_llama(folder):
    """A model with tied embeddings, and the tensors of an act-order checkpoint of it."""
    model = tiny_llama(tie_word_embeddings=True, attention_bias=True, architectures=["LlamaForCausalLM"])
    model.config.save_pretrained(folder)
    tensors = {}
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        if name.endswith("proj.weight"):
            parts, values = gptq_layer(name.removesuffix(".weight"), *parameter.shape, act_order=True, seed=seed)
            parameter.data = torch.from_numpy(values)
        else:
            parameter.data += torch.randn_like(parameter) / 20
            parts = {name: parameter.detach().numpy()}
        tensors |= parts
    return model, tensors


def test_an_act_order_checkpoint_in_shards(tmp_path):
    reference, tensors = gptq_llama(tmp_path)
    write_checkpoint(tmp_path, tensors, GPTQ, shards=2)
    existing = tiny_llama(tie_word_embeddings=True, attention_bias=True)
    for model in (ag.torch.from_pretrained(tmp_path), ag.torch.load_(existing, tmp_path)):
        assert count_quantized(model) == 7
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_logits(model, reference)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(TOKENS), "pad_token_id": 0}
    assert torch.equal(model.generate(TOKENS, **options), reference.generate(TOKENS, **options))


@pytest.mark.gpu
def test_a_checkpoint_on_the_gpu(tmp_path):
    cuda_torch()
    reference, tensors = gptq_llama(tmp_path)
    model = ag.torch.from_pretrained(write_checkpoint(tmp_path, tensors, GPTQ), device="cuda", dtype=torch.float16)
    assert_same_logits(model, reference, tolerance=0.03)


@pytest.mark.filterwarnings("error:.*no place")
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8", "NVFP4"])
def test_a_checkpoint_of_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    reference = tiny_llama()
    reference.load_state_dict(compress_with_the_real_writer(tiny_llama(), {preset: ["Linear"]}, tmp_path), strict=False)
    model = ag.torch.from_pretrained(tmp_path)
    assert count_quantized(model) == 7
    assert_same_logits(model, reference)


def test_the_command_and_quantize_give_the_same_model(tmp_path):
    original = tiny_llama()
    original.save_pretrained(tmp_path / "original", max_shard_size="200KB")
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(tmp_path / "original"), str(tmp_path / "small"), "--format", "mxfp4"])
    model = ag.torch.from_pretrained(tmp_path / "small", activations="int8")
    assert_same_logits(model, ag.torch.quantize_(original, "mxfp4", activations="int8"), tolerance=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_quantized_model_is_near_its_original_and_survives_save_pretrained(tmp_path, architecture):
    original = tiny_llama()
    if architecture == "gpt2":
        config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        original = transformers.GPT2LMHeadModel(config).eval()
    model = ag.torch.quantize_(copy.deepcopy(original), "mxfp8" if architecture == "gpt2" else "int8")
    assert count_quantized(model) == {"llama": 8, "gpt2": 4}[architecture]
    assert_same_logits(model, original, tolerance=0.02)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(ag.torch.from_pretrained(tmp_path / "saved"), model, tolerance=0)
    original.save_pretrained(tmp_path / "original")
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(tmp_path / "original"), str(tmp_path / "converted"), "--format", "int8"])
    converted = ag.torch.from_pretrained(tmp_path / "converted")
    assert count_quantized(converted) == count_quantized(model)
    assert_same_logits(converted, original, tolerance=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, r"no tensor 'model\.norm\.weight'"),
        ({"model.layers.0.self_attn.q_proj.bias": None}, r"no tensor '.*q_proj\.bias'"),
        ({"model.norm.weight": np.ones(1)}, r"'model\.norm\.weight' has shape \(1,\)"),
        ({"model.norm.weight": np.full(128, np.nan)}, r"'model\.norm\.weight' holds nan"),
        ({"model.norm.weight": np.ones(128, np.int8)}, r"'model\.norm\.weight', but .* no tensor"),
        ({"model.layers.0.mlp.up_proj.scales": None}, r"no tensor '.*up_proj\.scales'"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(256)}, r"model\.safetensors: '.*up_proj\.bias'.*no place"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(32)}, r"'.*q_norm\.weight'.*no place"),
        ({"model.layers.1.input_layernorm.weight": np.ones(128)}, r"'model\.layers\.1\..*no place"),
        ({"lm_head.weight_scale": np.ones(1)}, r"'lm_head\.weight_scale' is part of a quantized layer"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_leaves_the_model(tmp_path, changes, message):
    tensors = {name: array for name, array in (gptq_llama(tmp_path)[1] | changes).items() if array is not None}
    model = tiny_llama(tie_word_embeddings=True, attention_bias=True)
    before = copy.deepcopy(model)
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.torch.load_(model, write_checkpoint(tmp_path, tensors, GPTQ))
    assert_same_logits(model, before, tolerance=0)
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.torch.from_pretrained(tmp_path)


def test_codes_with_no_scheme_are_not_taken_for_values(tmp_path):
    model = tiny_llama()
    model.lm_head.to(torch.float8_e4m3fn)
    model.save_pretrained(tmp_path)
    with pytest.raises(ag.InvalidProblem, match=r"'lm_head\.weight' is e4m3, but .* no scale"):
        ag.torch.from_pretrained(tmp_path)


def test_a_tensor_with_no_place_warns(tmp_path):
    write_checkpoint(tmp_path, gptq_llama(tmp_path)[1] | {"extra": np.ones(2), "lm_head.bias": np.zeros(96)}, GPTQ)
    with pytest.warns(UserWarning, match="no place for 1 tensors.*'extra'"):
        ag.torch.from_pretrained(tmp_path)


def test_a_name_on_a_hub_is_found_in_its_cache(tmp_path):
    repository, options = tmp_path / "models--someone--some-model", {"cache_dir": tmp_path, "local_files_only": True}
    with pytest.raises(ag.InvalidProblem, match="cannot load someone/some-model"):
        ag.torch.from_pretrained("someone/some-model", **options)
    reference, tensors = gptq_llama(folder := repository / "snapshots" / ("a" * 40))
    write_checkpoint(folder, tensors, GPTQ)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    model = ag.torch.from_pretrained("someone/some-model", attn_implementation="eager", rms_norm_eps=1.1e-6, **options)
    assert (count_quantized(model), model.config._attn_implementation, model.config.rms_norm_eps) == (
        7,
        "eager",
        1.1e-6,
    )
    assert_same_logits(model, reference)


def test_an_unusable_device_is_refused_at_once(tmp_path):
    with pytest.raises(ag.DeviceError, match="device is 'auto'"):
        ag.torch.from_pretrained(tmp_path, device="auto")


@pytest.mark.parametrize("architectures", [None, ["MyModel"], ["pipeline"]])
def test_only_models_of_transformers_are_built(tmp_path, architectures):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": architectures}))
    with pytest.raises(ag.Unsupported, match=r"config\.json.*ag\.torch\.load_"):
        ag.torch.from_pretrained(tmp_path)


def test_a_config_whose_dtype_is_auto_or_whose_fields_are_wrong(tmp_path):
    model = ag.torch.quantize_(tiny_llama(), embeddings="int8")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "auto"}))
    tokens = torch.arange(5)[None]
    assert torch.equal(ag.torch.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)
    for key in ("dtype", "auto_map", "text_config"):
        (tmp_path / "config.json").write_text(json.dumps(config | {key: "float17"}))
        with pytest.raises(ag.InvalidProblem, match=r"config\.json.*float17"):
            ag.torch.from_pretrained(tmp_path)
