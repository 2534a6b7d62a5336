"""Tensors with scales: making them, turning and slicing them, and reading their values."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.buffers import DEVICES, LAYOUTS, host_values, on_device
from support.draws import REAL_FORMATS, pick
from support.problems import random_values
from support.scaled import ScaleKind, draw_scales, scaled_operand

import anygemm as ag
from anygemm import reference

BYTES = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
SCALES = np.arange(1, 13, dtype=np.float32).reshape(6, 2)


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def random_tensor(rng, format, shape, kind, **options):
    tensor, values, _ = scaled_operand(rng, random_values(rng, format, shape), format, kind, **options)
    return tensor, values


def exactly(tensor):
    return host_values(ag.dequantize(tensor, "float64"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_is_the_code_less_zero_times_both_scales(device):
    data, scale, zero = np.uint8([[0x21, 0x43, 0x05]]), np.float32([[2, 10, 0.5]]), np.int8([[1, -1, 7]])
    data, scale, zero = (on_device(array, device) for array in (data, scale, zero))
    tensor = ag.view(data, "uint4", shape=(1, 5), scale=scale, zero=zero, block=(1, 2), global_scale=3)
    assert host_values(ag.dequantize(tensor)).tolist() == np.asarray(tensor).tolist() == [[0, 6, 120, 150, -3]]
    assert tensor.scale is scale
    assert tensor.zero is zero
    assert (tensor.block, float(tensor.global_scale), tensor.group_index) == ((1, 2), 3, None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", REAL_FORMATS)
def test_every_format_dequantizes_to_the_reference(rng, device, name):
    rng = np.random.default_rng(REAL_FORMATS.index(name))
    for _ in range(12 if device == "cpu" else 1):
        shape = (*pick(rng, [(), (2,), (2, 3)]), int(rng.integers(1, 40)), int(rng.integers(1, 300)))
        options = {"device": device, "layout": pick(rng, list(LAYOUTS)), "k_axis": pick(rng, [-1, -2])}
        tensor, values = random_tensor(rng, name, shape, draw_scales(rng), **options)
        np.testing.assert_array_equal(exactly(tensor), values)
        np.testing.assert_array_equal(exactly(tensor.mT), values.mT)


@pytest.mark.parametrize("device", DEVICES)
def test_each_step_of_dequantizing_is_rounded_to_float32(rng, device):
    codes, zero = rng.integers(-128, 128, (9, 40), np.int8), rng.uniform(-9, 9, (9, 1)).astype(np.float32)
    scale, factor = rng.uniform(1, 2, (9, 1)).astype(np.float32), np.float32(0.3)
    expected = (codes - zero) * scale * factor
    arrays = {"scale": on_device(scale, device), "zero": on_device(zero, device)}
    tensor = ag.view(on_device(codes, device), "int8", **arrays, block=(1, -1), global_scale=factor)
    assert expected.dtype == np.float32
    np.testing.assert_array_equal(host_values(ag.dequantize(tensor)), expected)
    np.testing.assert_array_equal(np.asarray(ag.cast(tensor, "e5m2")), reference.convert(expected, ag.Format.e5m2))
    by_columns = ag.cast(tensor, "int4", axis=0)
    np.testing.assert_array_equal(np.asarray(by_columns), reference.convert(expected, ag.Format.int4))


def test_codes_that_float32_does_not_hold_are_scaled_in_float64():
    tensor = ag.view(np.int32([[2**24 + 1]]), "int32", zero=2**24, scale=3)
    assert ag.dequantize(tensor).tolist() == [[3]]


def test_a_transpose_turns_the_scales_and_the_block():
    tensor = ag.view(BYTES, "int4", scale=SCALES, zero=-SCALES, block=(1, 8))
    assert (tensor.T.block, tensor.T.T.block) == ((8, 1), (1, 8))
    np.testing.assert_array_equal(tensor.T.scale, SCALES.T)
    np.testing.assert_array_equal(tensor.T.zero, -SCALES.T)
    again = ag.view(tensor.T.data, "int4", axis=0, scale=tensor.T.scale, zero=tensor.T.zero, block=tensor.T.block)
    np.testing.assert_array_equal(exactly(again), exactly(tensor).T)


def test_a_plain_tensor_has_no_scales():
    tensor = ag.view(BYTES, "int4").T
    assert [tensor.scale, tensor.zero, tensor.block, tensor.global_scale, tensor.group_index] == [None] * 5


@pytest.mark.parametrize("shape", [(21, 30), (1, 9), (4, 21, 30), (2, 3, 5, 8)], ids=str)
def test_any_slice_or_row_has_the_right_values_or_is_refused(rng, shape):
    refused = 0
    for _ in range(150):
        kind = draw_scales(rng)
        kind = ScaleKind(**vars(kind) | {"prepared": False})
        tensor, values = random_tensor(rng, "int8", shape, kind, k_axis=pick(rng, [-1, -2]))
        tensor, values = pick(rng, [(tensor, values), (tensor.mT, values.mT)])
        while values.ndim and len(values):
            start, stop = sorted(rng.integers(len(values) + 1, size=2).tolist())
            rows = pick(rng, [slice(start, stop), slice(start, None, pick(rng, [2, -1])), start - 1, -1])
            try:
                tensor, values = tensor[rows], values[rows]
            except ag.InvalidProblem as error:
                assert "dequantize" in str(error)  # noqa: PT017
                refused += 1
                break
            np.testing.assert_array_equal(exactly(tensor), values, strict=True)
    assert refused < 75


def test_a_slice_may_start_on_a_block_or_stay_inside_one(rng):
    tensor, values = random_tensor(rng, "uint4", (21, 30), ScaleKind((8, 16), zero="uint8"))
    for rows in (slice(8, 21), slice(0, 11), slice(9, 15), slice(15, 8, -2), 13):
        np.testing.assert_array_equal(exactly(tensor[rows]), values[rows])
    assert tensor[8:].scale.shape == (2, 2)
    with pytest.raises(ag.InvalidProblem, match=r"rows 3:12:1 cut through blocks of 8.*multiple of 8"):
        tensor[3:12]


def test_a_vector_is_one_row():
    for block, scale in (((8,), SCALES[1]), ((1, 8), SCALES[1:2])):
        tensor = ag.view(BYTES[1], "int4", scale=scale, block=block)
        assert (tensor.block, tensor.scale.shape) == ((8,), (2,))
        np.testing.assert_array_equal(exactly(tensor), exactly(ag.view(BYTES[1], "int4")) * SCALES[1].repeat(8))


def test_each_matrix_may_have_one_scale_and_one_global_scale():
    stack, factors = BYTES.reshape(3, 2, 8), np.float32([1, 2, 4])
    for given in (factors, factors.reshape(3, 1, 1), [1, 2, 4]):
        tensor = ag.view(stack, "uint8", scale=given, global_scale=given)
        np.testing.assert_array_equal(exactly(tensor), stack * factors.reshape(3, 1, 1) ** 2)
        np.testing.assert_array_equal(exactly(tensor[2]), stack[2] * 16.0)


def test_scales_are_shared_with_the_caller():
    scale = SCALES.copy()
    tensor, ones = ag.view(BYTES, "uint8", scale=scale, block=(1, 4)), np.ones((8, 1), np.float32)
    before = [ag.matmul(tensor, ones) for _ in range(2)][-1]
    scale *= 2
    np.testing.assert_array_equal(ag.matmul(tensor, ones), 2 * before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
def test_a_copy_reads_its_own_scales(clone):
    tensor, ones = ag.view(BYTES, "uint8", scale=SCALES.copy(), block=(1, 4)), np.ones((8, 1), np.float32)
    expected = [ag.matmul(tensor, ones) for _ in range(2)][-1]
    other = clone(tensor)
    tensor.scale[...] = 0
    for _ in range(2):
        np.testing.assert_array_equal(ag.matmul(other, ones), expected)


def test_the_bytes_of_microscaling_checkpoints():
    mx = ag.view(np.uint8([[0xF1]]), "e2m1", scale=np.uint8([[128]]), scale_format="e8m0", block=(1, 32))
    assert ag.dequantize(mx).tolist() == [[1, -12]]
    assert mx.scale.dtype == ml_dtypes.float8_e8m0fnu
    options = {"scale": np.uint8([[0x40]]), "scale_format": "e4m3", "block": (1, 16), "global_scale": 0.25}
    assert ag.dequantize(ag.view(np.uint8([[0x72]]), "e2m1", **options)).tolist() == [[0.5, 3]]


def test_raw_bytes_may_hold_wider_scales_at_any_address():
    raw = np.zeros(SCALES.nbytes + 1, np.uint8)
    raw[1:] = SCALES.view(np.uint8).ravel()
    tensor = ag.view(BYTES, "uint8", scale=raw[1:].reshape(6, 8), scale_format="float32", block=(1, 4))
    for _ in range(2):
        np.testing.assert_array_equal(ag.matmul(tensor, np.eye(8, dtype=np.float32)), BYTES * SCALES.repeat(4, 1))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_scales_stay_in_the_callers_library(library):
    module = pytest.importorskip(library)
    data, raw = module.asarray(BYTES), module.asarray(np.full((6, 2), 128, np.uint8))
    tensor = ag.view(data, "uint8", scale=raw, scale_format="e8m0", block=(1, 4), zero=1, global_scale=0.25)
    assert {type(each) for each in (tensor.scale, tensor.T.scale, tensor.zero, tensor.global_scale)} == {type(data)}
    assert ag.Format(tensor.scale.dtype) is ag.Format.e8m0
    values = ag.dequantize(tensor[2:5].T)
    assert type(values) is type(data)
    np.testing.assert_array_equal(np.asarray(values), (BYTES[2:5].T - 1.0) / 2)


def test_a_scale_may_be_a_tensor():
    tensor = ag.view(BYTES, "uint8", scale=ag.cast(SCALES, "e4m3"), block=(1, 4))
    expected = BYTES * SCALES.repeat(4, 1)
    assert (tensor.T.scale.format, tensor.T.scale.shape) == (ag.Format.e4m3, (2, 6))
    np.testing.assert_array_equal(exactly(tensor[1:4]), expected[1:4])
    np.testing.assert_array_equal(exactly(tensor.T[4:]), expected.T[4:])
    np.testing.assert_array_equal(exactly(tensor.T[5]), expected.T[5])


def test_the_repr_names_the_scales():
    tensor = ag.view(BYTES, "int4", scale=SCALES, zero=8, block=(1, 8)).T
    scales = "float32 scale, uint8 zero, block=(8, 1)"
    assert repr(tensor) == f"Tensor(int4, shape=(16, 6), packed along axis -2, {scales}, numpy on cpu)"


GROUPS = {"scale": SCALES, "block": (1, 8)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": SCALES}, r"scale has shape \(6, 2\).*give block"),
        ({"scale": SCALES, "block": (1, 4)}, r"scale has shape \(6, 2\).*takes \(6, 4\)"),
        ({"scale": SCALES.T, "block": (1, 8)}, "transpose scale"),
        ({"scale": SCALES[:, 0], "block": (1, -1)}, r"takes \(6, 1\); reshape"),
        ({"scale": SCALES[:1], "block": (1, 8)}, r"scale has shape \(1, 2\)"),
        ({"scale": np.stack([SCALES] * 2), "block": (1, 8)}, r"scale has shape \(2, 6, 2\)"),
        ({"scale": 2.0, "block": (1, 8)}, r"scale has shape \(\)"),
        (GROUPS | {"zero": SCALES[:5]}, r"zero has shape \(5, 2\)"),
        (GROUPS | {"zero": ag.cast(SCALES, "uint4")}, "zero is uint4; use a plain array"),
        (GROUPS | {"global_scale": SCALES}, r"global_scale has shape \(6, 2\); use one number"),
        (GROUPS | {"block": (0, 8)}, r"block is \(0, 8\)"),
        (GROUPS | {"block": 8}, "block is 8; use"),
        (GROUPS | {"block": (1, 8.0)}, r"block is \(1, 8.0\)"),
        (GROUPS | {"scale": SCALES.astype(np.uint8)}, "give scale_format"),
        (GROUPS | {"scale": SCALES * 1j}, "scale is complex64"),
        (GROUPS | {"scale_format": "e8m0"}, "scale_format is e8m0, but scale is float32"),
        (GROUPS | {"scale_format": "int8"}, "use a float format"),
        (GROUPS | {"group_index": np.zeros(15, np.int32)}, "use 16 integers"),
        (GROUPS | {"group_index": np.zeros(16)}, "group_index is float64"),
        (GROUPS | {"group_index": np.arange(16)}, r"group_index\[2\] is 2, but there are 2 blocks"),
        ({"scale": 1.0, "group_index": np.zeros(16, np.int32)}, "group_index needs a block"),
        ({"scale": 128, "scale_format": "e8m0"}, "may mean values or raw e8m0 bytes"),
        ({"scale": "large"}, "scale has dtype"),
        ({"block": (1, 8)}, "block is given, but there is no scale"),
        ({"scale_format": "e8m0"}, "there is no scale"),
    ],
)
def test_bad_scales_are_refused(options, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.view(BYTES, "int4", **options)


def test_complex_numbers_take_no_scales():
    with pytest.raises(ag.InvalidProblem, match="complex64, which takes no scales"):
        ag.view(BYTES, "complex64", scale=2.0)
    with pytest.raises(ag.InvalidProblem, match="is complex and takes no scales"):
        ag.matmul(np.ones((2, 6), np.complex64), ag.view(BYTES, "int8", scale=2.0))


@pytest.mark.gpu
def test_scales_on_another_device_are_refused():
    with pytest.raises(ag.InvalidProblem, match="data is on cuda:0, but scale is on cpu"):
        ag.view(on_device(BYTES, "cuda"), "int4", **GROUPS)
