"""Runs of rows, cut from a matrix and its scales with no copy."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anygemm.arrays.library import Buffer

CHUNK_BYTES = 1 << 28
_ROW_STEP = 64  # Rows that are packed together fill a slot of any width, and a chunk keeps the matrix's alignment.


def row_count(buffer: Buffer) -> int:
    """The size of the first axis."""
    return buffer.storage.shape[0]


def chunk_rows(buffer: Buffer) -> int:
    """How many rows are copied or converted at a time."""
    storage = buffer.storage
    return max(8 * CHUNK_BYTES // max(storage.shape[1] * storage.format.bits, 8 * 16), 1)


def chunks_of(buffer: Buffer, rows: int) -> Iterator[tuple[int, Buffer]]:
    """Each chunk of about `rows` rows, after the number of its first."""
    total, scales = row_count(buffer), buffer.scales
    if rows >= total or (scales and scales.group_axis == -2):  # Such rows take their scales from anywhere.
        yield 0, buffer
        return
    step = math.lcm(_ROW_STEP, scales.block[0] if scales else 1)
    rows = max(rows // step, 1) * step
    for start in range(0, total, rows):
        yield start, take_rows(buffer, start, min(start + rows, total))


def take_rows(buffer: Buffer, start: int, stop: int) -> Buffer:
    """Some rows, of which the first starts a slot and a block of scales."""
    storage, scales = buffer.storage, buffer.scales
    slot = start * storage.format.bits // (8 * storage.slot_bytes) if storage.packed_axis == -2 else start
    if scales and (height := scales.block[0]) != -1:
        blocks = (part and take_rows(part, start // height, -(-stop // height)) for part in scales.parts[:2])
        scales = scales._replace(parts=(*blocks, *scales.parts[2:]))
    return buffer._replace(
        storage=storage._replace(shape=(stop - start, *storage.shape[1:])),
        pointer=buffer.pointer + slot * storage.strides[0],
        scales=scales,
    )
