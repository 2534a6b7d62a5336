"""`ag.torch.export`, read back by transformers with compressed-tensors."""

import json
import os

import pytest
import torch
from support.families import build, distance, outputs_of
from support.processes import run_python

import anygemm as ag

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:these weights stay", "error:.*misreads")

SCHEMES = {
    "int4": {"block": (1, 32), "method": "search"},
    "partial groups": {},
    "uint4": {"weights": "uint4", "block": (1, 32), "zero_point": True, "scale_format": "float16"},
    "int3": {"weights": "int3", "block": (1, 32), "zero_point": True},
    "int8 whole": {"weights": "int8", "block": None},
    "int8 both": {"weights": "int8", "block": (1, -1), "activations": "int8"},
    "fp8 both": {"weights": "fp8", "block": (1, -1), "activations": "fp8"},
    "fp8 squares": {"weights": "fp8", "block": (32, 32)},
    "mxfp4": {"weights": "mxfp4"},
    "mxfp8": {"weights": "mxfp8"},
    "nvfp4": {"weights": "nvfp4"},
}
OTHERS = ["Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "MixtralForCausalLM"]
OTHERS += ["BertForSequenceClassification", "ViTForImageClassification", "LlavaForConditionalGeneration"]


@pytest.mark.parametrize(
    ("family", "scheme"), [*(("LlamaForCausalLM", each) for each in SCHEMES), *((each, "int4") for each in OTHERS)]
)
def test_an_exported_model_gives_the_same_outputs(tmp_path, family, scheme):
    is_half = scheme in ("mxfp4", "mxfp8", "nvfp4")  # They decode these to bfloat16, whatever the model's type.
    model = ag.torch.quantize_(build(family).to(torch.bfloat16 if is_half else torch.float32), **SCHEMES[scheme])
    expected = outputs_of(model)
    ag.torch.export(model, tmp_path)
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    # Their activations have another rule for scales.
    tolerance = 0.06 if "both" in scheme else 0.02 if is_half else 1e-4
    assert distance(outputs_of(theirs), expected) < tolerance
    ours = ag.torch.from_pretrained(tmp_path, activations=SCHEMES[scheme].get("activations"))
    assert distance(outputs_of(ours), expected) < (0.02 if is_half else 1e-5)
    assert torch.equal(outputs_of(model), expected)
    assert model.config.quantization_config.quant_method == "anygemm"


def test_two_schemes_generate_the_same_tokens_with_no_anygemm(tmp_path):
    model = ag.torch.quantize_(build("LlamaForCausalLM"), block=(1, 32), skip="mlp")
    ag.torch.export(ag.torch.quantize_(model, "int8", block=(1, -1)), tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]) == 2
    tokens = run_python(f"""
        sys.modules["anygemm"] = None
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        assert "anygemm.torch" not in sys.modules
        print(*model.generate(torch.tensor([[3, 4]]), max_new_tokens=8)[0].tolist())
    """)
    assert list(map(int, tokens)) == model.generate(torch.tensor([[3, 4]]), max_new_tokens=8)[0].tolist()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("LlamaForCausalLM", {"weights": "nf4"}, "no nf4 weights"),
        ("LlamaForCausalLM", {"weights": "mxfp6"}, "no e2m3 weights"),
        ("LlamaForCausalLM", {"weights": "nvfp4", "activations": "nvfp4"}, "no nvfp4 activations"),
        ("LlamaForCausalLM", {"block": (1, 30)}, "no partial groups, and 30"),
        ("LlamaForCausalLM", {"embeddings": "int8"}, "embed_tokens.*embeddings"),
        ("GPT2LMHeadModel", {}, "c_attn.*Conv1D"),
        ("GptOssForCausalLM", {}, "experts.*not stacks"),
    ],
)
def test_a_scheme_that_the_format_lacks_is_refused_by_name(tmp_path, family, options, message):
    with pytest.raises(ag.Unsupported, match=message):
        ag.torch.export(ag.torch.quantize_(build(family), **options), tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_experts_that_transformers_would_misread_give_a_warning(tmp_path):
    model = ag.torch.quantize_(build("MixtralForCausalLM"), "nvfp4")
    with pytest.warns(UserWarning, match="misreads experts"):
        ag.torch.export(model, tmp_path)
    assert distance(outputs_of(ag.torch.from_pretrained(tmp_path)), outputs_of(model)) < 1e-5


def test_bad_arguments(tmp_path):
    model = build("LlamaForCausalLM")
    with pytest.raises(ag.InvalidProblem, match="no quantized layer"):
        ag.torch.export(model, tmp_path)
    with pytest.raises(ag.InvalidProblem, match="model is a LlamaMLP"):
        ag.torch.export(model.model.layers[0].mlp, tmp_path)
    (tmp_path / "mine").touch()
    with pytest.raises(ag.InvalidProblem, match="never replaces"):
        ag.torch.export(ag.torch.quantize_(model), tmp_path)
