"""The passes that prepare an operand: conversion, which also serves `cast` and `dequantize`, and row counts."""

import math

from anygemm.contract.descriptor import simplest_scaling
from anygemm.contract.operand import Operand
from anygemm.contract.program import Binding
from anygemm.contract.rows import Count
from anygemm.contract.scaling import Scaling, formats_of
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type, rounding_constants, scaling_type
from anygemm.cuda.parameters import (
    Placed,
    batch_fields,
    batch_rank,
    ceil_div,
    dice_fields,
    matrix_fields,
    power_of_two,
    scales_fields,
)
from anygemm.cuda.routes import Meaning
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Launch
from anygemm.cuda.target import Target
from anygemm.errors import Unsupported
from anygemm.formats.scaling import scaling_format
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_THREADS, _SQUARE_SIDE = 256, 16
_MANY_RUNS = 1 << 16  # With fewer, threads that each take several would leave most SMs idle.
_PLAIN_CODES = ("bit", "signed", "unsigned")  # Families in which each code is the one spelling of its value.


def convert(
    source: Operand, destination: Storage, alignments: tuple[int, int], target: Target, indices: Storage | None = None
) -> Binding:
    """Write the values of the slot "source" to "destination", which has the same shape and any format.

    `alignments` divide their pointers. With `indices`, which number the elements, the rounding is stochastic.
    """
    origin = source.storage
    if source.scaling is None:
        axes = _matrix_axes(origin, destination)
        source, destination = Operand(origin.rearranged(axes)), destination.rearranged(axes)
        indices = indices and indices.rearranged(axes)
    elif {origin.packed_axis, destination.packed_axis} - {None, -1, -2}:
        raise Unsupported("on a GPU, a scaled tensor and its cast must each be packed along one of the last two axes")
    else:
        source = source._replace(scaling=simplest_scaling(source.scaling, origin.shape))
        if destination.packed_axis == -2:
            source, destination, indices = source.mT, destination.mT, indices and indices.mT
    launch = conversion_launch(
        Placed(source.storage, Address("source"), alignments[0]),
        Placed(destination, Address("destination"), alignments[1]),
        target.architecture,
        copies=origin.format is destination.format and origin.format.family in _PLAIN_CODES and not source.scaling,
        scales=source if source.scaling else None,
        indices=None if destination.format is Format.float64 else indices,
    )
    return Binding([launch])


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
    meaning: Meaning = Meaning.VALUE,
    scales: Operand | None = None,
    indices: Storage | None = None,
    writes_columns: bool = False,
) -> Launch:
    """A launch of `passes/convert.cuh`. With `copies`, the codes pass unchanged. `scales` has the source's parts."""
    sizes: tuple[Count, Count] = source.rows, source.storage.shape[-1]  # Those of a run.
    if writes_columns:
        sizes, (source, destination) = sizes[::-1], (each._replace(open_rows=None).mT for each in (source, destination))
        scales = scales and scales.mT
    batch, (rows, columns) = source.storage.shape[:-2], source.storage.shape[-2:]
    source_format, destination_format = source.storage.format, destination.storage.format
    reads_runs = source.has_contiguous_rows
    row_stride, column_stride = (abs(stride) for stride in source.storage.strides[-2:])
    rows_are_fast = not reads_runs and rows > 1 and row_stride < column_stride

    # A thread writes 16 bytes. Where its neighbours are in other rows, it takes a whole 32-byte sector, unless the
    # elements are wide enough for a square of threads to fill its sectors both ways.
    source_bits, destination_bits = (power_of_two(each.bits) for each in (source_format, destination_format))
    is_square = rows_are_fast and source_bits >= 16 and columns * destination_bits >= 128 * _SQUARE_SIDE
    width = (256 if rows_are_fast and not is_square else 128) // destination_bits
    width = min(width, 512 // source_bits, 128 if reads_runs and copies else 32)
    width = max(width, 8 if source_format.is_packed or destination_format.is_packed else 2)
    is_large = rows >= 4 and math.prod(batch) * rows * columns >= _MANY_RUNS * width
    height = min(512 // max(width * source_bits, 128), 4) if reads_runs and is_large else 1

    extents = ceil_div(columns, width), ceil_div(rows, height)
    fast, slow = reversed(extents) if rows_are_fast else extents
    fast_threads = min(power_of_two(fast), _THREADS if fast % _THREADS == 0 or slow < 4 else 64)
    fast_threads = min(fast_threads, _SQUARE_SIDE) if is_square else fast_threads
    threads = fast_threads, min(power_of_two(slow), _THREADS // fast_threads)
    counts = ceil_div(sizes[1], width), ceil_div(sizes[0], height)
    fast_count, slow_count = reversed(counts) if rows_are_fast else counts
    blocks = ceil_div(fast_count, threads[0]), ceil_div(slow_count, threads[1])
    scaling = (scales and scales.scaling) or Scaling()
    constants: Constants = {
        "SourceFormat": format_type(source_format, meaning),
        "DestinationFormat": format_type(source_format if copies else destination_format),
        "SourceScaling": scaling_type(scaling),
        "Real": SUM_TYPES[scaling_format(destination_format, source_format, formats_of(scaling))],
        **rounding_constants(destination_format, indices is not None),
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
    matrices = [*matrix_fields(source, batch), *matrix_fields(destination, batch)]
    matrices += [*scales_fields(scales, source.address.slot, batch), *dice_fields(indices, batch)]
    return Launch(
        KernelSource("passes/convert.cuh", config_header(constants), architecture),
        math.prod(batch) * blocks[0] * blocks[1],
        threads,
        [*matrices, *batch_fields(batch), *sizes, *blocks],
    )


def row_counts_launch(bits: Placed, counts: Placed, architecture: str) -> Launch:
    """A launch of `passes/row_counts.cuh`, for rows that start on 16 bytes and have no padding bits."""
    batch, rows = bits.storage.shape[:-2], bits.rows
    lanes = min(power_of_two(ceil_div(bits.row_bytes, 32)), 32)
    blocks = ceil_div(rows, _THREADS // lanes)
    constants: Constants = {"BitFormat": format_type(Format.bin), "THREADS": _THREADS, "BATCH_RANK": batch_rank(batch)}
    matrices = [*matrix_fields(bits, batch), *matrix_fields(counts, batch)]
    return Launch(
        KernelSource("passes/row_counts.cuh", config_header(constants), architecture),
        math.prod(batch) * blocks,
        (lanes, _THREADS // lanes),
        [*matrices, *batch_fields(batch), rows, bits.row_bytes, blocks],
    )
