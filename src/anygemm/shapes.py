"""From the shapes that callers pass to the stacks of matrices that back ends take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anygemm.contract.program import Geometry
from anygemm.contract.scaling import WHOLE_AXIS, Scales
from anygemm.errors import InvalidProblem
from anygemm.formats.storage import Storage
from anygemm.scaled import Scaled


class Product(NamedTuple):
    """The strides of all the arrays of one call."""

    geometry: Geometry
    a_scaled: Scaled | None = None
    b_scaled: Scaled | None = None


def result_shape(a: Storage, b: Storage, offsets: Storage | None) -> tuple[int, ...]:
    """The shape of the product, by the rules of `numpy.matmul`, or of `grouped_matmul` given offsets."""
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if not a.shape or not b.shape:
        raise InvalidProblem(f"{shapes}; operands need at least one axis (use alpha to multiply by a number)")
    if offsets is not None and (len(a.shape), len(b.shape)) != (2, 3):
        raise InvalidProblem(f"{shapes}; a grouped product takes a as [rows, K] and b as [groups, K, N]")
    b_is_matrix = len(b.shape) > 1
    k = b.shape[-2 if b_is_matrix else -1]
    if a.shape[-1] != k:
        turn = "b.T" if len(b.shape) == 2 else "b.mT"
        remedy = f"if b is [N, K], pass {turn}" if a.shape[-1] == b.shape[-1] else "they must be equal"
        raise InvalidProblem(f"{shapes}, so K is {a.shape[-1]} in a but {k} in b; {remedy}")
    if offsets is not None:
        if a.shape[0] and not b.shape[0]:
            raise InvalidProblem(f"{shapes}; rows need at least one group, which may be empty")
        _check_offsets_storage(offsets, b.shape[0])
        return a.shape[0], b.shape[-1]
    pairs = list(itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise InvalidProblem(f"{shapes}; their batch axes must be equal, or 1 to broadcast")
    batch = tuple(right if left == 1 else left for left, right in pairs)
    return batch + a.shape[-2:-1] + (b.shape[-1:] if b_is_matrix else ())


def _check_offsets_storage(offsets: Storage, groups: int) -> None:
    if offsets.shape != (groups,):
        raise InvalidProblem(
            f"offsets has shape {offsets.shape}, but b has {groups} groups; give the end row of each, with no leading 0"
        )
    if offsets.format.family not in ("signed", "unsigned") or offsets.format.is_packed:
        raise InvalidProblem(f"offsets is {offsets.format}; use integers, such as int32")


def swaps_operands(given: Geometry) -> bool:
    """Whether the product runs transposed: results are packed along N, but a matrix times a vector has only M."""
    return len(given.b.shape) == 1 and given.out.packed_axis == -1


def arrange(product: Product) -> Product:
    """Check the arguments' shapes, and give every array the same batch axes and two matrix axes."""
    given, a_scaled, b_scaled = product
    a, b, out, c, bias, offsets = given
    shape = result_shape(a, b, offsets)
    if out.shape != shape:
        raise InvalidProblem(f"out has shape {out.shape}, but the product has shape {shape}; they must be equal")
    a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1

    def as_matrix(storage: Storage) -> Storage:
        storage = _insert_axis(storage, -1) if b_is_vector else storage
        return _insert_axis(storage, -2) if a_is_vector else storage

    out = as_matrix(out)
    if not shape and out.format.is_packed:
        out = out._replace(packed_axis=-1)  # One element lies in the lowest bits either way.
    c = c and as_matrix(_broadcast(c, shape, "c"))
    a = _insert_axis(a, -2) if a_is_vector else a
    if b_is_vector:  # A vector's scales are those of a row.
        b, b_scaled = _insert_axis(b, -1), b_scaled and b_scaled.mT
    batch, n = (out.shape[:-2] if offsets is None else offsets.shape), out.shape[-1]
    if bias is not None:
        allowed = [(n,)] if offsets is None else [(n,), (*batch, n)]
        if bias.shape not in allowed:
            raise InvalidProblem(
                f"bias has shape {bias.shape}; use {' or '.join(map(str, allowed))}, or pass other shapes as c"
            )
        bias = _insert_axis(bias, -2)
    if swaps_operands(given):
        a, b, out, c = b.mT, a.mT, out.mT, c and c.mT
        a_scaled, b_scaled = b_scaled and b_scaled.mT, a_scaled and a_scaled.mT
        bias = bias and _broadcast(bias, (1, out.shape[-1]), "bias")

    def stack(storage: Storage, name: str) -> Storage:
        if storage.packed_axis not in (None, -1, -2):
            raise InvalidProblem(f"{name} is packed along a batch axis; repack it with ag.cast({name}, format)")
        return _broadcast(storage, batch + storage.shape[-2:], name)

    geometry = Geometry(
        stack(a, "a"), stack(b, "b"), stack(out, "out"), c and stack(c, "c"), bias and stack(bias, "bias"), offsets
    )
    return Product(geometry, *(each and each.each(lambda part: stack(part, "scale")) for each in (a_scaled, b_scaled)))


def simplifications(product: Product) -> Iterator[Product]:
    """The same product with fewer and fewer batch axes, starting with `product` itself."""
    yield product
    if product.geometry.offsets is not None:
        return
    for axis in range(-len(product.geometry.out.shape), -2):
        if product.geometry.out.shape[axis] == 1:
            product = _each(product, _drop_axis, axis)
            yield product
    for axis in range(-len(product.geometry.out.shape), -3):
        stacked = [*product.geometry, *(storage for scaled in product[1:] if scaled for storage in scaled.stacked)]
        if all(_can_merge(storage, axis) for storage in stacked if storage):
            product = _each(product, _merge, axis)
            yield product
    while len(product.geometry.out.shape) > 2 and (taller := _fold(product)):
        product = taller
        yield product


def _fold(product: Product) -> Product | None:
    """Where every matrix along the last batch axis meets the same b, they are the rows of one taller matrix."""
    (a, b, out, c, bias, _), a_scaled, b_scaled = product
    if any(storage.strides[-3] for storage in (b, bias, *(b_scaled.stacked if b_scaled else ())) if storage):
        return None
    if not all(_can_merge(storage, -3) for storage in (a, out, c) if storage):
        return None
    tall_scaled = a_scaled and _fold_scales(a_scaled, a.shape[-2])
    if a_scaled and not tall_scaled:
        return None
    tall_c, shared_bias = c and _merge(c, -3), bias and _drop_axis(bias, -3)
    geometry = Geometry(_merge(a, -3), _drop_axis(b, -3), _merge(out, -3), tall_c, shared_bias, None)
    return Product(geometry, tall_scaled, b_scaled and b_scaled.each(one_group))


def _fold_scales(scaled: Scaled, rows: int) -> Scaled | None:
    """The scales of matrices of this many rows laid end to end, if their blocks stay regular."""
    scale, zero, global_scale, group_index = scaled.scales
    if scaled.scaling.group_axis == -2 or (global_scale and global_scale.strides[-3]):
        return None
    height, blocks = scaled.scaling.block[0], [storage for storage in (scale, zero) if storage]
    if height != 1 and all(storage.shape[-2] == 1 and not storage.strides[-3] for storage in blocks):
        return scaled.each(one_group).with_row_block(WHOLE_AXIS)
    height = 1 if rows == 1 else height
    if height == WHOLE_AXIS or rows % height or not all(_can_merge(storage, -3) for storage in blocks):
        return None
    scale, zero = scale and _merge(scale, -3), zero and _merge(zero, -3)
    scales = Scales(scale, zero, global_scale and one_group(global_scale), group_index)
    return scaled._replace(scales=scales).with_row_block(height)


def broadcast(storage: Storage, shape: tuple[int, ...]) -> Storage:
    """The same memory, repeated to a shape that it broadcasts to."""
    added, packed = len(shape) - len(storage.shape), storage.packed_axis
    if packed is not None and storage.shape[packed] != shape[packed]:
        packed = None  # A stream of one element becomes one slot, which repeats.
    kept = zip(storage.shape, shape[added:], storage.strides, strict=True)
    strides = (0,) * added + tuple(stride if size == full else 0 for size, full, stride in kept)
    return storage._replace(shape=shape, strides=strides, packed_axis=packed)


def with_rank(storage: Storage, rank: int) -> Storage:
    """Add leading axes of size 1, up to this many axes."""
    added = max(rank - len(storage.shape), 0)
    return storage._replace(shape=(1,) * added + storage.shape, strides=(0,) * added + storage.strides)


def one_group(storage: Storage) -> Storage:
    """The matrix that a grouped product repeats along its batch axis."""
    return _drop_axis(storage, -3)


def _each(product: Product, change: Callable[[Storage, int], Storage], axis: int) -> Product:
    geometry = Geometry._make(storage and change(storage, axis) for storage in product.geometry)
    return Product(geometry, *(scaled and scaled.each(lambda part: change(part, axis)) for scaled in product[1:]))


def _insert_axis(storage: Storage, axis: int) -> Storage:
    """Add an axis of size 1, which ends up at the negative index `axis`."""
    at, packed = len(storage.shape) + 1 + axis, storage.packed_axis
    return storage._replace(
        shape=(*storage.shape[:at], 1, *storage.shape[at:]),
        strides=(*storage.strides[:at], 0, *storage.strides[at:]),
        packed_axis=packed - 1 if packed is not None and packed <= axis else packed,
    )


def _drop_axis(storage: Storage, axis: int) -> Storage:
    shape, strides = storage.shape, storage.strides
    return storage._replace(shape=shape[:axis] + shape[axis + 1 :], strides=strides[:axis] + strides[axis + 1 :])


def _can_merge(storage: Storage, axis: int) -> bool:
    """Whether `axis` and the one after it can be walked with one stride."""
    size, stride = storage.shape[axis + 1], storage.strides[axis + 1]
    return storage.packed_axis != axis + 1 and (size == 1 or storage.strides[axis] == size * stride)


def _merge(storage: Storage, axis: int) -> Storage:
    shape, strides = list(storage.shape), list(storage.strides)
    if shape[axis + 1] == 1:
        strides[axis + 1] = strides[axis]
    shape[axis + 1] *= shape[axis]
    return _drop_axis(storage._replace(shape=tuple(shape), strides=tuple(strides)), axis)


def _broadcast(storage: Storage, shape: tuple[int, ...], name: str) -> Storage:
    added = len(shape) - len(storage.shape)
    if added < 0 or any(size not in (1, full) for size, full in zip(storage.shape, shape[added:], strict=True)):
        raise InvalidProblem(f"{name} has shape {storage.shape}, which does not broadcast to the result's {shape}")
    repeated = broadcast(storage, shape)
    if repeated.packed_axis != storage.packed_axis and storage.bitorder == "big":  # Products read the lowest bits.
        raise InvalidProblem(f"{name} cannot broadcast along its packed axis; repack it with ag.cast")
    return repeated
