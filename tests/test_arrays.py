"""Each array library on the host, in and out."""

import gc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag

A = np.random.default_rng(0).integers(-3, 4, (3, 8), dtype=np.int8)
B = np.random.default_rng(1).integers(-3, 4, (8, 5), dtype=np.int8)
PRODUCT = A.astype(np.int32) @ B


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


def test_views():
    x = np.arange(24, dtype=np.int8).reshape(4, 6)
    np.testing.assert_array_equal(ag.matmul(x[::2, 1::2], x[:3, :2]), [[78, 87], [294, 339]])
    np.testing.assert_array_equal(ag.matmul(A[::-1, ::-1], np.asfortranarray(B)[::-1]), PRODUCT[::-1])


def test_a_base_off_by_one_byte():
    memory = np.zeros(A.size * 4 + 1, np.uint8)
    for start in (0, 0, 1, 1):  # The aligned call is cached first.
        a = np.ndarray(A.shape, np.float32, memory, start)
        a[...] = A
        np.testing.assert_array_equal(ag.matmul(a, B.astype(np.float32)), PRODUCT)


def test_big_endian_arrays_in_and_out():
    for _ in range(3):
        out = np.ones((3, 5), ">f4")
        assert ag.matmul(A.astype(">f4"), B.astype(">i2"), c=out, out=out) is out
        np.testing.assert_array_equal(out, PRODUCT + 1)


def test_lists_and_memory_maps(tmp_path):
    np.testing.assert_array_equal(ag.matmul(A.tolist(), B.tolist()), PRODUCT.astype(np.int64), strict=True)
    np.save(tmp_path / "b.npy", B)
    for _ in range(3):
        np.testing.assert_array_equal(ag.matmul(A, np.load(tmp_path / "b.npy", mmap_mode="r")), PRODUCT)


@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_ml_dtypes_operands(name):
    np.testing.assert_array_equal(ag.matmul(A.astype(getattr(ml_dtypes, name)), B), PRODUCT)


def test_ml_dtypes_results():
    assert ag.matmul(A, B, out_format="e5m2").dtype == ml_dtypes.float8_e5m2
    out = ag.matmul(A, B, out=np.zeros((3, 5), ml_dtypes.int4))
    np.testing.assert_array_equal(out.astype(int), np.clip(PRODUCT, -8, 7))


@pytest.mark.parametrize(("name", "result"), [("int8", "int32"), ("bfloat16", "bfloat16"), ("float8_e5m2", "float32")])
def test_torch_in_and_out(torch, name, result):
    a, b = (torch.tensor(x).to(getattr(torch, name)) for x in (A, B.T.copy()))
    for _ in range(3):
        product = ag.matmul(a, b.T)
        assert (product.dtype, product.is_contiguous()) == (getattr(torch, result), True)
        assert product.tolist() == PRODUCT.tolist()
    assert ag.matmul(a[0], b[0]).shape == ()
    assert ag.matmul(a[:0], b.T).shape == (0, 5)


def test_a_framework_operand_decides_the_result_library(torch):
    for _ in range(3):
        assert torch.equal(ag.matmul(A, torch.tensor(B)), torch.tensor(PRODUCT))
        assert torch.equal(torch.tensor(A) @ ag.cast(B, "int4"), torch.tensor(PRODUCT))


def test_torch_tensors_hold_packed_data(torch):
    tensor = ag.cast(torch.tensor(B), "int4", axis=0)
    assert (tensor.data.dtype, tensor.data.shape) == (torch.uint8, (4, 5))
    assert torch.equal(ag.dequantize(tensor[2:6], torch.int8), torch.tensor(B[2:6]))


def test_torch_conjugate_and_negative_bits(torch):
    z, b = torch.tensor(A * (1 + 2j)), torch.tensor(B * 1.0)
    for _ in range(2):  # The plain tensors are cached, and differ from the lazy ones in nothing else.
        for a in (z, z.conj(), z.imag, z.conj().imag):
            assert torch.equal(ag.matmul(a, b), a @ b.to(a.dtype))
    out = torch.zeros(3, 5, dtype=z.dtype).conj()
    assert torch.equal(ag.matmul(z, b, out=out), z @ b.to(z.dtype))


def test_torch_fp4_counts_pairs(torch):
    a, b = (ag.cast(torch.tensor(x), "e2m1").data.view(torch.float4_e2m1fn_x2) for x in (A, B.T))
    assert ag.matmul(a, b.T).tolist() == PRODUCT.tolist()
    assert ag.view(a, "fp4").shape == A.shape


def test_a_gradient_is_never_dropped_silently(torch):
    a, weight = torch.tensor(A).float(), torch.nn.Parameter(torch.tensor(B).float())
    for operand in (weight, ag.view(weight, "tf32")):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert ag.matmul(a, operand, out=torch.empty(3, 5)).tolist() == PRODUCT.tolist()
                assert ag.matmul(a, operand).tolist() == PRODUCT.tolist()
        with pytest.raises(ag.Unsupported, match="b needs a gradient"):
            ag.matmul(a, operand, out=torch.empty(3, 5))
        assert ag.matmul(a, operand).requires_grad
    with pytest.raises(ag.Unsupported, match="x needs a gradient"):
        ag.cast(weight, "int8")


def test_autograd_notices_that_out_was_overwritten(torch):
    a, b, out = torch.tensor(A), torch.tensor(B), torch.zeros(3, 5)
    for _ in range(3):
        loss = (out * torch.ones(1, requires_grad=True)).sum()
        ag.matmul(a, b, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torch_tensors_with_no_plain_memory(torch):
    a = torch.ones(3, 3)
    ag.matmul(a, a)
    with pytest.raises(ag.InvalidProblem, match="sparse"):
        ag.matmul(a.to_sparse(), a)
    with pytest.raises(ag.Unsupported, match="a is on meta"):
        ag.matmul(a.to("meta"), a)
    with pytest.raises(ag.Unsupported, match="no memory of its own"):
        torch.vmap(lambda row: ag.matmul(row, a))(a)
    with pytest.raises(ag.InvalidProblem, match="out overlaps itself"):
        ag.matmul(a, a, out=torch.zeros(3).expand(3, 3))


def test_a_torch_result_too_large_for_memory(torch):
    column = torch.ones(1, dtype=torch.int8).expand(2**24, 1)
    with pytest.raises(ag.Unsupported, match="1,125,899,906,842,624 bytes"):
        ag.matmul(column, column.T)


@pytest.mark.parametrize("name", ["int8", "int4", "float4_e2m1fn", "float8_e4m3fn", "bfloat16"])
def test_jax_in_and_out(jax, name):
    a = jax.numpy.asarray(A.astype(getattr(jax.numpy, name)))
    results = [ag.matmul(a, jax.numpy.asarray(sign * B)) for sign in (1, -1)]
    assert all(isinstance(result, jax.Array) for result in results)
    np.testing.assert_array_equal(results, [PRODUCT, -PRODUCT])


def test_jax_holds_packed_data(jax):
    tensor = ag.cast(jax.numpy.asarray(B), "int4", axis=0)
    assert isinstance(tensor.data, jax.Array)
    np.testing.assert_array_equal(jax.numpy.asarray(A) @ tensor, PRODUCT)


def test_jax_needs_its_64_bit_mode_for_a_64_bit_result(jax):
    a, b = jax.numpy.asarray(A, np.int32), jax.numpy.asarray(B, np.int32)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(ag.matmul(a, b), PRODUCT.astype(np.int64), strict=True)
    with pytest.raises(ag.Unsupported, match="jax_enable_x64"):
        ag.matmul(a, b)


def test_jax_outputs_and_tracers_that_a_call_cannot_follow_are_refused(jax):
    with pytest.raises(ag.Unsupported, match="a is a JAX tracer"):
        jax.jit(lambda a: ag.plan(a, B))(A)
    with pytest.raises(ag.InvalidProblem, match="out is a read-only jax array"):
        ag.matmul(A, B, out=jax.numpy.zeros((3, 5)))


class Producer:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class ProducerWithNamespace(Producer):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda x: ProducerWithNamespace(np.from_dlpack(x)), int32=1, uint8=1)


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_dlpack_producers(producer):
    np.testing.assert_array_equal(ag.matmul(producer(A[::-1]), producer(B.T.copy().T)), PRODUCT[::-1], strict=True)
    out = np.zeros((5, 3), np.int32).T
    ag.matmul(A, B, out=producer(out))
    np.testing.assert_array_equal(out, PRODUCT)


def test_a_result_goes_back_through_the_producers_namespace():
    result = ag.matmul(ProducerWithNamespace(A), B)
    gc.collect()
    assert type(result) is ProducerWithNamespace
    np.testing.assert_array_equal(result.array, PRODUCT, strict=True)
    narrow = ag.matmul(ProducerWithNamespace(A // 3), B // 3, out_format="e4m3")
    assert type(narrow.data) is ProducerWithNamespace
    np.testing.assert_array_equal(narrow, (A // 3) @ (B // 3))


def test_dlpack_carries_types_that_numpy_cannot_export(torch):
    class Torchlike(Producer):
        def __array_namespace__(self):
            return torch

    result = ag.matmul(Torchlike(torch.tensor(A).bfloat16()), Torchlike(torch.tensor(B).to(torch.float8_e4m3fn)))
    assert torch.equal(result, torch.tensor(PRODUCT).bfloat16())


def test_dlpack_refusals():
    with pytest.raises(ag.InvalidProblem, match="out is a read-only"):
        ag.matmul(A, B, out=Producer(np.frombuffer(bytes(60), np.int32).reshape(3, 5)))
    with pytest.raises(ag.Unsupported, match="DLPack device type 8"):
        ag.matmul(Producer(SimpleNamespace(__dlpack_device__=lambda: (8, 0))), B)
