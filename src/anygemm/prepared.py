"""`prepare`: a weight copied once into the layout that kernels read fastest."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anygemm import cuda
from anygemm.arrays.library import HOST, Buffer, device_name
from anygemm.arrays.registry import SIGNERS
from anygemm.arrays.results import Result, from_host, result_storage
from anygemm.arrays.scales import WHOLE, ScaleArrays
from anygemm.arrays.services import services
from anygemm.arrays.tensor import Opaque, Tensor, adopt_operand, describe, to_host
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.devices import ordered
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.storage import Storage, round_up
from anygemm.formats.table import Format
from anygemm.shapes import with_rank
from anygemm.staging import as_plain_codes


class Prepared(Opaque):
    """A weight in a private layout, which holds the only copy of its codes and scales. Make one with `prepare`."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy and CuPy leave `array @ prepared` to us.

    @property
    def format(self) -> Format:
        """The format of the codes."""
        return self._tensor.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, in elements."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._tensor.ndim

    @property
    def nbytes(self) -> int:
        """The memory that it holds, scales and padding included."""
        arrays = [self._tensor._array, *(self._scales.parts if self._scales else ())]
        return sum(describe(array, "tensor").storage.extent[1] for array in arrays if array is not None)

    @property
    def T(self) -> Prepared:
        """The transpose of a matrix, with no copy."""
        return Prepared(self._tensor.T)

    @property
    def mT(self) -> Prepared:
        """The last two axes swapped, with no copy."""
        return Prepared(self._tensor.mT)

    def __matmul__(self, other: Any) -> Any:
        return services.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return services.matmul(other, self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._tensor.__array__(dtype, copy)

    def __repr__(self) -> str:
        buffer = describe(self, "tensor")
        place = f"{buffer.library.name} on {device_name(buffer.device)}"
        return f"Prepared({self.format}, shape={self.shape}{self._tensor._scales_text(buffer)}, {place})"


def prepare(tensor: Any) -> Prepared:
    """Copy a weight `[..., N, K]`, a Tensor or a plain array, into the kernels' own layout.

    Use the result as `x @ prepared.mT`. It keeps nothing of `tensor`, which may be freed. This may wait for the GPU.
    """
    if isinstance(tensor, Prepared) and not tensor._tensor._transposed:
        return tensor
    source = adopt_operand(tensor, "tensor")
    format, shape = source.storage.format, source.storage.shape
    if len(shape) < 2:
        raise InvalidProblem(f"tensor has shape {shape}; a weight is [..., N, K], so reshape a vector to [1, K]")
    scales = _prepared_scales(source, tensor._tensor if isinstance(tensor, Prepared) else tensor)

    step = math.lcm(8 * FULL_ALIGNMENT, format.bits) // format.bits
    padded = Storage.dense(format, (*shape[:-1], round_up(shape[-1], step)))
    result = Result(source.library, padded, source.device, as_tensor=True)
    array, pointer = result.allocate()
    if padded.shape != shape:  # Saved files would otherwise hold whatever was in that memory.
        zero = describe(from_host(np.zeros(1), Format.uint8, source), "zero")
        every_byte = Storage.dense(Format.uint8, (padded.extent[1],))
        _copy(zero._replace(storage=every_byte._replace(strides=(0,))), every_byte, pointer, array)
    _copy(source, padded._replace(shape=shape), pointer, array)
    codes = result.deliver(array, source.array)
    return Prepared(Tensor(codes._array, codes._reading._replace(shape=shape), scales=scales))


def _prepared_scales(source: Buffer, tensor: Any) -> ScaleArrays | None:
    if source.scales is None:
        return None
    block, group_axis, (scale, zero, global_scale, group_index) = source.scales
    groups = None
    if group_index:
        if group_axis != -1:
            raise InvalidProblem("tensor has a group_index along N; prepare takes [..., N, K], so pass tensor.mT")
        index = to_host(group_index)
        count = 1 if block[1] == -1 else -(-len(index) // block[1])
        index = np.clip(index, 0, min(max(count - 1, 0), np.iinfo(index.dtype).max))
        if count > 1 and not np.array_equal(index, np.arange(len(index)) // block[1]):
            groups = from_host(index, Format.int32, source)
    parts = (
        scale and _contiguous(scale, source),
        zero and _zero_points(zero, source),
        global_scale and _contiguous(describe(tensor.global_scale, "global_scale"), source),
        groups,
    )
    return ScaleArrays(parts, None if block == WHOLE else block, None if groups is None else -1)


def _zero_points(zero: Buffer, codes: Buffer) -> Any:
    """The kernels that decode in registers take zero points of one byte."""
    formats = (Format.int8, Format.uint8)
    if zero.storage.format not in formats:
        values = to_host(zero)
        for format in formats if codes.storage.format.lowest else reversed(formats):
            if np.all((values >= format.lowest) & (values <= format.largest) & (values == np.round(values))):
                return from_host(values, format, codes)
    return _contiguous(zero, codes)


def _contiguous(part: Buffer, codes: Buffer) -> Any:
    """A copy in the library of the codes."""
    storage = result_storage(part.storage.format, part.storage.shape)
    result = Result(codes.library, storage, codes.device)
    array, pointer = result.allocate()
    _copy(part, storage, pointer, array, lead=codes)
    return result.deliver_part(array, codes.array)


def _copy(source: Buffer, destination: Storage, pointer: int, array: Any, lead: Buffer | None = None) -> None:
    """Copy codes unchanged."""
    if 0 in destination.shape:
        return
    origin, destination = as_plain_codes(with_rank(source.storage, 1), with_rank(destination, 1))
    if source.device != HOST:
        with ordered([source], lead or source) as (stream, held):
            held.append(array)
            cuda.convert(origin, source.pointer, destination, pointer, source.device, stream)
    elif origin.format.is_packed:
        codec.write(codec.read(origin, source.pointer), destination, pointer)
    else:
        codec.slots_at(destination, pointer)[...] = codec.slots_at(origin, source.pointer)


def _sign(prepared: Prepared) -> tuple[Hashable, int]:
    signature, pointer = _sign_tensor(prepared._tensor)
    return (signature, Prepared), pointer


_sign_tensor = SIGNERS[Tensor]
SIGNERS[Prepared] = _sign
