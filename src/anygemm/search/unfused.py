"""Blocks of all the scores, and the slower path that selects from them on the host where no back end fuses a search."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anygemm.arrays.buffer import Buffer
from anygemm.errors import Unsupported
from anygemm.formats import codec
from anygemm.product.call import Options, product_for
from anygemm.runtime.site import Site, host_buffer
from anygemm.search.chunks import chunks_of, row_count
from anygemm.search.programs import Question, as_product, plan_search, run_plan, score_format
from anygemm.search.ranking import Array, best_columns, keep_best, missing_results
from anygemm.search.stretches import Stretch

BLOCK_SCORES = 1 << 22
BLOCK_ROWS = 1 << 16


def write_scores(site: Site, queries: Buffer, stretch: Stretch, question: Question, out: Buffer) -> None:
    """Fill a dense matrix with every score."""
    question = Question(question.metric, None, keeps_all=True, pairs_dot=question.pairs_dot)
    stretch = Stretch(stretch.rows, row_counts=stretch.row_counts)
    plan = plan_search(queries, stretch, question, site.device)
    search = plan.descriptor
    if not (search.metric.needs_norms or search.is_paired):  # The scores are the sums themselves.
        buffers = as_product(queries, stretch.rows) | {"out": out}
        product = product_for(buffers, False, Options(bit_op=search.product.bit_op), None)
        site.run(("block", product), product.call.bind, buffers)
    elif not search.product.k:
        site.copy(host_buffer(np.zeros(out.storage.shape, codec.code_dtype(search.score_format))), out)
    elif plan.program:
        run_plan(site, plan, queries, stretch, {"scores": out})
    else:
        raise Unsupported(f"there are {stretch.size:,} rows, more than one kernel counts; pass fewer at a time")


def best_rows(site: Site, queries: Buffer, stretch: Stretch, question: Question) -> tuple[Array, Array]:
    """The scores and indices of a top-k search."""
    assert question.k is not None
    k, metric, seen = question.k, question.metric, dict[int, int]()
    formats = score_format(queries, stretch.rows, metric), question.index_format
    scores, indices = missing_results((row_count(queries), k), *formats, metric)
    for first, numbers, block in _score_blocks(site, queries, stretch, question):
        these, kept = slice(first, first + len(block)), seen.get(first, 0)
        columns = best_columns(block, min(k, len(numbers)), metric)
        block = np.take_along_axis(block, columns, 1)
        # Earlier rows come first, so that they win ties.
        both = np.hstack((scores[these, :kept], block)), np.hstack((indices[these, :kept], numbers[columns]))
        kept = seen[first] = min(kept + block.shape[1], k)
        scores[these, :kept], indices[these, :kept] = keep_best(*both, kept, metric)
    return scores, indices


def rows_within(
    site: Site, queries: Buffer, stretch: Stretch, question: Question, threshold: float
) -> Iterator[tuple[Array, Array, Array]]:
    """The scores, rows and queries of the matches of a range search, some at a time."""
    limit = np.float64(threshold)
    for first, numbers, block in _score_blocks(site, queries, stretch, question):
        owners, columns = np.nonzero(block <= limit if question.metric.smallest_first else block >= limit)
        yield block[owners, columns], numbers[columns], owners + first


def _score_blocks(
    site: Site, queries: Buffer, stretch: Stretch, question: Question
) -> Iterator[tuple[int, Array, Array]]:
    """Each block of scores, after the numbers of its first query and of its allowed rows. Rows come in order."""
    width = min(max(BLOCK_ROWS, question.k or 0), stretch.size)
    format = score_format(queries, stretch.rows, question.metric)
    for start, rows in chunks_of(stretch.rows, width):
        part = stretch.beside(start, rows)
        columns = np.flatnonzero(site.fetch(part.allowed)) if part.allowed else np.arange(part.size)
        for first, some in chunks_of(queries, BLOCK_SCORES // width) if len(columns) else ():
            write_scores(site, some, part, question, out := site.dense(format, row_count(some), part.size))
            block = site.fetch(out)
            yield first, columns + part.base, block[:, columns] if part.allowed else block
