"""The handler's GPU jobs with no GPU: XLA's CPU runtime calls it, and the driver only takes notes."""

import ctypes
import functools

import numpy as np
import pytest
from support import recording
from support.devices import clear_caches

import anygemm as ag
from anygemm.native import native

jax = pytest.importorskip("jax")
jax_lowering = pytest.importorskip("anygemm.frameworks.jax_lowering")
jax_calls = pytest.importorskip("anygemm.frameworks.jax_calls")

# Places in the records of `launcher/xla.h`, in words.
FRAME_API, FRAME_ARGUMENTS, FRAME_RESULTS, API_STREAM, API_WORDS = 2, 7, 12, 10, 11
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


def words(address, count):
    return (ctypes.c_uint64 * count).from_address(address)


class Relay:
    """Hands XLA's frames on to the handler with a stream, which the CPU lacks, and notes their buffers."""

    def __init__(self):
        read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self._handler = Function(read(("PyCapsule_GetPointer", ctypes.pythonapi))(native.XLA_HANDLER, None))
        self._callbacks, self.buffers = (Function(self._relay), Function(self._stream)), []
        jax.ffi.register_ffi_target("relay", jax.ffi.pycapsule(self._callbacks[0]), platform="cpu")

    def _stream(self, query):
        words(query, 4)[3] = recording.STREAM

    def _relay(self, address):
        frame = words(address, FRAME_RESULTS + 3)
        if frame[1]:  # XLA asks for the handler's version.
            return self._handler(address)
        lists = (words(frame[start + 2], frame[start]) for start in (FRAME_ARGUMENTS, FRAME_RESULTS))
        self.buffers = [words(each, 4)[3] for items in lists for each in items]
        own, api = frame[FRAME_API], (ctypes.c_uint64 * API_WORDS)(*words(frame[FRAME_API], API_WORDS))
        api[API_STREAM] = ctypes.cast(self._callbacks[1], ctypes.c_void_p).value
        frame[FRAME_API] = ctypes.addressof(api)
        error, frame[FRAME_API] = self._handler(address), own
        return error


relay = functools.cache(Relay)


@pytest.fixture
def gpu(monkeypatch, request):
    def lower_with(add_job):
        rule = functools.partial(jax_lowering.lower, add_job)
        jax.interpreters.mlir.register_lowering(jax_calls.PRIMITIVE, rule, "cpu", cacheable=False)

    def add_job(key, call):
        return jax_lowering.add_gpu_job(key, call)

    add_job.__name__ = request.node.name  # Jobs last, so these must have keys of their own.
    relay()
    clear_caches()
    monkeypatch.setattr(jax_lowering, "TARGET", "relay")
    monkeypatch.setattr(jax_lowering, "local_gpus", lambda: [0])
    lower_with(add_job)
    with jax.default_device(jax.devices("cpu")[0]):
        yield recording.Recorder(monkeypatch)
    lower_with(jax_lowering.add_host_job)
    clear_caches()


CALLS = {
    "product with a workspace": lambda x, w, bits: ag.matmul(x, w.T, alpha=0.5, bias=x),
    "two calls": lambda x, w, bits: ag.quantize(w, "nvfp4"),
    "own scale": lambda x, w, bits: ag.fake_quantize(x, "int4", scale=x, block=(1,)),
    "search": lambda x, w, bits: ag.topk(bits, bits, 5),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_job_makes_the_launches_of_the_ordinary_call_on_xlas_buffers_and_stream(gpu, case):
    hosts = [np.ones(shape, dtype) for shape, dtype in ((256, "f2"), ((256, 128), "u1"), ((256, 2), "f4"))]

    def call(x, codes, scales):
        return CALLS[case](x, ag.view(codes, "int4", scale=scales, block=(1, 128)), codes)

    call(*map(recording.like, hosts))
    expected = gpu.taken()
    with jax.enable_x64(True):  # For the same indices.
        jax.block_until_ready(jax.jit(call)(*hosts))
    found, buffers = gpu.taken(), relay().buffers
    assert [launch[:4] for launch in found] == [launch[:4] for launch in expected] != []
    addresses = set()
    for launch, ordinary in zip(found, expected, strict=True):
        addresses |= {word for word, other in zip(launch.words, ordinary.words, strict=True) if word != other}
    assert set(buffers[:-1]) <= {word for launch in found for word in launch.words}
    # The last buffer may be the workspace, which holds any other address.
    assert all(0 <= address - buffers[-1] < 1 << 22 for address in addresses - set(buffers))


def test_a_kernel_reads_a_traced_seed_from_its_buffer(gpu):
    function = jax.jit(lambda x, seed: ag.cast(x, "e4m3", rounding="stochastic", seed=seed))
    jax.block_until_ready(function(np.ones((4, 64), np.float32), 5))
    (launch,) = gpu.taken()
    assert len(relay().buffers) == 3
    assert set(relay().buffers) <= set(launch.words)


def test_a_launch_that_fails_is_an_exception(gpu):
    gpu.status = 719
    with pytest.raises(Exception, match="anygemm: cuLaunchKernelEx failed with CUDA error 719"):
        jax.block_until_ready(jax.jit(lambda x: ag.matmul(x, x))(np.ones((8, 8), np.float32)))


def test_what_needs_the_host_is_refused_while_lowering(gpu):
    rows = np.ones((5000, 8), np.float32)
    with pytest.raises(ag.Unsupported, match="needs the host between its kernels"):
        jax.jit(lambda rows: ag.topk(rows[0], rows, 4000, metric="dot")).lower(rows)
    with pytest.raises(ag.Unsupported, match="wait for the GPU"):
        jax.jit(lambda rows: ag.quantize(rows, "int4", method="search")).lower(rows)
