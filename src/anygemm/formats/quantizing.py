"""Choosing scales and codes on the host. The GPU's `quantizing.cuh` takes the same float32 steps, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.formats import codec, stochastic
from anygemm.formats.packing import pack
from anygemm.formats.slabs import Slab, slabs
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

Floats = NDArray[np.float32]

_SMALLEST_NORMAL = 2.0**-126
_EXPONENT_FIELD = 0x7F800000


class Scheme(NamedTuple):
    """How a stack of matrices is quantized. Codes are packed along the last axis; a size of -1 is a whole axis."""

    format: Format
    block: tuple[int, int]
    scale_format: Format
    zero_format: Format | None = None
    is_microscaled: bool = False  # The OCP rule: a scale aligns the block's largest exponent with the format's.
    has_global_scale: bool = False
    is_stochastic: bool = False
    is_scale_given: bool = False

    @property
    def smallest_scale(self) -> float:
        """A scale is never zero, so that codes can be computed from it."""
        return max(self.scale_format.smallest_step, 0 if self.is_microscaled else _SMALLEST_NORMAL)

    @property
    def span(self) -> float:
        """What a block's size is divided by: its largest magnitude, that one's power of two, or half of its range."""
        lowest, largest = self.format.lowest, self.format.largest
        if self.is_microscaled:
            return 2.0 ** math.floor(math.log2(largest))
        return (largest - lowest) / 2 if self.zero_format else largest if largest > 0 else -lowest

    @property
    def needs_extremes(self) -> bool:
        """Whether anything is chosen from a block's values."""
        return not self.is_scale_given or self.zero_format is not None

    def block_sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of a whole block, cut to the matrix."""
        rows, columns = (
            max(extent if size == -1 else min(size, extent), 1)
            for size, extent in zip(self.block, shape[-2:], strict=True)
        )
        return rows, columns


RECIPES = {
    "mxfp4": Scheme(Format.e2m1, (1, 32), Format.e8m0, is_microscaled=True),
    "mxfp6": Scheme(Format.e2m3, (1, 32), Format.e8m0, is_microscaled=True),
    "mxfp8": Scheme(Format.e4m3, (1, 32), Format.e8m0, is_microscaled=True),
    "mxfp6_e3m2": Scheme(Format.e3m2, (1, 32), Format.e8m0, is_microscaled=True),
    "mxfp8_e5m2": Scheme(Format.e5m2, (1, 32), Format.e8m0, is_microscaled=True),
    "mxint8": Scheme(Format.int8, (1, 32), Format.e8m0, is_microscaled=True),
    "nvfp4": Scheme(Format.e2m1, (1, 16), Format.e4m3, has_global_scale=True),
}


def quantize(scheme: Scheme, arrays: Mapping[str, Storage], at: Mapping[str, int], *seed: complex) -> None:
    """Fill the dense "codes" and their parts from "source", in two passes. Each array has two axes or more.

    Stochastic rounding takes the source's "indices", and the scalars of its seed, or else the 64 bits in "seed".
    """
    if at.get("seed"):
        seed = stochastic.scalars_of(int(codec.read(Storage.dense(Format.uint64, (1,)), at["seed"])[0]))
    source = _Source(arrays["source"], at["source"], scheme.block_sizes(arrays["source"].shape))
    with np.errstate(all="ignore"):  # NaN and infinity have defined results here.
        if scheme.needs_extremes:
            above, below = _extremes(source, arrays["scale"].shape, scheme.zero_format is not None)
        global_scale = np.float32(1)
        if scheme.has_global_scale:
            global_scale = _global_scale(scheme, source, above)
            codec.write(global_scale, arrays["global_scale"], at["global_scale"])
        if not scheme.is_scale_given:
            codec.write(_scales(scheme, above, below, global_scale), arrays["scale"], at["scale"])
        divide, divisors = _division(codec.slots_at(arrays["scale"], at["scale"]), scheme.scale_format, global_scale)
        zeros = None
        if scheme.zero_format:
            lowest, largest = np.float32(scheme.format.lowest), np.float32(scheme.format.largest)
            zeros = np.clip(np.rint(divide(below, divisors)) + lowest, lowest, largest)
            zeros[~(np.isfinite(above) & np.isfinite(below)) | np.isnan(zeros)] = 0
            codec.write(zeros, arrays["zero"], at["zero"])
        for slab, values in source:
            quotients = divide(values, source.spread(slab, divisors))
            if scheme.is_stochastic:
                drawn = stochastic.Dice(seed, arrays["indices"]).draws(slab)
                quotients = stochastic.choose_neighbours(quotients, scheme.format, drawn)
            if zeros is not None:
                np.rint(quotients, out=quotients)
                quotients += source.spread(slab, zeros)
            _write_codes(quotients, slab, arrays["codes"], at["codes"])


class _Source:
    """The input as float32, a slab at a time, and the blocks that each slab meets."""

    def __init__(self, storage: Storage, pointer: int, block: tuple[int, int]) -> None:
        self._storage, self._block = storage, block
        is_stream = storage.packed_axis is not None
        self._items = codec.read(storage, pointer) if is_stream else codec.slots_at(storage, pointer)

    def __iter__(self) -> Iterator[tuple[Slab, Floats]]:
        storage = self._storage
        for slab in slabs(storage.shape):
            items = self._items[slab]
            values = codec.decode(items, storage.format) if storage.packed_axis is None else items
            yield slab, np.ascontiguousarray(values, np.float32)

    def blocks(self, slab: Slab) -> Slab:
        """The slab's part of the scales."""
        pairs = zip(slab[-2:], self._block, strict=True)
        return (*slab[:-2], *(slice(cut.start // size, -(-cut.stop // size)) for cut, size in pairs))

    def edges(self, slab: Slab) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each axis along which elements share a block, with where its blocks start and the last one ends."""
        for axis in (-1, -2):
            cut, size = slab[axis], self._block[axis]
            if size > 1:
                edges = np.arange(-(cut.start % size), cut.stop - cut.start + size, size)
                edges[0], edges[-1] = 0, cut.stop - cut.start
                yield axis, edges

    def maxima(self, slab: Slab, values: NDArray[Any]) -> NDArray[Any]:
        """The largest of a slab's values in each of its blocks."""
        for axis, edges in self.edges(slab):
            whole = len(edges) == 2
            values = values.max(axis, keepdims=True) if whole else np.maximum.reduceat(values, edges[:-1], axis)
        return values

    def spread(self, slab: Slab, per_block: Floats) -> Floats:
        """Each block's number, in a shape that broadcasts to the slab."""
        numbers = per_block[self.blocks(slab)]
        for axis, edges in self.edges(slab):
            if len(edges) > 2:
                numbers = numbers.repeat(np.diff(edges), axis)
        return numbers


def _extremes(source: _Source, shape: tuple[int, ...], by_sign: bool) -> tuple[Floats, Floats]:
    """How far each block reaches above and below zero; without `by_sign`, its largest magnitude twice."""
    above = np.zeros(shape, np.float32)
    below = np.zeros(shape, np.float32) if by_sign else above
    for slab, values in source:
        blocks = source.blocks(slab)
        if by_sign:
            above[blocks] = np.maximum(above[blocks], source.maxima(slab, values))
            below[blocks] = np.maximum(below[blocks], source.maxima(slab, -values))
        else:
            # As integers, magnitudes keep their order, NaN comes last, and NumPy is faster.
            bits = above.view(np.int32)
            bits[blocks] = np.maximum(bits[blocks], source.maxima(slab, np.abs(values).view(np.int32)))
    return above, below


def _global_scale(scheme: Scheme, source: _Source, magnitudes: Floats) -> np.float32:
    """From the finite elements alone, so that a NaN spoils no block but its own."""
    largest = magnitudes.max(initial=0)
    if not np.isfinite(largest):
        largest = max(np.abs(values).max(initial=0, where=np.isfinite(values)) for _, values in source)
    return max(largest / np.float32(scheme.span * scheme.scale_format.largest), np.float32(_SMALLEST_NORMAL))


def _scales(scheme: Scheme, above: Floats, below: Floats, global_scale: np.float32) -> Floats:
    """The scales, before they are rounded to their format."""
    # Halves, because the range itself may overflow.
    sizes: NDArray[Any] = above / 2 + below / 2 if scheme.zero_format else above
    finite = np.isfinite(sizes)
    if scheme.is_microscaled:
        sizes = (sizes.view(np.uint32) & _EXPONENT_FIELD).view(np.float32)
    scales = sizes / np.float32(scheme.span) / global_scale
    scales = np.clip(scales, np.float32(scheme.smallest_scale), np.float32(scheme.scale_format.largest))
    if scheme.scale_format is Format.e8m0 and not scheme.is_microscaled:
        # The nearest power of two could cut a third off the block's largest values.
        scales = ((scales.view(np.uint32) + 0x7FFFFF) & _EXPONENT_FIELD).view(np.float32)
    return np.where(finite, scales, np.float32(np.nan))


def _division(codes: NDArray[Any], format: Format, global_scale: np.float32) -> tuple[Callable[..., Any], Floats]:
    """An operation, and the numbers with which it divides by the stored scales."""
    if format is Format.e8m0:  # Its least value is subnormal, which a processor may have been told to read as zero.
        return np.multiply, codec.decode(np.uint8(254) - codes, format)
    divisors = codec.decode(codes, format).astype(np.float32) * global_scale
    return np.divide, np.where(divisors == 0, np.float32(np.inf), divisors)  # A caller's scale may be zero.


def _write_codes(quotients: NDArray[Any], slab: Slab, storage: Storage, pointer: int) -> None:
    format, slots = storage.format, codec.slots_at(storage, pointer)
    codes = codec.encode(quotients, format)
    if format.is_packed:
        stream, first = pack(codes, format.bits), slab[-1].start * format.bits // 8
        slots[(*slab[:-1], slice(first, first + stream.shape[-1]))] = stream
    else:
        slots[slab] = codes
