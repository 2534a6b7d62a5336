"""A repeated call trusts nothing that the caller can change, and refuses all that a first call does."""

import numpy as np
import pytest
import torch
from support.buffers import DEVICES, host_values
from support.devices import clear_caches, cuda_torch
from support.processes import run_python

import anygemm as ag
from anygemm import api
from anygemm.torch import products


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda":
        cuda_torch()
    return request.param


def scaled_ones(scale):
    return ag.view(torch.ones(2, 2, dtype=torch.int8, device=scale.device), "int8", scale=scale, block=(1, 1))


def test_a_scale_that_is_transposed_in_place_spoils_no_later_call(device):
    def scale():
        return torch.tensor([[1.0, 2], [3, 4]], device=device)

    ones, first = torch.ones(3, 2, device=device), scaled_ones(turned := scale())
    assert ag.matmul(ones[:2], first)[0].tolist() == [4, 6]
    turned.t_()
    for rows in (2, 1, 3):
        assert ag.matmul(ones[:rows], first)[0].tolist() == [3, 7]
        assert ag.matmul(ones[:rows], scaled_ones(scale()))[0].tolist() == [4, 6]


@pytest.mark.parametrize("name", ["codes", "scale", "zero", "global_scale", "group_index"])
@pytest.mark.parametrize("call", [ag.matmul, lambda x, w: ag.topk(x, w.T, 4, metric="dot")[0]], ids=["matmul", "topk"])
def test_any_part_may_move_or_shrink(name, call):
    arrays = {
        "codes": np.ones((4, 4), np.int8),
        "scale": np.ones((2, 4), np.float32),
        "zero": np.zeros((2, 4), np.float32),
        "global_scale": np.ones((1, 1), np.float32),
        "group_index": np.array([0, 0, 1, 1]),
    }
    parts = {part: array for part, array in arrays.items() if part != "codes"}
    w, x, array = (
        ag.view(arrays["codes"], "int8", axis=0, block=(2, 1), **parts),
        np.ones((1, 4), np.float32),
        arrays[name],
    )
    for _ in range(2):
        assert (call(x, w) == 4).all()
    shape = array.shape
    array.resize(1 << 22, refcheck=False)  # It moves.
    with pytest.raises(ag.Error, match="shape"):
        call(x, w)
    array.resize(shape, refcheck=False)
    array[...] = 3 if name != "group_index" else 1
    assert (call(x, w) == {"zero": -8, "group_index": 4}.get(name, 12)).all()


def test_a_scale_that_is_given_other_memory_or_another_dtype(device):
    scale, ones = torch.ones(2, 2, device=device), torch.ones(1, 2, device=device)
    w = scaled_ones(scale)
    for value, dtype in ((1, torch.float32), (2, torch.float32), (3, torch.float16), (4, torch.float32)):
        scale.data = torch.full((2, 2), value, dtype=dtype, device=device)
        for _ in range(2):
            assert ag.matmul(ones, w).tolist() == [[2 * value] * 2]


def layer_of(value, device, **options):
    return ag.torch.Linear(ag.quantize(torch.full((8, 64), value, device=device), "int8", block=(1, -1)), **options)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_layer_uses_the_buffers_that_it_has_now(device, activations):
    layer, x = layer_of(1.0, device, activations=activations), torch.ones(2, 64, device=device)
    for _ in range(2):
        torch.testing.assert_close(layer(x), torch.full((2, 8), 64.0, device=device))
    layer.weight_scale = layer_of(2.0, device).weight_scale
    torch.testing.assert_close(layer(x), torch.full((2, 8), 128.0, device=device))
    for wrong in (layer.weight_scale[:3], layer.weight_scale.to(torch.int16), None):
        layer.weight_scale = wrong
        with pytest.raises(ag.InvalidProblem, match="scale"):
            layer(x)


def test_a_weight_that_is_overwritten_before_the_backward_pass_is_noticed(device):
    layer = layer_of(1.0, device)
    y = layer(torch.ones(2, 64, device=device, requires_grad=True))
    layer.load_state_dict(layer_of(2.0, device).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_layer_that_was_made_for_inference_still_passes_gradients():
    with torch.inference_mode():
        layer = layer_of(1.0, "cpu")
        clear_caches()
        for _ in range(2):
            layer(torch.ones(2, 64))
    assert not layer(torch.ones(2, 64)).is_inference()
    layer(x := torch.ones(2, 64, requires_grad=True)).sum().backward()
    torch.testing.assert_close(x.grad, torch.full((2, 64), 8.0))


@pytest.mark.parametrize("activations", [None, "int8", "mxfp8"])
def test_a_layer_is_one_native_call(device, activations, monkeypatch):
    layer, x = layer_of(1.0, device, bias=torch.ones(8), activations=activations), torch.randn(2, 3, 64, device=device)
    expected = layer(x)
    monkeypatch.delattr(products, "product")
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)


def test_what_a_first_call_refuses_a_repeated_one_refuses_in_the_same_words(device):
    room = torch.ones(3, 4, 4, device=device)
    a, b, out = room
    frozen = np.ones((4, 4), np.float32)
    frozen.flags.writeable = False
    faults = [
        {"out": a},
        {"out": room.view(-1)[4:20].view(4, 4)},
        {"out": out[:1].expand(4, 4)},
        {"out": frozen},
        {"a": a.clone().requires_grad_()},
        {"a": a.to_sparse()},
        {"a": a.to("meta")},
        {"alpha": 1j},
        {"alpha": "2"},
        {"alpha": 10**400},
        {"activation": ["relu"]},
    ]

    def call(**fault):
        arguments = {"a": a, "b": b, "out": out, "alpha": 2.0} | fault
        return ag.matmul(arguments.pop("a"), arguments.pop("b"), **arguments)

    for fault in faults:
        clear_caches()
        with pytest.raises(ag.Error) as first:
            call(**fault)
        assert call() is call() is out
        for _ in range(2):
            with pytest.raises(first.type) as again:
                call(**fault)
            assert str(again.value) == str(first.value)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ag.Unsupported, match="needs a gradient"):
        call(a=torch.autograd.forward_ad.make_dual(a.clone(), b))
    np.testing.assert_array_equal(host_values(call(a=torch._neg_view(a))), -8)


def test_offsets_are_checked_at_every_call():
    a, b, offsets = np.ones((4, 2), np.int8), np.ones((2, 2, 3), np.int8), np.array([2, 4])
    for _ in range(2):
        ag.grouped_matmul(a, b, offsets)
    offsets[1] = 1
    with pytest.raises(ag.InvalidProblem, match="never decrease"):
        ag.grouped_matmul(a, b, offsets)


def test_a_torch_with_no_exchange_table_is_read_through_python():
    code = """
        import torch
        del torch.Tensor.__dlpack_c_exchange_api__
        x = torch.ones(2, 3)
        ag.matmul(x, x.T)
        del ag.api.multiply
        print(ag.matmul(2 * x, x.T)[0, 0].item())
        print(ag.api._repeat((None,) * 5, (x.clone().requires_grad_(), None, None, None, x.T, None), None, None))
    """
    assert run_python(code) == ["6.0", "None"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "block", "activations"),
    [("int4", (1, 128), None), ("int8", (1, -1), "int8"), ("fp8", (128, 128), "fp8"), ("nvfp4", None, "nvfp4")],
)
def test_a_layer_gives_every_m_the_bits_of_its_separate_calls(format, block, activations):
    cuda_torch().manual_seed(0)
    weight = ag.quantize(torch.randn(1000, 2048, device="cuda"), format, block=block)
    layer, prepared = ag.torch.Linear(weight, activations=activations), ag.prepare(weight).T
    x = torch.randn(700, 2048, device="cuda", dtype=torch.bfloat16)
    for top, rows in ((1, 1), (4, 3), (16, 9), (48, 33), (192, 130), (640, 513)):
        layer(x[:top])
        found = layer(x[-rows:].view(1, rows, -1))[0]
        clear_caches()
        left = x[-rows:]
        left = (
            ag.quantize(left, activations, block=products.activation_block(activations, layer._layout))
            if activations
            else left
        )
        torch.testing.assert_close(found, ag.matmul(left, prepared, out_format="bf16"), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", [None, "mma_sync"])
@pytest.mark.parametrize(
    ("a", "b", "n", "k"),
    [
        ("bf16", "bf16", 520, 264),
        ("bf16", "bf16", 72, 20_000),
        ("f16", "f16", 5, 4096),
        ("int8", "int8", 131, 333),
        ("bin", "bin", 200, 2048),
        ("f32", "int8", 40, 64),
    ],
)
def test_a_new_m_gives_the_bits_of_a_first_call_and_writes_no_more(a, b, n, k, pipeline, monkeypatch):
    cuda_torch().manual_seed(0)
    x, w = (ag.cast(9 * torch.randn(rows, k, device="cuda"), each) for rows, each in ((1200, a), (n, b)))
    room = torch.empty(1201, n, device="cuda", dtype=torch.int32 if x.format.is_integer else torch.float32)
    options = {"preference": ag.Preference(pipeline=pipeline)}
    for top, rows in ((8, 5), (32, 17), (256, 193), (1152, 1025)):
        clear_caches()
        expected = ag.matmul(x[:rows], w.T, out=room[:rows], **options).clone()
        clear_caches()
        ag.matmul(x[:top], w.T, out=room[:top], **options)
        room.fill_(-7)
        with monkeypatch.context() as patch:
            patch.delattr(api, "multiply")
            ag.matmul(x[:rows], w.T, out=room[:rows], **options)
        assert torch.equal(room[:rows], expected)
        assert (room[rows:] == -7).all()


@pytest.mark.gpu
def test_a_layer_compiles_ahead_beside_a_capture_and_the_process_ends_cleanly(tmp_path):
    code = """
        import torch
        from anygemm.cuda.runtime import background
        weight = ag.quantize(torch.ones(256, 512), "int8", block=(1, -1))
        layer = ag.torch.Linear(weight, dtype=torch.float16).cuda()
        x = torch.ones(900, 512, device="cuda", dtype=torch.float16)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x[:77])
        graph.replay()
        background.wait()
        del ag.torch.products.multiply
        print(y.min().item(), {layer(x[:rows]).min().item() for rows in range(1, 900, 7)})
        ag.torch.Linear(weight, dtype=torch.bfloat16).cuda()
        if not os.fork():
            os._exit(0)
        print(os.wait()[1])
    """
    environment = {"ANYGEMM_COMPILE_THREADS": "4", "ANYGEMM_CACHE_DIR": str(tmp_path)}
    assert run_python(code, **environment) == ["512.0", "{512.0}", "0"]


@pytest.mark.parametrize("shape", [(3, 32), (2, 1, 3, 32), (32,)])
def test_a_repeated_call_makes_the_same_kind_of_tensor(device, shape):
    x, w = torch.ones(shape, device=device), torch.ones(32, 5, device=device)
    clear_caches()
    for is_inference in (False, True, False):
        with torch.inference_mode(is_inference):
            got, expected = ag.matmul(x, w), x @ w
        torch.testing.assert_close(got, expected, check_stride=True)
        assert got.is_inference() == is_inference
        assert got.untyped_storage().resizable()


@pytest.mark.parametrize("transform", ["export", "grad"])
def test_a_product_of_constants_under_a_transform(device, transform):
    a, b, x = (torch.randint(9, shape, device=device).float() for shape in ((3, 4), (4, 5), (3, 5)))

    class Scaling(torch.nn.Module):
        def forward(self, x):
            return ag.matmul(a, b) * x

    clear_caches()
    for _ in range(2):
        if transform == "export":
            assert torch.equal(torch.export.export(Scaling(), (x + 1,)).module()(x), a @ b * x)
        else:
            assert torch.equal(torch.func.grad(lambda x: Scaling()(x).sum())(x), a @ b)
    assert torch.equal(ag.matmul(a, b), a @ b)
