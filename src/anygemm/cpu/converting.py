"""Casting, dequantizing and quantizing on the host, with no temporary as large as the array."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.operand import Operand
from anygemm.contract.program import Binding, HostStep, run_on_host
from anygemm.contract.scaling import PARTS, WHOLE_AXIS, formats_of
from anygemm.cpu.matrices import matrix
from anygemm.cpu.scales import native_scales
from anygemm.cpu.steps import SlotStep, batch_axes, useful_threads
from anygemm.formats import codec
from anygemm.formats.quantizing import RECIPES, Scheme
from anygemm.formats.scaling import scaling_format
from anygemm.formats.slabs import PACKED_STEP, Slab, cut_out, slabs
from anygemm.formats.stochastic import Dice, choose_neighbours
from anygemm.formats.storage import Storage
from anygemm.formats.strides import merged, with_rank
from anygemm.formats.table import Format
from anygemm.native import native

SLOTS = ("source", "target", *(f"source.{name}" for name in PARTS))


def bind_conversion(source: Operand, target: Storage, indices: Storage | None = None) -> Binding:
    """The steps that write the values of "source", scales applied, to "target". Parts are as in "source.scale".

    With the elements' `indices`, rounding is stochastic, and a run's scalars are its seed.
    """
    rank, number = len(target.shape), _number(source, target.format)
    source, target = source._replace(storage=with_rank(source.storage, 2)), with_rank(target, 2)
    if 0 in target.shape:
        return Binding()
    if not indices and target.packed_axis in (None, -1) and (source.storage.packed_axis or 0) >= -2:
        if not source.scaling and source.storage.packed_axis is None:  # Short rows are slow.
            arrays = merged([source.storage, target], range(len(target.shape)))
            source, target = Operand(with_rank(arrays[0], 2)), with_rank(arrays[1], 2)
        return Binding([converting_step(source, target, number)])

    def run(at: dict[str, int], *seed: complex) -> None:
        for slab in slabs(target.shape, target.packed_axis):
            values = _values_of(source, at, slab, number)
            if indices:
                values = choose_neighbours(values, target.format, Dice(seed, indices).draws(slab[len(slab) - rank :]))
            part, offset = cut_out(target, slab)
            codec.write(values, part, at["target"] + offset)

    return Binding([HostStep(run)])


def converting_step(
    source: Operand, target: Storage, number: Format, corner: tuple[int, int] = (0, 0), *, signs: bool = False
) -> SlotStep:
    """Fills each matrix of the target from one of the source, from `corner` on. With `signs`, bits are -1 and 1."""
    *batch, rows, columns = target.shape
    parts = [source.parts.get(name) if PARTS[name] != "line" else None for name in PARTS]
    job = native.Conversion(
        source=native.ScaledMatrix(matrix(source.storage, signs=signs), native_scales(source)),
        target=matrix(target, written=True),
        number=native.Number[number],
        block=(corner[0], rows, corner[1], columns),
        batch=batch_axes(batch, [source.storage, target, *parts]),
    )
    return SlotStep(job, SLOTS, useful_threads(math.prod(target.shape) / 2))


def bind_int8_quantizing(scheme: Scheme, arrays: Mapping[str, Storage]) -> Binding | None:
    """The native step from "source" to "codes" and "scale", if the scheme is plain int8 in runs of each row."""
    source = arrays["source"]
    is_plain = scheme in (Scheme(Format.int8, scheme.block, Format.float32), RECIPES["mxint8"])
    if not is_plain or scheme.block[0] != 1 or source.packed_axis is not None or 0 in source.shape:
        return None
    *rows, columns = source.shape
    job = native.Quantizer(
        source=matrix(source),
        columns=columns,
        group=columns if scheme.block[1] == WHOLE_AXIS else scheme.block[1],
        span=scheme.span,
        is_microscaled=scheme.is_microscaled,
        rows=batch_axes(rows, [source, arrays["codes"], arrays["scale"]]),
    )
    return Binding([SlotStep(job, ("source", "codes", "scale"), useful_threads(math.prod(source.shape)))])


def _number(source: Operand, target: Format) -> Format:
    """The narrowest of the native module's formats that leaves the conversion its one rounding."""
    format = source.storage.format
    if source.scaling:
        return scaling_format(target, format, formats_of(source.scaling))
    if Format.float32.holds(format):
        return Format.float32
    if format.is_integer:
        return Format.int64 if format.lowest else Format.uint64
    return format


def _values_of(source: Operand, at: Mapping[str, int], slab: Slab, number: Format) -> NDArray[Any]:
    *batch, rows, columns = slab
    values = np.empty([cut.stop - cut.start for cut in slab], str(number))
    dense, moved, codes = Storage.dense(number, values.shape), dict(at, target=values.ctypes.data), source.storage
    stacked = {f"source.{name}": part for name, part in source.parts.items() if PARTS[name] != "line"}
    for slot, storage in {"source": codes, **stacked}.items():
        moved[slot] += sum(cut.start * stride for cut, stride in zip(batch, storage.strides, strict=False))
    if (axis := codes.packed_axis or 0) < -2:  # The native module reads streams along a matrix's own axes alone.
        whole, skipped = list(slab), slab[axis].start % PACKED_STEP
        whole[axis] = slice(slab[axis].start - skipped, slab[axis].stop)
        part, offset = cut_out(codes, tuple(whole))
        unpacked = codec.read(part, at["source"] + offset).take(range(skipped, part.shape[axis]), axis)
        source = source._replace(
            storage=Storage(Format(unpacked.dtype), values.shape, unpacked.strides, unpacked.itemsize)
        )
        moved["source"] = (
            unpacked.ctypes.data - rows.start * unpacked.strides[-2] - columns.start * unpacked.strides[-1]
        )
    run_on_host(converting_step(source, dense, number, (rows.start, columns.start)), moved)
    return values
