"""NVRTC, of the same CUDA release as cuda-bindings.

It is called directly, because cuda-bindings takes whichever release it finds first, and many environments have two.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from anygemm.cuda.runtime import driver
from anygemm.errors import DeviceError
from anygemm.forks import delaying_forks, import_module

_WHEEL_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}
_BUILTINS = "libnvrtc-builtins.so."  # The version follows.


@delaying_forks(gives_way=True)  # A child would wait for NVRTC's locks as it compiles, and even as it exits.
def compile_program(main: bytes, headers: Mapping[str, bytes], options: Sequence[str]) -> tuple[bytes | None, str]:
    """The cubin, or None if the source is wrong, and the compiler's log."""
    nvrtc, program = library(), ctypes.c_void_p()
    texts, names = _strings(list(headers.values())), _strings([name.encode() for name in headers])
    if status := nvrtc.nvrtcCreateProgram(ctypes.byref(program), main, b"kernel.cu", len(headers), texts, names):
        raise DeviceError(f"NVRTC could not start (status {status}); free some memory")

    def fetch(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings([option.encode() for option in options]))
        return None if failed else fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def version() -> str:
    """Such as "13.0". A wheel's is read from its files, because loading NVRTC would take most of a warm start."""
    if not _loaded() and (builtins := _wheel_builtins()):
        return builtins.name.removeprefix(_BUILTINS)
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def library() -> ctypes.CDLL:
    """The one that is loaded already, else its wheel's, else the system's."""
    if loaded := _loaded():
        return loaded
    if builtins := _wheel_builtins():
        ctypes.CDLL(str(builtins))  # NVRTC asks for it by its name alone.
        return ctypes.CDLL(str(builtins.with_name(_name())))
    try:
        import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")
        return ctypes.CDLL(_name())
    except (ImportError, OSError, RuntimeError) as error:
        extra = "cuda12" if driver.cuda_release() == 12 else "cuda"
        raise DeviceError(f"NVRTC was not found; install anygemm's `{extra}` extra, which brings it") from error


def _name() -> str:
    return f"libnvrtc.so.{driver.cuda_release()}"


def _loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_name(), os.RTLD_NOLOAD)
    except OSError:
        return None


def _wheel_builtins() -> Path | None:
    folders = (os.path.join(entry, _WHEEL_FOLDERS.get(driver.cuda_release(), "")) for entry in sys.path if entry)
    files = ((folder, name) for folder in filter(os.path.isdir, folders) for name in os.listdir(folder))
    return next((Path(folder, name) for folder, name in files if name.startswith(_BUILTINS)), None)


def _strings(strings: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*strings)
