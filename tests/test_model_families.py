"""Every family of model survives every way of quantizing, saving and loading."""

import copy
import json

import pytest
import torch
from support.devices import cuda_torch
from support.families import FAMILIES, build, distance, inputs_of, outputs_of, quantized_in, size_of

import anygemm as ag
from anygemm.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay", "error:.*(no place|held at full size)")
OPTIONS = {"weights": "int4", "block": (1, 32), "scale_format": "float16", "method": "search"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(tmp_path, name):
    original = build(name)
    kind, full = type(original), outputs_of(original)
    original.save_pretrained(tmp_path / "original", max_shard_size="200KB")

    model = ag.torch.quantize_(copy.deepcopy(original), **OPTIONS)
    expected = outputs_of(model)
    assert size_of(model) < 0.4 * size_of(original)
    assert model.num_parameters() == original.num_parameters()
    assert 0 < distance(expected, full) < 0.35
    plain = ag.torch.dequantize_(copy.deepcopy(model))
    assert distance(outputs_of(plain), expected) < 1e-4
    assert {n: p.shape for n, p in plain.state_dict().items()} == {n: p.shape for n, p in original.state_dict().items()}

    loaded = kind.from_pretrained(tmp_path / "original", quantization_config=ag.torch.Config())
    model.save_pretrained(tmp_path / "swapped")
    loaded.save_pretrained(tmp_path / "loaded", max_shard_size="50KB")
    flags = ["--block", "1,32", "--scale-format", "float16", "--method", "search"]
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(tmp_path / "original"), str(tmp_path / "command"), *flags])
    ways = {
        "Config": loaded,
        "transformers, saved": kind.from_pretrained(tmp_path / "loaded"),
        "transformers, command": kind.from_pretrained(tmp_path / "command"),
        "ours, saved": ag.torch.from_pretrained(tmp_path / "swapped"),
        "load_, saved": ag.torch.load_(build(name), tmp_path / "loaded"),
        "load_, command": ag.torch.load_(build(name), tmp_path / "command"),
    }
    for way, each in ways.items():
        assert quantized_in(each).keys() == quantized_in(model).keys(), way
        assert distance(outputs_of(each), expected) < 1e-5, way
        assert size_of(each) < 0.4 * size_of(original), way

    # With a method that it does not know, transformers is as it would be without anygemm.
    for folder in ("swapped", "command"):
        settings = json.loads((path := tmp_path / folder / "config.json").read_text())
        path.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "unknown"}}))
        with pytest.raises(RuntimeError, match=r"ignore_mismatched_sizes|conversion of the weights"):
            kind.from_pretrained(tmp_path / folder)


@pytest.mark.filterwarnings("ignore:the calibration never called")
@pytest.mark.parametrize(
    "name",
    [name for name in FAMILIES if name.startswith(("GptOss", "Llama4", "Albert", "T5", "Swin", "Gemma3", "Mamba"))],
)
def test_calibration_and_embeddings(tmp_path, name):
    original = build(name)
    original.save_pretrained(tmp_path / "original")
    full, options = outputs_of(original), OPTIONS | {"embeddings": "int8"}
    blind = ag.torch.quantize_(copy.deepcopy(original), **options)
    model = ag.torch.quantize_(copy.deepcopy(original), **options, calibration=[inputs_of(original)])
    assert distance(outputs_of(model), full) < distance(outputs_of(blind), full)
    config = ag.torch.Config(**options, calibration=iter([inputs_of(original)]))
    loaded = type(original).from_pretrained(tmp_path / "original", quantization_config=config)
    assert distance(outputs_of(loaded), outputs_of(model)) < 1e-5
    loaded.save_pretrained(tmp_path / "saved")
    again = ag.torch.from_pretrained(tmp_path / "saved")
    assert distance(outputs_of(again), outputs_of(model)) < 1e-5
    assert (size_of(again), again.num_parameters()) == (size_of(model), original.num_parameters())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "GPT2LMHeadModel",
        "Qwen3MoeForCausalLM",
        "GptOssForCausalLM",
        "Llama4ForCausalLM",
        "ViTForImageClassification",
    ],
)
def test_a_family_on_the_gpu(tmp_path, name):
    cuda_torch()
    original = build(name)
    original.save_pretrained(tmp_path / "original")
    kind, options = type(original), {"device_map": "cuda", "dtype": torch.float16}
    errors = []
    for calibration in (None, [inputs_of(original)]):
        config = ag.torch.Config(embeddings="int8", calibration=calibration)
        model = kind.from_pretrained(tmp_path / "original", quantization_config=config, **options)
        assert all(each.is_cuda for each in (*model.parameters(), *model.buffers()))
        errors.append(distance(outputs_of(model), outputs_of(original)))
    assert errors[1] < errors[0] < 0.3
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(outputs_of(kind.from_pretrained(tmp_path / "saved", **options)), outputs_of(model))
    assert (
        distance(outputs_of(model), outputs_of(ag.torch.from_pretrained(tmp_path / "saved", dtype=torch.float32)))
        < 0.02
    )
