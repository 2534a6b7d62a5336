"""The best of two results."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.search import MergeDescriptor, Merger
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


def merger(descriptor: MergeDescriptor) -> Merger:
    """What merges two results."""
    m, k = descriptor.m, descriptor.k

    def both(format: Format, pointers: tuple[int, ...]) -> NDArray[Any]:
        parts = (Storage.dense(format, (m, width)) for width in descriptor.widths)
        return np.concatenate([codec.slots_at(*part) for part in zip(parts, pointers, strict=True)], axis=1)

    def merge(pointers: tuple[int, ...], stream: int) -> None:
        formats = descriptor.score_format, descriptor.index_format
        scores, indices = (both(format, pointers[field:4:2]) for field, format in enumerate(formats))
        # NumPy sorts NaN last. Unlike its negation, an integer's complement cannot overflow.
        costs = scores if descriptor.metric == "hamming" else ~scores if formats[0].is_integer else -scores
        order = np.lexsort((indices, costs))[:, :k]
        for values, format, pointer in zip((scores, indices), formats, pointers[4:], strict=True):
            codec.slots_at(Storage.dense(format, (m, k)), pointer)[...] = np.take_along_axis(values, order, axis=1)

    return merge if m and k else lambda pointers, stream: None
