"""Ways of writing a call that come naturally from NumPy, PyTorch or JAX: each works, or is refused with a remedy."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.formats.quantizing import RECIPES

RNG = np.random.default_rng(0)
X, WEIGHT = RNG.standard_normal((5, 43), np.float32), RNG.standard_normal((11, 43), np.float32)
CODES = RNG.integers(-8, 8, (11, 43), np.int8)
SCALED = ag.quantize(WEIGHT, "int4", block=(1, 16))


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("turn", [False, True])
def test_a_view_of_a_tensor_keeps_its_shape_and_packing(axis, turn):
    tensor, codes = ag.cast(CODES, "int4", axis=axis), CODES
    if turn:
        tensor, codes = tensor.T, codes.T
    np.testing.assert_array_equal(ag.view(tensor, "int4", scale=0.5), codes * 0.5)
    np.testing.assert_array_equal(ag.view(tensor, "uint4"), codes & 15)


def test_a_view_of_a_tensor_keeps_its_bit_order():
    bits = ag.view(np.packbits(WEIGHT > 0, axis=-1), "ubinary", shape=WEIGHT.shape)
    np.testing.assert_array_equal(ag.view(bits, "bin", scale=2.0), 2 * (WEIGHT > 0))


@pytest.mark.parametrize("index", [np.s_[2:7, :], np.s_[3, :], np.s_[2:7, ...], np.s_[np.int64(4) :,], np.s_[::-2, :]])
def test_rows_may_be_followed_by_whole_axes(index):
    np.testing.assert_array_equal(SCALED[index], np.asarray(SCALED)[index])


@pytest.mark.parametrize(
    "index", [np.s_[:, 0], np.s_[1, :, :], np.s_[::0], np.s_[1.5:], True, (), np.array(1.0), np.s_[:, np.arange(2)]]
)
def test_other_indices_are_refused(index):
    with pytest.raises(ag.InvalidProblem, match="first axis"):
        SCALED[index]


def test_torch_rows_cannot_be_reversed():
    torch = pytest.importorskip("torch")
    with pytest.raises(ag.Unsupported, match="step is -1"):
        ag.cast(torch.from_numpy(CODES), "int4")[::-1]


def test_a_list_of_parameters_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ag.InvalidProblem, match="b is a list"):
        ag.matmul(X, [torch.ones(43, 2, requires_grad=True)])


def test_numpy_reads_a_prepared_weight():
    prepared = ag.prepare(SCALED).T
    assert prepared.ndim == 2
    np.testing.assert_array_equal(np.asarray(prepared), ag.dequantize(SCALED).T)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_error_bound_takes_what_matmul_takes(device):
    torch = pytest.importorskip("torch")
    x, weight, bias = (torch.from_numpy(each).to(device, torch.bfloat16) for each in (X, WEIGHT, WEIGHT[:, 0]))
    guarantee = ag.plan(x, weight.T, bias=bias, c=bias).precision_guarantee
    wide_x, wide_weight, wide_bias = (each.double().cpu().numpy() for each in (x, weight, bias))
    np.testing.assert_array_equal(
        guarantee.error_bound(x, weight.T, bias=bias, c=bias),
        guarantee.error_bound(wide_x, wide_weight.T, bias=wide_bias, c=wide_bias),
    )


@pytest.mark.parametrize("name", ["alpha", "c", "bias"])
def test_the_error_bound_refuses_a_step_that_the_plan_lacks(name):
    with pytest.raises(ag.InvalidProblem, match=f"the plan has no {name}"):
        ag.plan(X, WEIGHT.T).precision_guarantee.error_bound(X, WEIGHT.T, **{name: 1000.0})


def test_a_bytearray_is_a_workspace():
    plan, out = ag.plan(CODES, CODES.T), np.full((11, 11), -1, np.int32)
    plan.run(ag.GemmArgs(CODES, CODES.T, out), bytearray(plan.workspace_size + 1024))
    np.testing.assert_array_equal(out, CODES.astype(int) @ CODES.T)


def test_a_jax_device_names_the_cpu():
    jax = pytest.importorskip("jax")
    product = ag.matmul(CODES, CODES.T, device=jax.devices("cpu")[0])
    np.testing.assert_array_equal(product, CODES.astype(int) @ CODES.T)


def test_a_scaling_takes_numpy_sizes():
    assert ag.Scaling(block=np.array([1, 128])) == ag.Scaling(block=(1, 128))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_not_taken_for_its_elements(name):
    with pytest.raises(ag.InvalidProblem, match=f"ag.quantize.*'{RECIPES[name].format}'"):
        ag.cast(X, name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.view(X.astype(np.float64), "tf32"), r"ag.cast\(data, 'tf32'\)"),
        (lambda: ag.view(X, "bf16"), r"ag.cast\(data, 'bfloat16'\)"),
        (lambda: ag.view(SCALED, "int4"), "data has scales"),
        (lambda: ag.grouped_matmul(X, [SCALED.T, SCALED.T], [2, 5]), "b is a list of Tensors"),
        (lambda: ag.matmul(X, [ag.prepare(SCALED).T]), "b is a list of Tensors"),
        (lambda: ag.cast(X, "ubinary"), r"ag.view\(data, 'ubinary'\)"),
        (lambda: ag.cast(X, np.floating), "unknown format"),
        (lambda: ag.Epilogue(alpha=0.5), "alpha is 0.5.*GemmArgs"),
        (lambda: ag.Preference(fast_accumulate="no"), "fast_accumulate is 'no'"),
        (lambda: ag.Preference(batch_invariant=None), "batch_invariant is None"),
        (lambda: ag.GemmDescriptor(1, 2, 3, "s8", "s8", batch=4), "batch is 4"),
        (lambda: ag.GemmDescriptor(1, 2, 3, "s8", "s8", batch=(2,), grouped=2), "grouped is 2"),
        (lambda: ag.GemmDescriptor(1, 2, 3, "s8", "s8", epilogue="relu"), "epilogue is 'relu'"),
        (lambda: ag.Scaling(block=128), "block is 128"),
        (lambda: ag.Layout(alignment="16"), "alignment is '16'"),
        (lambda: ag.Layout(packed_axis=1), "packed_axis is 1"),
        (lambda: ag.Layout(bitorder="msb"), "bitorder is 'msb'"),
        (lambda: ag.Layout(broadcast=0), "broadcast is 0"),
    ],
)
def test_a_likely_mistake_is_named(call, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        call()


def test_the_package_lists_only_its_public_names():
    assert dir(ag) == sorted(ag.__all__)


def test_a_forward_mode_tangent_is_not_dropped():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2)
    with torch.autograd.forward_ad.dual_level():
        assert ag.matmul(x, x).tolist() == [[2, 2], [2, 2]]  # This call is now cached.
        with pytest.raises(ag.Error, match="gradient"):
            ag.matmul(torch.autograd.forward_ad.make_dual(x, x.clone()), x)
