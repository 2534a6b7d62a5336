"""An array of any library, read as any format."""

from __future__ import annotations

from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anygemm.arrays.buffer import Buffer, device_name
from anygemm.arrays.coded import FIELDS, Coded, adopt_operand, describe
from anygemm.arrays.libraries.registry import library_of, meet_jax
from anygemm.contract.scaling import PARTS
from anygemm.errors import Error, InvalidProblem
from anygemm.formats.table import Format
from anygemm.product.call import PRODUCTS, Options, multiply
from anygemm.runtime.following import followed, untraced
from anygemm.runtime.site import to_host
from anygemm.tensors.slicing import take_first_axis

_NO_OPTIONS = Options()


class Matrices(Coded):
    """What a Tensor and a prepared weight both do."""

    __slots__ = ()

    @property
    def T(self) -> Self:
        """The transpose of a matrix, with no copy."""
        if len(self._reading.shape) != 2:
            raise InvalidProblem(f".T needs 2 axes, but the shape is {self.shape}; use .mT for a stack of matrices")
        return type(self)(self._array, self._reading, not self._transposed, self._parts)

    @property
    def mT(self) -> Self:
        """The last two axes swapped, with no copy."""
        if len(self._reading.shape) < 2:
            raise InvalidProblem(f".mT needs at least 2 axes, but the shape is {self.shape}")
        return type(self)(self._array, self._reading, not self._transposed, self._parts)

    def __matmul__(self, other: Any) -> Any:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(other, self)

    @untraced
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidProblem("copy is False, but a Tensor's values must be decoded; use .data for its bits")
        if dtype is None and self.format is Format.bool and not self._parts:
            dtype = np.bool_
        destination = Format.float64 if dtype is not None and np.dtype(dtype) == np.float64 else Format.float32
        return np.asarray(adopt_operand(self, "tensor").values(destination, to_host), dtype)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in FIELDS}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        meet_jax()
        slots = state[1]
        if "_tensor" in slots:  # A prepared weight of format version 1 held a Tensor.
            slots = {name: getattr(slots["_tensor"], name) for name in FIELDS}
        elif "_scales" in slots:  # And a Tensor held its parts in order, with their blocks.
            parts, block, group_axis = slots.pop("_scales") or ((), None, None)
            slots["_parts"] = {name: part for name, part in zip(PARTS, parts, strict=False) if part is not None}
            slots["_reading"] = slots["_reading"]._replace(block=block, group_axis=group_axis)
        for name, value in slots.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        try:
            details = self._details(describe(self, "tensor"))
        except Error:  # As a pytree, it may hold tracers, or leaves that are no arrays.
            details = "".join(f", {name}={each!r}" for name, each in {"data": self._array, **self._parts}.items())
        return f"{type(self).__name__}({self.format}, shape={self.shape}{details})"

    def _details(self, buffer: Buffer) -> str:
        """The end of its `repr`."""
        formats = {name: part.storage.format for name, part in buffer.parts.items()}
        block = Tensor._of(self).block
        words = [
            *(f"{formats[name]} {name}" for name in ("scale", "zero", "offset") if name in formats),
            block and f"block={block}",
            "global_scale" in formats and f"{formats['global_scale']} global scale",
            "group_index" in formats and "group index",
            f"{buffer.library.name} on {device_name(buffer.device)}",
        ]
        return "".join(f", {word}" for word in words if word)


class Tensor(Matrices):
    """An array together with the format of its bits, and any scales. Make one with `view`, `cast` or `quantize`.

    A value is `(code - zero) * scale * global_scale + offset`.
    A Tensor is immutable, but shares memory with `data` and its scales: it sees any change made there.
    `numpy.asarray(tensor)` gives its values on the host.
    """

    __slots__ = ()

    @classmethod
    def _of(cls, other: Coded) -> Tensor:
        """The Tensor of the same arrays."""
        return cls(other._array, other._reading, other._transposed, other._parts)

    @property
    def data(self) -> Any:
        """The stored bits, as an array of the caller's library."""
        return library_of(self._array).swap_last_axes(self._array) if self._transposed else self._array

    @property
    def scale(self) -> Any:
        """One scale for each block, or None. It is a Tensor where the library has no dtype for its format."""
        return self._for_each_block("scale")

    @property
    def zero(self) -> Any:
        """One zero point for each block, or None."""
        return self._for_each_block("zero")

    @property
    def offset(self) -> Any:
        """What is added to the values of each block, or None."""
        return self._for_each_block("offset")

    @property
    def global_scale(self) -> Any:
        """The factor of the whole Tensor or of each matrix, or None."""
        return self._parts.get("global_scale")

    @property
    def group_index(self) -> Any:
        """The block of each element along the packed axis, or None where blocks are runs of neighbours."""
        return self._parts.get("group_index")

    @property
    def block(self) -> tuple[int, ...] | None:
        """The rows and columns that share a scale, with -1 for a whole axis; None for the whole matrix."""
        block = self._reading.block
        return block and (block[::-1] if self._transposed else block[-self.ndim :])

    def _for_each_block(self, name: str) -> Any:
        part = self._parts.get(name)
        if part is None or not self._transposed or not part.shape:
            return part
        if isinstance(part, Tensor):
            return part.mT if part.ndim > 1 else part
        return library_of(part).swap_last_axes(part) if len(part.shape) > 1 else part

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: SupportsIndex | slice | tuple[Any, ...]) -> Tensor:
        """One entry of the first axis, or a slice of it."""
        return Tensor(*take_first_axis(self, rows))

    def _details(self, buffer: Buffer) -> str:
        storage = buffer.storage
        packing = "" if storage.packed_axis is None else f", packed along axis {storage.packed_axis}"
        order = ", highest bit first" if storage.bitorder == "big" else ""
        return f"{packing}{order}{super()._details(buffer)}"


@followed("matmul")
def _matmul(a: Any, b: Any) -> Any:
    arguments = (a, None, None, None, b, None, None)
    result = PRODUCTS.repeat(_NO_OPTIONS, arguments, None, None)
    return multiply(arguments, None, None, _NO_OPTIONS, Tensor) if result is None else result
