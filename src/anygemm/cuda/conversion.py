"""The passes that prepare an operand: conversion, which also serves `cast` and `dequantize`, and row counts."""

import functools
import math
from collections.abc import Sequence

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.scaling import Scales, Scaling
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, scaling_type
from anygemm.cuda.parameters import (
    Placed,
    PlacedScales,
    batch_fields,
    batch_rank,
    ceil_div,
    matrix_fields,
    power_of_two,
    scales_fields,
)
from anygemm.cuda.routes import Reading
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Launch, Launcher
from anygemm.cuda.target import target_of
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.scaling import scaling_format
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_THREADS = 256
_PLAIN_CODES = ("bit", "signed", "unsigned")  # Families in which each code is the one spelling of its value.


def convert(
    source: Storage,
    source_pointer: int,
    destination: Storage,
    destination_pointer: int,
    device: int,
    stream: int,
    scaled: tuple[Scaling, Scales, Sequence[int]] | None = None,
) -> None:
    """Write the values of `source` in the format of `destination`, which has the same shape.

    `scaled` gives the source's scales, with one pointer for each of their arrays.
    """
    if source.format.family == "complex" and destination.format.family != "complex":
        raise InvalidProblem(f"{destination.format} would drop the imaginary part of {source.format} values")
    if 0 not in source.shape:
        pointers = source_pointer, destination_pointer, *(scaled[2] if scaled else ())
        alignments = math.gcd(FULL_ALIGNMENT, source_pointer), math.gcd(FULL_ALIGNMENT, destination_pointer)
        scales = PlacedScales(scaled[0], scaled[1], 2) if scaled else None
        _converter(source, destination, alignments, scales, device)(pointers, 1, 1, stream)


@functools.lru_cache(maxsize=1024)
def _converter(
    source: Storage, destination: Storage, alignments: tuple[int, int], scales: PlacedScales | None, device: int
) -> Launcher:
    if scales is None:
        axes = _matrix_axes(source, destination)
        source, destination = source.rearranged(axes), destination.rearranged(axes)
    elif {source.packed_axis, destination.packed_axis} - {None, -1, -2}:
        raise Unsupported("on a GPU, a scaled tensor and its cast must each be packed along one of the last two axes")
    elif destination.packed_axis == -2:
        source, destination, scales = source.mT, destination.mT, scales.mT
    launch = conversion_launch(
        Placed(source, Address(0), alignments[0]),
        Placed(destination, Address(1), alignments[1]),
        target_of(device).architecture,
        copies=source.format is destination.format and source.format.family in _PLAIN_CODES and not scales,
        scales=scales,
    )
    return Launcher(device, [launch])


def _matrix_axes(source: Storage, destination: Storage) -> list[int | None]:
    """An order of the axes that ends with the one that the source runs along and then the destination's."""
    axes = range(-len(source.shape), 0)
    column = destination.packed_axis or (-1 if axes else None)
    others = [axis for axis in axes if axis != column and (source.shape[axis] > 1 or axis == source.packed_axis)]
    row = min(others, key=lambda axis: (axis != source.packed_axis, abs(source.strides[axis])), default=None)
    return [*(axis for axis in others if axis != row), row, column]


def conversion_launch(
    source: Placed,
    destination: Placed,
    architecture: str,
    *,
    copies: bool,
    reading: Reading = Reading.VALUE,
    scales: PlacedScales | None = None,
) -> Launch:
    """A launch of `convert.cuh`. With `copies`, the codes pass unchanged."""
    batch, (rows, columns) = source.storage.shape[:-2], source.storage.shape[-2:]
    source_format, destination_format = source.storage.format, destination.storage.format
    reads_runs = source.has_contiguous_rows
    row_stride, column_stride = (abs(stride) for stride in source.storage.strides[-2:])
    rows_are_fast = not reads_runs and rows > 1 and row_stride < column_stride

    # A thread writes 16 bytes, or a whole 32-byte sector where its neighbours are in other rows.
    source_bits, destination_bits = (power_of_two(each.bits) for each in (source_format, destination_format))
    width = (256 if rows_are_fast else 128) // destination_bits
    width = min(width, 512 // source_bits, 128 if reads_runs and copies else 32)
    width = max(width, 8 if source_format.is_packed or destination_format.is_packed else 2)
    height = min(512 // max(width * source_bits, 128), 4) if reads_runs and rows >= 4 else 1

    extents = ceil_div(columns, width), ceil_div(rows, height)
    fast, slow = reversed(extents) if rows_are_fast else extents
    fast_threads = min(power_of_two(fast), _THREADS if fast % _THREADS == 0 or slow < 4 else 64)
    threads = fast_threads, min(power_of_two(slow), _THREADS // fast_threads)
    blocks = ceil_div(fast, threads[0]), ceil_div(slow, threads[1])
    scaling = scales.scaling if scales else Scaling()
    scale_formats = scaling.scale_format, scaling.zero_format, scaling.global_scale_format
    constants: Constants = {
        "SourceFormat": format_type(source_format, reading),
        "DestinationFormat": format_type(source_format if copies else destination_format),
        "SourceScaling": scaling_type(scaling),
        "Real": SUM_TYPES[scaling_format(destination_format, source_format, *scale_formats)],
        "COPIES": copies,
        "READS_RUNS": reads_runs,
        "WRITES_RUNS": destination.has_contiguous_rows,
        "ROWS_ARE_FAST": rows_are_fast,
        "SOURCE_ALIGNMENT": source.unit if reads_runs else math.gcd(source.unit, ceil_div(source_bits, 8)),
        "DESTINATION_ALIGNMENT": destination.unit,
        "WIDTH": width,
        "HEIGHT": height,
        "THREADS": _THREADS,
        "BATCH_RANK": batch_rank(batch),
    }
    matrices = [*matrix_fields(source, batch), *matrix_fields(destination, batch), *scales_fields(scales, batch)]
    return Launch(
        KernelSource("convert.cuh", config_header(constants), architecture),
        math.prod(batch) * math.prod(blocks),
        threads,
        [*matrices, *batch_fields(batch), rows, columns, *blocks],
    )


def row_counts_launch(bits: Placed, counts: Placed, architecture: str) -> Launch:
    """A launch of `row_counts.cuh`, for rows that start on 16 bytes and have no padding bits."""
    batch, rows = bits.storage.shape[:-2], bits.storage.shape[-2]
    lanes = min(power_of_two(ceil_div(bits.row_bytes, 32)), 32)
    blocks = ceil_div(rows, _THREADS // lanes)
    constants: Constants = {"BitFormat": format_type(Format.bin), "THREADS": _THREADS, "BATCH_RANK": batch_rank(batch)}
    matrices = [*matrix_fields(bits, batch), *matrix_fields(counts, batch)]
    return Launch(
        KernelSource("row_counts.cuh", config_header(constants), architecture),
        math.prod(batch) * blocks,
        (lanes, _THREADS // lanes),
        [*matrices, *batch_fields(batch), rows, bits.row_bytes, blocks],
    )
