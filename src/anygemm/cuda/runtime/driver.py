"""The CUDA driver, loaded when it is first needed."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from anygemm.errors import DeviceError

_REMEDIES = {
    # We always call cuInit, so nothing else gives this.
    "CUDA_ERROR_NOT_INITIALIZED": "a process that was forked after CUDA started cannot use a GPU, so start workers "
    "with multiprocessing's 'spawn' or 'forkserver' method",
    "CUDA_ERROR_OUT_OF_MEMORY": "free some GPU memory, such as another library's pool, or work on fewer rows at a time",
}


def bindings(name: str) -> Any:
    """One module of cuda-bindings."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError("the GPU needs anygemm's `cuda` extra: pip install '.[cuda]' in its checkout") from error


@functools.cache
def api() -> Any:
    """The initialised driver module."""
    driver = bindings("driver")
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # Its type depends on the version of cuda-bindings.
        raise DeviceError("no NVIDIA driver was found (libcuda); install one, or use device='cpu'") from error
    if status:
        remedy = _REMEDIES.get(status.name, "check nvidia-smi, or use the CPU")
        raise DeviceError(f"the NVIDIA driver found no usable GPU ({status.name}); {remedy}")
    version = driver.cuDriverGetVersion()[1]
    if version < 13000:
        raise DeviceError(f"the NVIDIA driver supports CUDA {version // 1000}; anygemm needs 13 (driver 580 or newer)")
    return driver


def call(function: str, *arguments: object) -> Any:
    """Call the driver, and return the first result, if there is one."""
    status, *results = getattr(api(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if results else None


def failure(action: str, status: Any) -> DeviceError:
    """The error for a status other than success."""
    text = api().cuGetErrorString(status)[1] or b"no description"
    remedy = f"; {_REMEDIES[status.name]}" if status.name in _REMEDIES else ""
    return DeviceError(f"{action} failed with {status.name}: {text.decode()}{remedy}")


def device_count() -> int:
    """The number of GPUs. Raises `DeviceError` if the driver or the `cuda` extra is missing."""
    return int(call("cuDeviceGetCount"))


def handle(device: int) -> Any:
    """What the driver calls the GPU with this index."""
    return call("cuDeviceGet", device)


def attribute(device: int, name: str) -> int:
    """A `CU_DEVICE_ATTRIBUTE_` value."""
    member = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", member, handle(device)))


@functools.cache
def primary_context(device: int) -> Any:
    """The context that every array library shares."""
    return call("cuDevicePrimaryCtxRetain", handle(device))


@contextlib.contextmanager
def current(device: int) -> Iterator[None]:
    """Make a device current, and then restore the caller's."""
    call("cuCtxPushCurrent", primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
