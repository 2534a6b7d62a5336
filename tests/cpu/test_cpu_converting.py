"""Casts, quantized activations and scans on the host: their values, and their memory."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.edges import edge_values
from support.problems import assert_everywhere, same_values

import anygemm as ag
from anygemm import cpu, reference
from anygemm.formats import slabs
from anygemm.formats.table import Format
from anygemm.ops import host
from anygemm.runtime.cache import CALLS


@pytest.fixture
def small_slabs(monkeypatch):
    def shrink():
        monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 50)
        monkeypatch.setattr(host, "SLAB_ELEMENTS", 50)

    return shrink


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_vector_casts_at_every_code_and_tie(dtype):
    format, codes = Format(np.dtype(dtype)), np.arange(1 << 16, dtype=np.uint16).view(dtype)[:-3]
    with np.errstate(invalid="ignore"):
        got, expected = np.float64(ag.dequantize(codes)), np.float64(codes)
        assert_everywhere(same_values(got, expected), "read exactly", got=got, expected=expected)
        values = edge_values(format, "float32")
        got, expected = np.float64(ag.cast(values, format).data), reference.convert(values, format)
    assert_everywhere(same_values(got, expected), "rounded once", value=values, got=got, expected=expected)


def test_a_repeated_cast_reads_its_new_argument_and_checks_its_options(rng):
    for _ in range(3):
        x = rng.integers(-8, 8, (5, 3, 40)).astype(np.float32)
        for axis in (-1, 1, 0):
            np.testing.assert_array_equal(ag.dequantize(ag.cast(x, "int4", axis=axis)), x)
    with pytest.raises(ag.InvalidProblem, match="axis"):
        ag.cast(x, "int4", axis=-1.0)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slabs_change_no_value(rng, small_slabs, axis):
    x, scale = rng.uniform(-4, 3, (70, 3, 67)), rng.uniform(0.5, 1, (70, 2, 3)).astype(np.float32)

    def results():
        codes = ag.cast(x, "int3", axis=axis, rounding="stochastic", seed=1)
        scaled = ag.view(codes, "int3", scale=scale, block=(2, 32))
        return [ag.dequantize(each) for each in (codes, scaled, ag.cast(scaled, "e2m3", axis=0))]

    codes, scaled, again = whole = results()
    assert (np.abs(codes - x) < 1).all()
    np.testing.assert_array_equal(scaled, codes * scale.repeat(2, 1).repeat(32, 2)[:, :3, :67])
    np.testing.assert_array_equal(again, reference.convert(scaled, Format.e2m3))
    small_slabs()
    np.testing.assert_array_equal(results(), whole)


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_on_from_slab_to_slab(rng, small_slabs, axis, reverse):
    small_slabs()
    x = rng.standard_normal((9, 130, 7), np.float32).transpose(2, 1, 0)
    turn = (lambda values: np.flip(values, axis)) if reverse else np.asarray
    expected = np.float32(turn(np.cumsum(turn(np.float64(x)), axis)))
    np.testing.assert_array_equal(ag.ops.cumsum(x, axis=axis, reverse=reverse), expected)


def test_little_memory_beyond_the_result(rng):
    x = rng.standard_normal((1500, 4096), np.float32)
    w, halves = ag.quantize(x, "uint4", block=(1, 32), zero_point=True), x.astype(np.float16)
    for call in (
        lambda: ag.cast(x, "e4m3").data,
        lambda: ag.cast(x, "int3", axis=0).data,
        lambda: ag.cast(x, "int4", rounding="stochastic").data,
        lambda: ag.dequantize(w, "bfloat16"),
        lambda: ag.ops.cumsum(halves.T),
        lambda: ag.ops.cummax(x, axis=0, reverse=True),
    ):
        tracemalloc.start()
        size = call().nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - size < 16e6


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(("format", "block"), [("int8", (1, -1)), ("int8", (1, 96)), ("mxint8", None)])
def test_the_native_quantizer_gives_the_bits_of_numpys(rng, monkeypatch, dtype, format, block):
    x = rng.standard_normal((9, 2203)) * 10.0 ** rng.integers(-3, 4, (9, 1))
    x[1], x[2], x[3], x[4, 5], x[5, -1], x[6] = (
        0,
        x[2] * 1e-39,
        np.resize([127, 0.5, 1.5, -2.5], 2203),
        np.nan,
        np.inf,
        x[6] * 1e30,
    )
    x = x.astype(dtype)
    got = ag.quantize(x, format, block=block)
    monkeypatch.setattr(cpu, "bind_int8_quantizing", lambda scheme, arrays: None)
    expected = ag.quantize(x[None], format, block=block)  # Another shape, or the first call would be repeated.
    CALLS.clear()
    np.testing.assert_array_equal(got.data, expected.data[0])
    np.testing.assert_array_equal(np.float32(got.scale), np.float32(expected.scale[0]))
