"""GGUF files, whose container the `gguf` package reads."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.gguf_blocks import DECODERS, narrow_tensor
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.container import reading
from anygemm.files.stored import check_finite
from anygemm.forks import import_module
from anygemm.formats.table import Format

_VOCABULARY = re.compile(r"tokenizer\..*(?<!_id)")


def is_gguf(path: Path) -> bool:
    """Whether the name is that of a GGUF file."""
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def open_gguf(path: Path) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The tensors of a file and of its other shards, under their own names, and its settings, less the vocabulary."""
    try:
        gguf = import_module("gguf")
    except ImportError as error:
        raise Unsupported(f"reading {path} needs the gguf package; pip install 'anygemm[gguf]'") from error
    readers = {path: _open(gguf, path)}
    count = readers[path].get_field("split.count")
    if count and (total := int(count.contents())) > 1:
        stem = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
        shards = (path.with_name(f"{stem}-{number + 1:05}-of-{total:05}{path.suffix}") for number in range(total))
        readers = {shard: readers.get(shard) or _open(gguf, shard) for shard in shards}
    entries, widened = {}, {}
    for shard, reader in readers.items():
        for tensor in reader.tensors:
            kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
            is_narrow = kind in DECODERS and all(shape)
            if not is_narrow and gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
                widened[tensor.name] = kind
            read = partial(_read, gguf, shard, tensor, shape, is_narrow)
            entries[tensor.name] = Entry(shard, read, (tensor.name,), int(tensor.n_bytes), None if is_narrow else shape)
    if widened:
        warnings.warn(
            f"{path}: {len(widened)} tensors, such as {next(iter(widened))!r}, are dequantized, because anygemm has no "
            f"format for {', '.join(sorted(set(widened.values())))}",
            stacklevel=3,
        )
    fields = next(iter(readers.values())).fields
    with reading(path), _damage():
        return entries, {key: field.contents() for key, field in fields.items() if not _VOCABULARY.fullmatch(key)}


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError, TypeError) as error:
        raise InvalidProblem(f"it is damaged, or not a GGUF file ({error}); download it again") from error


def _open(gguf: Any, path: Path) -> Any:
    with reading(path), _damage():
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            raise Unsupported("its byte order is not this machine's")
    return reader


def _read(gguf: Any, path: Path, tensor: Any, shape: tuple[int, ...], is_narrow: bool) -> Any:
    kind, data, subject = tensor.tensor_type, np.asarray(tensor.data), f"{path}: {tensor.name!r}"
    width, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    with np.errstate(all="ignore"):
        if is_narrow:
            narrow = narrow_tensor(kind.name, data, block_bytes, shape)
            for part in narrow._parts.values():
                check_finite(part, subject)
            return narrow
        try:
            array = np.array(data) if width == 1 else gguf.dequantize(data, kind)
        except NotImplementedError:
            raise Unsupported(f"{subject} is {kind.name}, which the gguf package cannot decode") from None
    array = array.view(str(Format.bfloat16.dtype_name)) if kind.name == "BF16" else array
    check_finite(array, subject)
    return array
