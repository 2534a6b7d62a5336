"""Quantized experts: gradients, compiling, and no wait for the GPU."""

import copy

import pytest
import torch
from support.devices import cuda_torch
from support.families import TOKENS, build, distance

import anygemm as ag

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


def experts(family, device, **options):
    """A quantized module of experts, transformers' own with the same values, and arguments that leave one idle."""
    model = ag.torch.quantize_(build(family), **options).to(device)
    pair = [each.model.layers[0].mlp.experts for each in (model, ag.torch.dequantize_(copy.deepcopy(model)))]
    chosen = torch.tensor([[3, 0], [0, 1], [1, 3], [3, 0], [0, 3]], device=device)
    return *pair, (torch.randn(5, 64, device=device), chosen, torch.rand(5, 2, device=device))


@pytest.mark.parametrize("family", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
@pytest.mark.parametrize("options", [{"weights": "mxfp4"}, {"weights": "uint4", "block": (1, 32), "zero_point": True}])
def test_values_and_gradients_are_those_of_the_modules_own_forward(family, options, device):
    ours, plain, (x, chosen, shares) = experts(family, device, **options)
    inputs = x.requires_grad_(), shares.requires_grad_()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    expected = type(plain).forward.__wrapped__(plain, x, chosen, shares)
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    for module in (ours, compiled) if "zero_point" in options else (ours,):
        got = module(x, chosen, shares)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got.square().sum(), inputs), gradients)


@torch.no_grad()
def test_quantized_activations_autocast_and_no_tokens(device):
    ours, plain, arguments = experts("Qwen3MoeForCausalLM", device, weights="int8", block=(1, -1), activations="int8")
    assert 1e-4 < distance(ours(*arguments), plain(*arguments)) < 0.05
    with torch.autocast(device, torch.bfloat16):
        got = ours(*arguments)
    assert distance(got, plain(*arguments)) < 0.05
    assert ours(*(each[:0] for each in arguments)).shape == (0, 64)


def test_skipped_experts_run_beside_quantized_ones(device):
    model = ag.torch.quantize_(build("MixtralForCausalLM"), skip=["layers.0", "down_proj"]).to(device)
    plain, tokens = ag.torch.dequantize_(copy.deepcopy(model)), TOKENS.to(device)
    assert torch.equal(*(each.generate(tokens, max_new_tokens=3) for each in (model, plain)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "options", "launches"),
    [
        ("Qwen3MoeForCausalLM", torch.bfloat16, {"weights": "int4"}, 4),
        ("MixtralForCausalLM", torch.float16, {"weights": "uint4", "block": (1, 32), "zero_point": True}, 4),
        ("MixtralForCausalLM", torch.bfloat16, {"weights": "int8", "block": (1, -1), "activations": "int8"}, 7),
        ("MixtralForCausalLM", torch.bfloat16, {"weights": "fp8", "block": (128, 128), "activations": "fp8"}, None),
        ("MixtralForCausalLM", torch.float32, {"weights": "nvfp4"}, None),
        ("GptOssForCausalLM", torch.bfloat16, {"weights": "mxfp4"}, None),
    ],
)
def test_a_whole_layer_in_a_few_launches(family, dtype, options, launches):
    cuda_torch()
    sizes = {"hidden_size": 416, "intermediate_size": 384, "moe_intermediate_size": 384, "num_hidden_layers": 1}
    sizes["num_experts" if family.startswith("Qwen") else "num_local_experts"] = 11
    ours = ag.torch.quantize_(build(family, **sizes).to("cuda", dtype), **options).model.layers[0].mlp.experts
    for tokens in (1, 7, 90, 1500):
        x, shares = torch.randn(tokens, 416, device="cuda", dtype=dtype), torch.rand(3, tokens, device="cuda").T
        chosen = torch.randint(12, (tokens, 5), device="cuda")  # 11 stands for no expert.
        chosen = chosen.masked_fill(chosen == 4, 5).to(torch.int32 if tokens == 7 else torch.int64)[:, 1:4]
        expected = ours(x, chosen, shares).detach().float()  # With gradients, it takes PyTorch's operations.
        with torch.no_grad():
            first = ours(x, chosen, shares)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                got = ours(x, chosen, shares)
        assert torch.equal(got, first)
        assert got.dtype is dtype
        assert (
            (got - expected).norm(dim=1) <= (0.06 if "activations" in options else 0.02) * expected.norm(dim=1)
        ).all()
        ran = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
        assert launches is None or len(ran) == launches, ran


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
@torch.no_grad()
def test_experts_never_wait_for_the_gpu(family):
    cuda_torch()
    ours, plain, (x, chosen, shares) = experts(family, "cuda", weights="mxfp4")
    ours.bfloat16()(half := x.bfloat16(), chosen, shares)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(half, chosen, shares)
    chosen.copy_(3 - chosen)
    graph.replay()
    assert distance(y.float(), plain(x, chosen, shares)) < 0.02
