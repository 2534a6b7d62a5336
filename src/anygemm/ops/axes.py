"""Fewer and longer axes for arrays that are walked together."""

from __future__ import annotations

from collections.abc import Sequence

from anygemm.formats.storage import Storage


def merged(storages: Sequence[Storage], axes: Sequence[int]) -> list[Storage]:
    """These axes of equally shaped arrays, with neighbours joined wherever all can be. At least one axis is left."""
    arrays = [each.rearranged(axes or [None]) for each in storages]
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


def _continues(storage: Storage, inner: int) -> bool:
    """Whether a step along the axis before `inner` lands just past the end of `inner`."""
    packed = storage.packed_axis and storage.packed_axis + len(storage.shape)
    is_padded = packed == inner and storage.shape[inner] * storage.format.bits % (8 * storage.slot_bytes) != 0
    follows = storage.strides[inner - 1] == storage.slots[inner] * storage.strides[inner]
    return follows and packed != inner - 1 and not is_padded


def _joined(storage: Storage, inner: int) -> Storage:
    shape = list(storage.shape)
    shape[inner] *= shape[inner - 1]
    return storage._replace(shape=tuple(shape)).rearranged([axis for axis in range(len(shape)) if axis != inner - 1])
