"""`ag.torch.Linear` and `quantize_`, on the CPU and the GPU."""

import copy
import gc
import io

import numpy as np
import pytest
from support.devices import cuda_torch

import anygemm as ag

torch = pytest.importorskip("torch")
nn = torch.nn

SCHEMES = {
    "int4": {},
    "uint4": {"weights": "uint4", "block": (1, 64), "zero_point": True, "scale_format": "float16"},
    "int8 both": {"weights": "int8", "block": (1, -1), "activations": "int8"},
    "fp8 blocks": {"weights": "fp8", "block": (128, 128), "activations": "fp8"},
    "mxfp4": {"weights": "mxfp4"},
    "nvfp4 both": {"weights": "nvfp4", "activations": "nvfp4"},
}
ACTIVATION_BLOCKS = {"int8 both": (1, -1), "fp8 blocks": (1, 128), "nvfp4 both": None}
KINDS = [*SCHEMES, "act-order"]
INPUTS, OUTPUTS = 200, 40


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        cuda_torch()
    torch.manual_seed(0)
    return request.param


def act_order_weight(seed=0):
    random = np.random.default_rng(seed)
    codes, zero = (
        random.integers(256, size=(OUTPUTS, 100), dtype="u1"),
        random.integers(16, size=(OUTPUTS, 4), dtype="u1"),
    )
    scale, groups = random.uniform(0.005, 0.02, zero.shape).astype("f2"), random.permutation(np.arange(INPUTS) // 64)
    return ag.view(codes, "uint4", scale=scale, zero=zero, block=(1, 64), group_index=groups)


def make(kind, device, seed=0):
    """A model of one layer, and the values of its weight, worked out apart from it."""
    torch.manual_seed(seed)
    plain = nn.Linear(INPUTS, OUTPUTS, device=device)
    if kind == "act-order":
        weight = act_order_weight(seed)
        model = nn.Sequential(ag.torch.Linear(weight, plain.bias.detach().cpu())).to(device)
    else:
        options = {"weights": "int4", "block": None if "fp4" in kind else (1, 128)} | SCHEMES[kind]
        options.pop("activations", None)
        weight = ag.quantize(plain.weight.detach(), options.pop("weights"), **options)
        model = ag.torch.quantize_(nn.Sequential(plain), **SCHEMES[kind])
    return model, torch.from_numpy(np.asarray(weight)).to(device)


def assert_product(got, x, values, bias):
    """The weight and the result may each be rounded once to bfloat16."""
    x, values, bias = x.double(), values.double(), bias.double()
    bound = 2.0**-7 * (x.abs() @ values.abs().T + bias.abs())
    assert got.shape == bound.shape
    assert ((got - (x @ values.T + bias)).abs() <= bound).all()


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_layer_multiplies_by_its_quantized_weight(kind, device):
    model, values = make(kind, device)
    assert torch.equal(model[0].weight, values)
    for dtype, rows in ((torch.float32, (3,)), (torch.bfloat16, (2, 5)), (torch.bfloat16, ())):
        x = seen = torch.randn(*rows, INPUTS, device=device, dtype=dtype)
        if kind in ACTIVATION_BLOCKS:
            seen = ag.dequantize(ag.quantize(x, SCHEMES[kind]["activations"], block=ACTIVATION_BLOCKS[kind]))
        got = model(x)
        assert got.dtype == dtype
        assert_product(got, seen, values, model[0].bias)


@pytest.mark.parametrize("kind", ["int4", "int8 both"])
def test_an_expert_that_gets_no_tokens(kind, device):
    x = torch.empty(0, INPUTS, device=device, dtype=torch.bfloat16)
    assert make(kind, device)[0](x).shape == (0, OUTPUTS)


def test_an_act_order_weight_is_sorted_unless_its_groups_are_uneven():
    weight = act_order_weight()
    assert ag.torch.Linear(weight).weight_group_index is None
    scales = {"scale": weight.scale, "zero": weight.zero, "block": weight.block}
    uneven = ag.view(weight.data, "uint4", **scales, group_index=np.arange(INPUTS) % 4)
    x = torch.randn(2, INPUTS)
    assert_product(ag.torch.Linear(uneven)(x), x, torch.from_numpy(np.asarray(uneven)), torch.zeros(OUTPUTS))


@pytest.mark.parametrize("kind", ["int4", "int8 both", "act-order"])
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_gradients_reach_the_input_and_the_bias(kind, rows, device):
    model, values = make(kind, device)
    model.requires_grad_()
    x, upstream = torch.randn(*rows, INPUTS, device=device, requires_grad=True), torch.randn(*rows, OUTPUTS).to(device)
    model(x).mul_(1).backward(upstream)  # Adapters add to the result in place.
    torch.testing.assert_close(x.grad, upstream @ values)
    torch.testing.assert_close(model[0].bias.grad, upstream.reshape(-1, OUTPUTS).sum(0))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_copies_casts_and_state_dicts_keep_every_bit(kind, device):
    from safetensors.torch import load, save

    model, values = make(kind, device)
    x = torch.randn(3, INPUTS, device=device, dtype=torch.bfloat16)
    expected, pickled = model(x), io.BytesIO()
    torch.save(model, pickled)
    reloaded, from_meta = make(kind, device, seed=1)[0], make(kind, device, seed=1)[0].to("meta")
    assert not torch.equal(reloaded(x), expected)
    reloaded.load_state_dict(load(save(model.state_dict())))
    from_meta.load_state_dict(model.state_dict(), assign=True)
    unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for each in (reloaded, from_meta, unpickled, copy.deepcopy(model).cpu().double().to(device).float()):
        assert torch.equal(each(x), expected)
    assert model.bfloat16().type(torch.float16)[0].weight.dtype == torch.float16
    assert torch.equal(model.to(device, torch.float32)[0].weight, values)


def test_a_state_dict_brings_its_own_format():
    (model, _), (other, values) = make("int4", "cpu"), make("mxfp4", "cpu", seed=1)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model[0].weight, values)
    assert "weights=e2m1, block=(1, 32)" in repr(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.weight_zero"), "'0.weight' is damaged: it has no 'zero'"),
        (lambda state: state.pop("0.weight_description"), "it has no 'description'"),
        (lambda state: state.update({"0.weight_scale": state["0.weight_scale"] / 0}), "'0.weight_scale' holds NaN"),
        (lambda state: state.update({"0.weight_scale": state["0.weight_scale"].T}), "scale has shape"),
        (lambda state: state.update({"0.weight_codes": state["0.weight_codes"].half()}), "have been converted"),
        (lambda state: state.update(nn.Sequential(ag.torch.Linear(torch.ones(2, 3))).state_dict()), "0.weight"),
        (lambda state: state.clear(), "Missing.*0.weight_codes"),
    ],
)
def test_a_bad_state_dict_leaves_the_weight(change, message):
    (model, values), state = make("uint4", "cpu"), make("uint4", "cpu", seed=1)[0].state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert torch.equal(model[0].weight, values)


def test_a_compiled_model_is_one_graph_with_the_same_values_and_gradients(device):
    class Branches(nn.ModuleList):
        def forward(self, x):
            return torch.stack([model(2 * x.to(model[0].weight.dtype)) for model in self]).relu()

    model = Branches(make(kind, device)[0] for kind in ("mxfp4", "int8 both", "act-order"))
    # Inductor would take a minute to build its C++ on a small machine.
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for rows in (3, 5):
        x = torch.randn(rows, INPUTS, device=device, requires_grad=True)
        got, expected = compiled(x), model(x)
        assert torch.equal(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (got, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "int8 both", "act-order"])
@torch.no_grad()
def test_a_cuda_graph_sees_new_inputs_and_a_loaded_state(kind):
    cuda_torch()
    model, other = make(kind, "cuda")[0], make(kind, "cuda", seed=1)[0]
    x, graph = torch.randn(2, INPUTS, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@torch.no_grad()
def test_a_warm_int4_layer_holds_under_three_tenths_of_its_bfloat16_weight(device):
    def held():
        gc.collect()
        if device == "cuda":
            return torch.cuda.memory_allocated()
        storages = [
            each.untyped_storage()
            for each in gc.get_objects()
            if type(each) in (torch.Tensor, nn.Parameter) and each.is_cpu
        ]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    before = held()
    model = ag.torch.quantize_(nn.Sequential(nn.Linear(2048, 1024, device=device, dtype=torch.bfloat16)))
    for rows in (1, 300):
        model(torch.randn(rows, 2048, device=device, dtype=torch.bfloat16))
    assert 0.25 < (held() - before) / (2 * 2048 * 1024) <= 0.3
    if device == "cuda":
        model.cpu()
        assert held() <= before


@torch.no_grad()
def test_autocast_sets_the_type_of_the_product(device):
    model, x = make("int4", device)[0], torch.randn(2, INPUTS, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = model(x)
    torch.testing.assert_close(got, model(x.bfloat16()), rtol=0, atol=0)


def test_tied_skipped_shared_and_hooked_layers():
    shared, calls = nn.Linear(8, 8), []
    shared.register_forward_hook(lambda module, *_: calls.append(type(module)))
    model = nn.Sequential(nn.Embedding(5, 8), shared, shared, nn.Linear(8, 8), nn.Linear(8, 5)).eval()
    model[4].weight = model[0].weight
    ag.torch.quantize_(model, "int8", skip=["3"])
    assert [type(layer) for layer in model[1:]] == [ag.torch.Linear, ag.torch.Linear, nn.Linear, nn.Linear]
    assert (model[1] is model[2], model[1].bias is shared.bias, model[1].training) == (True, True, False)
    model(torch.tensor([1]))
    assert calls == [ag.torch.Linear] * 2


@torch.no_grad()
def test_modules_that_read_weights_still_work():
    torch.manual_seed(0)
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 1).eval()
    model = ag.torch.quantize_(copy.deepcopy(plain))
    attention = model.layers[0].self_attn
    attention.out_proj = ag.torch.Linear(ag.quantize(attention.out_proj.weight, "int4"), attention.out_proj.bias)
    for name in ("layers.0.linear1", "layers.0.linear2", "layers.0.self_attn.out_proj"):
        assert isinstance(model.get_submodule(name), ag.torch.Linear)
        plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    torch.testing.assert_close(model(x, src_key_padding_mask=padding), plain(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "write",
    [nn.init.zeros_, lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 0), lambda w: setattr(w, "data", w * -3)],
)
@pytest.mark.parametrize("kind", ["int4", "uint4", "mxfp4", "nvfp4 both", "act-order"])
def test_a_write_to_the_weight_is_rounded_again_and_not_lost(write, kind):
    (model, values), before = make(kind, "cpu"), repr(make(kind, "cpu")[0])
    write(values)
    with pytest.warns(UserWarning, match="rounded again"):
        write(model[0].weight)
    assert (model[0].weight - values).norm() <= 0.15 * values.norm()
    assert repr(model) == before


def test_a_write_that_changes_nothing_or_cannot_be_held_leaves_the_weight():
    model, values = make("uint4", "cpu")
    with pytest.warns(UserWarning, match="rounded again"):
        model[0].weight.data += 0
    with pytest.raises(ag.InvalidProblem, match="finite values"):
        model[0].weight.div_(0)
    with pytest.raises(ag.Unsupported, match="cannot be replaced"):
        model[0].weight = nn.Parameter(values)
    assert model[0].weight.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("poison", "options", "message"),
    [
        (float("nan"), {}, r"'1\.weight' holds nan at \[2, 3\]"),
        (float("inf"), {}, r"'1\.weight' holds inf"),
        (0, {"weights": "int9"}, "int9"),
        (0, {"weights": "mxfp4", "block": (1, 64)}, "block"),
        (0, {"activations": "uint8"}, "activations is 'uint8'"),
        (0, {"skip": "head"}, "'head', which matches nothing"),
        (0, {"skip": None}, "skip is None"),
        (0, {"skip": "*"}, "no nn.Linear left"),
    ],
)
def test_after_an_error_the_model_is_unchanged(poison, options, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data[2, 3] = poison
    layers = list(model)
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.torch.quantize_(model, **options)
    assert list(model) == layers


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.torch.quantize_(nn.Linear(2, 2)), "nn.Sequential"),
        (lambda: ag.torch.quantize_(nn.Sequential(nn.Linear(2, 2, device="meta"))), "meta device"),
        (lambda: ag.torch.Linear(torch.ones(2, 3), dtype="float16"), "dtype is 'float16'"),
        (lambda: ag.torch.Linear(torch.ones(2, 3, 4)), r"shape \(2, 3, 4\)"),
        (lambda: ag.torch.Linear(torch.ones(2, 3), torch.ones(3)), "bias.*use 2 floats"),
        (lambda: make("act-order", "cpu")[0](torch.ones(INPUTS + 1)), r"shape \(201,\)"),
        (lambda: make("int4", "cpu")[0](torch.ones(INPUTS, dtype=torch.int32)), "x is torch.int32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        call()


def test_the_backward_pass_uses_the_narrow_weight_for_batches_and_second_derivatives_too(monkeypatch):
    layer = ag.torch.Linear(weight := ag.quantize(torch.randn(8, 64), "int4", block=(1, 32)))
    x, values = torch.randn(64), ag.dequantize(weight)
    monkeypatch.delattr(ag.torch.operators, "dequantize")
    for vectorize in (False, True):
        torch.testing.assert_close(torch.autograd.functional.jacobian(layer, x, vectorize=vectorize), values)
    hessian = torch.autograd.functional.hessian(lambda x: layer(x).square().sum(), x)
    torch.testing.assert_close(hessian, 2 * values.T @ values, atol=1e-4, rtol=1e-4)
