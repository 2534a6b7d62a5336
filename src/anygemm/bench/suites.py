"""Sets of GPU shapes, each judged by the geometric mean of its ratios."""

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from anygemm.bench.cases import INT4_GROUPS, Case, ScaledCase
from anygemm.bench.ordinary import ordinary_cases
from anygemm.formats.table import Format

Shape = tuple[int, int, int]

CUBES = (1024, 2048, 4096, 8192)
LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # N and K of Llama 3 8B's weights.
TOKENS = (1, 16, 64, 256, 1024, 4096)

_LAYER_SHAPES = tuple((m, n, k) for n, k in LAYERS for m in TOKENS)
_SHAPES = tuple(dict.fromkeys((*((side, side, side) for side in CUBES), *_LAYER_SHAPES)))  # One cube is a layer too.
_RANDOM_SHAPES = 24


class Suite(NamedTuple):
    """`target` is for the mean; the cases have their own."""

    name: str
    target: float | None
    cases: tuple[Case, ...]


def random_shapes(format: Format) -> list[Shape]:
    """Seeded, log-uniform shapes. N and K are multiples of 16 bytes, below which cuBLAS refuses or crawls."""
    source, step = random.Random(format.bits), 128 // format.bits

    def draw(least: int, most: int, multiple: int) -> int:
        return multiple * round(least * float((most / least) ** source.random()) / multiple)

    return [(draw(1, 8192, 1), draw(512, 16384, step), draw(512, 16384, step)) for _ in range(_RANDOM_SHAPES)]


def _suite(name: str, target: float | None, case_of: Callable[..., Case], shapes: Iterable[Shape]) -> Suite:
    return Suite(name, target, tuple(case_of(*shape, suite=name) for shape in shapes))


_DENSE = (Format.bfloat16, Format.e4m3)
_DENSE_MEAN, _DENSE_LEAST = 1.05, 0.92
_AS_HUMMING = INT4_GROUPS._replace(bits=4.125, scale_format="bfloat16")  # The same scales on both sides.
_int4_case = partial(ScaledCase, Format.bfloat16, w_scheme=_AS_HUMMING, gpu_peer="humming")

SUITES = (
    *(_suite(f"suite {format}", _DENSE_MEAN, partial(Case, format, target=_DENSE_LEAST), _SHAPES) for format in _DENSE),
    _suite("suite int4", 1.05, _int4_case, _LAYER_SHAPES),
    *(
        _suite(f"random {format}", _DENSE_MEAN, partial(Case, format, target=_DENSE_LEAST), random_shapes(format))
        for format in _DENSE
    ),
    Suite("ordinary", None, tuple(ordinary_cases())),
)
