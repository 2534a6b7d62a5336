"""Fewer and longer axes for arrays that are walked together."""

from __future__ import annotations

from collections.abc import Sequence

from anygemm.formats.storage import Storage


def rearranged(storage: Storage, axes: Sequence[int]) -> Storage:
    """The storage with these axes alone, in this order. If the packed one is left out, its first element stays."""
    packed = storage.packed_axis and storage.packed_axis + len(storage.shape)
    return storage._replace(
        shape=tuple(storage.shape[axis] for axis in axes),
        strides=tuple(storage.strides[axis] for axis in axes),
        packed_axis=axes.index(packed) - len(axes) if packed is not None and packed in axes else None,
    )


def merged(storages: Sequence[Storage], axes: Sequence[int]) -> list[Storage]:
    """These axes of equally shaped arrays, with neighbours joined wherever all can be. At least one axis is left."""
    arrays = [rearranged(each, axes) if axes else _one_element(each) for each in storages]
    for inner in range(len(axes) - 1, 0, -1):
        if all(_continues(each, inner) for each in arrays):
            arrays = [_joined(each, inner) for each in arrays]
    return arrays


def long_axes(storage: Storage) -> list[int]:
    """The axes that have more than one element."""
    return [axis for axis, size in enumerate(storage.shape) if size != 1]


def memory_order(storage: Storage) -> list[int]:
    """The long axes from the largest stride to the smallest, and last of all the packed one, however short."""
    packed = [] if storage.packed_axis is None else [storage.packed_axis + len(storage.shape)]
    others = [axis for axis in long_axes(storage) if axis not in packed]
    return [*sorted(others, key=lambda axis: -abs(storage.strides[axis])), *packed]


def _one_element(storage: Storage) -> Storage:
    return storage._replace(shape=(1,), strides=(0,), packed_axis=None)


def _continues(storage: Storage, inner: int) -> bool:
    """Whether a step along the axis before `inner` lands just past the end of `inner`."""
    packed = storage.packed_axis and storage.packed_axis + len(storage.shape)
    is_padded = packed == inner and storage.shape[inner] * storage.format.bits % (8 * storage.slot_bytes) != 0
    follows = storage.strides[inner - 1] == storage.slots[inner] * storage.strides[inner]
    return follows and packed != inner - 1 and not is_padded


def _joined(storage: Storage, inner: int) -> Storage:
    shape = list(storage.shape)
    shape[inner] *= shape[inner - 1]
    return rearranged(storage._replace(shape=tuple(shape)), [axis for axis in range(len(shape)) if axis != inner - 1])
