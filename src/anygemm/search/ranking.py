"""The order of results, in NumPy: best score first, NaN last, and ties to the lower index."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.metrics import Metric
from anygemm.contract.search import MISSING
from anygemm.formats import codec
from anygemm.formats.table import Format

Array = NDArray[Any]


def rank_keys(scores: Array, metric: Metric) -> Array:
    """Integers that are smaller for better scores, and equal for equal ones."""
    if scores.dtype.kind != "f":
        return scores if metric.smallest_first else ~scores
    with np.errstate(invalid="ignore"):
        bits = (scores + 0 if metric.smallest_first else 0 - scores).view(
            f"i{scores.itemsize}"
        )  # Both zeros become +0.
    largest = np.iinfo(bits.dtype).max
    return np.where(np.isnan(scores), largest, np.where(bits < 0, bits ^ largest, bits))


def best_columns(scores: Array, k: int, metric: Metric) -> Array:
    """The columns of the best `k` scores of each row, in order."""
    keys = rank_keys(scores, metric)
    last = np.partition(keys, k - 1, axis=1)[:, k - 1 : k]
    rows, columns = np.divmod(np.flatnonzero(keys <= last), keys.shape[1])
    order = np.lexsort((keys[rows, columns], rows))  # It is stable, and the columns were in order.
    return np.asarray(columns[order[np.searchsorted(rows, np.arange(len(keys)))[:, None] + np.arange(k)]])


def keep_best(scores: Array, indices: Array, k: int, metric: Metric) -> tuple[Array, Array]:
    """The best `k` of each row, where equal scores stand in the order of their indices."""
    columns = best_columns(scores, min(k, scores.shape[1]), metric)
    return np.take_along_axis(scores, columns, 1), np.take_along_axis(indices, columns, 1)


def missing_results(shape: tuple[int, int], scores: Format, indices: Format, metric: Metric) -> tuple[Array, Array]:
    """Results that are all padding."""
    worst = np.full(shape, metric.worst_score(scores), codec.code_dtype(scores))
    return worst, np.full(shape, MISSING, codec.code_dtype(indices))
