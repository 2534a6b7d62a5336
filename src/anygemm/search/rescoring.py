"""Ranking a search's candidates again, by their dot products in a more precise format."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygemm.api import matmul
from anygemm.arrays.scales import ScaleArrays
from anygemm.arrays.tensor import Opaque, Tensor, describe, to_host
from anygemm.devices import common_device
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.table import Format
from anygemm.operands import dequantize
from anygemm.search.inputs import read_rows
from anygemm.search.programs import Request, describe_search, product_of
from anygemm.search.ranking import Array, keep_best

GATHERED_ELEMENTS = 1 << 24


class Rescorer:
    """The checked `rescore=` argument: a vector for each query, and one for each row of the database."""

    def __init__(self, rescore: Any, queries: int, rows: int) -> None:
        if not isinstance(rescore, tuple | list) or len(rescore) != 2:
            raise InvalidProblem(f"rescore is a {type(rescore).__name__}; use (query_vectors, row_vectors)")
        names = ("rescore[0]", "rescore[1]")
        left, right = (read_rows(each, name, "dot").buffer for each, name in zip(rescore, names, strict=True))
        self._length = left.storage.shape[1]
        if (left.storage.shape, right.storage.shape) != ((queries, self._length), (rows, self._length)):
            raise InvalidProblem(
                f"rescore has shapes {left.storage.shape} and {right.storage.shape}; use ({queries}, D) for the "
                f"queries and ({rows}, D) for the rows of the index"
            )
        common_device(dict(zip(names, (left, right), strict=True)))
        self._format = describe_search(product_of(left, right), (0, 0), Request("dot", None)).score_format
        self._queries, self._rows = (_with_rows(each, name) for each, name in zip(rescore, names, strict=True))

    def best(self, candidates: Array, k: int) -> tuple[Array, Array]:
        """The scores and indices of the best `k` among each query's candidates, of which only those are read."""
        candidates = np.sort(candidates, axis=1)  # So that ties go to the lower index.
        m, count = candidates.shape
        scores = np.empty((m, count), codec.code_dtype(self._format))
        step = max(GATHERED_ELEMENTS // max(count * self._length, 1), 1)
        for first in range(0, m, step):
            some = candidates[first : first + step]
            rows = _values(self._rows, some.ravel()).reshape((len(some), count, self._length))
            queries = _values(self._queries, np.arange(first, first + len(some)))
            product = matmul(queries[:, None], rows.swapaxes(1, 2), out_format=self._format)
            scores[first : first + step] = to_host(describe(product, "the scores"))[:, 0]
        return keep_best(scores, candidates, k, "dot")


def _with_rows(value: Any, name: str) -> Any:
    """A plain array or a Tensor whose rows can be gathered."""
    value = value._tensor if isinstance(value, Opaque) else value
    if not isinstance(value, Tensor):
        return value if hasattr(value, "swapaxes") else np.asarray(value)
    if value._transposed or value._reading.axis == -2 or (value._scales and value._scales.group_axis == -2):
        raise InvalidProblem(f"{name} is stored by columns; quantize or cast it as [rows, D], or use ag.dequantize")
    return value


def _values(vectors: Any, rows: Array) -> Any:
    """Some rows, as a plain array."""
    if not isinstance(vectors, Tensor):
        return vectors[rows]
    format = vectors.format
    if vectors._scales or (not format.is_integer and format is not Format.float64):
        format = Format.float32
    return dequantize(_gather(vectors, rows), Format.int8 if format.is_packed else format)


def _gather(vectors: Any, rows: Array) -> Any:
    if not isinstance(vectors, Tensor):
        return vectors[rows]
    scales = vectors._scales
    if scales and scales.block and (height := scales.block[0]) != -1:
        blocks = (
            _gather(part, rows // height) if part is not None and len(part.shape) == 2 and part.shape[0] > 1 else part
            for part in scales.parts[:2]
        )
        scales = ScaleArrays((*blocks, *scales.parts[2:]), (1, scales.block[1]), scales.group_axis)
    return Tensor(vectors._array[rows], vectors._reading._replace(shape=(len(rows), vectors.shape[1])), scales=scales)
