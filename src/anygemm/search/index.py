"""`Index`: a database that stays on its device, ready to search."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anygemm import cuda
from anygemm.arrays.buffer import HOST, Buffer, by_slot, device_name
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.contract import screening
from anygemm.contract.metrics import MetricName
from anygemm.errors import DeviceError, InvalidProblem
from anygemm.files.atomic import check_destination
from anygemm.files.container import reading
from anygemm.files.paths import as_path
from anygemm.forks import Lock
from anygemm.formats import codec
from anygemm.runtime.devices import common_device
from anygemm.runtime.following import untraced
from anygemm.runtime.site import Site, host_buffer
from anygemm.search.calls import SEARCHES, SearchRequest, check_indices_fit
from anygemm.search.chunks import row_count
from anygemm.search.inputs import (
    Kind,
    Rows,
    check_comparable,
    check_enough_rows,
    read_count,
    read_device,
    read_flag,
    read_ids,
    read_metric,
    read_rows,
    warn_of_counts,
)
from anygemm.search.ledger import Ledger
from anygemm.search.neighbours import own_neighbours
from anygemm.search.ranking import Array
from anygemm.search.rescoring import Rescorer
from anygemm.search.scanning import find_best, find_within
from anygemm.search.segments import Segment, Store, kept_rows
from anygemm.search.storing import IndexParts, StoredIndex, pack_index, unpack_index
from anygemm.search.stretches import Stretch

_CANDIDATES_EACH = 10
_MOST_REMOVED_SHARE = 0.25  # Of the rows in memory.


class _Contents(NamedTuple):
    """The rows at one moment. `add` and `remove` replace it whole."""

    segments: tuple[Segment, ...]
    stretches: tuple[Stretch, ...]
    ledger: Ledger
    token: object  # It stands for these rows, at these addresses, in the keys of calls.

    @classmethod
    def of(cls, segments: Sequence[Segment], ledger: Ledger) -> _Contents:
        return cls(tuple(segments), tuple(each.used for each in segments), ledger, object())

    def live_places(self) -> Iterator[tuple[Segment, Array]]:
        """The places of the live rows in each segment that has any, or else in the first."""
        rows = self.ledger.live_rows()
        for segment in self.segments if len(rows) else self.segments[:1]:
            first, end = np.searchsorted(rows, (segment.room.base, segment.room.base + segment.size))
            if end > first or not len(rows):
                yield segment, rows[first:end] - segment.room.base


class Index:
    """A copy of a database `[rows, K]`, which may start with no rows. It takes what `topk` takes.

    Queries may be on its device or on the host, and results belong to their library and device. Threads may search
    it, add to it and remove from it at once.

    Args:
        database: The first rows.
        metric: As in `topk`.
        device: Where it lives, if not where the database does.
        ids: A distinct int64 for each row, other than -1, which results then give. By default, rows are numbered in
            the order of their arrival, and keep their numbers.
        offload: Leave rows of float32, float16 or bfloat16 on the host, with only their int8 copy on the device.
            A file that is mapped read-only is not copied, and must not change.
    """

    @untraced
    def __init__(
        self,
        database: Any,
        *,
        metric: MetricName = "hamming",
        device: Any = None,
        ids: Any = None,
        offload: bool = False,
    ) -> None:
        self._metric = read_metric(metric)
        given = read_rows(database, "database", self._metric)
        rows, self._kind = given.buffer, given.kind
        home = common_device(by_slot({"database": rows}))
        self._store = store = Store(self._metric, read_device(home, device), read_flag(offload, "offload"))
        if store.offloads and (self._metric.on_bits or not store.screens(rows)):
            lengths = f"{screening.LENGTHS[0]} to {screening.LENGTHS[-1]:,}"
            raise InvalidProblem(
                f"offload needs rows of {lengths} plain float32, float16 or bfloat16 values, which have an int8 copy; "
                f"these are {self._kind.length:,} of {_format_text(rows)}"
            )
        warn_of_counts({"database": given}, self._metric, waits=True)
        ledger = Ledger(store.keeper).added(row_count(rows), _read_new_ids(ids, rows))
        # Results with no queries to follow go with the first rows.
        self._library, self._home = (rows.library, home) if rows.library.is_direct else (NUMPY, HOST)
        self._changing, site = Lock(), Site.beside(rows, store.device)
        self._contents = _Contents.of([store.new_segment(site, rows, 0)], ledger)
        site.wait()

    @property
    def metric(self) -> MetricName:
        """What is scored."""
        return self._metric.name

    @property
    def device(self) -> str:
        """Where it is searched: "cpu" or "cuda:N"."""
        return device_name(self._store.device)

    @property
    def ids(self) -> Array:
        """The id of each row, in the order of their arrival, as a new NumPy array."""
        return self._contents.ledger.live_ids()

    def __len__(self) -> int:
        return self._contents.ledger.live

    def __repr__(self) -> str:
        format = self._contents.stretches[0].rows.storage.format
        return f"Index({format}, shape={(len(self), self._kind.length)}, {self._metric}, on {self.device})"

    @untraced
    def add(self, rows: Any, ids: Any = None) -> None:
        """Copy more rows in, with their ids if the index has any. It waits for the GPU."""
        given, site = self._read(rows, "rows")
        buffer = given.buffer
        warn_of_counts({"rows": given}, self._metric, waits=True)
        ids = _read_new_ids(ids, buffer)
        with self._changing:
            (*earlier, last), _, ledger, _ = self._contents
            self._check_format(buffer, last.room.rows)
            if row_count(buffer):
                ledger = ledger.added(row_count(buffer), ids)
                segments = [*earlier, *self._store.added(site, last, buffer)]
                site.wait()  # Any stream may search next.
                self._contents = _Contents.of(segments, ledger)

    @untraced
    def remove(self, ids: Any) -> int:
        """Remove the rows with these ids, pass over unknown ones, and give how many went. It waits for the GPU."""
        ids = read_ids(ids, "ids", skips_huge=True)
        with self._changing:
            segments, _, ledger, _ = self._contents
            rows = ledger.find(ids)
            if not len(rows := np.unique(rows[rows >= 0])):
                return 0
            contents = _Contents.of(segments, ledger := ledger.without(rows))
            is_sparse = ledger.size - ledger.live > _MOST_REMOVED_SHARE * ledger.size
            self._contents = self._compacted(contents) if is_sparse and not self._store.offloads else contents
            return len(rows)

    @untraced
    def search(
        self,
        queries: Any,
        k: int,
        *,
        among: Any = None,
        pad: bool = False,
        rescore: Any = None,
        candidates: int | None = None,
    ) -> tuple[Any, Any]:
        """`(scores, ids)` of the best `k` rows for each query, as from `topk`. Ties go to the earlier row.

        Args:
            queries: `[M, K]`, one query `[K]`, or None for each row's neighbours without itself.
            k: From 1 to the number of rows that are allowed, or any number with `pad`.
            among: The ids that may be found, or a bool mask over `index.ids`.
            pad: As in `topk`.
            rescore: `(query_vectors, row_vectors)`, `[M, D]` and `[len(index), D]` in any real formats. The index
                then finds candidates, and the result is the best `k` of those by the vectors' dot product. Only
                the candidates' vectors are read, so they may be in a mapped file.
            candidates: How many rows to rescore for each query: `10 * k` by default, and at most all of them.
        """
        contents = self._contents
        if rescore is None and candidates is not None:
            raise InvalidProblem(f"candidates is {candidates!r}, but there is nothing to rescore; pass rescore too")
        if rescore is not None or queries is None:
            return self._search_through_host(contents, queries, k, among, pad, rescore, candidates)
        options = (contents.token, k, type(k), pad, type(pad))
        found: tuple[Any, Any] | None = SEARCHES.repeat(options, (queries,), 0.0, 0.0) if among is None else None
        if found is not None:
            return found
        k, request = read_count(k, "k"), self._request(contents, queries)
        return request.answer(self._metric, k, among, pad, None, options, (queries,))

    @untraced
    def range_search(self, queries: Any, threshold: float, *, among: Any = None) -> tuple[Any, Any, Any]:
        """The rows whose distance is at most `threshold`, or whose similarity is at least that. It waits for the GPU.

        Returns:
            `(starts, scores, ids)`. The matches of query `i` are `starts[i]:starts[i + 1]`, best first.
        """
        if not isinstance(threshold, numbers.Real) or isinstance(threshold, bool) or math.isnan(threshold):
            raise InvalidProblem(f"threshold is {threshold!r}; use one real number")
        request = self._request(self._contents, queries)
        question, stretches = request.question(self._metric, None), request.among(request.read_among(among))
        starts, scores, rows = find_within(request.site, request.asked.buffer, stretches, question, float(threshold))
        check_indices_fit(question.index_format, len(scores))
        whole, lead = codec.code_dtype(question.index_format), request.lead
        starts, ids = (each.astype(whole, copy=False) for each in (starts, request.ledger.labelled(rows)))
        return _deliver(starts, lead), _deliver(scores, lead), _deliver(ids, lead)

    @untraced
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which appears whole or not at all and replaces any that was there."""
        check_destination(path := as_path(path, "path"))
        self._stored().write(path)

    @classmethod
    @untraced
    def load(cls, path: str | os.PathLike[str], *, device: Any = None, offload: bool = False) -> Index:
        """What `save` wrote, on the CPU or on `device`. With `offload`, the rows stay in the file."""
        path, index = as_path(path, "path"), cls.__new__(cls)
        read_device(HOST, device), read_flag(offload, "offload")
        with reading(path):
            index._restore(StoredIndex.read(path), device, offload)
        return index

    def __getstate__(self) -> dict[str, Any]:
        arrays, metadata = self._stored()
        return {"arrays": arrays, "metadata": metadata, "device": self._store.device, "offload": self._store.offloads}

    @untraced
    def __setstate__(self, state: dict[str, Any]) -> None:
        device = HOST  # Unless the GPU that it was on is here too.
        with contextlib.suppress(DeviceError):
            device = state["device"] if state["device"] != HOST and state["device"] < cuda.device_count() else HOST
        self._restore(StoredIndex(state["arrays"], state["metadata"]), device_name(device), state["offload"])

    def _stored(self) -> StoredIndex:
        contents = self._contents
        ledger, batches = contents.ledger, [each.rows for each in contents.stretches]
        if ledger.alive:
            batches = [kept_rows(segment.used.rows, places) for segment, places in contents.live_places()]
        ids = ledger.live_ids() if ledger.ids or ledger.alive else None
        return pack_index(IndexParts(self.metric, batches, self._kind.raw, ledger.numbered, ids))

    def _restore(self, stored: StoredIndex, device: Any, offload: bool) -> None:
        parts = unpack_index(stored)
        Index.__init__(self, parts.batches[0], metric=parts.metric, device=device, offload=offload)
        for batch in parts.batches[1:]:
            self.add(batch)
        segments, _, ledger, _ = self._contents
        if parts.ids is not None:
            ids = read_ids(parts.ids, "ids")
            ledger = replace(Ledger(ledger.keeper).added(len(ids), ids), numbered=parts.numbered)
        self._contents, self._kind = _Contents.of(segments, ledger), Kind(self._kind.length, parts.raw)

    def _compacted(self, contents: _Contents) -> _Contents:
        segments, base, site = [], 0, self._store.keeper
        for segment, places in contents.live_places():
            segments.append(self._store.keeping(site, segment, places, base))
            base += len(places)
        site.wait()
        return _Contents.of(segments, contents.ledger.compacted())

    def _search_through_host(
        self, contents: _Contents, queries: Any, k: Any, among: Any, pad: Any, rescore: Any, candidates: Any
    ) -> tuple[Any, Any]:
        """A search whose results the host finishes: one that rescores, or one of the rows themselves."""
        k, pad, request = read_count(k, "k"), read_flag(pad, "pad"), self._request(contents, queries)
        site, ledger, is_own = request.site, contents.ledger, queries is None
        if not pad:
            check_enough_rows(k, max(ledger.live - is_own, 0), "each row can have" if is_own else "the database has")
        count, rescorer = k, None
        if rescore is not None:
            count = _CANDIDATES_EACH * k if candidates is None else read_count(candidates, "candidates")
            if count < k:
                raise InvalidProblem(f"candidates is {count}, fewer than k; use {k} or more")
            rescorer = Rescorer(rescore, ledger.live if is_own else row_count(request.asked.buffer), ledger)
            count = max(min(count, ledger.live), k)
        question, stretches = request.question(self._metric, count), request.among(request.read_among(among))
        if is_own:
            scores, rows = own_neighbours(site, stretches, ledger, question)
        else:
            scores, rows = map(site.fetch, find_best(site, request.asked.buffer, stretches, question))
        if not pad:
            check_enough_rows(k, int((rows >= 0).sum(axis=1).min(initial=k)), "among allows")
        if rescorer:
            scores, rows = rescorer.best(rows, k)
        these = 0 if request.asked.is_vector else slice(None)
        return _deliver(scores[these], request.lead), _deliver(ledger.labelled(rows)[these], request.lead)

    def _request(self, contents: _Contents, queries: Any) -> SearchRequest:
        if queries is None:
            asked = Rows(contents.stretches[0].rows, self._kind)
            lead = asked.buffer._replace(library=self._library, device=self._home, array=None)
            return SearchRequest(
                Site.beside(lead, self._store.device), lead, asked, contents.stretches, contents.ledger
            )
        asked, site = self._read(queries, "queries")
        return SearchRequest(site, asked.buffer, asked, contents.stretches, contents.ledger)

    def _read(self, value: Any, name: str) -> tuple[Rows, Site]:
        rows, device = read_rows(value, name, self._metric, or_one=name == "queries"), self._store.device
        check_comparable(rows.kind, name, self._kind, self._metric)
        home = common_device(by_slot({name: rows.buffer}))
        if home not in (HOST, device):
            raise InvalidProblem(
                f"{name} is on {device_name(home)}, but the index is on {self.device}; move it there or to the host"
            )
        return rows, Site.beside(rows.buffer, device)

    def _check_format(self, given: Buffer, held: Buffer) -> None:
        if not self._metric.on_bits and (first := _format_text(given)) != (second := _format_text(held)):
            how = "ag.quantize" if held.scaling else "ag.cast"
            raise InvalidProblem(f"rows is {first}, but the index holds {second}; convert it with {how}")


def _format_text(rows: Buffer) -> str:
    return ("scaled " if rows.scaling else "") + rows.storage.format


def _read_new_ids(ids: Any, rows: Buffer) -> Array | None:
    if ids is None:
        return None
    array = read_ids(ids, "ids")
    if len(array) != row_count(rows):
        raise InvalidProblem(f"ids has {len(array):,} entries for {row_count(rows):,} rows; give one for each")
    return array


def _deliver(array: Array, lead: Buffer) -> Any:
    return array if lead.library is NUMPY else Site.beside(lead).deliver(host_buffer(array), lead)
