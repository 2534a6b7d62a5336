"""The norms of a quantized model run as one operation, with the values and gradients that they had."""

import copy
import pickle

import pytest
import torch
from support.families import build, distance, outputs_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import anygemm as ag

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


@pytest.fixture
def fused_rows(monkeypatch):
    """The shape of each input to the one operation."""
    shapes, real = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda x, *others: shapes.append(x.shape) or real(x, *others))
    return shapes


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(64) + 0.5), 0.25

    def forward(self, x):
        y = x.to(torch.float32)
        return self.weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class RoundedOnce(Norm):
    def forward(self, x):
        y = x.float()
        return (y * (torch.pow(y, 2).mean(dim=-1, keepdim=True) + self.eps).rsqrt() * self.weight).type_as(x)


class StaysWide(Norm):
    def forward(self, x):
        y = x.float()
        return self.weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.eps))


class Truncated(Norm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(torch.int32)


class OverTokens(Norm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + self.eps))


class AroundOne(Norm):
    def normalized(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self.normalized(x.float()) * (1.0 + self.weight.float())).type_as(x)


class AroundTwo(AroundOne):
    def forward(self, x):
        return (2 + self.weight) * self.normalized(x)


def pair(kind, device="cpu", dtype=torch.float32):
    """A norm that stands before a quantized layer, a plain copy, and an input."""
    torch.manual_seed(0)
    model = nn.Sequential(kind(), nn.Linear(64, 64)).to(device, dtype)
    plain = copy.deepcopy(model[0])
    return ag.torch.quantize_(model, block=(1, 32))[0], plain, torch.randn(3, 5, 64).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [Norm, RoundedOnce, StaysWide, Truncated, OverTokens, AroundOne, AroundTwo])
def test_only_the_same_norm_is_fused(kind, dtype, fused_rows, device):
    norm, plain, x = pair(kind, device, dtype)
    is_same = kind in (Norm, RoundedOnce, AroundOne) or (kind, dtype) == (StaysWide, torch.float32)
    is_fused = is_same and dtype != torch.float64
    torch.testing.assert_close(norm(x), plain(x), rtol=is_fused * 4 * torch.finfo(dtype).eps, atol=0)
    assert (x.shape in fused_rows) == is_fused


def test_gradients_from_a_first_call_that_is_checkpointed(device):
    norm, plain, x = pair(Norm, device)
    x, seed = x.requires_grad_(), torch.randn_like(x)
    got = torch.autograd.grad(checkpoint(norm, x, use_reentrant=False), [x, norm.weight], seed)
    torch.testing.assert_close(got, torch.autograd.grad(plain(x), [x, plain.weight], seed))


def test_unusual_inputs_run_as_they_are_written():
    norm, plain, x = pair(Norm)
    for each in (x.transpose(0, 1), x[:0], x.bfloat16(), x[..., :1].contiguous(), x[0, 0, 0]):
        torch.testing.assert_close(norm(each), plain(each), rtol=0, atol=0, check_stride=True)


def test_later_changes_and_copies():
    norm, plain, x = pair(Norm)
    norm(x)
    for each in (norm, plain):
        each.eps, each.weight = 4.0, nn.Parameter(torch.arange(64.0))
        each.register_forward_hook(lambda module, inputs, result: -result)
    torch.testing.assert_close(norm(x), plain(x))
    norm, plain, x = pair(Norm)
    torch.testing.assert_close(pickle.loads(pickle.dumps(norm))(x), plain(x))


def test_a_method_that_is_replaced(monkeypatch):
    norm, plain, x = pair(AroundOne)
    norm(x)
    monkeypatch.setattr(AroundOne, "normalized", lambda self, x: -x)
    assert torch.equal(norm(x), plain(x))


def test_a_skipped_block_keeps_its_norms_and_dequantizing_restores_all(fused_rows):
    model = build("Qwen3MoeForCausalLM")
    kinds = [type(each) for name, each in model.named_modules() if "norm" in name]
    ag.torch.quantize_(model, block=(1, 32), skip=["layers.0"])
    with torch.no_grad():
        got = outputs_of(model)
        assert sum(len(shape) > 2 for shape in fused_rows) == len(kinds) - 4
        assert distance(got, outputs_of(ag.torch.dequantize_(model))) < 1e-4
    assert [type(each) for name, each in model.named_modules() if "norm" in name] == kinds
