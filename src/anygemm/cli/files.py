"""Arrays in .npy and .safetensors files. Nothing is unpickled."""

import difflib
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.errors import InvalidProblem
from anygemm.files.atomic import write_atomically
from anygemm.files.container import reading, write_container
from anygemm.files.stored import StoredFile
from anygemm.formats.table import Format

_RESULT_NAME = "result"
_NAMES_SHOWN = 8


class Source(NamedTuple):
    """A file, and which of its tensors is meant."""

    path: Path
    name: str | None


def locate(source: str) -> Source:
    """Split `FILE.safetensors:NAME`. Both parts may contain colons."""
    named = re.fullmatch(r"(.*?\.safetensors):(.*)", source, re.IGNORECASE)
    return Source(Path(named[1]), named[2]) if named else Source(Path(source), None)


def load(source: str, format: str | None = None) -> Any:
    """An array, or a `Tensor` where its bytes are to be read as `format`."""
    array = load_stored(source, format)
    with reading(locate(source).path):
        return array if format is None else ag.view(array, format)


def load_stored(source: str, format: str | None, *, mapped: bool = False) -> Any:
    """What the file holds, before it is viewed as `format`. A .npy file is always mapped into memory."""
    path, name = locate(source)
    with reading(path):
        with path.open("rb") as file:
            start = file.read(9)
        array: Any
        if start.startswith(np.lib.format.MAGIC_PREFIX) and name is None:
            array = _read_npy(path)
            if array.dtype.type is np.void:  # What `numpy.save` makes of bfloat16 and fp8.
                if format is None or array.dtype.names or array.itemsize > 2:
                    raise InvalidProblem(f"it holds raw {array.dtype} items; name their format, or use .safetensors")
                array = array.view(f"u{array.itemsize}")
            Format(array.dtype)  # Refuses strings and dates here, where the file can be named.
        elif start[8:] == b"{":  # A JSON header, after its length.
            stored = StoredFile(path, mapped=mapped)
            name = _choose(path, name, list(stored.names))
            if format and stored.is_scaled(name):
                raise InvalidProblem(f"{name!r} has a format and scales of its own, so it cannot be read as {format}")
            array = stored.read(name)
        else:
            raise InvalidProblem("it is not a .npy or .safetensors file")
        return array


def check_suffix(path: Path) -> None:
    """Refuse an output whose name does not say what kind of file to write."""
    if path.suffix.lower() not in (".npy", ".safetensors"):
        raise InvalidProblem(f"cannot write {path}: the name must end in .npy or .safetensors")


def save(path: Path, result: Any) -> str:
    """Write a result, and say what was written."""
    is_tensor = isinstance(result, ag.Tensor)
    format = result.format if is_tensor else Format(result.dtype)
    array = np.asarray(result.data if is_tensor else result, order="C")
    summary = f"{format} {list(result.shape)}" + (", packed along rows into uint8" if format.is_packed else "")
    if path.suffix.lower() == ".safetensors":
        if format is Format.complex128:
            raise InvalidProblem(f"cannot write {path}: safetensors has no complex128; write a .npy file")
        write_container(path, {_RESULT_NAME: array})
        return summary
    if array.dtype.type.__module__ == "ml_dtypes":  # A .npy file would forget the type.
        array, summary = array.astype(np.float32), f"{summary}, held exactly as float32"
    write_atomically(path, partial(_write_npy, array))
    return summary


def _write_npy(array: NDArray[Any], path: Path) -> None:
    with path.open("wb") as file:  # Given a path, NumPy would append ".npy" to ".NPY".
        np.save(file, array, allow_pickle=False)


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # The header is Python syntax, so a damaged one can raise nearly anything.
        raise InvalidProblem(f"it is damaged, or does not hold plain numbers ({error})") from error
    # One order for all files, since a float sum's last bits may depend on the layout.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _choose(path: Path, name: str | None, names: list[str]) -> str:
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and name in names:
        return name
    if not names:
        raise InvalidProblem("it holds no tensor")
    fault = f"it holds {len(names)} tensors" if name is None else f"it has no tensor {name!r}"
    likely = difflib.get_close_matches(name, names, _NAMES_SHOWN, cutoff=0) if name else names[:_NAMES_SHOWN]
    choices = ", ".join(map(repr, likely)) + (", ..." if len(names) > _NAMES_SHOWN else "")
    raise InvalidProblem(f"{fault}; choose one as {path.name}:NAME, from {choices}")
