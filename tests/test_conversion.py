"""`cast` and `dequantize` give the reference's values, and the same bits on the GPU as on the host."""

import numpy as np
import pytest
from support.buffers import DEVICES, host_values
from support.devices import cuda_torch
from support.edges import edge_values
from support.problems import assert_everywhere, random_values, same_values

import anygemm as ag
from anygemm import reference
from anygemm.formats.codec import code_dtype
from anygemm.formats.table import Format

pytestmark = pytest.mark.parametrize("device", DEVICES)


def to_torch(array, device):
    torch = cuda_torch() if device == "cuda" else pytest.importorskip("torch")
    return torch.from_numpy(array).to(device)


def stored_bytes(tensor):
    data = tensor.data
    if isinstance(data, np.ndarray):
        return data.ravel().view(np.uint8)
    return data.cpu().contiguous().flatten().view(pytest.importorskip("torch").uint8).numpy()


def check_cast(source, host_source, format, axis=-1):
    values = host_values(host_source)
    tensor, expected = ag.cast(source, format, axis=axis), reference.convert(values, format)
    got, claim = host_values(tensor), f"right for {source.shape} to {format} along {axis}"
    assert_everywhere(same_values(got, expected), claim, value=values, got=got, expected=expected)
    if format.bits <= 8:  # In wider formats equal values are equal bits, but for the payload of a NaN.
        got, expected = stored_bytes(tensor), stored_bytes(ag.cast(host_source, format, axis=axis))
        assert_everywhere(got == expected, f"the host's bytes, {claim}", got=got, expected=expected)


@pytest.mark.parametrize("format", Format, ids=str)
def test_cast_at_ties_and_limits(device, format):
    for dtype in ("float32", "float64", "int64"):
        values = edge_values(format, dtype)
        check_cast(to_torch(values, device), values, format)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("float16", "e4m3"),
        ("float16", "int32"),
        ("int8", "uint4"),
        ("uint8", "e3m2"),
        ("int32", "bfloat16"),
        ("uint32", "int32"),
        ("uint64", "bfloat16"),
        ("uint64", "int64"),
    ],
)
def test_cast_from_other_dtypes(device, dtype, name):
    values = edge_values(name, dtype)
    check_cast(to_torch(values, device), values, Format(name))


@pytest.mark.parametrize("format", [Format.bin, Format.int2, Format.int4, Format.e2m3, Format.e5m2], ids=str)
@pytest.mark.parametrize("axis", [-1, -2, 0])
def test_cast_along_any_axis_of_any_view(device, format, axis):
    values = np.random.default_rng(0).standard_normal((5, 37, 67), np.float32) * 3
    source = to_torch(values, device)
    for view in (lambda x: x, lambda x: x.swapaxes(1, 2), lambda x: x[::2, 1:, 1::3], lambda x: x[:, :0]):
        check_cast(view(source), view(values), format, axis)


@pytest.mark.parametrize("format", Format, ids=str)
def test_dequantize_reads_any_bits_as_the_host_does(device, format):
    rng = np.random.default_rng(0)
    shape = (48, 96 * code_dtype(format).itemsize)
    data = rng.permutation(np.resize(np.arange(256, dtype=np.uint8), shape).ravel()).reshape(shape)
    dtype = Format.complex64 if format.family == "complex" else Format.float32
    for axis in (-1, -2) if format.is_packed else (-1,):
        with np.errstate(invalid="ignore"):  # Some of the bits are signalling NaNs.
            expected = reference.convert(ag.view(data, format, axis=axis), dtype)
            got = host_values(ag.dequantize(ag.view(to_torch(data, device), format, axis=axis), dtype))
        assert_everywhere(same_values(got, expected), f"as on the host, along {axis}", got=got, expected=expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bin", "bool"), ("int4", "int8"), ("e2m1", "bfloat16"), ("e3m2", "int64")]
)
def test_a_transposed_tensor_is_dequantized_and_recast(device, name, dtype):
    values = random_values(np.random.default_rng(0), name, (19, 45)).astype(np.float32)
    tensor = ag.cast(to_torch(values, device), name).T
    np.testing.assert_array_equal(host_values(ag.dequantize(tensor, dtype)), reference.convert(values.T, Format(dtype)))
    check_cast(tensor, values.T, Format.e2m3)
