"""A search of any database, wherever it lies: a chunk at a time, with the best so far merged on the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anygemm.arrays.library import HOST, Buffer
from anygemm.contract.search import MOST_FUSED_K, MergeDescriptor, Metric, SearchPointers
from anygemm.formats import codec
from anygemm.formats.table import Format
from anygemm.search import chunks, unfused
from anygemm.search.chunks import chunk_rows, chunks_of, row_count, take_rows
from anygemm.search.programs import Plan, Request, merger, plan_search, scale_pointers
from anygemm.search.ranking import Array, rank_keys
from anygemm.search.site import Site, host_buffer

FIRST_CAPACITY = 1 << 18
_LEAST_QUERIES_TO_SORT = 16  # With fewer, the host selects from a run of rows in less time than its launches take.


class Part(NamedTuple):
    """Rows of a database, the number of the first, and their bit counts if those are known."""

    rows: Buffer
    base: int = 0
    counts: Buffer | None = None


class Best(NamedTuple):
    """Dense results `[m, k]`."""

    scores: Buffer
    indices: Buffer


def find_best(site: Site, queries: Buffer, parts: Sequence[Part], request: Request) -> Best:
    """The best rows of a database that has at least `k`."""
    assert request.k is not None
    queries, k = site.bring(queries, request.metric != "dot"), request.k
    if not row_count(queries):  # One chunk tells the format of the scores.
        _, rows = next(chunks_of(parts[0].rows, 1))
        plan = plan_search(queries, site.bring(rows, request.metric != "dot"), request._replace(k=1), site.device)
        return _new_best(site, plan, k)
    found = (
        _search_chunk(site, queries, chunk, _at_most(request, chunk.rows))
        for chunk in _chunks(site, queries, parts, request)
    )
    return merge_all(site, found, k, request.metric)


def merge_all(site: Site, results: Iterable[Best], k: int, metric: Metric) -> Best:
    """The best `k` of one or more results, none of them wider than that."""
    best = None
    for other in results:
        best = other if best is None else _merge(site, best, other, k, metric)
    assert best is not None
    return best


def find_within(
    site: Site, queries: Buffer, parts: Sequence[Part], request: Request, threshold: float
) -> tuple[Array, Array, Array]:
    """Where each query's matches start, and their scores and indices in order, all on the host."""
    queries, m = site.bring(queries, request.metric != "dot"), row_count(queries)
    if request.metric == "tanimoto":  # Rounded as the scores are, or 7 bits of 10 would fall short of 0.7.
        threshold = float(codec.encode(threshold, Format.float32))
    score_format = plan_search(queries, parts[0].rows, request, site.device).descriptor.score_format
    index_type = codec.code_dtype(request.index_format)
    found = [(np.empty(0, index_type), np.empty(0, codec.code_dtype(score_format)), np.empty(0, index_type))]
    for chunk in _chunks(site, queries, parts, request) if m else ():
        found += _matches(site, queries, chunk, request, threshold)
    owners, scores, indices = (np.concatenate(each) for each in zip(*found, strict=True))
    order = np.lexsort((indices, rank_keys(scores, request.metric), owners))
    starts = np.concatenate(([0], np.cumsum(np.bincount(owners, minlength=m))))
    return starts.astype(index_type), scores[order], indices[order].astype(index_type)


def takes_one_run(queries: Buffer, part: Part, request: Request, device: int) -> bool:
    """Whether to search all these rows at once.

    Rows on the host go by in chunks, so that a mapped file is read once and need not fit anywhere. Rows on the GPU
    do so only if they would otherwise all be converted into scratch memory.
    """
    rows = part.rows
    if row_count(rows) <= chunk_rows(rows):
        return True
    if rows.device == HOST or (rows.storage.format is Format.bool and request.metric != "dot"):
        return False
    _, first = next(chunks_of(rows, chunk_rows(rows)))
    whole, chunk = (
        plan_search(queries, each, _at_most(request, each), device, part.counts is not None) for each in (rows, first)
    )
    return whole.program is not None and whole.workspace_size <= chunk.workspace_size + chunks.CHUNK_BYTES


def _at_most(request: Request, rows: Buffer) -> Request:
    return request._replace(k=request.k and min(request.k, row_count(rows)))


def _chunks(site: Site, queries: Buffer, parts: Sequence[Part], request: Request) -> Iterator[Part]:
    for part in parts:
        if not (total := row_count(part.rows)):
            continue
        size = total if takes_one_run(queries, part, request, site.device) else chunk_rows(part.rows)
        for start, rows in chunks_of(part.rows, size):
            yield _within(part, start, site.bring(rows, request.metric != "dot"))


def _within(part: Part, start: int, rows: Buffer) -> Part:
    return Part(rows, part.base + start, part.counts and take_rows(part.counts, start, start + row_count(rows)))


def _new_best(site: Site, plan: Plan, k: int) -> Best:
    search = plan.descriptor
    return Best(*(site.dense(format, search.product.m, k) for format in (search.score_format, search.index_format)))


def _search_chunk(site: Site, queries: Buffer, chunk: Part, request: Request) -> Best:
    assert request.k is not None
    plan = plan_search(queries, chunk.rows, request, site.device, chunk.counts is not None)
    if plan.program is None:
        if pieces := _sortable_pieces(site, queries, chunk, request):
            ranked = (_search_chunk(site, queries, each, _at_most(request, each.rows)) for each in pieces)
            return merge_all(site, ranked, request.k, request.metric)
        found = unfused.best_rows(site, queries, chunk.rows, chunk.base, plan.descriptor)
        return Best(*(site.bring(host_buffer(each)) for each in found))
    best = _new_best(site, plan, request.k)
    _run(site, plan, queries, chunk, best)
    return best


def _sortable_pieces(site: Site, queries: Buffer, chunk: Part, request: Request) -> list[Part]:
    """For a large `k` on a GPU, runs of rows so short that the fused search can rank them whole; else none."""
    if site.device == HOST or row_count(queries) < _LEAST_QUERIES_TO_SORT or (request.k or 0) <= MOST_FUSED_K:
        return []
    pieces = [_within(chunk, start, rows) for start, rows in chunks_of(chunk.rows, MOST_FUSED_K)]
    first = pieces[0].rows
    plan = plan_search(queries, first, _at_most(request, first), site.device, chunk.counts is not None)
    return pieces if plan.program else []


def _matches(
    site: Site, queries: Buffer, chunk: Part, request: Request, threshold: float
) -> Iterable[tuple[Array, Array, Array]]:
    capacity = min(FIRST_CAPACITY, row_count(queries) * row_count(chunk.rows))
    while True:
        sized = request._replace(capacity=capacity)
        plan = plan_search(queries, chunk.rows, sized, site.device, chunk.counts is not None)
        if plan.program is None:
            return unfused.rows_within(site, queries, chunk.rows, chunk.base, plan.descriptor, threshold)
        formats = plan.descriptor.score_format, request.index_format, request.index_format
        scores, indices, owners = (site.dense(format, capacity) for format in formats)
        count = site.dense(Format.int64, 1)
        _run(site, plan, queries, chunk, (scores, indices, owners, count), threshold)
        total = int(site.fetch(count)[0])
        if total <= capacity:
            first, second, third = (site.fetch(take_rows(each, 0, total)) for each in (owners, scores, indices))
            return [(first, second, third)]
        capacity = total


def _run(site: Site, plan: Plan, queries: Buffer, chunk: Part, outputs: Sequence[Buffer], threshold: float = 0) -> None:
    workspace = site.dense(Format.uint8, plan.workspace_size)
    scores, indices, *ranges = (each.pointer for each in outputs)
    counts = chunk.counts.pointer if chunk.counts else 0
    pointers = SearchPointers(queries.pointer, chunk.rows.pointer, scores, indices, workspace.pointer, counts, *ranges)
    with site.working(queries, chunk.rows, workspace, *outputs) as (stream, _):
        plan.runner((*pointers, *scale_pointers(queries, chunk.rows)), chunk.base, threshold, stream)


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
    buffers = (*first, *second, *merged)
    if m:
        with site.working(*buffers) as (stream, _):
            merger(descriptor, site.device)(tuple(each.pointer for each in buffers), stream)
    return merged
