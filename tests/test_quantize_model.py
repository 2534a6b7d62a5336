"""What `quantize_` and `Config` choose, how they calibrate, and what they hold meanwhile."""

import copy
import gc
import threading
import warnings

import pytest
import torch
import transformers
from support.families import TEXT, TOKENS, build, distance, inputs_of, outputs_of, quantized_in, size_of
from support.processes import run_python
from torch import nn

import anygemm as ag
from anygemm.torch.options import Rounding

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


class Plain(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e4)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x + x)


class Dropping(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.001, self.training)


def test_only_subclasses_that_multiply_are_swapped_and_one_warning_lists_the_rest():
    model = nn.ModuleDict({kind.__name__: kind(16, 16) for kind in (Plain, Clamped, Doubled, Dropping)}).eval()
    model.table, model.tiny, model.mine = nn.Parameter(torch.ones(16, 16)), nn.Conv1d(1, 1, 1), nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="stay at full size") as caught:
        ag.torch.quantize_(model, skip="mine")
    assert list(quantized_in(model)) == ["Plain"]
    (message,) = (str(each.message) for each in caught)
    assert all(f"a {name}, which does more" in message for name in ("Clamped", "Doubled", "Dropping"))
    assert "'table' (16%) is not the weight of" in message
    assert "tiny" not in message
    assert "mine" not in message


@pytest.mark.parametrize(
    ("family", "left"),
    [
        ("LlamaForCausalLM", set()),
        ("Qwen3ForCausalLM", {"lm_head"}),
        ("Qwen2MoeForCausalLM", {"shared_expert_gate"}),
        ("Llama4ForCausalLM", {"router"}),
        ("BertForSequenceClassification", {"classifier"}),
        ("Wav2Vec2ForCTC", {"lm_head"}),
    ],
)
def test_routers_task_heads_and_tied_heads_stay(family, left):
    model = ag.torch.quantize_(build(family))
    plain = {name for name, each in model.named_modules() if isinstance(each, nn.Linear)} - quantized_in(model).keys()
    assert {name.rpartition(".")[2] for name in plain} == left


@pytest.mark.parametrize(
    "family", ["Qwen2MoeForCausalLM", "GptOssForCausalLM", "FalconForCausalLM", "BertForSequenceClassification"]
)
def test_what_the_first_release_saved_still_loads(tmp_path, family):
    then = build(family)
    for name, layer in list(then.named_modules()):
        if type(layer) is nn.Linear and layer.weight is not then.get_input_embeddings().weight:
            weight = ag.quantize(layer.weight.detach(), "int4", block=(1, 128))
            then.set_submodule(name, ag.torch.Linear(weight, layer.bias))
    then.save_pretrained(tmp_path)
    now = ag.torch.quantize_(build(family), "int8")
    with warnings.catch_warnings(record=True) as caught:
        now.load_state_dict(then.state_dict())
    assert any("at full size" in str(each.message) for each in caught) == ("Bert" not in family)
    for each in (now, ag.torch.from_pretrained(tmp_path)):
        assert distance(outputs_of(each), outputs_of(then)) < 1e-5


def test_a_half_precision_t5_keeps_its_float32_layers(tmp_path):
    build("T5ForConditionalGeneration").save_pretrained(tmp_path / "original")
    kind = transformers.T5ForConditionalGeneration
    model = ag.torch.quantize_(kind.from_pretrained(tmp_path / "original", dtype=torch.float16), skip="decoder.*.wo")
    model.save_pretrained(tmp_path / "saved")
    for each in (ag.torch.from_pretrained(tmp_path / "saved"), kind.from_pretrained(tmp_path / "saved")):
        assert {layer.weight.dtype for name, layer in each.named_modules() if name.endswith(".wo")} == {torch.float32}
        assert torch.equal(outputs_of(each), outputs_of(model))
    with torch.device("meta"):
        empty = kind(copy.deepcopy(model.config)).half().eval()
    assert torch.equal(outputs_of(ag.torch.load_(empty, tmp_path / "saved")), outputs_of(model))


def test_a_model_with_no_parameter_left_has_a_type_and_a_device(tmp_path):
    original = transformers.OlmoForCausalLM(transformers.OlmoConfig(**TEXT))
    ag.torch.quantize_(original, embeddings="int8").save_pretrained(tmp_path)
    model = ag.torch.from_pretrained(tmp_path).bfloat16()
    assert (model.dtype, model.generate(TOKENS, max_new_tokens=1).shape) == (torch.bfloat16, (2, 8))
    assert all(each.numel() for each in ag.torch.dequantize_(model).parameters())


def test_each_layers_activations_are_saved(tmp_path):
    model = ag.torch.quantize_(build("MixtralForCausalLM"), "int8", (1, -1), "int8", skip="o_proj")
    ag.torch.quantize_(model).save_pretrained(tmp_path)
    for each in (type(model).from_pretrained(tmp_path), ag.torch.from_pretrained(tmp_path)):
        assert torch.equal(outputs_of(each), outputs_of(model))
    model.load_state_dict(transformers.modeling_utils.load_state_dict(tmp_path / "model.safetensors"), strict=False)
    assert ag.checkpoints.load(tmp_path)["model.layers.0.mlp.experts.down_proj"].shape == (4, 64, 128)
    assert {
        each.activations for each in quantized_in(ag.torch.from_pretrained(tmp_path, activations="fp8")).values()
    } == {"e4m3"}


def test_a_folder_raises_until_anygemm_is_imported(tmp_path):
    ag.torch.quantize_(build("BertForSequenceClassification")).save_pretrained(tmp_path)
    printed = run_python(f"""
        import transformers
        transformers.logging.set_verbosity_error()
        try:
            transformers.AutoModel.from_pretrained({str(tmp_path)!r})
        except RuntimeError:
            print("raised")
        import anygemm.torch
        print(type(transformers.AutoModel.from_pretrained({str(tmp_path)!r}).pooler.dense) is ag.torch.Linear)
    """)
    assert printed == ["raised", "True"]


def test_a_quantized_folder_takes_a_new_head_and_cannot_be_quantized_again(tmp_path):
    model = ag.torch.quantize_(build("Qwen3ForCausalLM"))
    model.save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    assert torch.equal(classifier.model(TOKENS)[0], model.model(TOKENS)[0])
    assert classifier.score.weight.shape == (3, 64)
    with pytest.raises(ag.InvalidProblem, match="already quantized"):
        ag.torch.from_pretrained(tmp_path, quantization_config=ag.torch.Config())


def test_a_head_that_is_stored_apart_from_its_embeddings_stays_apart(tmp_path):
    original = build("LlamaForCausalLM")
    original.save_pretrained(tmp_path)
    config = ag.torch.Config("int8", embeddings="int8")
    model = type(original).from_pretrained(tmp_path, tie_word_embeddings=True, quantization_config=config)
    assert distance(outputs_of(model), outputs_of(original)) < 0.02


def test_a_model_that_brings_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model, folder = ag.torch.quantize_(build("LlamaForCausalLM")), tmp_path / "saved"
    model.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    model.save_pretrained(folder)
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"LlamaForCausalLM"', '"Own"'))
    with pytest.raises(ag.Unsupported, match="trust_remote_code"):
        ag.torch.from_pretrained(folder)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "register", lambda *_, **__: None
    )  # It would outlast the test.
    own = ag.torch.from_pretrained(folder, trust_remote_code=True)
    assert type(own).__name__ == "Own"
    assert torch.equal(own(TOKENS).logits, model(TOKENS).logits)


def test_any_module_is_calibrated_saved_and_loaded_without_transformers(tmp_path):
    printed = run_python(f"""
        sys.modules["transformers"] = None
        import safetensors.torch, torch
        def make():
            return torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 8))
        ids = torch.arange(9)
        model = ag.torch.quantize_(make(), embeddings="nvfp4", calibration=[ids])
        safetensors.torch.save_file(model.state_dict(), {str(tmp_path / "model.safetensors")!r})
        print(ag.torch.load_(make(), {str(tmp_path)!r})(ids).equal(model(ids)))
        try:
            ag.torch.Config
        except ag.Unsupported as error:
            print("anygemm[models]" in str(error))
    """)
    assert printed == ["True", "True"]


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_loading_holds_one_block_at_full_size(tmp_path, monkeypatch, is_calibrated):
    def held():
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and each.is_cpu)
        return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

    def spy(self, place, *args):
        if place.name.endswith(("2.mlp.up_proj.weight", "7.mlp.up_proj.weight")):
            peaks.append(held() - before)
        return rounded(self, place, *args)

    original = build("LlamaForCausalLM", num_hidden_layers=8, hidden_size=128, intermediate_size=128)
    original.save_pretrained(tmp_path)
    config = ag.torch.Config(method="absmax", calibration=[TOKENS] if is_calibrated else None)
    gc.collect()
    peaks, before, rounded = [], held(), Rounding.round
    monkeypatch.setattr(Rounding, "round", spy)
    model = type(original).from_pretrained(tmp_path, quantization_config=config)
    hessians = 7 * 128 * 128 * 4 * is_calibrated
    assert len(peaks) == 2
    assert max(peaks) < size_of(model) + size_of(original.model.layers[0]) + hessians


def test_calibration_gives_each_layer_the_sum_over_all_unpadded_inputs(monkeypatch):
    model, expected, got = build("LlamaForCausalLM").train(), {}, {}
    mask = (torch.arange(7) < torch.tensor([[7], [3]])).long()
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, x, n=f"{name}.weight": expected.update({n: expected.get(n, 0) + x[0][0].T @ x[0][0]})
        )
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    for tokens in (TOKENS[:1], TOKENS[1:, :3], TOKENS[:1] + 1):
        model(tokens)
    for hook in hooks:
        hook.remove()
    rounded = Rounding.round
    monkeypatch.setattr(Rounding, "round", lambda *args: got.update({args[1].name: args[3]}) or rounded(*args))
    ag.torch.quantize_(model, calibration=[{"input_ids": TOKENS, "attention_mask": mask}, TOKENS[:1] + 1])
    assert got.keys() == expected.keys()
    for name, hessian in expected.items():
        torch.testing.assert_close(got[name], hessian + 0.3 * hessian.diag().diag(), rtol=1e-3, atol=1e-6)
    assert model.training
    assert "anygemm" not in str(threading.enumerate())


def test_layers_and_experts_that_no_input_reaches_are_still_rounded():
    model = build("LlavaForConditionalGeneration")
    full = outputs_of(model)
    with pytest.warns(UserWarning, match="never called the layers of 14 weights, such as '.*vision"):
        ag.torch.quantize_(model, "int8", calibration=[TOKENS])
    assert distance(outputs_of(model), full) < 0.03
    model = build("MixtralForCausalLM")
    before = model.model.layers[0].mlp.experts.down_proj.detach()
    ag.torch.quantize_(model, "int8", method="search", calibration=[TOKENS[:1, :1]])
    assert max(map(distance, model.model.layers[0].mlp.experts.down_proj.weight, before)) < 0.03


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": []}, ag.InvalidProblem, "calibration is empty"),
        ({"calibration": iter([TOKENS[:0]])}, ag.InvalidProblem, "calibration is empty"),
        ({"calibration": TOKENS}, ag.InvalidProblem, "calibration is a Tensor"),
        ({"calibration": ["some text"]}, ag.InvalidProblem, r"calibration\[0\] is a str"),
        ({"calibration": [TOKENS, TOKENS + 1000]}, IndexError, "out of range"),
        ({"calibration": [{"inputs_embeds": torch.full((1, 2, 64), torch.nan)}]}, ag.InvalidProblem, "NaN.*layers.0"),
        ({"method": "best"}, ag.InvalidProblem, "method is 'best'"),
        ({"embeddings": "float32"}, ag.InvalidProblem, "format is float32"),
    ],
)
def test_after_an_error_the_model_is_unchanged(options, error, message):
    model = build("MixtralForCausalLM")
    before = outputs_of(model)
    with pytest.raises(error, match=message):
        ag.torch.quantize_(model, **options)
    assert not [module for module in model.modules() if "forward" in vars(module)]
    assert torch.equal(outputs_of(model), before)
    assert "anygemm" not in str(threading.enumerate())


def test_an_error_while_loading_is_ours(tmp_path):
    model = build("LlamaForCausalLM")
    model.model.layers[1].mlp.up_proj.weight.data[2, 3] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ag.InvalidProblem, match=r"layers\.1\.mlp\.up_proj\.weight' holds inf at \[2, 3\]"):
        type(model).from_pretrained(tmp_path, quantization_config=ag.torch.Config())
    with pytest.raises(ag.InvalidProblem, match="'head', which matches nothing"):
        type(model).from_pretrained(tmp_path, quantization_config=ag.torch.Config(skip="head"))


def test_config_defaults_and_a_checkpoint_of_pickles(tmp_path):
    original = build("LlamaForCausalLM").bfloat16()
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    config = ag.torch.Config(calibration=[inputs_of(original)])
    model = type(original).from_pretrained(tmp_path, quantization_config=config, dtype=torch.bfloat16)
    assert 8 * size_of(model.lm_head) / model.lm_head.weight.numel() == 4.5
    assert (config.method, config.block, model.config.quantization_config.calibration) == ("search", (1, 32), None)
    assert ag.torch.Config.from_dict(config.to_dict()) == config != ag.torch.Config("mxfp4")
    assert model.float().lm_head.weight.dtype == torch.float32
