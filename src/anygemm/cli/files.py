"""Arrays in .npy and .safetensors files. Nothing is unpickled."""

import difflib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (It teaches NumPy the names of the narrow dtypes.)
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import anygemm as ag
from anygemm.cli.output import write_atomically
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format

_RESULT_NAME = "result"
_NAMES_SHOWN = 8
# The other safetensors dtypes, such as BF16 and I8, are already aliases of formats.
_SAFETENSORS_FORMATS = {
    "F4": Format.e2m1,
    "F6_E2M3": Format.e2m3,
    "F6_E3M2": Format.e3m2,
    "F8_E4M3": Format.e4m3,
    "F8_E5M2": Format.e5m2,
    "F8_E8M0": Format.e8m0,
}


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
    path, name = locate(source)
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(np.lib.format.MAGIC_PREFIX) and name is None:
            array, stored_format = _read_npy(path), None
        elif start[8:] == b"{":  # A JSON header, after its length.
            array, stored_format = _read_safetensors(path, name)
        else:
            raise InvalidProblem("it is not a .npy or .safetensors file")
        if array.dtype.type is np.void:  # What `numpy.save` makes of bfloat16 and fp8.
            if format is None or array.dtype.names or array.itemsize > 2:
                raise InvalidProblem(f"it holds raw {array.dtype} items; name their format, or use .safetensors")
            array = array.view(f"u{array.itemsize}")
        Format(array.dtype)  # Refuses strings and dates here, where the file can be named.
        format = format or stored_format
        return array if format is None else ag.view(array, format)
    except OSError as error:
        raise InvalidProblem(f"cannot read {path}: {error.strerror or error}") from error
    except InvalidProblem as error:
        raise InvalidProblem(f"cannot read {path}: {error}") from error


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
        content = safetensors.numpy.save({_RESULT_NAME: array})
        write_atomically(path, lambda temporary: temporary.write_bytes(content))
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


def _read_safetensors(path: Path, name: str | None) -> tuple[NDArray[Any], Format | None]:
    """One tensor's slots, and its format if they are packed.

    The library validates the file, but without PyTorch it loads no fp8, so the bytes are read here.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as validated:
            name = _choose(path, name, validated.keys())
    except safetensors.SafetensorError as error:
        raise InvalidProblem(f"it is damaged ({error})") from error
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        data = np.fromfile(file, np.uint8, end - start, offset=start)
    format, shape = Format(_SAFETENSORS_FORMATS.get(entry["dtype"], entry["dtype"])), entry["shape"]
    if not format.is_packed:
        return data.view(str(format.dtype_name)).reshape(shape), None
    row_bytes, spare_bits = divmod(shape[-1] * format.bits, 8)
    if spare_bits:
        raise InvalidProblem(f"the rows of {name!r}, {shape[-1]} {format} values each, do not start on bytes")
    return data.reshape(*shape[:-1], row_bytes), format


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
