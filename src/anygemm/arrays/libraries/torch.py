"""PyTorch tensors. This module is loaded when the first one is seen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.base import Allocator, Library, NeedsFramework, format_of
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native

FP4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)
_TRACED = (FakeTensor, FunctionalTensor)
_is_grad_enabled, _is_jit_tracing = torch.is_grad_enabled, torch._C._is_tracing


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is one of those with no memory that PyTorch's compilers and `torch.export` trace with."""
    return isinstance(tensor, _TRACED)


def _needs_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and _is_grad_enabled():
        return True
    # The level is read first because it is cheap: tangents exist only inside `forward_ad.dual_level()`.
    return bool(forward_ad._current_level >= 0) and forward_ad.unpack_dual(tensor).tangent is not None


def _view(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """As CuPy's, for a PyTorch too old to let the launcher read a tensor itself. None for one that is not plain."""
    if _needs_gradient(tensor) or tensor.is_neg() or tensor.is_conj() or tensor.layout is not torch.strided:
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or _is_jit_tracing():
        return None
    size = tensor.element_size()
    strides = tuple([stride * size for stride in tensor.stride()])
    return tensor.data_ptr(), tensor.get_device(), tensor.dtype, size, tensor.shape, strides


class TorchLibrary(Library):
    """Tensors on the CPU or on a CUDA device."""

    name = "torch"
    is_direct = True
    note_write = staticmethod(torch.autograd.graph.increment_version)  # A backward pass then sees the change.
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # torch.cuda.current_stream takes microseconds.
        current_stream = staticmethod(torch._C._cuda_getCurrentRawStream)

    def adopt(self, array: Any, name: str) -> Buffer:
        if is_traced(array):
            raise NeedsFramework(f"{name} is being traced, which this call cannot be; make it beforehand", self.name)
        if _is_jit_tracing():  # It would keep the result as a constant, and its shapes are tensors.
            raise Unsupported(
                f"{name} is under torch.jit.trace, which records only the layers of ag.torch; use torch.export or "
                "torch.compile, or make this call beforehand"
            )
        if array.layout is not torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else array.layout
            raise InvalidProblem(f"{name} is a {kind} tensor; make it dense first")
        if not (array.is_cpu or (array.is_cuda and torch.version.hip is None)):
            raise Unsupported(f"{name} is on {array.device}; move it to the CPU or to an NVIDIA GPU")
        format = format_of(array.dtype, name)
        lazy = array.is_conj() or array.is_neg()  # These bits are not in the memory.
        tensor = array.resolve_conj().resolve_neg() if lazy else array
        size = tensor.element_size()
        storage = Storage(format, tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size)
        if tensor.dtype is FP4_PAIRS:
            storage = _count_pairs(storage)
        device = tensor.get_device() if tensor.is_cuda else HOST
        return Buffer(self, device, storage, _pointer(tensor, name), array, tensor, True, lazy)

    def has_dtype(self, format: Format) -> bool:
        return hasattr(torch, str(format.dtype_name))

    def reinterpret(self, array: Any, format: Format) -> Any:
        return array.view(getattr(torch, str(format.dtype_name)))

    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        make, sizes = self.maker(format, shape, device)

        def allocate() -> tuple[Any, int]:
            with _outside_transforms():
                tensor = make(*sizes)
            return tensor, tensor.data_ptr()

        return allocate

    def teach_launcher(self, kind: type) -> None:
        if issubclass(kind, _TRACED):
            return
        table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        flags = {"is_grad_enabled": _is_grad_enabled, "is_tracing": _is_jit_tracing, "forward_ad": forward_ad}
        if type(table).__name__ == "PyCapsule" and native.read_as_torch(kind, self, exchange=table, **flags):
            self.exchange = table
        else:
            native.read_through(kind, self, _view)

    def maker(self, format: Format, sizes: tuple[int, ...], device: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        dtype, where = getattr(torch, str(format.dtype_name)), "cpu" if device == HOST else f"cuda:{device}"
        with _outside_transforms():  # Of the public ways to make a tensor, this one parses its arguments fastest.
            return torch.empty(0, dtype=dtype, device=where).new_empty, sizes or ((),)

    def shortcut(self, format: Format, device: int) -> Any:
        """The call by which PyTorch's own compiled code passes the dispatcher by."""
        guards, dtype = getattr(torch._C._dynamo, "guards", None), getattr(torch, str(format.dtype_name))
        allocate = getattr(guards, "_empty_strided_cpu" if device == HOST else "_empty_strided_cuda", None)
        current_device = None if device == HOST else torch._C._cuda_getDevice
        return allocate and native.Shortcut(allocate, dtype, current_device, device)

    def needs_gradient(self, array: Any) -> bool:
        return _needs_gradient(array)


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    """A product of constants is a constant, but under `torch.export` or `torch.func` new tensors have no memory."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def _count_pairs(storage: Storage) -> Storage:
    """torch's fp4 shape counts pairs, which lie along the contiguous axis."""
    shape, strides = list(storage.shape or (1,)), storage.strides or (1,)
    axis = -2 if len(shape) > 1 and strides[-1] != 1 and strides[-2] == 1 else -1
    shape[axis] *= 2
    return storage._replace(shape=tuple(shape), strides=strides, packed_axis=axis)


def _pointer(tensor: torch.Tensor, name: str) -> int:
    try:
        pointer = int(tensor.data_ptr())
    except RuntimeError:
        pointer = 0
    if not pointer and tensor.numel():
        kind = type(tensor).__name__
        raise Unsupported(f"{name} is a {kind} with no memory of its own; pass a plain tensor, outside any transform")
    return pointer


LIBRARY = TorchLibrary()
