"""Quantized experts: gradients, compiling, and no wait for the GPU."""

import copy

import pytest
import torch
from support.devices import cuda_torch
from support.families import TOKENS, build, distance

import anygemm as ag

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        cuda_torch()
    return request.param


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
