"""`view`, `cast`, `dequantize` and `Tensor`, on the host."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag


def nibbles(*shape):
    return np.random.default_rng(shape).integers(-8, 8, shape, dtype=np.int8)


def assert_values(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_array_equal(np.asarray(tensor), expected)


def test_a_view_shares_memory():
    data = np.array([0x2F], np.uint8)
    tensor = ag.view(data, "s4")
    assert tensor.data is data
    assert_values(tensor, [-1, 2])
    data[0] = 0x73
    assert_values(tensor, [3, 7])


def test_the_three_bit_orders_agree():
    values = [1, -1, -1, -1, -1, -1, -1, 0, 1, 1]
    ours = ag.cast(values, "bin")
    assert ours.data.tolist() == [1, 3]
    others = [
        ag.view(np.array([128, 192], np.uint8), "ubinary", shape=(10,)),
        ag.view(np.array([0, 64], np.int8), "binary", shape=(10,)),
        ag.view(np.packbits(np.greater(values, 0)), "bin", shape=(10,), bitorder="big"),
    ]
    assert [ours @ other for other in others] == [0, 0, 0]
    assert ag.dequantize(others[1], "bool").tolist() == [value > 0 for value in values]


@pytest.mark.parametrize("dtype", ["<i4", ">i4", "<u8"])
def test_words_are_read_lowest_bits_first_along_either_axis(dtype):
    words = np.array([[0x76543210, 0x01234567]] * 2).astype(dtype)
    codes = np.zeros((2 * words.itemsize, 2), np.int64)
    codes[:8] = np.stack([np.arange(8), np.arange(8)[::-1]], axis=1)
    down = ag.view(words, "uint4", axis=0)
    assert_values(down, np.vstack([codes, codes]))
    assert_values(ag.view(words, "uint4"), [codes.T.ravel()] * 2)
    np.testing.assert_array_equal(np.ones(len(down), np.int8) @ down, [56, 56])


def test_bytes_are_read_as_wider_formats_and_words_as_narrower_ones():
    values = nibbles(3, 4).astype(ml_dtypes.bfloat16)
    assert_values(ag.view(values.view(np.uint8), "bf16"), values.astype(np.float32))
    assert_values(ag.view(values.tobytes(), "bf16", shape=(3, 4)), values.astype(np.float32))
    assert_values(ag.view(nibbles(3, 8).view(np.int32), "int8"), nibbles(3, 8))


def test_a_shape_trims_padded_rows():
    tensor = ag.view(np.full((2, 4), 0xFF, np.uint8), "bin", shape=(2, 11))
    np.testing.assert_array_equal(ag.matmul(tensor, tensor.T, bit_op="and"), np.full((2, 2), 11))


def test_an_array_of_one_value_a_byte_is_not_unpacked():
    assert_values(ag.view(nibbles(2, 3).astype(ml_dtypes.int4), "uint4"), nibbles(2, 3) & 15)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_cast_packs_along_any_axis(axis):
    values = nibbles(3, 5, 7)
    tensor = ag.cast(values, "int4", axis=axis)
    assert tensor.data.shape[axis] == (values.shape[axis] + 1) // 2
    assert_values(tensor, values)
    assert_values(tensor.mT, values.mT)
    assert_values(ag.view(tensor.data, "int4", shape=values.shape, axis=axis), values)


def test_cast_along_k_gives_the_layout_that_kernels_read():
    assert ag.plan(nibbles(3, 32), ag.cast(nibbles(32, 5), "int4", axis=0)).descriptor.b_layout.order == "column"


def test_cast_saturates_and_keeps_the_library_dtype():
    tensor = ag.cast([448, 464, 465, 1000, -1000], "fp8")
    assert tensor.data.dtype == ml_dtypes.float8_e4m3fn
    np.testing.assert_array_equal(ag.dequantize(tensor), np.float32([448, 448, 448, 448, -448]), strict=True)


def test_cast_takes_tensors_scalars_and_empty_arrays():
    assert_values(ag.cast(ag.cast(nibbles(3, 5), "int4").T, "int2"), np.clip(nibbles(3, 5).T, -2, 1))
    assert_values(ag.cast(2.5, "int4"), 2)
    assert_values(ag.cast(np.zeros((0, 3)), "e2m3"), np.zeros((0, 3)))


def test_tf32_is_a_tensor_over_float32():
    x = nibbles(3, 3).astype(np.float32)
    result = ag.matmul(ag.view(x, "tf32"), x, out_format="tf32")
    assert (result.format, result.data.dtype) == (ag.Format.tf32, np.float32)
    assert_values(result, x @ x)


def test_a_transpose_turns_the_data_too():
    tensor = ag.cast(nibbles(3, 8), "int4")
    assert (tensor.T.shape, tensor.T.data.shape, tensor.T.T.shape) == ((8, 3), (4, 3), (3, 8))
    assert np.shares_memory(tensor.T.data, tensor.data)


@pytest.mark.parametrize("rows", [slice(2, 5), slice(None, None, 2), slice(None, None, -1), slice(4, 1), -1, 2])
@pytest.mark.parametrize("turned", [False, True])
def test_rows(rows, turned):
    values = nibbles(6, 5)
    tensor = ag.cast(values.T, "int4", axis=0).T if turned else ag.cast(values, "int4")
    assert_values(tensor[rows], values[rows])
    assert_values(ag.cast(nibbles(6, 3, 5), "int4").mT[rows], nibbles(6, 3, 5).mT[rows])


def test_packed_rows_are_sliced_on_byte_boundaries():
    values = nibbles(9, 3) / 2
    tensor = ag.cast(values, "e2m3", axis=0)
    assert_values(tensor[4:7], values[4:7])
    assert_values(tensor[8:], values[8:])
    for rows in (slice(2, 6), slice(0, 8, 2), 4):
        with pytest.raises(ag.InvalidProblem, match="packed"):
            tensor[rows]


def test_iteration_gives_the_rows():
    assert [np.asarray(row).tolist() for row in ag.cast(nibbles(3, 2), "int4")] == nibbles(3, 2).tolist()


def test_the_operator_works_on_both_sides():
    a, b = nibbles(3, 4), nibbles(4, 5)
    np.testing.assert_array_equal(ag.cast(a, "int4") @ b, a.astype(int) @ b)
    np.testing.assert_array_equal(a @ ag.cast(b, "int4"), a.astype(int) @ b)


def test_a_tensor_can_be_out():
    a, b, out = nibbles(3, 2), nibbles(2, 5), ag.view(np.zeros((3, 3), np.uint8), "int4", shape=(3, 5))
    for _ in range(3):
        assert ag.matmul(a, b, out=out) is out
    assert_values(out, np.clip(a.astype(int) @ b, -8, 7))


def test_a_tensor_is_immutable_and_pickles():
    tensor = ag.cast(nibbles(3, 5), "int4").T
    for name in ("data", "format", "shape", "anything"):
        with pytest.raises(AttributeError):
            setattr(tensor, name, None)
    assert_values(pickle.loads(pickle.dumps(tensor)), nibbles(3, 5).T)


def test_repr():
    tensor = ag.view(np.zeros((3, 2), np.uint8), "ubinary").T
    assert repr(tensor) == "Tensor(bin, shape=(16, 3), packed along axis -2, highest bit first, numpy on cpu)"
