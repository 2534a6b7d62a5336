"""`save` and `load`: anygemm's versioned description of the Tensors in a safetensors file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anygemm.contract.scaling import PARTS
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.atomic import check_destination
from anygemm.files.container import DAMAGE, METADATA, Container, reading, write_container
from anygemm.files.parts import Array, least_version, put_together, take_apart
from anygemm.files.paths import as_path
from anygemm.formats.table import Format
from anygemm.runtime.following import untraced
from anygemm.tensors import Tensor

VERSION = 2
# It stands where a quantized weight would. A program that only warns of a missing weight does raise for a wrong shape.
NOTICE = b"quantized by anygemm: import anygemm.torch to load it"
_VERSION_KEY, _TENSORS_KEY = "anygemm.version", "anygemm.tensors"
_FIELDS: dict[str, Any] = {
    "format": str,
    "shape": list,
    "axis": int,
    "block": list | None,
    "parts": list,
    "transposed": bool,
    "array": bool,
}


@untraced
def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write arrays, Tensors and prepared weights, of any library and device, to a safetensors file.

    The file appears whole or not at all, and replaces any that was there.
    """
    path = as_path(path, "path")
    if not isinstance(tensors, Mapping):
        raise InvalidProblem(f"tensors is a {type(tensors).__name__}; use a dict such as {{'weight': tensor}}")
    write_tensors(path, tensors)


def write_tensors(path: Path, tensors: Mapping[str, Any], *, with_notices: bool = False) -> None:
    """`save`. A model's shard has a `NOTICE` under the name of each Tensor."""
    check_destination(path)
    arrays: dict[str, Array] = {}
    descriptions = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == METADATA or name.encode(errors="replace").decode() != name:
            raise InvalidProblem(f"a tensor is named {name!r}; use a Unicode string other than {METADATA!r}")
        parts, description = take_apart(value, f"tensors[{name!r}]")
        if description is None:
            arrays[name] = parts["codes"]
            continue
        _check_values(parts, f"cannot write {path}: {name!r}")
        descriptions[name] = description
        if with_notices:
            arrays[name] = np.frombuffer(NOTICE, np.uint8)
        for part, array in parts.items():
            if f"{name}:{part}" in tensors:
                raise InvalidProblem(f"the name '{name}:{part}' is needed for a part of {name!r}; rename one of them")
            arrays[f"{name}:{part}"] = array
    version = max((least_version(Format(each["format"]), each["parts"]) for each in descriptions.values()), default=1)
    write_container(path, arrays, {_VERSION_KEY: str(version), _TENSORS_KEY: json.dumps(descriptions)})


@untraced
def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save` wrote, or the arrays of any other safetensors file: NumPy arrays, and Tensors that hold them."""
    file = StoredFile(as_path(path, "path"))
    return {name: file.read(name) for name in file.names}


class StoredFile:
    """A validated file, whose arrays and Tensors are read one at a time."""

    def __init__(self, path: Path, *, mapped: bool = False) -> None:
        self.path, self._container = path, Container(path, mapped=mapped)
        self.metadata = self._container.metadata
        with reading(path):
            self._descriptions = _read_descriptions(self._container)
        parts = {f"{name}:{part}" for name, each in self._descriptions.items() for part in each["parts"]}
        self.names = dict.fromkeys(sorted({*self._container.entries, *self._descriptions} - parts)).keys()

    def format_of(self, name: str) -> Format:
        """The format of a tensor, which is not read."""
        description = self._descriptions.get(name)
        return Format(description["format"]) if description else self._container.format_of(name)

    def shape_of(self, name: str) -> list[int]:
        """The shape of a tensor as it is stored."""
        return list((self._descriptions.get(name) or self._container.entries[name])["shape"])

    def keys_of(self, name: str) -> tuple[str, ...]:
        """The container's names for a tensor and its parts."""
        parts = self._descriptions[name]["parts"] if name in self._descriptions else ()
        return tuple(key for key in (name, *(f"{name}:{part}" for part in parts)) if key in self._container.entries)

    def bytes_of(self, name: str) -> int:
        """The size of a tensor with its parts."""
        spans = (self._container.entries[key]["data_offsets"] for key in self.keys_of(name))
        return sum(end - start for start, end in spans)

    def is_scaled(self, name: str) -> bool:
        """Whether a tensor has scales."""
        return name in self._descriptions and len(self._descriptions[name]["parts"]) > 1

    def read(self, name: str) -> Any:
        """An array or a Tensor."""
        description = self._descriptions.get(name)
        if description is None:
            return self._container.read(name)
        parts = {part: self._container.read(f"{name}:{part}") for part in description["parts"]}
        subject = f"cannot read {self.path}: {name!r}"
        if any(isinstance(part, Tensor) for part in parts.values()):
            raise InvalidProblem(f"{subject} has a part of under 8 bits, which ag.save never writes")
        _check_values(parts, subject)
        try:
            return put_together(parts, description)
        except DAMAGE as error:
            raise InvalidProblem(f"{subject} does not fit its description: {error}") from error


def check_finite(array: Any, subject: str) -> None:
    """Refuse NaN and infinity in a NumPy array. Tensors were checked as they were read."""
    if isinstance(array, Tensor) or Format(array.dtype).is_integer:
        return
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(array)
    if not finite.all():
        at = np.unravel_index(finite.argmin(), array.shape)
        place = f" at {[int(index) for index in at]}" if at else ""
        raise InvalidProblem(f"{subject} holds {array[at]}{place}; weights and scales must be finite")


def _check_values(parts: Mapping[str, Array], subject: str) -> None:
    """A scaled Tensor is a weight, where NaN is damage. Other values may be anything."""
    if len(parts) > 1:
        for part, array in parts.items():
            check_finite(array, f"{subject}, in its {part},")


def _read_descriptions(container: Container) -> dict[str, dict[str, Any]]:
    version = container.metadata.get(_VERSION_KEY)
    if version is None:
        return {}
    if version not in map(str, range(1, VERSION + 1)):
        raise Unsupported(f"its format version is {version!r}, and this anygemm reads up to {VERSION}; upgrade anygemm")
    try:
        descriptions = dict(json.loads(container.metadata.get(_TENSORS_KEY, "")))
    except DAMAGE as error:
        raise InvalidProblem(f"its metadata {_TENSORS_KEY!r} is damaged ({error})") from error
    for name, each in descriptions.items():
        if (
            not isinstance(each, dict)
            or each.keys() != _FIELDS.keys()
            or not all(isinstance(each[field], kind) for field, kind in _FIELDS.items())
            or "codes" not in each["parts"]
            or any(part not in ("codes", *PARTS) for part in each["parts"])
        ):
            raise InvalidProblem(f"the description of {name!r} is damaged: {each!r}")
        for part in each["parts"]:
            if f"{name}:{part}" not in container.entries:
                raise InvalidProblem(f"it has no tensor '{name}:{part}', which is a part of {name!r}")
    return descriptions
