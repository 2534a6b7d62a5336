"""Bad input is a typed error that names the cause, raised before anything is written."""

import numpy as np
import pytest

import anygemm as ag

A, B = np.ones((3, 4), np.int8), np.ones((4, 5), np.int8)
GROUPS = np.ones((2, 4, 5), np.int8)
BYTES = np.ones((3, 2), np.uint8)
BITS = ag.view(BYTES, "bin")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B.T, {}, r"\(3, 4\).*\(5, 4\).*pass b\.T"),
        (A, A, {}, "K is 4 in a but 3 in b"),
        (np.ones((3, 3, 4)), GROUPS, {}, "batch axes"),
        (2.0, B, {}, "at least one axis"),
        (None, B, {}, "a is a NoneType"),
        ([[1, 2], [3]], B, {}, "a is a list that is not an array"),
        (A.astype(str), B, {}, "a has dtype"),
        (A, B.astype(object), {}, "b has dtype object"),
        (np.ma.masked_equal(A, 1), B, {}, "a has masked elements"),
        (ag.cast(np.ones((2, 3, 4)), "int4", axis=0), B[:, 0], {"out": None}, "a is packed along a batch axis"),
        (A, B, {"out_format": "flaot32"}, "did you mean 'float32'"),
        (A, B, {"out_format": ["int8"]}, "unknown format"),
        (A, B, {"out_format": "int8"}, "out_format is int8, but out is int32"),
        (A, B[:, :4], {}, r"out has shape \(3, 5\), but the product has shape \(3, 4\)"),
        (A, B, {"c": np.ones((2, 3, 5))}, r"c has shape \(2, 3, 5\)"),
        (A, B, {"bias": np.ones(3)}, r"bias has shape \(3,\); use \(5,\)"),
        (A, B, {"activation": "tanh"}, "activation is 'tanh'"),
        (A, B, {"alpha": 1j}, "alpha is 1j, but the product is real"),
        (A, B, {"alpha": "2"}, "alpha is '2'"),
        (A, B, {"alpha": 10**400}, "alpha is too large"),
        (A, B, {"beta": np.ones(5)}, r"beta has shape \(5,\)"),
        (A, B, {"bit_op": "xor"}, "no bin operand"),
        (BITS, ag.view(np.ones((5, 2), np.uint8), "bin").T, {"alpha": 2}, "no epilogue"),
        (A, B, {"device": "gpu"}, "device is 'gpu'"),
        (A, B, {"preference": {"fast_accumulate": True}}, r"use ag\.Preference"),
    ],
)
def test_invalid_products(a, b, options, message):
    out = np.full((3, 5), 77, np.int32)
    for _ in range(2):
        with pytest.raises(ag.InvalidProblem, match=message):
            ag.matmul(a, b, **{"out": out, **options})
    assert (out == 77).all()


def test_a_cached_call_still_checks_its_scalars():
    for _ in range(2):
        ag.matmul(A, B, alpha=2.0)
    with pytest.raises(ag.InvalidProblem, match="product is real"):
        ag.matmul(A, B, alpha=2j)


def test_out_must_be_writable():
    out = np.zeros((3, 5), np.int32)
    for _ in range(2):
        ag.matmul(A, B, out=out)
    out.flags.writeable = False
    for unwritable in (out, out.tolist()):
        with pytest.raises(ag.InvalidProblem, match="out is a read-only"):
            ag.matmul(A, B, out=unwritable)


@pytest.mark.parametrize("strides", [(0, 4), (16, 4), (20, 2)])
def test_out_must_not_overlap_itself(strides):
    out = np.lib.stride_tricks.as_strided(np.zeros(15, np.int32), (3, 5), strides)
    with pytest.raises(ag.InvalidProblem, match="out overlaps itself"):
        ag.matmul(A, B, out=out)


@pytest.mark.parametrize("name", ["a", "b", "c", "bias"])
def test_out_must_not_overlap_an_input_even_in_a_cached_call(name):
    memory = np.ones((12, 4), np.float32)
    arguments = {each: np.ones(4 if each == "bias" else (4, 4), np.float32) for each in ("a", "b", "c", "bias")}
    arguments[name] = memory[3] if name == "bias" else memory[:4]
    for _ in range(2):
        ag.matmul(**arguments, out=memory[4:8])
    before = memory.copy()
    with pytest.raises(ag.InvalidProblem, match=f"out shares memory with {name}"):
        ag.matmul(**arguments, out=memory[3:7])
    np.testing.assert_array_equal(memory, before)


def test_c_at_the_address_of_out_must_be_out():
    x, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    for c in (out.T, out[0], out.view(np.int32)):
        with pytest.raises(ag.InvalidProblem, match="exactly out"):
            ag.matmul(x, x, c=c, out=out)


@pytest.mark.parametrize(
    ("a", "b", "offsets", "message"),
    [
        (A, GROUPS, [2, 1], r"offsets\[1\] is 1, but that group starts at row 2"),
        (A, GROUPS, [-1, 3], r"offsets\[0\] is -1"),
        (A, GROUPS, [2, 4], r"offsets\[1\] is 4, but a has 3 rows"),
        (A, GROUPS, [0, 2, 3], "b has 2 groups"),
        (A, GROUPS, [1.0, 3.0], "offsets is float64"),
        (A, GROUPS, None, "offsets is None"),
        (A, B, [3], r"\[groups, K, N\]"),
        (A, GROUPS[:0], [], "at least one group"),
    ],
)
def test_invalid_groups(a, b, offsets, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        ag.grouped_matmul(a, b, offsets)


def test_offsets_are_checked_at_every_call():
    offsets = np.array([1, 3])
    for _ in range(2):
        ag.grouped_matmul(A, GROUPS, offsets)
    offsets[1] = 9
    with pytest.raises(ag.InvalidProblem, match="no group may pass the last row"):
        ag.grouped_matmul(A, GROUPS, offsets)


@pytest.mark.parametrize(("size", "text"), [(2**24, "1,125,899,906,842,624"), (2**35, "4,722,366,482,869,645,213,696")])
def test_a_result_too_large_for_memory_states_its_size(size, text):
    column = np.broadcast_to(np.int8(1), (size, 1))
    with pytest.raises(ag.Unsupported, match=f"needs {text} bytes") as caught:
        ag.matmul(column, column.T)
    assert isinstance(caught.value, MemoryError)


def test_a_gpu_that_is_not_there():
    with pytest.raises(ag.DeviceError):
        ag.matmul(A, B, device="cuda:99")


def test_a_chip_cannot_run_anything():
    with pytest.raises(ag.Unsupported, match="use 'cuda' to run"):
        ag.matmul(A, B, device="sm_90")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.view(BYTES, "itn4"), "did you mean 'int4'"),
        (lambda: ag.view(BYTES > 0, "bin"), r"data is bool.*ag\.cast"),
        (lambda: ag.view(np.ones(8, np.float32), "bin"), r"data is float32.*ag\.cast"),
        (lambda: ag.view([1, 3], "bin"), "data is a list"),
        (lambda: ag.view(BYTES, "binary"), "'binary' embeddings are int8"),
        (lambda: ag.view(BYTES, "int4", bitorder="big"), "for bin alone"),
        (lambda: ag.view(BYTES, "bin", bitorder="msb"), "bitorder is 'msb'"),
        (lambda: ag.view(BYTES, "bin", axis=2), "axis is 2"),
        (lambda: ag.view(BYTES, "bin", shape=(3, -1)), r"shape is \(3, -1\)"),
        (lambda: ag.view(BYTES, "bin", shape=(48,)), "a size for each axis"),
        (lambda: ag.view(BYTES, "bin", shape=(2, 16)), "only the packed axis"),
        (lambda: ag.view(BYTES, "float32"), "2 bytes along axis -1"),
        (lambda: ag.view(BYTES.ravel(), "bin", shape=(2, 8)), "reshape it into rows"),
        (lambda: ag.view(np.ones((2, 2), np.int32), "int8", axis=0), "contiguous axis"),
        (lambda: ag.view(np.uint8(1), "bin"), "no axis"),
        (lambda: ag.cast([1j], "float32"), "imaginary part"),
        (lambda: ag.dequantize(BITS, "int4"), "dtype is int4"),
        (lambda: ag.cast(GROUPS, "int4").T, r"use \.mT"),
        (lambda: BITS[0, 1], "an integer or a slice"),
        (lambda: ag.Tensor(BYTES, "bin"), r"use ag\.view"),
    ],
)
def test_invalid_operands(call, message):
    with pytest.raises(ag.InvalidProblem, match=message):
        call()


@pytest.mark.parametrize(("data", "needed", "got"), [(BYTES, 17, 16), (BYTES.ravel(), 9, 6)])
def test_a_view_longer_than_its_data(data, needed, got):
    with pytest.raises(ag.BufferTooSmall) as caught:
        ag.view(data, "bin", shape=(3, 17))
    assert (caught.value.needed, caught.value.got) == (needed, got)
