"""The safetensors container: named arrays, and strings as metadata."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from anygemm.arrays.libraries.numpy import numpy_dtype
from anygemm.errors import BufferTooSmall, InvalidProblem, Unsupported, printable
from anygemm.files.atomic import write_atomically
from anygemm.formats.table import Format
from anygemm.tensors import view

METADATA = "__metadata__"
# What parsing JSON, and then taking its fields on trust, can raise.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, BufferTooSmall)
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The container's own limit.
_MOST_AXES = 64  # NumPy's limit.
_MOST_ELEMENTS = 1 << 48
# The other dtypes, such as BF16 and I8, are already aliases of formats.
_FORMATS = {
    "F4": Format.e2m1,
    "F6_E2M3": Format.e2m3,
    "F6_E3M2": Format.e3m2,
    "F8_E4M3": Format.e4m3,
    "F8_E5M2": Format.e5m2,
    "F8_E4M3FNUZ": Format.e4m3fnuz,
    "F8_E5M2FNUZ": Format.e5m2fnuz,
    "F8_E8M0": Format.e8m0,
}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in any failure."""
    try:
        yield
    except OSError as error:
        raise InvalidProblem(f"cannot read {path}: {error.strerror or error}") from error
    except (InvalidProblem, Unsupported) as error:
        if str(error).startswith(printable(f"cannot read {path}: ")):
            raise
        kind = Unsupported if isinstance(error, Unsupported) else InvalidProblem
        raise kind(f"cannot read {path}: {error}") from error


class Container:
    """A validated file, whose tensors are read one at a time.

    The library validates it, but loads no fp8 without PyTorch, so the bytes are read here.
    """

    def __init__(self, path: Path, *, mapped: bool = False) -> None:
        self.path, self._mapped = path, mapped  # A mapped tensor is read-only, and may be larger than memory.
        with reading(path), path.open("rb") as file:
            self._identity = _identity(file.fileno())
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            text, self._start = file.read(min(length, _MAX_HEADER_BYTES)), file.tell()
            if text and not text.startswith(b"{"):
                raise InvalidProblem("it is not a .safetensors file")
            try:
                with safetensors.safe_open(path, framework="numpy"):
                    self.entries: dict[str, dict[str, Any]] = json.loads(text)
            except (safetensors.SafetensorError, ValueError) as error:
                cut = _first_cut(text, self._identity[0] - self._start)
                raise InvalidProblem(f"it is damaged ({cut or error}); download or write it again") from error
        self.metadata: dict[str, str] = self.entries.pop(METADATA, None) or {}
        for name, entry in self.entries.items():
            if not (isinstance(entry, dict) and isinstance(entry["dtype"], str)):  # The library's parser is laxer.
                raise InvalidProblem(f"cannot read {path}: the entry of {name!r} is damaged: {entry!r}")
            # The file's length bounds no size of a tensor that is empty.
            if len(shape := entry["shape"]) > _MOST_AXES or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
                raise InvalidProblem(f"cannot read {path}: {name!r} has the shape {shape}, which no array can have")

    def format_of(self, name: str) -> Format:
        """What a tensor holds."""
        dtype = self.entries[name]["dtype"]
        try:
            return Format(_FORMATS.get(dtype, dtype))
        except InvalidProblem:
            raise Unsupported(f"cannot read {self.path}: {name!r} is {dtype}, which is no format of anygemm") from None

    def read(self, name: str) -> Any:
        """A new array, or a Tensor for a format under 8 bits."""
        format, shape = self.format_of(name), self.entries[name]["shape"]
        start, end = self.entries[name]["data_offsets"]
        with reading(self.path), self.path.open("rb") as file:
            if _identity(file.fileno()) != self._identity:
                raise InvalidProblem(f"it changed before {name!r} was read; try again")
            if self._mapped:
                data = np.asarray(np.memmap(file, np.uint8, "r"))[self._start + start : self._start + end]
            else:
                data = np.fromfile(file, np.uint8, end - start, offset=self._start + start)
            if not format.is_packed:
                return data.view(numpy_dtype(format)).reshape(shape)
            row_bytes, spare_bits = divmod(shape[-1] * format.bits, 8)
            if spare_bits:
                raise InvalidProblem(f"the rows of {name!r}, {shape[-1]} {format} values each, do not start on bytes")
            return view(data.reshape(*shape[:-1], row_bytes), format)


def write_container(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> None:
    """Write the whole file, or leave what was there."""
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}

    def write(temporary: Path) -> None:
        temporary.touch()
        usual_mode = temporary.stat().st_mode  # Some versions of the library make the file private.
        try:
            safetensors.numpy.save_file(dense, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(usual_mode)

    write_atomically(path, write)


def _identity(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_ino, status.st_mtime_ns


def _first_cut(header: bytes, data_bytes: int) -> str | None:
    """Where a truncated file ends, if its header is whole."""
    with contextlib.suppress(*DAMAGE):
        ends = {name: entry["data_offsets"][1] for name, entry in json.loads(header).items() if name != METADATA}
        _, name = min((end, name) for name, end in ends.items() if end > data_bytes)
        return f"truncated in the tensor {name!r}"
    return None
