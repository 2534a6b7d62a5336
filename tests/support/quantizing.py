"""Hard values to quantize, and checks of each device's results against the host's plain `quantize`."""

import numpy as np

import anygemm as ag
from anygemm import cuda
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.tensors.both_ways import quantize_ways, tensor_from
from anygemm.tensors.quantization import arrays_of, read_scheme
from support.buffers import Guarded, host_values, on_device
from support.devices import cuda_torch


def hostile(shape, format, seed):
    """Values of `format`, in rows of every size from subnormal to huge, with ties, zeros of both signs and NaN."""
    rng = np.random.default_rng(seed)
    x = np.where(rng.random((*shape[:-1], 1)) < 0.3, rng.integers(-254, 255, shape) / 2, rng.normal(size=shape))
    x *= np.where(rng.random((*shape[:-1], 1)) < 0.4 * (seed % 2), 2.0 ** rng.integers(-150, 121, (*shape[:-1], 1)), 1)
    x[rng.random(shape) < 0.02] *= 0
    x[..., 1::7, : shape[-1] // 2] *= 0
    if seed % 3 == 0:
        x.flat[rng.integers(0, x.size, 3)] = np.nan, np.inf, -np.inf
    return np.asarray(ag.cast(x, format))


def bytes_of(part):
    array = part.data if isinstance(part, ag.Tensor) else part
    if hasattr(array, "cpu"):
        array = array.contiguous().reshape(-1).view(cuda_torch().uint8).cpu()
    return np.frombuffer(np.asarray(array.get() if hasattr(array, "get") else array).tobytes(), np.uint8)


def assert_same_bits(got, expected):
    assert (got.format, got.shape, got.block) == (expected.format, expected.shape, expected.block)
    for name in ("global_scale", "scale", "zero", "data"):
        if getattr(expected, name) is not None:
            np.testing.assert_array_equal(bytes_of(getattr(got, name)), bytes_of(getattr(expected, name)), name)


def check_fake(shape, source, layout, format, seed, device, /, **options):
    values = hostile(shape, source, seed)
    x, on_host = (Guarded(values, source, layout, each).operand for each in (device, "cpu"))
    got = host_values(ag.fake_quantize(x, format, **options))
    expected = host_values(ag.dequantize(ag.quantize(on_host, format, **options), source))
    np.testing.assert_array_equal(got, expected, strict=True)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def check_both_ways(shape, source, format, block, is_stochastic, seed, device):
    values, scheme = hostile(shape, source, seed), read_scheme(format, block, shape, False, False, None)[0]
    x, on_host = (Guarded(values, source, "row", each).operand for each in (device, "cpu"))
    stored = on_device(np.uint64([2**63 + seed]), device) if is_stochastic else None
    arrays = quantize_ways(x, scheme._replace(is_stochastic=is_stochastic), True, True, stored)

    dice = {"rounding": "stochastic", "seed": 2**63 + seed} if is_stochastic else {}
    by_rows = ag.quantize(on_host, format, block=scheme.block, **dice)
    by_columns = ag.quantize(on_host, format, block=scheme.block[::-1], axis=-2, **dice)
    assert_same_bits(tensor_from(arrays[: len(arrays) // 2], scheme, shape), by_rows)
    assert_same_bits(tensor_from(arrays[len(arrays) // 2 :], scheme, shape[::-1]), by_columns.T)


def both_ways_launches(scheme, chip):
    source = Storage.dense(Format.bfloat16, (4096, 8192))
    ways = {"": arrays_of(scheme, source), "turned ": arrays_of(scheme, source.mT, True)}
    return cuda.quantize_both_ways(scheme, ways, 16, chip).steps
