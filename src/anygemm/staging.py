"""Copies of arrays: their storage, and their way to a GPU and back for `device="cuda"`."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygemm.arrays.library import Buffer
from anygemm.contract.program import Geometry
from anygemm.contract.scaling import Scales
from anygemm.devices import gpu_memory
from anygemm.formats.codec import slots_at
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.shapes import Product


def compact(storage: Storage) -> Storage:
    """The storage of an array's copy: no gaps, and its axes in the same order, with repeats still shared."""
    slots, strides, step = storage.slots, list(storage.strides), storage.slot_bytes
    for axis in sorted(range(len(slots)), key=lambda axis: abs(strides[axis])):
        if slots[axis] > 1 and strides[axis]:
            strides[axis] = step
            step *= slots[axis]
    return storage._replace(strides=tuple(strides))


def compact_product(product: Product) -> Product:
    """The storages of the copies of all the arrays of a call."""
    scaled = (
        each and each._replace(scales=Scales._make(storage and compact(storage) for storage in each.scales))
        for each in product[1:]
    )
    return Product(Geometry._make(storage and compact(storage) for storage in product.geometry), *scaled)


def is_byte_rows(storage: Storage) -> bool:
    """Whether it is packed along its rows, into single bytes."""
    return storage.packed_axis == -1 and storage.slot_bytes == 1


def as_plain_codes(origin: Storage, target: Storage) -> tuple[Storage, Storage]:
    """Both as unsigned integers where that moves the same bits: conversion is slower, and saturates infinity."""
    format = origin.format
    if is_byte_rows(origin) and is_byte_rows(target) and origin.bitorder == target.bitorder:
        origin, target = (Storage(Format.uint8, each.slots, each.strides, 1) for each in (origin, target))
        return origin, target
    if format is not target.format or format.is_packed or format.family == "complex":
        return origin, target
    unsigned = Format(f"uint{8 * origin.slot_bytes}")
    return origin._replace(format=unsigned), target._replace(format=unsigned)


def upload(buffer: Buffer, device: int, device_pointer: int, stream: int = 0) -> None:
    """Copy a host array to a GPU, in its compact storage."""
    storage, pointer = compact(buffer.storage), buffer.pointer
    if size := storage.extent[1]:
        if storage != buffer.storage:
            gathered = np.empty(size, np.uint8)
            pointer = gathered.ctypes.data
            slots_at(storage, pointer)[...] = slots_at(buffer.storage, buffer.pointer)
        gpu_memory().upload(device, device_pointer, pointer, size, stream)


def download(device: int, device_pointer: int, storage: Storage, host_pointer: int) -> None:
    """Fill a host array from its compact copy on a GPU, leaving the gaps between its elements alone."""
    copy = compact(storage)
    if not (size := copy.extent[1]):
        return
    if copy == storage:
        gpu_memory().download(device, host_pointer, device_pointer, size)
        return
    gathered = np.empty(size, np.uint8)
    gpu_memory().download(device, gathered.ctypes.data, device_pointer, size)
    slots_at(storage, host_pointer)[...] = slots_at(copy, gathered.ctypes.data)


class Stage:
    """GPU memory for one call, all freed when the `with` block ends."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._blocks: list[Any] = []

    def __enter__(self) -> Stage:
        return self

    def __exit__(self, *exception: object) -> None:
        for block in self._blocks:
            block.close()

    def reserve(self, size: int) -> int:
        """The address of `size` new bytes."""
        if not size:
            return 0
        self._blocks.append(gpu_memory().DeviceMemory(self._device, size))
        return int(self._blocks[-1].pointer)

    def copy(self, buffer: Buffer) -> int:
        """The address of a compact copy of a host array."""
        pointer = self.reserve(compact(buffer.storage).extent[1])
        upload(buffer, self._device, pointer)
        return pointer
