"""The trainable layer: its three products, the ways in which PyTorch runs it, swapping and freezing."""

import copy
import io
import itertools

import pytest
from support.devices import cuda_torch

import anygemm as ag
from anygemm.formats.quantizing import RECIPES

torch = pytest.importorskip("torch")
nn = torch.nn

ROLES = ("weights", "activations", "gradients")
OWN_FLOAT, OWN_BOOK = ag.Format.from_fields(3, 1), ag.Format.from_values([-4, -2, -1, -0.25, 0, 0.25, 1, 2, 4])
STOCHASTIC = {"gradient_rounding": "stochastic"}


def all_in(format, **others):
    return dict.fromkeys(ROLES, format) | others


OPTIONS = {
    "fp8": all_in("e4m3", gradients="e5m2"),
    "int8": all_in("int8"),
    "squares": all_in("e4m3", block=(32, 32)),
    "whole": all_in("e4m3", block=None),
    "groups": all_in("int8", weights="int4", block=(1, 32)),
    "mxfp4": all_in("mxfp4", **STOCHASTIC),
    "mxfp6": all_in("mxfp6"),
    "nvfp4": all_in("nvfp4", **STOCHASTIC),
    "own": all_in(OWN_FLOAT, weights=OWN_BOOK),
    "weights alone": all_in(None, weights="int4"),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        cuda_torch()
    torch.manual_seed(0)
    return request.param


def network(device="cpu", **options):
    model = nn.Sequential(nn.Linear(40, 72), nn.ReLU(inplace=True), nn.Linear(72, 24, bias=False)).to(device)
    return ag.torch.quantize_training_(model, **options)


def results_of(model, x, gradient, run=None):
    """The result, and the gradients of `x` and of each parameter."""
    x = x.clone().requires_grad_()
    result = (run or model)(x)
    return [result, *torch.autograd.grad(result, [x, *model.parameters()], gradient.to(result.dtype))]


def batch(device, tokens=50):
    return torch.randn(tokens, 40, device=device), torch.randn(tokens, 24, device=device)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def rounded(x, role, options, seed, axis):
    """The values that a product along `axis` multiplies, by the public `quantize`."""
    format, block, dice = options[role], options.get("block", (1, -1)), {}
    if format is None:
        return x.double()
    if role != "weights":
        block = (1, block[1] if block and block[0] > 1 else -1)
    if role == "gradients" and "gradient_rounding" in options:
        dice = {"rounding": "stochastic", "seed": seed}
    block = None if format in RECIPES or not block else block if axis == -1 else block[::-1]
    return ag.dequantize(ag.quantize(x, format, block=block, axis=axis, **dice), "float64")


def assert_product(got, a, b, bias=0):
    """The slack is for sums in fp8's accumulator and for scaled operands in bfloat16, both on a GPU."""
    slack = 2.0**-7 if got.is_cuda else 2.0**-18
    assert ((got - (a @ b + bias)).abs() <= slack * (a.abs() @ b.abs() + abs(bias))).all()


@pytest.mark.parametrize("name", OPTIONS)
def test_each_product_quantizes_along_its_own_k(name, device):
    options = OPTIONS[name]
    layer = ag.torch.TrainableLinear(72, 136, device=device, **options)
    # Lines of unlike sizes, so that scales along the wrong axis show.
    x, gradient = (
        torch.randn(150, size).mul(torch.randn(size).exp()).mul(torch.randn(150, 1).exp()).to(device)
        for size in (72, 136)
    )
    torch.manual_seed(1)
    seed = torch.randint(2**62, (1,), device=device).item()
    torch.manual_seed(1)
    result, for_x, for_weight, for_bias = results_of(layer, x.view(3, 50, 72), gradient.view(3, 50, 136))

    matrices = dict(zip(ROLES, (layer.weight.detach(), x, gradient), strict=True))
    rows, columns = ({role: rounded(matrices[role], role, options, seed, axis) for role in ROLES} for axis in (-1, -2))
    assert_product(result.view(150, 136), rows["activations"], rows["weights"].T, layer.bias)
    assert_product(for_x.view(150, 72), rows["gradients"], columns["weights"])
    assert_product(for_weight, columns["gradients"].T, columns["activations"])
    torch.testing.assert_close(for_bias, gradient.sum(0))


def test_a_fine_format_agrees_with_pytorch_and_with_finite_differences(device):
    plain = nn.Linear(40, 24, device=device, dtype=torch.float64)
    layer = ag.torch.quantize_training_(nn.Sequential(copy.deepcopy(plain)), **all_in("int16"))
    x, gradient = (each.double() for each in batch(device))
    torch.testing.assert_close(results_of(layer, x, gradient), results_of(plain, x, gradient), rtol=0, atol=2e-3)

    def run(x, weight, bias):
        return torch.func.functional_call(layer, {"0.weight": weight, "0.bias": bias}, x)

    # The product is linear in each argument, so a step far above the rounding is exact.
    inputs = [x[:2].requires_grad_(), plain.weight, plain.bias]
    assert torch.autograd.gradcheck(run, inputs, eps=1, atol=1e-3, fast_mode=True)


@pytest.mark.parametrize("wanted", [each for each in itertools.product([False, True], repeat=3) if any(each)], ids=str)
def test_any_of_the_three_gradients_may_be_wanted(wanted, device):
    layer, (x, gradient) = ag.torch.TrainableLinear(40, 24, device=device), batch(device)
    expected = results_of(layer, x, gradient)[1:]
    leaves = [each.requires_grad_(is_wanted) for each, is_wanted in zip((x, *layer.parameters()), wanted, strict=True)]
    layer(x).backward(gradient)
    assert_equal([each.grad for each in leaves], [e if w else None for e, w in zip(expected, wanted, strict=True)])


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (1, 40)])
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_vectors_empty_batches_and_repeated_gradients(name, shape, device):
    layer = ag.torch.TrainableLinear(40, 24, device=device, **OPTIONS[name])
    x = torch.randn(shape, device=device, requires_grad=True)
    result = layer(x)
    result.sum().backward()
    assert (result.shape, x.grad.shape) == ((*shape[:-1], 24), shape)
    expected = x.detach().reshape(-1, 40).sum(0).expand(24, 40)
    torch.testing.assert_close(layer.weight.grad, expected, rtol=0.1, atol=1e-3)


def test_stochastic_gradients_are_unbiased_and_follow_the_seed(device):
    options, (x, gradient) = all_in(None, weights="int16", gradients="e2m1"), batch(device)
    layer = ag.torch.TrainableLinear(40, 24, device=device, **options, **STOCHASTIC)
    draws = torch.stack([results_of(layer, x, gradient)[2] for _ in range(100)])
    assert ((draws.mean(0) - gradient.T @ x).abs() < 6 * draws.std(0) / 10).all()
    repeats = [(torch.manual_seed(5), results_of(layer, x, gradient))[1] for _ in range(2)]
    assert_equal(*repeats)


def test_an_overflow_reaches_the_weights_gradient_where_a_scaler_looks(device):
    layer, (x, gradient) = ag.torch.TrainableLinear(40, 24, device=device), batch(device)
    gradient[3, 5] = torch.inf
    _, for_x, for_weight, _ = results_of(layer, x, gradient)
    assert (~for_weight.isfinite()).all(1).nonzero().tolist() == [[5]]
    assert (~for_x.isfinite()).all(1).nonzero().tolist() == [[3]]


def test_autocast_narrows_the_inputs_but_not_the_master_weight(device):
    layer, (x, gradient) = ag.torch.TrainableLinear(40, 24, device=device), batch(device)
    with torch.autocast(device, torch.bfloat16):
        got = results_of(layer, x, gradient)
    assert [each.dtype for each in got] == [torch.bfloat16, *[torch.float32] * 3]
    expected = results_of(layer, x.bfloat16(), gradient)
    assert_equal(got, [expected[0], expected[1].float(), *expected[2:]])
    assert (got[2] != got[2].bfloat16()).any()


def test_only_codes_and_scales_are_kept_for_the_backward_pass():
    layer, kept = ag.torch.TrainableLinear(40, 24), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        layer(torch.randn(50, 40, requires_grad=True))
    assert sum(kept) == 40 * (50 + 4) + 40 * (24 + 4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_bit(is_reentrant, device):
    model, (x, gradient) = network(device, **OPTIONS["mxfp4"]), batch(device)
    torch.manual_seed(1)
    expected = results_of(model, x, gradient)
    torch.manual_seed(1)
    result = torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=is_reentrant)
    result.backward(gradient)
    assert_equal([result, x.grad, *(each.grad for each in model.parameters())], expected)


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "own", "weights alone"])
def test_compiling_changes_no_bit_for_any_number_of_tokens(name, device):
    torch.compiler.reset()
    model = network(device, **OPTIONS[name])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((50, "default"), (37, "fail_on_recompile")):
        x, gradient = batch(device, tokens)
        with torch.compiler.set_stance(stance):
            both = [(torch.manual_seed(1), results_of(model, x, gradient, run))[1] for run in (compiled, model)]
        assert_equal(*both)


def test_compiling_with_autocast_and_checkpointing(device):
    torch.compiler.reset()
    model, (x, gradient) = network(device, **OPTIONS["mxfp4"]), batch(device)

    def run(x):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_equal(*[(torch.manual_seed(1), results_of(model, x, gradient, each))[1] for each in (compiled, run)])
    with torch.no_grad():
        assert_equal(compiled(x), run(x))


@pytest.mark.gpu
def test_inductor_gives_the_eager_results():
    cuda_torch().compiler.reset()
    model, (x, gradient) = network("cuda", **OPTIONS["mxfp6"]), batch("cuda")
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(results_of(model, x, gradient, compiled), results_of(model, x, gradient))


@pytest.mark.gpu
def test_a_replayed_graph_draws_afresh():
    with cuda_torch().cuda.stream(stream := torch.cuda.Stream()):
        model, (x, gradient) = network("cuda", **STOCHASTIC), batch("cuda")
        expected = [each.detach() for each in results_of(model, x, gradient)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            got = results_of(model, x, gradient)
        first, second = [(graph.replay(), got[-1].clone())[1] for _ in range(2)]
        assert_equal(got[0], expected[0])
        assert not torch.equal(first, second)
        assert (first - expected[-1]).norm() < 0.15 * expected[-1].norm()


def test_distributed_data_parallel_averages_the_ranks_gradients(device):
    """One real rank, and a hook that stands for a second, whose gradients are zero."""
    model, (x, gradient) = network(device), batch(device)
    expected = [each / 2 for each in results_of(model, x, gradient)[2:]]

    def average(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        parallel.register_comm_hook(None, average)
        for _ in range(2):  # The second step raises if a parameter got no gradient in the first.
            model.zero_grad()
            parallel(x).backward(gradient)
            assert_equal([each.grad for each in model.parameters()], expected)
    finally:
        torch.distributed.destroy_process_group()


def test_swapping_keeps_parameters_hooks_and_state():
    model, seen = nn.Sequential(nn.Linear(40, 72), nn.Linear(72, 72), nn.Linear(72, 24)), []
    model[0].register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert ag.torch.quantize_training_(model, weights="MXFP4", skip="1") is model
    assert [isinstance(each, ag.torch.TrainableLinear) for each in model] == [True, False, True]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert_equal(model.state_dict(), state)
    model(batch("cpu")[0])
    assert len(seen) == 1
    assert "weights=mxfp4, activations=e4m3" in repr(model[0])
    assert "weights=int8" in repr(ag.torch.quantize_training_(model, weights="int8")[0])


def test_a_pickled_or_meta_model_works():
    model, (x, _) = network(**OPTIONS["own"]), batch("cpu")
    torch.save(model, file := io.BytesIO())
    assert_equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))
    shapes = [each.shape for each in results_of(model.to("meta"), *batch("meta"))]
    assert shapes == [(50, 24), (50, 40), (72, 40), (72,), (24, 72)]


def test_an_encoder_calls_its_layers_in_eval_too():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 2, 72, 0, batch_first=True), 1)
    ag.torch.quantize_training_(encoder, **all_in(None, weights="int2"))
    x, padding = torch.randn(2, 5, 40), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(x, src_key_padding_mask=padding)[~padding], expected[~padding])


@pytest.mark.parametrize("name", OPTIONS)
def test_freezing_keeps_the_results(name, device):
    layer, (x, _) = ag.torch.TrainableLinear(40, 72, device=device, **OPTIONS[name]), batch(device)
    model, expected = nn.Sequential(layer, nn.Linear(72, 3)), layer(x)
    assert ag.torch.freeze_(model) is model
    assert [type(each) for each in model] == [ag.torch.Linear, nn.Linear]
    # The same codes and scales, though another kernel may multiply them.
    torch.testing.assert_close(model[0](x), expected, rtol=0, atol=1e-2 if device == "cuda" else 1e-5)


def test_a_trained_model_can_be_quantized_to_other_formats():
    model, (x, _) = network(), batch("cpu")
    plain = nn.Sequential(nn.Linear(40, 72), nn.ReLU(), nn.Linear(72, 24, bias=False))
    plain.load_state_dict(model.state_dict())
    assert_equal(ag.torch.quantize_(model, "int4")(x), ag.torch.quantize_(plain, "int4")(x))


def test_a_transformer_trains_freezes_and_reloads(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    ag.torch.quantize_training_(model, skip="lm_head").gradient_checkpointing_enable()
    optimizer, tokens, losses = torch.optim.Adam(model.parameters(), 0.01), torch.randint(50, (2, 16)), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    expected = model.eval()(tokens).logits
    ag.torch.freeze_(model).save_pretrained(tmp_path)
    torch.testing.assert_close(ag.torch.from_pretrained(tmp_path, dtype=torch.float32)(tokens).logits, expected)


def test_weights_outside_linear_layers_are_reported():
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D
    with pytest.warns(UserWarning, match="such as '1.weight', belong to no nn.Linear"):
        ag.torch.quantize_training_(nn.Sequential(nn.Linear(4, 4), conv(4, 4)))
    with pytest.raises(ag.Unsupported, match=r"no nn\.Linear to train"):
        ag.torch.quantize_training_(nn.Sequential(conv(4, 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": None}, "weights is None"),
        ({"activations": "float32"}, "activations is 'float32'"),
        ({"gradients": "fp9"}, "gradients is 'fp9'"),
        ({"block": (0, 4)}, "block"),
        ({"weights": "mxfp4", "block": (1, 64)}, "mxfp4 has blocks of its own"),
        ({"gradient_rounding": "up"}, "gradient_rounding is 'up'"),
        ({"gradients": None, **STOCHASTIC}, "gradients is None"),
        ({"skip": "absent"}, "matches nothing"),
    ],
)
def test_bad_options_leave_the_model_alone(options, message):
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.torch.quantize_training_(model, **options)
    assert type(model[0]) is nn.Linear


def test_bad_inputs_and_models_are_named():
    layer = ag.torch.TrainableLinear(40, 24)
    for x, message in [
        (torch.ones(3, 41), r"shape \(3, 41\)"),
        (torch.ones(3, 40, dtype=torch.int32), "torch.int32"),
        (torch.ones(3, 40).to_sparse(), "sparse"),
        (torch.ones(3, 40, device="meta"), "x is on meta"),
    ]:
        with pytest.raises(ag.InvalidProblem, match=message):
            layer(x)
    with pytest.raises(ag.InvalidProblem, match="no TrainableLinear"):
        ag.torch.freeze_(nn.Sequential(nn.Linear(4, 4)))
    layer.weight.data[1, 2] = torch.nan
    with pytest.raises(ag.InvalidProblem, match=r"holds nan at \[1, 2\]"):
        ag.torch.freeze_(nn.Sequential(layer))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_forward_mode_raises(is_frozen):
    layer, (x, _) = ag.torch.TrainableLinear(40, 24).requires_grad_(not is_frozen), batch("cpu")
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ag.Unsupported, match="no forward-mode"):
        layer(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.parametrize("backend", [None, "eager"])
def test_second_derivatives_raise(backend):
    torch.compiler.reset()
    x, model = torch.randn(3, 40, requires_grad=True), network()
    run = torch.compile(model, fullgraph=True, backend=backend) if backend else model
    with pytest.raises(ag.Unsupported, match="no second derivative"):
        torch.autograd.grad(run(x).sum(), x, create_graph=True)


def test_transforms_raise():
    with pytest.raises(ag.Unsupported, match=r"torch\.func"):
        torch.vmap(network())(torch.randn(3, 40))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_has_every_gradient():
    model, (x, gradient) = network(), batch("cpu")
    assert_equal(results_of(torch.jit.trace(model, 2 * x), x, gradient), results_of(model, x, gradient))


def test_an_exported_model_refuses_a_gradient_that_it_was_not_recorded_with():
    model, (x, gradient) = network(), batch("cpu")
    recorded = torch.export.export(model, (2 * x,)).module()
    assert_equal(*(torch.autograd.grad(each(x), [*each.parameters()], gradient) for each in (recorded, model)))
    with pytest.raises(ag.Unsupported, match="exported without this gradient"):
        results_of(recorded, x, gradient)
