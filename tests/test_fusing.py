"""Layers that run together give what they give apart, and nothing else about their model changes."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.devices import cuda_torch
from support.families import FAMILIES, TOKENS, build, distance, inputs_of, outputs_of, size_of
from torch import nn
from torch.nn import functional

import anygemm as ag
from anygemm.torch import products

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay")


@pytest.fixture
def fused_calls(monkeypatch):
    """The weights and the activation of each call that has more than one product and nothing else."""
    calls, dispatch = [], ag.torch.operators.multiply

    def noting(form, *arguments):
        calls.append((len(form.layouts), form.activation))
        return dispatch(form, *arguments)

    monkeypatch.setattr(ag.torch.operators, "multiply", noting)
    return calls


class Block(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(64, 64, bias=bias) for _ in range(3))
        self.act_fn, self.factor = nn.SiLU(), 2.0

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * self.factor


class Swapped(Block):
    def forward(self, x):
        return self.gate_proj(x) * functional.gelu(self.up_proj(x))


class Clamped(Block):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x).clamp(max=0.5)) * self.up_proj(x)


class Reused(Block):
    def forward(self, x):
        y = self.gate_proj(x)
        return self.act_fn(y) + y


class Tanh(Block):
    def forward(self, x):
        return functional.gelu(self.gate_proj(x), approximate="tanh")


class Overwritten(Block):
    def forward(self, x):
        x = alias = x.clone()
        gate = self.gate_proj(x)
        alias += 1
        return self.act_fn(gate) * self.up_proj(x)


class SecretlyOverwritten(Block):
    def forward(self, x):
        x = alias = x.clone()
        gate = self.gate_proj(x)
        functional.relu(alias, True)
        return gate + self.up_proj(x)


class Halves(Block):
    def forward(self, x):
        up, gate = self.up_proj(x).chunk(2, dim=-1)
        return gate.relu() * up


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.act_fn(self.gate_proj(x)) * self.calls


class Viewing(Block):
    def forward(self, x, rows=None):
        return self.gate_proj(x).view(-1), self.up_proj(x).view(-1), self.down_proj(x).view(-1)


def pair(module, device="cpu", **options):
    """The module quantized, and a plain one with the same values."""
    torch.manual_seed(0)
    model = ag.torch.quantize_(nn.Sequential(module), block=(1, 32), **options).to(device).eval()
    return model, ag.torch.dequantize_(copy.deepcopy(model)), torch.randn(3, 5, 64, device=device)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Block, [(2, "silu")]),
        (lambda: Block(bias=True), [(2, None)]),
        (Swapped, [(2, "gelu")]),
        (Clamped, [(2, None)]),
        (Reused, []),
        (Tanh, []),
        (Overwritten, []),
        (SecretlyOverwritten, [(2, None)]),
        (Halves, [(2, "relu")]),
        (Counting, []),
        (Viewing, [(3, None)]),
        (
            lambda: nn.Sequential(nn.Linear(64, 96), nn.ReLU(True), nn.Linear(96, 8), nn.GELU()),
            [(1, "relu"), (1, "gelu")],
        ),
    ],
)
@torch.no_grad()
def test_only_what_a_module_computes_is_fused(make, expected, fused_calls, device):
    model, plain, x = pair(make(), device)
    for each in (x, x[:1, :1], x[:, ::2], x[0, 0]):
        fused_calls.clear()
        torch.testing.assert_close(model(each), plain(each), atol=1e-5, rtol=1e-4)
        assert fused_calls == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_the_same_from_its_first_call(name, device):
    model = ag.torch.quantize_(build(name), block=(1, 32)).to(device)
    size, first = size_of(model), outputs_of(model)
    assert torch.equal(outputs_of(model), first)
    assert distance(first, model(**inputs_of(model))[0].detach().cpu()) < 1e-5  # With gradients, nothing is fused.
    assert size_of(model) == size


@pytest.mark.parametrize("activations", [None, "int8", "mxfp4"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM"])
def test_the_calls_of_a_decoder(name, activations, fused_calls, device):
    model = ag.torch.quantize_(build(name, num_hidden_layers=1), "int8", (1, -1), activations).to(device)
    got = outputs_of(model)
    assert fused_calls == [(3, None)] * name.startswith("Llama") + [(2, "silu")]
    assert distance(got, model(**inputs_of(model))[0].detach().cpu()) < (0.02 if activations else 1e-5)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM", "BertForSequenceClassification"])
@torch.no_grad()
def test_the_compiler_keeps_the_fusions(name, device):
    model, seen = ag.torch.quantize_(build(name, num_hidden_layers=1)).to(device), []
    expected = outputs_of(model)

    def backend(graph, inputs):
        seen.extend(f"{node.target}{node.args}" for node in graph.graph.nodes)
        return graph

    torch._dynamo.reset()
    got = torch.compile(model, fullgraph=True, backend=backend)(TOKENS.to(device))[0]
    # Traced, BERT gives its attention a mask and a norm runs as it is written, so a GPU takes other kernels.
    assert distance(got.cpu(), expected) < 1e-5 if device == "cuda" else torch.equal(got, expected)
    assert not any("\\n" in each for each in seen)  # Inductor copies these into comments.
    assert sum("anygemm.multiply" in each for each in seen) == (1 if name.startswith("Phi") else 2)


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "act_fn", "down_proj"])
@pytest.mark.parametrize("hooked_first", [False, True])
@torch.no_grad()
def test_hooks_run_once_and_take_effect(child, hooked_first):
    (model, plain, x), seen = pair(Block()), []
    if not hooked_first:
        model(x)
    for each in (model, plain):
        getattr(each[0], child).register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        getattr(each[0], child).register_forward_hook(lambda _, inputs, output: seen.append(output) or output * 3)
    torch.testing.assert_close(model(x), plain(x))
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


@torch.no_grad()
def test_changes_after_the_first_call_take_effect(monkeypatch):
    model, plain, x = pair(Block())
    other, other_plain, _ = pair(Block(), weights="int8")
    for change in [
        lambda block, _: setattr(block, "factor", 5.0),
        lambda block, _: setattr(block, "act_fn", nn.GELU()),
        lambda block, _: setattr(block.act_fn, "approximate", "tanh"),
        lambda block, _: setattr(block, "act_fn", nn.ReLU()),
        lambda block, source: block.up_proj.load_state_dict(source[0].up_proj.state_dict()),
        lambda block, _: setattr(block.gate_proj, "bias", nn.Parameter(torch.ones(64))),
        lambda block, _: setattr(block, "up_proj", nn.Identity()),
        lambda block, _: monkeypatch.setattr(Block, "forward", Swapped.forward),
    ]:
        model(x)
        change(model[0], other), change(plain[0], other_plain)
        torch.testing.assert_close(model(x), plain(x), atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_a_fusion_that_disagrees_is_not_used(monkeypatch):
    (model, plain, x), calls = pair(Block()), []
    monkeypatch.setattr(
        ag.torch.operators, "multiply", lambda form, *rest: calls.append(form) or wrong(products.multiply(form, *rest))
    )

    def wrong(result):
        return tuple(map(wrong, result)) if isinstance(result, tuple) else result * 1.01

    assert model(x * torch.nan).isnan().all()  # These tell nothing.
    assert not model(x * 0).any()
    for _ in range(3):
        torch.testing.assert_close(model(x), plain(x))
    assert [each.activation for each in calls] == ["silu", "silu", "silu", None]


@torch.no_grad()
def test_copies_stay_fused_and_nothing_keeps_a_model_alive(fused_calls):
    model, plain, x = pair(Block())
    assert (type(plain[0]), repr(model[0]).split()[0], isinstance(model[0], Block)) == (Block, "Block(", True)
    expected = model(x)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(x), expected)
    assert len(fused_calls) == 3
    gc.collect()
    gc.disable()
    try:
        codes = weakref.ref(model[0].up_proj.weight_codes)
        del model
        assert codes() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_bad_input_and_autocast(device):
    for module in (Block(), Viewing()):
        model, plain, x = pair(module, device)
        with pytest.raises(ag.InvalidProblem, match=r"\[\.\.\., 64\]"):
            model(x[..., :63])
        with torch.autocast(device, torch.bfloat16), torch.inference_mode():
            got, expected = model(x)[0], plain(x)[0]
        assert got.dtype is torch.bfloat16
        assert distance(got.float(), expected.float()) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "block", "activations"),
    [("int4", (1, 128), None), ("int8", (1, -1), "int8"), ("int4", (1, 128), "fp8"), ("fp8", (128, 128), "fp8")],
)
@torch.no_grad()
def test_siblings_of_unlike_widths_share_a_launch(weights, block, activations):
    cuda_torch()
    torch.manual_seed(0)
    module = Viewing()
    module.gate_proj, module.up_proj, module.down_proj = (nn.Linear(1024, each) for each in (4096, 1032, 520))
    model = ag.torch.quantize_(nn.Sequential(module).to("cuda", torch.bfloat16), weights, block, activations)
    for rows in (1, 3, 16, 45, 300, 2500):
        x = torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16)
        model(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            got = model(x)
        assert sum(each.device_type.name == "CUDA" for each in profile.events()) == 1 + bool(activations)
        for result, layer in zip(got, (module.gate_proj, module.up_proj, module.down_proj), strict=True):
            torch.testing.assert_close(result, layer(x).view(-1), atol=0.02, rtol=0.02)
