"""Quantized models under peft and accelerate."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from support.families import TOKENS, build, distance, outputs_of, quantized_in, size_of

import anygemm as ag

peft, accelerate = pytest.importorskip("peft"), pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


def with_lora(model, targets=("q_proj", "down_proj"), **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **options))


def trained(model):
    """The names of the parameters that get a gradient."""
    model(input_ids=TOKENS.to(model.device))[0].square().sum().backward()
    return {name for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}


@torch.no_grad()
def logits_of(model):
    return model(input_ids=TOKENS.to(model.device)).logits.cpu()


def test_a_classifiers_head_trains():
    model = ag.torch.quantize_(build("BertForSequenceClassification"))
    assert type(model.classifier) is torch.nn.Linear
    names = trained(with_lora(model, ["query"], task_type="SEQ_CLS"))
    assert "base_model.model.classifier.modules_to_save.default.weight" in names
    assert sum("lora_" in name for name in names) == 4


def test_adapters_that_were_there_first_train():
    model = with_lora(build("LlamaForCausalLM"), modules_to_save=["lm_head"])
    expected = trained(copy.deepcopy(model))
    assert trained(ag.torch.quantize_(model)) == expected
    assert len(quantized_in(model)) == 14


@pytest.mark.parametrize("saved", ["lm_head", "mlp", "embed_tokens"])
def test_modules_to_save_train_though_they_were_quantized(tmp_path, saved):
    def base():
        return ag.torch.quantize_(build("MixtralForCausalLM"), embeddings="int8")

    model = with_lora(base(), ["q_proj"], modules_to_save=[saved])
    plain = with_lora(build("MixtralForCausalLM"), ["q_proj"], modules_to_save=[saved])
    assert trained(model) == trained(plain)
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base(), tmp_path)), logits_of(model))


@pytest.mark.parametrize("options", [{}, {"safe_merge": True}, {"use_dora": True}])
def test_merging_rounds_the_sum_again(tmp_path, device, options):
    base = ag.torch.quantize_(build("Qwen3ForCausalLM").to(device), "int8", (1, 32), embeddings="int8")
    before, size = logits_of(base), size_of(base)
    model = with_lora(base, use_dora=options.get("use_dora", False))
    expected = logits_of(model)
    with pytest.warns(UserWarning, match="rounded again"):
        merged = model.merge_and_unload(safe_merge=options.get("safe_merge", False))
    assert distance(logits_of(merged), expected) < 0.1 * distance(before, expected)
    assert (size_of(merged), merged.config.tie_word_embeddings) == (size, True)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits_of(ag.torch.from_pretrained(tmp_path, device=device)), logits_of(merged))


def test_merging_after_dequantizing_is_exact(tmp_path):
    model = with_lora(ag.torch.quantize_(build("LlamaForCausalLM")))
    expected = logits_of(model)
    ag.torch.dequantize_(model).merge_and_unload().save_pretrained(tmp_path)
    assert "quantization" not in (tmp_path / "config.json").read_text()
    assert distance(logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 1e-5


def test_transformers_loads_an_adapter_over_a_quantized_folder(tmp_path):
    ag.torch.quantize_(build("LlamaForCausalLM")).save_pretrained(tmp_path / "base")
    model = with_lora(ag.torch.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    for loader in (transformers.AutoModelForCausalLM, ag.torch):
        assert distance(logits_of(loader.from_pretrained(tmp_path / "adapter")), logits_of(model)) < 1e-6


@pytest.mark.filterwarnings("ignore:a quantized layer is on the host")
@pytest.mark.parametrize("block", [(1, 32), None])
@pytest.mark.parametrize("how", ["buffers", "disk", "parameters"])
def test_offloading(tmp_path, device, how, block):
    original = build("Qwen3MoeForCausalLM", moe_intermediate_size=96 if block else 20, tie_word_embeddings=True)
    model = ag.torch.quantize_(original, block=block, embeddings="int8")
    expected, state = logits_of(model), copy.deepcopy(model.state_dict())
    if how == "disk":
        accelerate.disk_offload(model, tmp_path, torch.device(device), offload_buffers=True)
    else:
        accelerate.cpu_offload(model, torch.device(device), offload_buffers=how == "buffers")
    for _ in range(2):
        assert distance(model(TOKENS.to(device)).logits.detach().cpu(), expected) < 1e-5
    if how != "parameters":
        assert all(each.weight_codes.is_meta for each in quantized_in(model).values())
    now = model.state_dict()
    assert now.keys() == state.keys()
    assert all(now[name].cpu().equal(each) for name, each in state.items() if ".weight_" in name)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert distance(logits_of(model.cpu()), expected) < 1e-5


@pytest.mark.parametrize("family", ["Qwen3MoeForCausalLM", "OPTForCausalLM"])
def test_a_device_map_with_a_disk(tmp_path, device, family):
    original = build(family)
    original.save_pretrained(tmp_path / "original")
    config, kind = ag.torch.Config(embeddings="int8"), type(original)
    expected = outputs_of(kind.from_pretrained(tmp_path / "original", quantization_config=config))
    layers = next(name for name, _ in original.named_modules() if name.endswith("layers"))
    places = {
        name: device
        for name, _ in original.named_modules()
        if name == "lm_head" or name.rpartition(".")[0] == layers[:-7]
    }
    places = {name: 0 if device == "cuda" else each for name, each in places.items() if name != layers}
    options = {
        "device_map": places | {f"{layers}.0": "disk", f"{layers}.1": "cpu"},
        "offload_folder": tmp_path / "disk",
    }
    model = kind.from_pretrained(tmp_path / "original", quantization_config=config, **options)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, kind.from_pretrained(tmp_path / "saved", **options)):
        assert all(layer.weight_codes.is_meta for layer in quantized_in(each.get_submodule(f"{layers}.0")).values())
        assert distance(each(TOKENS).logits.detach().cpu(), expected) < 1e-4


def test_an_automatic_device_map_counts_the_quantized_size(tmp_path):
    original = build("LlamaForCausalLM")
    original.save_pretrained(tmp_path / "original")
    options = {"device_map": "auto", "max_memory": {"cpu": size_of(original) // 2}}
    model = type(original).from_pretrained(tmp_path / "original", quantization_config=ag.torch.Config(), **options)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, ag.torch.from_pretrained(tmp_path / "saved", **options)):
        assert not any(tensor.is_meta for tensor in (*each.parameters(), *each.buffers()))


@pytest.mark.parametrize("family", ["Gemma2ForCausalLM", "Qwen3MoeForCausalLM", "Llama4ForCausalLM"])
def test_counts_ties_copies_and_pickles(family, device):
    original = build(family)
    model, pickled = ag.torch.quantize_(copy.deepcopy(original), embeddings="int8"), io.BytesIO()
    expected, size = outputs_of(model), size_of(model)
    model.tie_weights()
    torch.save(model, pickled)
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert size_of(each.to(device)) == size
        assert distance(outputs_of(each), expected) < 1e-5
        for options in ({}, {"exclude_embeddings": True}):
            assert each.num_parameters(**options) == original.num_parameters(**options)
        assert each.num_parameters(only_trainable=True) == sum(parameter.numel() for parameter in each.parameters())
    assert model.dequantize().num_parameters() == original.num_parameters()
    assert size_of(model) == size_of(original)


def test_a_model_is_freed_with_its_last_reference(tmp_path):
    build("LlamaForCausalLM").save_pretrained(tmp_path)
    model = ag.torch.from_pretrained(tmp_path, quantization_config=ag.torch.Config())
    gc.collect()
    codes = weakref.ref(model.lm_head.weight_codes)
    del model
    assert codes() is None
