"""Putting results in order: the best of two, and the matches of a range search."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.metrics import Metric
from anygemm.contract.program import Binding, HostStep
from anygemm.contract.search import MergeDescriptor
from anygemm.cpu.settings import get_num_threads
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.native import native

_MERGED_ENTRIES = 1 << 18


def merge(descriptor: MergeDescriptor) -> Binding:
    """Merges two results."""
    m, k = descriptor.m, descriptor.k
    formats = {"scores": descriptor.score_format, "indices": descriptor.index_format}
    widths = dict(zip(("first", "second", "merged"), (*descriptor.widths, k), strict=True))

    def run(at: dict[str, int], first: complex, second: complex) -> None:
        step = max(_MERGED_ENTRIES // sum(descriptor.widths), 1)
        for start in range(0, m, step):
            merge_some(at, slice(start, start + step))

    def merge_some(at: dict[str, int], queries: slice) -> None:
        def array(result: str, field: str) -> NDArray[Any]:
            storage = Storage.dense(formats[field], (m, widths[result]))
            return codec.slots_at(storage, at[f"{result}.{field}"])[queries]

        scores, indices = (np.hstack((array("first", field), array("second", field))) for field in formats)
        # NumPy sorts NaN last. Unlike its negation, an integer's complement cannot overflow.
        costs = scores if descriptor.metric.smallest_first else ~scores if formats["scores"].is_integer else -scores
        order = np.lexsort((indices, costs, indices < 0))[:, :k]
        for field, values in zip(formats, (scores, indices), strict=True):
            array("merged", field)[...] = np.take_along_axis(values, order, axis=1)

    return Binding([HostStep(run)] if m and k else [])


def order_matches(matches: list[NDArray[Any]], queries: int, metric: Metric) -> NDArray[np.int64]:
    """Sort `[scores, int64 rows, int32 queries]` in place, drop the last, and give where each query's matches start."""
    get_num_threads()  # The first call tells the native module.
    scores, rows = matches[:2]
    starts = np.zeros(queries + 1, np.int64)
    arrays = scores.ctypes.data, scores.itemsize, rows.ctypes.data
    native.group_matches(len(rows), queries, starts.ctypes.data, matches[2].ctypes.data, *arrays)
    del matches[2]
    top = 1 << 8 * scores.itemsize - 1
    flip = top * (scores.dtype.kind != "u") ^ (0 if metric.smallest_first else 2 * top - 1)  # Makes the best the least.
    has_wide_rows = bool(rows.max(initial=0) >> 32)
    native.sort_matches(queries, starts.ctypes.data, *arrays, flip, scores.dtype.kind == "f", has_wide_rows)
    return starts
