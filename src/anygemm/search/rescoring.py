"""Ranking a search's candidates again, by their dot products in a more precise format."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygemm.api import matmul
from anygemm.arrays.coded import Coded, describe
from anygemm.contract.metrics import DOT
from anygemm.contract.scaling import PARTS
from anygemm.errors import InvalidProblem
from anygemm.formats import codec
from anygemm.formats.table import Format
from anygemm.runtime.devices import common_device
from anygemm.runtime.site import to_host
from anygemm.search.chunks import row_count
from anygemm.search.inputs import read_rows
from anygemm.search.ledger import Ledger
from anygemm.search.programs import score_format
from anygemm.search.ranking import Array, keep_best
from anygemm.tensors import Tensor, dequantize

GATHERED_ELEMENTS = 1 << 24


class Rescorer:
    """The checked `rescore=` argument: a vector for each query, and one for each row of the database."""

    def __init__(self, rescore: Any, queries: int, ledger: Ledger) -> None:
        if not isinstance(rescore, tuple | list) or len(rescore) != 2:
            raise InvalidProblem(f"rescore is a {type(rescore).__name__}; use (query_vectors, row_vectors)")
        names = ("rescore[0]", "rescore[1]")
        (left, _, is_vector), right = (
            read_rows(rescore[0], names[0], DOT, or_one=True),
            read_rows(rescore[1], names[1], DOT)[0],
        )
        self._length, rows = (
            left.storage.shape[1],
            row_count(right) if row_count(right) in ledger.lengths else ledger.live,
        )
        if (left.storage.shape, right.storage.shape) != ((queries, self._length), (rows, self._length)):
            raise InvalidProblem(
                f"rescore has shapes {left.storage.shape} and {right.storage.shape}; use ({queries}, D) for the "
                f"queries and ({rows}, D) for the rows of the index"
            )
        common_device(dict(zip(names, (left, right), strict=True)))
        self._format, self._places = score_format(left, right, DOT), ledger.places_in(rows)
        self._queries, self._rows = (_with_rows(each, name) for each, name in zip(rescore, names, strict=True))
        if is_vector:
            self._queries = (dequantize(self._queries) if isinstance(self._queries, Tensor) else self._queries)[None]

    def best(self, candidates: Array, k: int) -> tuple[Array, Array]:
        """The scores and indices of the best `k` among each query's candidates, of which only those are read."""
        # So that ties go to the lower index, and missing ones come last.
        candidates = np.sort(candidates.view(f"u{candidates.itemsize}"), axis=1).view(candidates.dtype)
        (m, count), is_missing = candidates.shape, candidates < 0
        places = np.where(is_missing, 0, self._places.host[candidates] if self._places else candidates)
        scores = np.empty((m, count), codec.code_dtype(self._format))
        step = max(GATHERED_ELEMENTS // max(count * self._length, 1), 1)
        for first in range(0, 0 if is_missing.all() else m, step):
            some = places[first : first + step]
            rows = _values(self._rows, some.ravel()).reshape((len(some), count, self._length))
            queries = _values(self._queries, np.arange(first, first + len(some)))
            product = matmul(queries[:, None], rows.swapaxes(1, 2), out_format=self._format)
            scores[first : first + step] = to_host(describe(product, "the scores"))[:, 0]
        worst = DOT.worst_score(self._format)
        scores[is_missing] = worst if self._format.is_integer else np.nan
        scores, candidates = keep_best(scores, candidates, k, DOT)
        scores[candidates < 0] = worst
        return scores, candidates


def _with_rows(value: Any, name: str) -> Any:
    """A plain array or a Tensor whose rows can be gathered."""
    value = Tensor._of(value) if isinstance(value, Coded) else value
    if not isinstance(value, Tensor):
        return value if hasattr(value, "swapaxes") else np.asarray(value)
    if value._transposed or -2 in (value._reading.axis, value._reading.group_axis):
        raise InvalidProblem(f"{name} is stored by columns; quantize or cast it as [rows, D], or use ag.dequantize")
    return value


def _values(vectors: Any, rows: Array) -> Any:
    """Some rows, as a plain array."""
    if not isinstance(vectors, Tensor):
        return vectors[rows]
    format = vectors.format
    if vectors._parts or (not format.is_integer and format is not Format.float64):
        format = Format.float32
    return dequantize(_gather(vectors, rows), Format.int8 if format.is_packed else format)


def _gather(vectors: Any, rows: Array) -> Any:
    if not isinstance(vectors, Tensor):
        return vectors[rows]
    reading, parts = vectors._reading._replace(shape=(len(rows), vectors.shape[1])), dict(vectors._parts)
    if reading.block and (height := reading.block[0]) != -1:
        reading = reading._replace(block=(1, reading.block[1]))
        for name, part in vectors._parts.items():
            if PARTS[name] == "block" and len(part.shape) == 2 and part.shape[0] > 1:
                parts[name] = _gather(part, rows // height)
    return Tensor(vectors._array[rows], reading, parts=parts)
