"""An index as named arrays and a description, for files and pickles. Only its live rows and their ids are stored."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays.buffer import Buffer
from anygemm.arrays.reading import Reading
from anygemm.contract.metrics import MetricName
from anygemm.errors import Error, InvalidProblem, Unsupported
from anygemm.files.container import DAMAGE, Container, reading, write_container
from anygemm.files.parts import put_together, take_apart
from anygemm.formats.table import Format
from anygemm.runtime.site import host_slots
from anygemm.search.inputs import read_metric
from anygemm.search.ranking import Array
from anygemm.tensors import Tensor

VERSION = 1
_VERSION_KEY, _CONTENTS_KEY = "anygemm.index.version", "anygemm.index"


class StoredIndex(NamedTuple):
    """The arrays and the strings of a safetensors file."""

    arrays: Mapping[str, Array]
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> StoredIndex:
        """A file, mapped into memory."""
        file = Container(path, mapped=True)
        return cls({name: file.read(name) for name in file.entries}, file.metadata)

    def write(self, path: Path) -> None:
        """The whole file, or what was there."""
        write_container(path, self.arrays, self.metadata)


class IndexParts(NamedTuple):
    """What an index is rebuilt from.

    Attributes:
        batches: Its rows, of which each batch may have another scaling.
        raw: As in `Kind`.
        numbered: As in `Ledger`.
        ids: None if they count from 0.
    """

    metric: MetricName
    batches: Sequence[Any]
    raw: Format | None
    numbered: int | None
    ids: Array | None


def pack_index(parts: IndexParts) -> StoredIndex:
    """`parts.batches` are buffers on any device."""
    arrays, descriptions = {} if parts.ids is None else {"ids": parts.ids}, []
    for number, rows in enumerate(parts.batches):
        own, description = take_apart(_tensor_of(rows), "the rows")
        arrays |= {f"rows.{number}:{name}": array for name, array in own.items()}
        descriptions.append(description)
    raw = parts.raw and str(parts.raw)
    contents = {"metric": parts.metric, "raw": raw, "numbered": parts.numbered, "rows": descriptions}
    return StoredIndex(arrays, {_VERSION_KEY: str(VERSION), _CONTENTS_KEY: json.dumps(contents)})


def unpack_index(stored: StoredIndex) -> IndexParts:
    """The batches are Tensors on the host."""
    arrays, version = stored.arrays, stored.metadata.get(_VERSION_KEY)
    if version is None:
        raise InvalidProblem("it holds no index; for arrays, use ag.load and then ag.Index")
    if version not in map(str, range(1, VERSION + 1)):
        raise Unsupported(f"its index version is {version!r}, and this anygemm reads up to {VERSION}; upgrade anygemm")
    try:
        contents = json.loads(stored.metadata[_CONTENTS_KEY])
        batches = [
            put_together({name: arrays[f"rows.{number}:{name}"] for name in each["parts"]}, each)
            for number, each in enumerate(contents["rows"])
        ]
        raw, numbered, ids = contents["raw"], contents["numbered"], arrays.get("ids")
        count = len(batches[0]) + sum(map(len, batches[1:]))
        end = count if ids is None else int(np.max(ids, initial=-1)) + 1
        if ids is not None and ids.shape != (count,):
            raise InvalidProblem(f"it has ids of shape {ids.shape} for {count:,} rows")
        if numbered is None and ids is None:
            raise InvalidProblem("it has no ids")
        if numbered is not None and (type(numbered) is not int or numbered < end or (ids is None and numbered != end)):
            raise InvalidProblem(f"it numbers {numbered!r} rows, but has the number {end - 1}")
        if raw is not None and not all(_holds_codes(each, Format(raw)) for each in batches):
            raise InvalidProblem(f"its rows are not the bits of {raw} codes")
        return IndexParts(read_metric(contents["metric"]).name, batches, raw and Format(raw), numbered, ids)
    except DAMAGE as error:
        reason = error if isinstance(error, Error) else repr(error)
        raise InvalidProblem(f"its index is damaged ({reason}); write it again") from error


def batches_in(path: Path) -> IndexParts | None:
    """The rows of a file, mapped into memory and as they were given, if it holds an index."""
    with reading(path):
        with path.open("rb") as file:
            is_container = file.read(9)[8:] == b"{"
        if not is_container or _VERSION_KEY not in Container(path).metadata:
            return None
        parts = unpack_index(StoredIndex.read(path))
        if not parts.raw:
            return parts
        return parts._replace(batches=[each.data.view(str(parts.raw)) for each in parts.batches])


def _holds_codes(rows: Any, raw: Format) -> bool:
    is_plain = raw.family == "unsigned" and not raw.is_packed
    is_bits = rows.format is Format.bin and rows.data.flags.c_contiguous
    return bool(is_plain and is_bits and rows.shape[-1] % raw.bits == 0)


def _tensor_of(buffer: Buffer) -> Tensor:
    slots, storage, scaling = host_slots(buffer), buffer.storage, buffer.scaling
    reading = Reading(storage.format, storage.shape, storage.packed_axis)
    if scaling:
        reading = reading._replace(block=scaling.block, group_axis=scaling.group_axis)
    return Tensor(slots, reading, parts={name: _tensor_of(part) for name, part in buffer.parts.items()})
