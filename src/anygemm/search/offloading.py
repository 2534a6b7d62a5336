"""A search of rows that stay on the host while their int8 copy is on a GPU.

The GPU finds the rows with the best bounds, and the host rescores those. If a query's k-th score does not beat the last
of its bounds, a row that was left out might, so the host searches all the rows for that query.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.cpu.search import rescore
from anygemm.cuda.search import MOST_FUSED_K
from anygemm.formats import codec
from anygemm.formats.table import Format
from anygemm.runtime.site import Site, downloaded, host_buffer
from anygemm.search.chunks import row_count
from anygemm.search.programs import Question, as_product, plan_search, run_plan
from anygemm.search.ranking import Array
from anygemm.search.stretches import Stretch

CANDIDATES_EACH, _SPARE_CANDIDATES = 16, 96
_ON_HOST = Site(NUMPY, HOST)


def can_screen(queries: Buffer, stretch: Stretch, question: Question, device: int) -> bool:
    """Whether the GPU's candidates are likely to hold the answer."""
    if not question.k or 2 * question.k > MOST_FUSED_K:
        return False
    return plan_search(queries, stretch, question, device).descriptor.can_screen


def best_rows(
    site: Site,
    queries: Buffer,
    stretch: Stretch,
    question: Question,
    find_best: Callable[[Site, Buffer, Sequence[Stretch], Question], Sequence[Buffer]],
) -> tuple[Array, Array]:
    """The scores and indices of a top-k search. `find_best` serves the queries that are not proved."""
    assert question.k is not None
    m, width = row_count(queries), min(CANDIDATES_EACH * question.k + _SPARE_CANDIDATES, MOST_FUSED_K, stretch.size)
    screening = question._replace(k=width, ranks_bounds=True, index_format=Format.int64)
    found = {"scores": site.dense(Format.float32, m, width), "indices": site.dense(Format.int64, m, width)}
    run_plan(site, plan_search(queries, stretch, screening, site.device), queries, stretch._replace(base=0), found)
    site.convert(queries, values := site.dense(Format.float32, *queries.storage.shape))
    bounds, candidates, asked = map(site.fetch, (*found.values(), values))

    scores, indices = (np.empty((m, question.k), codec.code_dtype(f)) for f in (Format.float32, question.index_format))
    arrays = {"bounds": bounds, "candidates": candidates, "scores": scores, "indices": indices}
    buffers = as_product(host_buffer(asked), stretch.rows) | {slot: host_buffer(each) for slot, each in arrays.items()}
    plan = plan_search(buffers["a"], Stretch(stretch.rows), question, HOST)
    bind = functools.partial(rescore, plan.descriptor, plan.operands, width)
    _ON_HOST.run(("rescore", plan, width), bind, buffers, stretch.base)

    last, bound = scores[:, -1], bounds[:, -1]
    beats = last < bound if question.metric.smallest_first else last > bound
    is_proved = beats | np.isnan(bound) | (candidates[:, -1] < 0) | (width == stretch.size)
    if not is_proved.all():
        rows = Stretch(stretch.rows, stretch.base, allowed=stretch.allowed and downloaded(stretch.allowed))
        again = find_best(_ON_HOST, host_buffer(asked[~is_proved]), [rows], question)
        scores[~is_proved], indices[~is_proved] = map(_ON_HOST.fetch, again)
    return scores, indices
