"""Runs of rows, cut from a matrix and its scales with no copy."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anygemm.arrays.buffer import Buffer
from anygemm.contract.scaling import PARTS

CHUNK_BYTES = 1 << 28
ROW_STEP = 64  # Rows that are packed together fill a slot of any width, and a chunk keeps the matrix's alignment.


def row_count(buffer: Buffer) -> int:
    """The size of the first axis."""
    return buffer.storage.shape[0]


def chunk_rows(buffer: Buffer) -> int:
    """How many rows are copied or converted at a time."""
    storage = buffer.storage
    return max(8 * CHUNK_BYTES // max(storage.shape[1] * storage.format.bits, 8 * 16), 1)


def chunks_of(buffer: Buffer, rows: int) -> Iterator[tuple[int, Buffer]]:
    """Each chunk of about `rows` rows, after the number of its first."""
    total, scaling = row_count(buffer), buffer.scaling
    if rows >= total or (scaling and scaling.group_axis == -2):  # Such rows take their scales from anywhere.
        yield 0, buffer
        return
    step = math.lcm(ROW_STEP, scaling.block[0] if scaling else 1)
    rows = max(rows // step, 1) * step
    for start in range(0, total, rows):
        yield start, take_rows(buffer, start, min(start + rows, total))


def take_rows(buffer: Buffer, start: int, stop: int) -> Buffer:
    """Some rows, of which the first starts a slot and a block of scales."""
    storage, scaling, parts = buffer.storage, buffer.scaling, buffer.parts
    slot = start * storage.format.bits // (8 * storage.slot_bytes) if storage.packed_axis == -2 else start
    if scaling and (height := scaling.block[0]) != -1:
        first, end = start // height, -(-stop // height)
        parts = {name: take_rows(part, first, end) if PARTS[name] == "block" else part for name, part in parts.items()}
    return buffer._replace(
        storage=storage._replace(shape=(stop - start, *storage.shape[1:])),
        pointer=buffer.pointer + slot * storage.strides[0],
        parts=parts,
    )
