"""Each row's own neighbours."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anygemm.runtime.site import Site
from anygemm.search.chunks import chunks_of, row_count
from anygemm.search.ledger import Ledger
from anygemm.search.programs import Question, score_format
from anygemm.search.ranking import Array, missing_results
from anygemm.search.scanning import find_best
from anygemm.search.stretches import Stretch

_RESULTS_AT_ONCE = 1 << 20


def own_neighbours(site: Site, stretches: Sequence[Stretch], ledger: Ledger, question: Question) -> tuple[Array, Array]:
    """The scores and places of the best `k` other rows for each live row. An equal row is another row."""
    assert question.k is not None
    k, done = question.k, 0
    formats = score_format(stretches[0].rows, stretches[0].rows, question.metric), question.index_format
    scores, indices = missing_results((ledger.live, k), *formats, question.metric)
    for stretch in stretches:
        for start, queries in chunks_of(stretch.rows, _RESULTS_AT_ONCE // k):
            found, rows = map(site.fetch, find_best(site, queries, stretches, question._replace(k=k + 1)))
            own = stretch.base + start + np.arange(row_count(queries))
            is_other = rows != own[:, None]
            is_other[is_other.all(axis=1), -1] = False
            is_live = ledger.alive.host[own] > 0 if ledger.alive else np.ones(len(own), bool)
            is_other[~is_live] = False
            these = slice(done, done := done + int(is_live.sum()))
            scores[these], indices[these] = found[is_other].reshape(-1, k), rows[is_other].reshape(-1, k)
    return scores, indices
