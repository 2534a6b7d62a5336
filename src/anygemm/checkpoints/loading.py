"""Finds the quantized layers of a checkpoint, and has their scheme read each."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from anygemm.checkpoints import bitsandbytes
from anygemm.checkpoints.compressed import read_compressed
from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.floats import FP8, read_fp8, read_modelopt, read_mxfp4
from anygemm.checkpoints.folder import locate_tensors
from anygemm.checkpoints.gguf_file import is_gguf, open_gguf
from anygemm.checkpoints.gptq_awq import read_awq, read_gptq
from anygemm.checkpoints.keys import check_keys
from anygemm.checkpoints.layer import Layer
from anygemm.checkpoints.settings import Settings, read_settings
from anygemm.errors import InvalidProblem
from anygemm.files.container import reading
from anygemm.files.paths import as_path
from anygemm.files.state import ENTRIES, from_state
from anygemm.files.stored import StoredFile, check_finite
from anygemm.tensors import Tensor

OWN_METHOD = "anygemm"  # Its files describe their own Tensors.


class Reader(NamedTuple):
    """How to read a layer, the parts that show it to be quantized (an 8-bit `weight` always does), and its others."""

    read: Callable[[Layer, Settings], Tensor]
    markers: tuple[str, ...]
    others: tuple[str, ...]
    separator: str = "."  # Between a layer's name and a part's.


SCHEMES = {
    "gptq": Reader(read_gptq, ("qweight", "qzeros", "g_idx"), ("scales",)),
    "awq": Reader(read_awq, ("qweight", "qzeros"), ("scales",)),
    "compressed-tensors": Reader(
        read_compressed,
        ("weight_packed", "weight_scale", "weight_shape"),
        ("weight", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
    ),
    "fp8": Reader(read_fp8, ("weight_scale_inv", "weight_scale"), ("weight", "scale")),
    "mxfp4": Reader(read_mxfp4, ("blocks", "scales"), (), "_"),
    "modelopt": Reader(read_modelopt, ("weight_scale", "weight_scale_2"), ("weight",)),
    "bitsandbytes": Reader(bitsandbytes.read_bitsandbytes, bitsandbytes.MARKERS, bitsandbytes.OTHERS),
}
# These names mean a quantized layer in any checkpoint.
TELLTALES = (".qweight", ".weight_packed", ".weight_scale", "_scale_inv", ".weight.absmax", ".weight_codes")


def load(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The tensors of a model folder or a GGUF file, by name.

    A quantized layer becomes one `Tensor` of shape `[N, K]`, named as its weight was before it was quantized.
    Everything else is a NumPy array.
    """
    path = as_path(folder, "folder")
    entries = open_gguf(path)[0] if is_gguf(path) else open_checkpoint(locate_tensors(path), read_settings(path))
    return {name: entry.read() for name, entry in entries.items()}


def open_checkpoint(files: Mapping[str, StoredFile], settings: Settings) -> dict[str, Entry]:
    """What a checkpoint holds, by name. Nothing is read yet."""
    method = settings.choice("quant_method", (*SCHEMES, OWN_METHOD)) if settings.values else OWN_METHOD
    entries = dict(_own_layers(files))
    check_keys(settings)
    if scheme := SCHEMES.get(method):
        for layer in _quantized_layers(files, scheme):
            parts = [part for part in (*scheme.markers, *scheme.others) if layer.has(part)]
            parts = parts or ["weight"]
            read = partial(_read_layer, scheme, layer, settings, parts)
            name = layer.key("weight") if scheme.separator == "." else layer.name
            entries[name] = _entry(files, read, tuple(map(layer.key, parts)))._replace(is_outputs_first=True)
    used = {key for entry in entries.values() for key in entry.keys}
    for name, file in files.items():
        if name in used:
            continue
        if name.endswith(TELLTALES) or name in entries:
            entries[name] = _entry(files, partial(_refuse_stray, file, name, settings), (name,))
            continue
        shape = None if file.is_scaled(name) else tuple(file.shape_of(name))
        entries[name] = Entry(
            file.path,
            partial(_read_array, file, name),
            file.keys_of(name),
            file.bytes_of(name),
            shape,
            format=file.format_of(name),
        )
    return entries


def _entry(files: Mapping[str, StoredFile], read: Callable[[], Any], keys: tuple[str, ...]) -> Entry:
    return Entry(files[keys[0]].path, read, keys, sum(files[key].bytes_of(key) for key in keys))


def _refuse_stray(file: StoredFile, name: str, settings: Settings) -> None:
    raise InvalidProblem(
        f"{file.path}: {name!r} is part of a quantized layer, in a scheme that {settings.path.name} does not name; "
        "restore the 'quantization_config' that the checkpoint came with"
    )


def _read_array(file: StoredFile, name: str) -> Any:
    array = file.read(name)
    if name.rpartition(".")[2] in ("weight", "bias"):  # A stored attention mask may well be infinite.
        check_finite(array, f"{file.path}: {name!r}")
    return array


def _read_layer(scheme: Reader, layer: Layer, settings: Settings, parts: list[str]) -> Tensor:
    tensor = scheme.read(layer, settings)
    for part in parts:
        # Some writers store a symmetric layer's zero points, which are all 0.
        if layer.key(part) not in layer.used and layer.read_bytes(part).any():
            raise layer.fault(part, f"has no meaning in the scheme that {settings.path.name} gives its layer")
    return tensor


def _quantized_layers(files: Mapping[str, StoredFile], scheme: Reader) -> list[Layer]:
    layers: dict[tuple[str, str], Layer] = {}
    for name, file in files.items():
        last, format = name.rpartition(".")[2], file.format_of(name)
        part = next((each for each in scheme.markers if f".{name}".endswith(scheme.separator + each)), None)
        is_stack = format in FP8 and len(file.shape_of(name)) == 3 and "scale" not in last
        if part or (last == "weight" and format.bits == 8) or is_stack:
            prefix, stem = name.removesuffix(part or last), "weight" if part else last
            layers.setdefault((prefix, stem), Layer(files, prefix, name, stem))
    return list(layers.values())


def _own_layers(files: Mapping[str, StoredFile]) -> Iterator[tuple[str, Entry]]:
    """What `ag.torch`'s layers saved. A stack of experts is a module that stands where its parameter stood."""
    for prefix in dict.fromkeys(name.rpartition("weight_")[0] for name in files if name.endswith(ENTRIES[-1])):
        keys = tuple(prefix + each for each in ENTRIES if prefix + each in files)
        name = prefix[:-1] if len(files[keys[0]].shape_of(keys[0])) == 3 else f"{prefix}weight"
        entry = _entry(files, partial(_read_own_layer, files, prefix, keys), keys + (name,) * (name in files))
        activations = partial(_read_activations, files[keys[-1]], keys[-1])
        yield name, entry._replace(is_outputs_first=True, activations=activations)


def _read_own_layer(files: Mapping[str, StoredFile], prefix: str, keys: tuple[str, ...]) -> Tensor:
    state = {key: files[key].read(key) for key in keys}
    with reading(files[keys[0]].path):
        return from_state(state, prefix)


def _read_activations(file: StoredFile, description: str) -> Any:
    return json.loads(file.read(description).tobytes()).get("activations")
