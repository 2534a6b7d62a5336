"""From a kernel file and its constants to machine code, through NVRTC."""

import ctypes
import functools
import hashlib
import os
import site
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygemm.cuda.runtime import cache, driver
from anygemm.errors import DeviceError

_OPTIONS = ("--std=c++20", "--ptxas-options=-v")
_NVRTC_LIBRARY = "libnvrtc.so.13"
_WHEEL_FILE = "nvidia/cu13/lib/libnvrtc-builtins.so."  # The version follows.


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One kernel: `file` in the kernels folder, with `config` standing in for "config.cuh"."""

    file: str
    config: str
    architecture: str

    @property
    def name(self) -> str:
        """The entry point, as profilers show it."""
        return f"anygemm_{Path(self.file).stem}"


def machine_code(source: KernelSource) -> bytes:
    """The cubin, from the disk cache if it is there."""
    if (code := cache.read(_key(source))) is None:
        code, _ = compile_kernel(source)
        cache.write(_key(source), code)
    return code


def machine_codes(sources: Iterable[KernelSource]) -> dict[KernelSource, bytes]:
    """The cubins of one program. Those that the disk cache lacks are compiled side by side."""
    stored = {source: cache.read(_key(source)) for source in sources}
    missing = [source for source, code in stored.items() if code is None]
    if len(missing) > 1:
        from concurrent.futures import ThreadPoolExecutor  # A warm start has no time for this import.

        _nvrtc()  # One thread loads it.
        with ThreadPoolExecutor(len(missing)) as pool:
            stored.update(zip(missing, pool.map(machine_code, missing), strict=True))
    return {source: code or machine_code(source) for source, code in stored.items()}


def _key(source: KernelSource) -> str:
    return repr((source, _OPTIONS, _files_digest(), nvrtc_version()))


def compile_kernel(source: KernelSource) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    nvrtc = _nvrtc()
    files = {**_files(), "config.cuh": source.config.encode()}
    names = [name.encode() for name in files]
    main = f'#define KERNEL_NAME {source.name}\n#include "{source.file}"\n'.encode()
    _, program = nvrtc.nvrtcCreateProgram(main, b"kernel.cu", len(files), list(files.values()), names)
    try:
        options = [option.encode() for option in (f"--gpu-architecture={source.architecture}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode()
        if status:
            raise DeviceError(f"NVRTC could not compile {source.file} for {source.architecture}:\n{text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def nvrtc_version() -> str:
    """That of the NVRTC that would compile: one that is loaded already, else its wheel's, else the system's.

    The first two are read directly, because loading NVRTC's bindings would take most of a warm start.
    """
    try:
        loaded = ctypes.CDLL(_NVRTC_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        for path in (path for packages in site.getsitepackages() for path in Path(packages).glob(f"{_WHEEL_FILE}*")):
            return str(path).rpartition(_WHEEL_FILE)[2]
        return ".".join(map(str, _nvrtc().nvrtcVersion()[1:]))
    major, minor = ctypes.c_int(), ctypes.c_int()
    loaded.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def _nvrtc() -> Any:
    nvrtc = driver.bindings("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except Exception as error:  # Its type depends on the version of cuda-bindings.
        raise DeviceError("NVRTC was not found; install anygemm's `cuda` extra, which brings it") from error
    return nvrtc


@functools.cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted((Path(__file__).parents[1] / "kernels").glob("*.cuh"))}


@functools.cache
def _files_digest() -> str:
    return hashlib.sha256(b"".join(_files().values())).hexdigest()
