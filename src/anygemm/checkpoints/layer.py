"""The stored arrays of one quantized layer, checked as they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.errors import InvalidProblem
from anygemm.files.stored import StoredFile, check_finite
from anygemm.formats.packing import pack, unpack
from anygemm.formats.table import Format
from anygemm.tensors import Tensor

Array = NDArray[Any]
FLOATS = (Format.float32, Format.float16, Format.bfloat16, Format.float64)


class Layer:
    """The tensors whose names start with `prefix`. `used` gathers the names of those that were read.

    `stem` stands for "weight" in those names, as "gate_up_proj" does for stacked experts.
    """

    def __init__(self, files: Mapping[str, StoredFile], prefix: str, first_name: str, stem: str = "weight") -> None:
        self._files, self._prefix, self._first_name, self._stem = files, prefix, first_name, stem
        self.name = prefix[:-1]
        self.used: set[str] = set()

    def key(self, part: str) -> str:
        """The name under which a part is stored."""
        if self._stem == "weight":
            return self._prefix + part
        return self._prefix + self._stem + (part.removeprefix("weight") if part.startswith("weight") else f"_{part}")

    def has(self, part: str) -> bool:
        """Whether the checkpoint holds this part of the layer."""
        return self.key(part) in self._files

    def is_bytes(self, part: str) -> bool:
        """Whether a part is stored as uint8."""
        return self.has(part) and self._files[self.key(part)].format_of(self.key(part)) is Format.uint8

    def read(self, part: str, formats: tuple[Format, ...], shape: tuple[int | None, ...] | None = None) -> Array:
        """A part, in one of `formats`. None in `shape` is any size; axes of size 1 may be stored or left out."""
        array = self._stored(part)
        format = Format(array.dtype) if isinstance(array, np.ndarray) else array.format
        if format not in formats or not isinstance(array, np.ndarray):
            raise self.fault(part, f"is {format}, but its scheme stores {' or '.join(formats)}")
        if shape is not None:
            if None not in shape and _squeezed(shape) == _squeezed(array.shape):
                array = array.reshape([size for size in shape if size is not None])
            sizes = zip(shape, array.shape, strict=False)
            if len(shape) != array.ndim or any(needed not in (None, got) for needed, got in sizes):
                needed = ", ".join("any" if size is None else str(size) for size in shape)
                raise self.fault(part, f"has shape {list(array.shape)}, but the checkpoint's settings give [{needed}]")
        check_finite(array, self._subject(part))
        return array

    def read_bytes(self, part: str) -> Array:
        """The bytes of a part, whatever its type."""
        array = self._stored(part)
        return np.asarray(array.data if isinstance(array, Tensor) else array).reshape(-1).view(np.uint8)

    def read_scale(
        self, part: str, shape: tuple[int, ...], block: tuple[int, int], format: Format | None = None
    ) -> Array:
        """The scales of a weight of this shape: floats, or of an 8-bit `format`, which may be stored as bytes."""
        grid = (*shape[:-2], blocks(shape[-2], block[0]), blocks(shape[-1], block[1]))
        if format is None:
            return self.read(part, (*FLOATS, Format.e8m0), grid)
        scale = self.read(part, (format, Format.uint8), grid).view(str(format.dtype_name))
        check_finite(scale, self._subject(part))
        return scale

    def read_group_index(self, part: str, inputs: int, group_size: int) -> Array | None:
        """The group of each input, or None where the groups are in order."""
        if not self.has(part):
            return None
        index = self.read(part, (Format.int32, Format.int64), (inputs,))
        groups = blocks(inputs, group_size)
        if (outside := index[(index < 0) | (index >= groups)]).size:
            raise self.fault(part, f"names group {outside[0]}, but the groups are 0 to {groups - 1}")
        in_order = groups == 1 or np.array_equal(index, np.arange(inputs) // group_size)
        return None if in_order else index.astype(np.int32)

    def fault(self, part: str, problem: str) -> InvalidProblem:
        """An error that names the file and the tensor."""
        return InvalidProblem(f"{self._subject(part)} {problem}")

    def _subject(self, part: str) -> str:
        return f"{self._files[self.key(part)].path}: {self.key(part)!r}"

    def _stored(self, part: str) -> Any:
        name = self.key(part)
        if name not in self._files:
            path = self._files[self._first_name].path
            raise InvalidProblem(f"{path} has {self._first_name!r}, but the checkpoint has no tensor {name!r}")
        self.used.add(name)
        return self._files[name].read(name)


def blocks(length: int, size: int) -> int:
    """How many blocks cover an axis."""
    return 1 if size == -1 else math.ceil(length / size)


def words(count: int, bits: int) -> int:
    """How many int32 words hold these codes."""
    return math.ceil(count * bits / 32)


def unpack_words(packed: Array, bits: int, count: int) -> Array:
    """The first `count` unsigned fields of each row of words, lowest bits first."""
    return unpack(np.ascontiguousarray(packed).view(np.uint8), bits, count)


def repack(codes: Array, bits: int, signed: bool) -> tuple[Array, Format]:
    """Codes of any width up to 8, one in each byte, as the narrowest format that holds them."""
    width = next(width for width in (2, 4, 8) if width >= bits)
    format = Format(f"{'int' if signed else 'uint'}{width}")
    codes = np.ascontiguousarray(codes).view(np.uint8)
    return pack(codes & np.uint8(2**width - 1), width), format


def _squeezed(shape: tuple[int | None, ...]) -> list[int | None]:
    return [size for size in shape if size != 1]
