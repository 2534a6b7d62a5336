"""Ordinary calls: the plain products that programs make, drawn by a seed from families of shapes and layouts."""

import math
import random
from collections.abc import Callable, Iterator

from anygemm.bench.cases import OperandOrder, OrdinaryCase
from anygemm.formats.table import Format

_Draw = Callable[[int, int], int]
_Shape = tuple[int, int, int, int]  # M, N, K and the batch.

_TARGET = 0.9
_DRAWS = 2  # Of each family, in each of its formats.
_MOST_BYTES, _MOST_PRODUCTS = 1 << 30, 1 << 37
_REAL = (Format.float32, Format.float64, Format.bfloat16)
_COMPLEX = (Format.complex64, Format.complex128)


def _square(side: int, k: int, batch: int = 1) -> _Shape:
    return side, side, k, batch


def _cubes(side: int, batch: int) -> _Shape:
    return _square(side, side, batch)


_FAMILIES: dict[str, tuple[tuple[Format, ...], tuple[OperandOrder, ...], Callable[[_Draw], _Shape]]] = {
    "large": ((*_REAL, *_COMPLEX), ("nn", "nt", "tn"), lambda n: (n(512, 8192), n(512, 8192), n(512, 8192), 1)),
    "small": (_REAL, ("nn", "nt"), lambda n: (n(64, 512), n(64, 512), n(64, 2048), 1)),
    "few rows": (_REAL, ("nt", "nn"), lambda n: (n(2, 128), n(2048, 16384), n(1024, 8192), 1)),
    "vector": ((*_REAL, Format.complex64), ("nn", "nt"), lambda n: (1, n(1024, 16384), n(1024, 16384), 1)),
    "tall": (_REAL, ("nn", "nt"), lambda n: (n(1 << 15, 1 << 20), n(3, 128), n(3, 128), 1)),
    "gram": (_REAL, ("gram",), lambda n: _square(n(8, 512), n(1 << 15, 1 << 20))),
    "dot": (_REAL, ("nt",), lambda n: _square(1, n(1 << 18, 1 << 26))),
    "tiny": ((*_REAL, Format.complex64), ("nn",), lambda n: _cubes(n(3, 48), n(2000, 100_000))),
    "batched": (_REAL, ("nn", "nt"), lambda n: (n(1, 1024), n(64, 1024), n(64, 512), n(16, 1024))),
}


def ordinary_cases(seed: int = 0) -> Iterator[OrdinaryCase]:
    """Sizes are log-uniform. Half of those over 64 are rounded to a multiple of 64, as a model's are."""
    source = random.Random(seed)

    def draw(least: int, most: int) -> int:
        size = round(math.exp(source.uniform(math.log(least), math.log(most))))
        return size // 64 * 64 if size > 64 and source.random() < 0.5 else size

    for family, (formats, orders, shape_of) in _FAMILIES.items():
        for format in formats:
            for order in source.sample(orders * _DRAWS if len(orders) == 1 else orders, _DRAWS):
                while True:
                    m, n, k, batch = shape_of(draw)
                    case = OrdinaryCase(format, m, n, k, _TARGET, family, batch, suite="ordinary", layout=order)
                    if case.traffic_bytes(format) <= _MOST_BYTES and case.operations <= 2 * _MOST_PRODUCTS:
                        break
                yield case
