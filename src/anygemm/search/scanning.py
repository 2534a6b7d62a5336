"""A search of any database, wherever it lies: a chunk at a time, with the best so far merged on the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.contract import screening
from anygemm.contract.metrics import Metric
from anygemm.contract.search import MergeDescriptor
from anygemm.cpu.search import order_matches
from anygemm.cuda.search import MOST_FUSED_K
from anygemm.formats import codec
from anygemm.formats.table import Format
from anygemm.runtime.site import Site, host_buffer
from anygemm.search import chunks, offloading, unfused
from anygemm.search.chunks import chunk_rows, chunks_of, row_count, take_rows
from anygemm.search.programs import Question, plan_search, run_pass, run_plan, score_format
from anygemm.search.ranking import Array, missing_results
from anygemm.search.stretches import Stretch

FIRST_CAPACITY = 1 << 20
COPY_BYTES = 170 * 10**6  # The most that a search copies to int8 at a time.
_LEAST_QUERIES_TO_SORT = 16  # With fewer, the host selects from a run of rows in less time than its launches take.


class Best(NamedTuple):
    """Dense results `[m, k]`."""

    scores: Buffer
    indices: Buffer


def find_best(site: Site, queries: Buffer, stretches: Sequence[Stretch], question: Question) -> Best:
    """The best rows of a database, and then missing results if it has fewer than `k` that are allowed."""
    assert question.k is not None
    queries, k, total = bring(site, queries, question.metric), question.k, sum(each.size for each in stretches)
    if not (row_count(queries) and total):
        formats = score_format(queries, stretches[0].rows, question.metric), question.index_format
        return _brought(site, missing_results((row_count(queries), k), *formats, question.metric))
    found = (
        _search_chunk(site, queries, chunk, question if k > total and not place else _at_most(question, chunk))
        for place, chunk in enumerate(_chunks(site, queries, stretches, question))
    )
    return merge_all(site, found, k, question.metric)


def merge_all(site: Site, results: Iterable[Best], k: int, metric: Metric) -> Best:
    """The best `k` of one or more results, none of them wider than that."""
    best = None
    for other in results:
        best = other if best is None else _merge(site, best, other, k, metric)
    assert best is not None
    return best


def find_within(
    site: Site, queries: Buffer, stretches: Sequence[Stretch], question: Question, threshold: float
) -> tuple[Array, Array, Array]:
    """Where each query's matches start, and their scores and int64 indices in order, all on the host."""
    queries, m, metric = bring(site, queries, question.metric), row_count(queries), question.metric
    format = score_format(queries, stretches[0].rows, metric)
    if metric.on_bits and metric.is_ratio:  # As the scores are, or 7 bits of 10 would fall short of 0.7.
        threshold = float(codec.encode(threshold, format))
    question = question._replace(index_format=Format.int64)
    pieces = _chunks(site, queries, stretches, question) if m else ()
    found = (each for chunk in pieces for each in _matches(site, queries, chunk, question, threshold))
    return ordered_matches(found, m, format, metric)


def ordered_matches(
    pieces: Iterable[Sequence[Array]], queries: int, format: Format, metric: Metric
) -> tuple[Array, Array, Array]:
    """The result of a range search, from pieces of its scores, int64 rows and int32 queries."""
    matches = [np.empty(0, dtype) for dtype in (codec.code_dtype(format), np.int64, np.int32)]
    for piece in map(list, pieces):
        for field, whole in enumerate(matches):
            if len(whole):  # Growing in place spares a second copy of all the matches.
                whole.resize(len(whole) + len(piece[field]), refcheck=False)
                whole[len(whole) - len(piece[field]) :] = piece[field]
            else:
                matches[field] = np.require(piece[field], whole.dtype, ("C", "O", "W"))
    piece = whole = None  # type: ignore[assignment]
    starts = order_matches(matches, queries, metric)
    return starts, matches[0], matches[1]


def rows_per_run(queries: Buffer, stretch: Stretch, question: Question, device: int) -> int:
    """How many of these rows to search at once.

    Rows on the host go by in chunks, so that a mapped file is read once and need not fit anywhere. Rows on the GPU
    do so only if they would otherwise all be converted into scratch memory.
    """
    rows, total, most = stretch.rows, stretch.size, chunk_rows(stretch.rows)
    if stretch.codes:
        return total
    if rows.storage.format is Format.bool and question.metric.on_bits:
        return most
    whole = plan_search(queries, stretch, question, device)
    if whole.program and "codes" in whole.program.scratch:
        copied = COPY_BYTES // (screening.code_bytes(rows.storage.shape[1]) + 4 * screening.TERMS)
        runs = -(-total // (min(most, copied) if rows.device == HOST else copied))
        return total if runs == 1 else total // runs + chunks.ROW_STEP
    if whole.program and device == HOST and (question.k or 0) > MOST_FUSED_K:
        return total  # Merging chunks would take three times the memory of a large result.
    if total <= most or rows.device == HOST or not whole.program:
        return most
    first = stretch.beside(*next(chunks_of(rows, most)))
    chunk = plan_search(queries, first, _at_most(question, first), device)
    return total if whole.workspace_size <= chunk.workspace_size + chunks.CHUNK_BYTES else most


def bring(site: Site, rows: Buffer, metric: Metric) -> Buffer:
    """The rows on the site's device, and packed if they are bools that stand for bits."""
    rows = site.bring(rows)
    if metric.on_bits and rows.storage.format is Format.bool:
        bools, rows = rows, site.dense(Format.bin, *rows.storage.shape)
        site.copy(bools, rows)
    return rows


def _brought(site: Site, found: Iterable[Array]) -> Best:
    return Best(*(site.bring(host_buffer(each)) for each in found))


def _at_most(question: Question, stretch: Stretch) -> Question:
    return question._replace(k=question.k and min(question.k, stretch.size))


def _chunks(site: Site, queries: Buffer, stretches: Sequence[Stretch], question: Question) -> Iterator[Stretch]:
    for stretch in stretches:
        if not stretch.size:
            continue
        if stretch.codes and stretch.rows.device != site.device:
            if offloading.can_screen(queries, stretch, question, site.device):
                yield stretch
                continue
            stretch = stretch.without_codes
        for start, rows in chunks_of(stretch.rows, rows_per_run(queries, stretch, question, site.device)):
            yield stretch.beside(start, bring(site, rows, question.metric))


def _search_chunk(site: Site, queries: Buffer, chunk: Stretch, question: Question) -> Best:
    assert question.k is not None
    if chunk.rows.device != site.device:
        return _brought(site, offloading.best_rows(site, queries, chunk, question, find_best))
    plan = plan_search(queries, chunk, question, site.device)
    if plan.program is None:
        if pieces := _sortable_pieces(site, queries, chunk.without_codes, question):
            ranked = (_search_chunk(site, queries, each, _at_most(question, each)) for each in pieces)
            return merge_all(site, ranked, question.k, question.metric)
        return _brought(site, unfused.best_rows(site, queries, chunk, question))
    formats = plan.descriptor.score_format, question.index_format
    best = Best(*(site.dense(format, row_count(queries), question.k) for format in formats))
    run_plan(site, plan, queries, chunk, best._asdict())
    return best


def _sortable_pieces(site: Site, queries: Buffer, chunk: Stretch, question: Question) -> list[Stretch]:
    """For a large `k` on a GPU, runs of rows so short that the fused search can rank them whole; else none."""
    is_large = MOST_FUSED_K < (question.k or 0) <= chunk.size
    if site.device == HOST or row_count(queries) < _LEAST_QUERIES_TO_SORT or not is_large:
        return []
    pieces = [chunk.beside(start, rows) for start, rows in chunks_of(chunk.rows, MOST_FUSED_K)]
    return pieces if plan_search(queries, pieces[0], _at_most(question, pieces[0]), site.device).program else []


def _matches(
    site: Site, queries: Buffer, chunk: Stretch, question: Question, threshold: float
) -> Iterator[Sequence[Array]]:
    capacity = min(FIRST_CAPACITY, row_count(queries) * chunk.size)
    while True:
        plan = plan_search(queries, chunk, question._replace(capacity=capacity), site.device)
        if plan.program is None:
            yield from unfused.rows_within(site, queries, chunk, question, threshold)
            return
        formats = {"scores": plan.descriptor.score_format, "indices": Format.int64, "query_indices": Format.int32}
        arrays = [np.empty(capacity * (site.device == HOST), codec.code_dtype(each)) for each in formats.values()]
        outputs = {
            slot: host_buffer(array) if site.device == HOST else site.dense(format, capacity)
            for (slot, format), array in zip(formats.items(), arrays, strict=True)
        }
        run_plan(site, plan, queries, chunk, {**outputs, "matches": (count := site.dense(Format.int64, 1))}, threshold)
        total = int(site.fetch(count)[0])
        if total <= capacity:
            if site.device != HOST or total < capacity:
                arrays = [site.fetch(take_rows(each, 0, total)) for each in outputs.values()]
            del outputs
            yield arrays
            return
        capacity = total
        del arrays, outputs


def _merge(site: Site, first: Best, second: Best, k: int, metric: Metric) -> Best:
    (m, first_width), (_, second_width) = first.scores.storage.shape, second.scores.storage.shape
    descriptor = MergeDescriptor(
        m=m,
        widths=(first_width, second_width),
        k=min(k, first_width + second_width),
        metric=metric,
        score_format=first.scores.storage.format,
        index_format=first.indices.storage.format,
    )
    merged = Best(*(site.dense(each.storage.format, m, descriptor.k) for each in first))
    results = {"first": first, "second": second, "merged": merged}
    slots = {f"{name}.{field}": each for name, best in results.items() for field, each in best._asdict().items()}
    run_pass(site, "merge", descriptor, slots)
    return merged
