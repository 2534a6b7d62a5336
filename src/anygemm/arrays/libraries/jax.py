"""JAX arrays. This module is loaded when the first one is seen.

JAX does not expose its compute stream, so GPU work runs on the legacy default stream between two DLPack handshakes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries import dlpack
from anygemm.arrays.libraries.base import Allocator, Library, NeedsFramework, format_of
from anygemm.arrays.libraries.numpy import NUMPY, aligned_empty, numpy_dtype
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


class _Filling(NamedTuple):
    """A JAX array that our kernels write. JAX thinks it is ready, so the caller gets it only through a handshake."""

    array: Any
    capsule: Any  # Pins the memory.
    device: int
    shape: tuple[int, ...]

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        dlpack.order_consumer(self.device, stream)
        return self.array.__dlpack__(stream=stream, **options)


class JaxLibrary(Library):
    """Concrete arrays on the CPU or on one CUDA device."""

    name = "jax"
    shares_stream = False

    def adopt(self, array: Any, name: str) -> Buffer:
        if isinstance(array, jax.core.Tracer):
            raise NeedsFramework(
                f"{name} is a JAX tracer, which this call cannot follow; make it outside jit, grad and vmap", self.name
            )
        if array.is_deleted():
            raise InvalidProblem(f"{name} has been deleted or donated; pass a live array")
        format = format_of(array.dtype, name)
        on_cpu = all(device.platform == "cpu" for device in array.devices())
        device = HOST if on_cpu else dlpack.device_of(array, name)
        if device == HOST:
            return NUMPY.adopt(np.asarray(array), name)._replace(library=self, array=array, writable=False)
        if not array.size:
            return Buffer(self, device, Storage.dense(format, array.shape), 0, array, array, False)
        storage, pointer, capsule, _ = dlpack.borrow(byte_each(array, format), device, name)
        return Buffer(self, device, storage._replace(format=format), pointer, array, capsule, False)

    def has_dtype(self, format: Format) -> bool:
        return hasattr(jnp, str(format.dtype_name))

    def index_format(self) -> Format:
        return Format.int64 if jax.config.jax_enable_x64 else Format.int32

    def check_seed(self, seed: Any) -> None:
        if isinstance(seed, jax.core.Tracer) or seed.shape or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            raise NeedsFramework("seed is a JAX key or tracer, which this call cannot follow; pass a number", self.name)

    def reinterpret(self, array: Any, format: Format) -> Any:
        return array.view(numpy_dtype(format))

    def allocator(self, format: Format, shape: tuple[int, ...], device: int) -> Allocator:
        dtype = numpy_dtype(format)

        def allocate() -> tuple[Any, int]:
            check_width(format, "the result")  # The setting can change from call to call.
            return aligned_empty(shape, dtype) if device == HOST else _new_on_gpu(shape, dtype, device)

        return allocate

    def deliver(self, result: Any, like: Any) -> Any:
        if not isinstance(result, _Filling):
            return jax.device_put(result, min(like.devices(), key=lambda device: device.id))
        if not result.array.size:
            return result.array
        array = jax.dlpack.from_dlpack(result)
        return array if result.shape else array.reshape(())


def check_width(format: Format, name: str) -> None:
    """Refuse 64 bits unless JAX is set to keep them."""
    if jax.dtypes.canonicalize_dtype(dtype := numpy_dtype(format)) != dtype:
        raise Unsupported(
            f"{name} is {format}, which JAX would cut to half the bits; "
            "call jax.config.update('jax_enable_x64', True), or ask for a narrower format"
        )


def byte_each(array: Any, format: Format) -> Any:
    """XLA packs sub-byte types across rows and cannot export most of them, so their codes are spread out."""
    if not format.is_packed:
        return array
    with jax.ensure_compile_time_eval():
        return jax.lax.bitcast_convert_type(array, numpy_dtype(Format(f"uint{format.bits}"))).astype(np.uint8)


def _new_on_gpu(shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> tuple[_Filling, int]:
    with jax.ensure_compile_time_eval():
        # A broadcast always runs and gives a buffer of its own, whereas a scalar may be a shared constant.
        array = jnp.zeros(shape or (1,), dtype, device=_gpu(device))
    if not array.size:
        return _Filling(array, None, device, shape), 0
    _, pointer, capsule, _ = dlpack.borrow(array, device, "the result")
    return _Filling(array, capsule, device, shape), pointer


def _gpu(index: int) -> Any:
    return next(device for device in jax.local_devices(backend="gpu") if device.local_hardware_id == index)


LIBRARY = JaxLibrary()
