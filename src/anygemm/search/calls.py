"""`topk`, and the cached path of a search that is repeated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygemm.arrays.library import HOST, Buffer
from anygemm.arrays.numpy_arrays import NUMPY
from anygemm.arrays.registry import SIGNERS
from anygemm.arrays.results import Result, scratch_allocator
from anygemm.call_cache import ABSENT, NO_SCALES, UNSIGNED, CallCache
from anygemm.contract.preference import Preference
from anygemm.contract.search import Metric, SearchProgram
from anygemm.devices import common_device
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.scaled import with_scale_buffers
from anygemm.search.chunks import row_count
from anygemm.search.inputs import check_comparable, check_enough_rows, read_count, read_device, read_metric, read_rows
from anygemm.search.programs import Plan, Request, plan_search, settings_of
from anygemm.search.scanning import Part, find_best, takes_one_run
from anygemm.search.site import DRIVER, Site, index_format


class Direct:
    """One fused run, of which only the addresses change from call to call. It holds no array."""

    def __init__(self, plan: Plan, lead: Buffer, queries: Buffer, rows: Buffer) -> None:
        search, library, self.device = plan.descriptor, lead.library, lead.device
        shape = (search.product.m, search.k or 0)
        self._new_scores, self._new_indices = (
            Result(library, Storage.dense(format, shape), self.device).allocate
            for format in (search.score_format, search.index_format)
        )
        size = plan.workspace_size
        self._new_workspace = scratch_allocator(library, size, self.device) if size else None
        self._current_stream = None if self.device == HOST else library.current_stream
        self._runner = plan.runner
        self.queries_are_scaled, self.rows_are_scaled = queries.scales is not None, rows.scales is not None
        self._settings = settings_of(self.device)

    @property
    def is_current(self) -> bool:
        """Whether the settings are those that it was selected under."""
        return self._settings is None or self._settings == settings_of(HOST)

    def run(self, queries: int, rows: int, counts: int, scales: tuple[int, ...]) -> tuple[Any, Any]:
        """Queue the search of these addresses, and return its results."""
        scores, scores_pointer = self._new_scores()
        indices, indices_pointer = self._new_indices()
        _workspace, workspace_pointer = self._new_workspace() if self._new_workspace else ABSENT
        pointers = (queries, rows, scores_pointer, indices_pointer, workspace_pointer, counts, 0, 0, *scales)
        self._runner(pointers, 0, 0.0, self._current_stream(self.device) if self._current_stream else 0)
        return scores, indices


_calls: CallCache[Direct] = CallCache()


def topk(queries: Any, database: Any, k: int, *, metric: Metric = "hamming", device: Any = None) -> tuple[Any, Any]:
    """The best `k` rows of the database for each query, exactly. Ties go to the lower index.

    Args:
        queries: `[M, K]`. Bits are a `bin` Tensor, a bool array, or unsigned codes if the database is that too.
        database: `[N, K]`. One on the host is read in chunks, so it may be a mapped file of any size.
        k: From 1 to N.
        metric: "hamming" (smallest first) or "tanimoto" (largest first) for bits; "dot" (largest first) for any
            real format, with or without scales.
        device: "cuda" or "cuda:N" searches host arrays on a GPU.

    Returns:
        `(scores, indices)`, each `[M, k]` and best first, in the operands' library and on their device.
    """
    return search_arrays(queries, database, k, metric, device, None)


def search_arrays(
    queries: Any, database: Any, k: Any, metric: Any, device: Any, preference: Preference | None
) -> tuple[Any, Any]:
    """`topk`, with limits on the choice of kernel."""
    key: Any
    try:
        queries_key, queries_pointer = SIGNERS[type(queries)](queries)
        rows_key, rows_pointer = SIGNERS[type(database)](database)
        key = (queries_key, rows_key, k, type(k), metric, device, preference)
        call = _calls.get(key)
    except UNSIGNED:
        key = call = None
    if call is not None and call.is_current:
        scales: tuple[int, ...] = ()
        if call.queries_are_scaled or call.rows_are_scaled:  # Signing has brought these up to date.
            scales = queries._scales.pointers if call.queries_are_scaled else NO_SCALES
            scales += database._scales.pointers if call.rows_are_scaled else NO_SCALES
        return call.run(queries_pointer, rows_pointer, 0, scales)

    k, metric = read_count(k, "k"), read_metric(metric)
    asked, rows = read_rows(queries, "queries", metric), read_rows(database, "database", metric)
    check_comparable(asked.kind, "queries", rows.kind, metric)
    check_enough_rows(k, row_count(rows.buffer))
    home = common_device(with_scale_buffers({"queries": asked.buffer, "database": rows.buffer}))
    lead = rows.buffer if asked.buffer.library is NUMPY else asked.buffer
    site, parts = Site.beside(lead, read_device(home, device)), [Part(rows.buffer)]
    request = request_for(lead, parts, metric, k, preference)
    found = search_parts(site, lead, asked.buffer, parts, request)
    if key is not None and (call := direct_call(site, lead, asked.buffer, parts, request)):
        _calls.remember(key, call)
    return found


def program_of(
    queries: Any, database: Any, k: int, metric: Metric, preference: Preference | None = None, *, counted: bool = False
) -> SearchProgram | None:
    """The fused program for these operands where they are, if any. `counted` rows have bit counts, as in an `Index`."""
    asked, rows = read_rows(queries, "queries", metric).buffer, read_rows(database, "database", metric).buffer
    request = request_for(asked, [Part(rows)], metric, k, preference)
    return plan_search(asked, rows, request, rows.device, counted).program


def request_for(
    lead: Buffer, parts: Sequence[Part], metric: Metric, k: int | None, preference: Preference | None = None
) -> Request:
    """The request of a caller whose results go with `lead`."""
    format, total = index_format(lead.library), parts[-1].base + row_count(parts[-1].rows)
    check_indices_fit(format, total)
    return Request(metric, k, format, preference or Preference())


def check_indices_fit(format: Format, total: int) -> None:
    """Refuse a count that JAX's 32-bit indices cannot reach."""
    if total > format.largest:
        raise Unsupported(f"{total:,} indices need 64 bits; call jax.config.update('jax_enable_x64', True)")


def search_parts(site: Site, lead: Buffer, queries: Buffer, parts: Sequence[Part], request: Request) -> tuple[Any, Any]:
    """The results of checked arguments of any kind, as arrays that go with `lead`."""
    scores, indices = find_best(site, queries, parts, request)
    return site.deliver(scores, lead), site.deliver(indices, lead)


def direct_call(site: Site, lead: Buffer, queries: Buffer, parts: Sequence[Part], request: Request) -> Direct | None:
    """The short way to repeat a search, if it needs no copy, handshake or merge."""
    part, device = parts[0], site.device
    if len(parts) > 1 or not row_count(queries):
        return None
    for buffer in (*queries.with_scales, *part.rows.with_scales):
        shares_stream = buffer.library.signer and (device == HOST or buffer.library is lead.library)
        is_unpacked = buffer.storage.format is Format.bool and request.metric != "dot"
        if buffer.device != device or buffer.is_copy or is_unpacked or not (shares_stream or buffer.library is DRIVER):
            return None
    if not takes_one_run(queries, part, request, device):
        return None
    plan = plan_search(queries, part.rows, request, device, part.counts is not None)
    return Direct(plan, lead, queries, part.rows) if plan.program else None
