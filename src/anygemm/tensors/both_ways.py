"""A matrix quantized by rows and by columns, as training needs: each meets two products, along different axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.coded import adopt
from anygemm.arrays.reading import Reading
from anygemm.arrays.results import Output
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.program import Binding
from anygemm.formats.quantizing import Scheme
from anygemm.formats.storage import Storage
from anygemm.runtime.cache import cached
from anygemm.runtime.calls import Call
from anygemm.runtime.paths import Path
from anygemm.tensors.quantization import arrays_of, bind_quantizing, outputs_of
from anygemm.tensors.tensor import Tensor

_PATH = Path("quantize_both_ways")
_TURNED = "turned "  # It starts the names of the transpose's slots.


def quantize_ways(x: Any, scheme: Scheme, by_rows: bool, by_columns: bool, seed: Any = None) -> list[Any]:
    """The arrays of `outputs_of` for the matrix `x` if `by_rows`, and then for `x.T` if `by_columns`.

    A stochastic scheme takes its `seed` from a 64-bit array beside `x`, so that a replayed graph can draw afresh.
    """
    options = (scheme, by_rows, by_columns)
    arrays: list[Any] | None = _PATH.repeat(options, (x, seed), None, None)
    if arrays is None:
        source = adopt(x, "x")
        buffers = {"source": source} | ({} if seed is None else {"seed": adopt(seed, "seed")})
        slots = tuple(buffers)
        call = cached(("both ways", source.signature, slots, options), lambda: _call_for(source, slots, *options))
        arrays = call.run(buffers, like=source.array)
        _PATH.remember(options, (x, seed), buffers, call)
    return arrays


def tensor_from(arrays: Sequence[Any], scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
    """The Tensor of one way's arrays."""
    reading, names = _reading_of(scheme, shape)
    return Tensor(arrays[0], reading, parts=dict(zip(names, arrays[1:], strict=True)))


@functools.lru_cache(1024)
def _reading_of(scheme: Scheme, shape: tuple[int, ...]) -> tuple[Reading, tuple[str, ...]]:
    outputs = outputs_of(scheme, shape)
    return Reading(scheme.format, shape, outputs.pop("codes").packed_axis, block=scheme.block), tuple(outputs)


def _call_for(source: Buffer, slots: tuple[str, ...], scheme: Scheme, by_rows: bool, by_columns: bool) -> Call:
    library, device = source.library, source.device
    ways = ({"": source.storage} if by_rows else {}) | ({_TURNED: source.storage.mT} if by_columns else {})
    results = {
        way + name: Output(library, output, device, None if name == "codes" else Tensor, part=True)
        for way, storage in ways.items()
        for name, output in outputs_of(scheme, storage.shape).items()
    }
    bind = functools.partial(_bind, scheme, ways, source.pointer, device)
    return Call(library, device, slots, bind, results=results, assemble=list)


def _bind(scheme: Scheme, ways: Mapping[str, Storage], pointer: int, device: int) -> Binding:
    if device != HOST and len(ways) == 2:
        arrays = {way: arrays_of(scheme, storage, way == _TURNED) for way, storage in ways.items()}
        alignment, architecture = math.gcd(FULL_ALIGNMENT, pointer), cuda.target_of(device).architecture
        if at_once := cuda.quantize_both_ways(scheme, arrays, alignment, architecture):
            return at_once
    apart = Binding()
    for way, storage in ways.items():  # One after the other, so they share their scratch.
        binding = bind_quantizing(scheme, storage, pointer, device, None, way == _TURNED)
        apart = apart.then_reusing(binding.renamed({name: way + name for name in outputs_of(scheme, storage.shape)}))
    return apart
