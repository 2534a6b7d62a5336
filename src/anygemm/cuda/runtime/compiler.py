"""From a kernel file and its constants to machine code, through NVRTC."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygemm.cuda.runtime import cache, driver
from anygemm.errors import DeviceError

_OPTIONS = ("--std=c++20", "--ptxas-options=-v")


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
    key = repr((source, _OPTIONS, _files_digest(), _nvrtc().nvrtcVersion()[1:]))
    return cache.fetch(key, lambda: compile_kernel(source)[0])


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
