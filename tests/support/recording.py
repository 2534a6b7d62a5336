"""A GPU that only writes down what the native launcher asks of its driver. Its arrays are NumPy's, in disguise."""

import collections
import contextlib
import ctypes
import math
import struct
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from anygemm import cuda
from anygemm.arrays.libraries import registry
from anygemm.arrays.libraries.base import Library
from anygemm.arrays.libraries.driver import DRIVER
from anygemm.arrays.libraries.numpy import NUMPY, aligned_empty, numpy_dtype
from anygemm.cuda.runtime import launch, loading, memory
from anygemm.errors import DeviceError
from anygemm.formats.table import Format
from anygemm.native import native

CONTEXT, STREAM, _MAP = 0xC0, 0x57, 0x4D41505F4D41505F
_MOST_THREADS, _MOST_SHARED_BYTES, _INVALID_VALUE = 1024, 227 * 1024, 1  # As a real driver has them.
_WORD, _POINTER = ctypes.c_uint32, ctypes.c_void_p


class DeviceArray:
    def __init__(self, host):
        self.host, self.shape, self.dtype = host, host.shape, host.dtype

    def __getitem__(self, index):
        return DeviceArray(self.host[index])

    def view(self, dtype):
        return DeviceArray(self.host.view(dtype))

    def reshape(self, *shape):
        return DeviceArray(self.host.reshape(*shape))

    def swapaxes(self, *axes):
        return DeviceArray(self.host.swapaxes(*axes))

    def get(self):
        return self.host.copy()


def empty(shape, dtype):
    array = aligned_empty(shape, numpy_dtype(Format(dtype)))[0]
    array.reshape(-1).view(np.uint8)[:] = 0  # No kernel fills it, and the host may read a count from it.
    return DeviceArray(array)


class _Library(Library):
    name, is_direct = "pretend", True

    def adopt(self, array, name):
        return NUMPY.adopt(array.host, name)._replace(library=self, device=0, array=array)

    def has_dtype(self, format):
        return NUMPY.has_dtype(format)

    def allocator(self, format, shape, device):
        return lambda: (array := empty(shape, format), array.host.ctypes.data)

    def maker(self, format, sizes, device):
        return lambda *shape: empty(shape, format), sizes

    def current_stream(self, device):
        return STREAM


def _view(array):
    host = array.host
    return host.ctypes.data, 0, Format(host.dtype), host.itemsize, host.shape, host.strides


registry._libraries[DeviceArray] = _Library()
native.read_through(DeviceArray, registry._libraries[DeviceArray], _view)


class Launched(NamedTuple):
    source: object
    blocks: int
    threads: tuple
    stream: int
    maps: list  # The address, sizes and box of each.
    words: tuple  # The parameter block.


class Recorder:
    """`status` is what a launch returns, and `context` the one that is current."""

    def __init__(self, monkeypatch):
        self.launches, self.contexts, self.linked, self.status, self.context = [], [], [], 0, CONTEXT
        self._sizes, link = {}, launch._linked
        signatures = {
            "get_context": [ctypes.POINTER(ctypes.c_uint64)],
            "push_context": [ctypes.c_uint64],
            "pop_context": [_POINTER],
            "encode_map": [_POINTER, _WORD, _WORD, *[_POINTER] * 5, *[_WORD] * 4],
            "launch": [_POINTER, ctypes.c_uint64, ctypes.POINTER(_POINTER), _POINTER],
        }
        self._callbacks = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(getattr(self, f"_{name}"))
            for name, types in signatures.items()
        }
        addresses = {name: ctypes.cast(each, _POINTER).value for name, each in self._callbacks.items()}
        self._gpu = native.Gpu(**addresses, context=CONTEXT, attribute=6, fail=_fail)
        monkeypatch.setattr(cuda, "device_count", lambda: 1)
        monkeypatch.setattr(cuda, "target_of", lambda _: cuda.Target.named("sm_90"))
        monkeypatch.setattr(loading, "kernel_on", self._kernel_on)

        def noting_link(parts, *arguments):
            self._sizes[parts[0][0].source] = sum(each.parameter_bytes for each, _ in parts)
            return link(parts, *arguments)

        monkeypatch.setattr(launch, "_linked", noting_link)

    def taken(self):
        """The launches since the last time."""
        launches, self.launches = self.launches, []
        return launches

    def _kernel_on(self, device, source):
        self.linked.append(source)
        number = self.linked.index(source) + 1
        return native.LoadedKernel(lambda: (number, self._gpu))

    def _get_context(self, context):
        context[0] = self.context
        return 0

    def _push_context(self, context):
        self.contexts.append(context)
        return 0

    def _pop_context(self, _):
        self.contexts.append(None)
        return 0

    def _encode_map(self, place, dtype, rank, address, sizes, strides, box, *others):
        ctypes.memmove(
            place, struct.pack("16Q", _MAP, address, *_unpack("3Q", sizes), *_unpack("3I", box), *[0] * 8), 128
        )
        return 0

    def _launch(self, configuration, function, arguments, extra):
        blocks, _, _, *threads, shared_bytes, stream = _unpack("7IQ", configuration)
        if not (blocks and 0 < math.prod(threads) <= _MOST_THREADS and shared_bytes <= _MOST_SHARED_BYTES):
            return _INVALID_VALUE
        source, size = self.linked[function - 1], self._sizes[self.linked[function - 1]]
        words = _unpack(f"{size // 8}q", arguments[0])
        starts = (at for at in range(0, len(words), 16) if words[at] == _MAP)
        maps = [(words[at + 1], words[at + 2 : at + 5], words[at + 5 : at + 8]) for at in starts]
        self.launches.append(Launched(source, blocks, tuple(threads), stream, maps, words))
        return self.status


def _unpack(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _fail(function, status):
    raise DeviceError(f"{function} failed with {status}")


def like(array):
    """A pretend array with these values."""
    copy = empty(array.shape, array.dtype)
    np.copyto(copy.host, array)
    return copy


@contextlib.contextmanager
def as_cupy():
    """Let code that was written for CuPy's arrays run on these. Only background threads compile kernels."""
    kernel_on = loading.kernel_on

    def load(device, source, job):
        recorder.linked.append(source)
        return len(recorder.linked), recorder._gpu

    def copy(device, destination, source, size, stream=0):
        ctypes.memmove(destination, source, size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=like))
        patch.setattr(memory, "upload", copy)
        patch.setattr(memory, "download", copy)
        patch.setattr(memory, "wait_for", lambda *_: None)
        patch.setattr(type(DRIVER), "allocator", _Library.allocator)
        recorder = Recorder(patch)
        recorder.launches = collections.deque(maxlen=1)
        for name, value in {"kernel_on": kernel_on, "_load": load, "_kernels": {}}.items():
            patch.setattr(loading, name, value)
        yield
