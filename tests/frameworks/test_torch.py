"""The public calls under `torch.compile`, and what is PyTorch's own about their gradients."""

import numpy as np
import pytest
from support.frameworks import DEVICES, Torch

import anygemm as ag
from anygemm.frameworks.flat import flatten_result

torch = pytest.importorskip("torch")

BOOK = ag.Format.from_values([-1.0, -0.25, 0.0, 0.5, 1.0])
INVARIANT = ag.Preference(batch_invariant=True)


@pytest.fixture(params=DEVICES)
def normal(request, rng):
    framework = Torch(request.param)
    torch.compiler.reset()
    return lambda *shape: framework.array(rng.standard_normal(shape), "float32")


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same(found, expected):
    for got, wanted in zip(map(flatten_result, found), map(flatten_result, expected), strict=True):
        assert (got.forms, got.sizes) == (wanted.forms, wanted.sizes)
        for one, other in zip(got.arrays, wanted.arrays, strict=True):
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
            assert torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))


def test_one_graph_gives_what_eager_calls_give_for_any_number_of_rows(normal):
    def calls(x, narrow, prepared, stack, offsets):
        return (
            ag.matmul(x, prepared.T, alpha=0.5, activation="gelu", out_format=torch.bfloat16, preference=INVARIANT),
            ag.matmul(ag.quantize(x, "nvfp4"), narrow.T),
            ag.matmul(x, narrow.T, out_format="int4"),
            ag.grouped_matmul(x, stack.mT, offsets),
            ag.quantize(x, BOOK, block=(16, 1), axis=0),
            ag.dequantize(narrow.T, "float16"),
            ag.fake_quantize(x, "e4m3", scale=0.25, rounding="stochastic", seed=3),
            ag.topk(ag.cast(x, "bin"), ag.cast(stack[0], "bin"), 3),
            ag.matmul(x, ag.view(narrow.data, "uint4", scale=narrow.scale, zero=8, block=(1, 32)).T),
        )

    narrow, graph = ag.quantize(normal(16, 64), "int4", block=(1, 32)), compiled(calls)
    others = narrow, ag.prepare(narrow), normal(2, 8, 64), torch.tensor([2, 4], device=narrow.data.device)
    torch._dynamo.mark_dynamic(x := normal(37, 64), 0)
    assert_same(graph(x, *others), calls(x, *others))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(graph(x := normal(50, 64), *others), calls(x, *others))


def training_step(x, w, g, bias, experts, offsets, frozen):
    hidden = ag.matmul(x, ag.fake_quantize(w, "e4m3").T, gate=g.T, bias=bias, activation="silu")
    return ag.matmul(ag.grouped_matmul(hidden, experts, offsets), frozen.T).square().sum()


def check_training_step(normal, graph):
    frozen = ag.quantize(normal(4, 8), "int8")
    floats = [normal(*shape).requires_grad_() for shape in ((6, 32), (16, 32), (16, 32), (16,), (2, 16, 8))]
    arguments = (*floats, torch.tensor([1, 5], device=frozen.data.device), frozen)
    found, expected = (torch.autograd.grad(step(*arguments), floats) for step in (graph, training_step))
    for got, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4 * wanted.abs().max().item())


def test_compiled_gradients_are_the_eager_ones(normal):
    check_training_step(normal, compiled(training_step))


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(rng):
    gpu, graph = Torch("cuda"), torch.compile(training_step, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # It warms up, records and replays.
        check_training_step(lambda *shape: gpu.array(rng.standard_normal(shape), "float32"), graph)


def test_a_compiled_call_draws_new_dice_and_writes_out(normal):
    def calls(x, out):
        ag.matmul(x, x.T, out=out)
        return [ag.fake_quantize(x, "int4", rounding="stochastic") for _ in range(2)]

    x, out, graph = normal(8, 32), normal(8, 8), compiled(calls)
    rounded = [*graph(x, out), *graph(x, out)]
    assert len({each.cpu().numpy().tobytes() for each in rounded}) == 4
    assert torch.equal(out, ag.matmul(x, x.T))


def test_mistakes_are_typed_errors_while_compiling(normal):
    for mistake, error, message in (
        (lambda x: ag.matmul(x, x), ag.InvalidProblem, "K is 3 in a but 2 in b"),
        (lambda x: ag.cast(x.detach(), "int9"), ag.InvalidProblem, "int9"),
        (lambda x: ag.quantize(x, "int8"), ag.Unsupported, "x needs a gradient"),
    ):
        with pytest.raises(error, match=message):
            compiled(mistake)(normal(2, 3).requires_grad_())


def test_an_exported_graph_keeps_its_gradients(normal):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return ag.matmul(x, w.T)

    x, w = normal(2, 3), normal(4, 3)
    torch.export.export(Layer(), (x, w)).module()(x, w.requires_grad_()).sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0).expand(4, 3))


def test_second_derivatives(normal):
    def layers(a, b, bias):
        return ag.grouped_matmul(ag.matmul(a, b[0], activation="silu"), b, [1, 3], bias=bias)

    arguments = [normal(*shape).double().requires_grad_() for shape in ((3, 2), (2, 2, 2), (2, 2))]
    assert torch.autograd.gradgradcheck(layers, arguments, fast_mode=True, nondet_tol=1e-12)


def test_only_what_a_gradient_reads_is_kept(normal):
    x, w, c = normal(2, 3).requires_grad_(), normal(4, 3), normal(2, 4)
    y = ag.matmul(x, w.T, c=c)
    c += 1
    y.sum().backward(retain_graph=True)
    torch.testing.assert_close(x.grad, w.sum(0).expand(2, 3))
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weights_gradient_has_its_layout(normal):
    x, w = normal(5, 3), normal(4, 3).requires_grad_()
    (found,) = torch.autograd.grad(ag.matmul(x, w.T).sum(), w)
    assert found.is_contiguous()
    np.testing.assert_allclose(found.cpu(), x.sum(0).expand(4, 3).cpu(), atol=1e-5)


def test_forward_mode_and_torch_func_say_that_they_are_not_followed():
    x = torch.ones(2, 2)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ag.Unsupported, match="forward mode"):
        ag.matmul(torch.autograd.forward_ad.make_dual(x, x), x)
    with pytest.raises(ag.Unsupported, match=r"torch\.func|outside any transform"):
        torch.func.grad(lambda x: ag.matmul(x, x).sum())(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace_records_layers_and_is_refused_by_every_other_call(normal):
    x, other, weight = normal(4, 64), normal(7, 64), normal(6, 64)
    narrow, index = ag.quantize(weight, "int4", block=(1, 32)), ag.Index(weight, metric="l2")
    calls = [
        lambda x: ag.quantize(x, "int8").data,
        lambda x: ag.fake_quantize(x, "mxfp4"),
        lambda x: ag.dequantize(ag.view(x, "tf32")),
        lambda x: ag.cast(x, "float16"),
        lambda x: ag.matmul(x, weight.T),
        lambda x: x @ narrow.T,
        lambda x: x @ ag.prepare(weight).T,
        lambda x: ag.grouped_matmul(x, weight.T[None], [4]),
        lambda x: ag.topk(x, weight, 2, metric="dot")[0],
        lambda x: ag.pairwise(x, weight, metric="l2"),
        lambda x: index.search(x, 2)[0],
        lambda x: ag.ops.cumsum(x),
        lambda x: ag.ops.fft(x),
    ]
    for call in calls:
        for _ in range(2):  # The second time, the launcher knows the call.
            with pytest.raises(ag.Unsupported, match=r"torch\.jit\.trace.*torch\.export"):
                torch.jit.trace(call, x, check_trace=False)
            call(x)
    layer = ag.torch.Linear(narrow)
    layer(x)
    assert torch.equal(torch.jit.trace(layer, x)(other), layer(other))
