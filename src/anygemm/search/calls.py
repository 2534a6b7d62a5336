"""`topk`, and the call that repeats a search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.arrays.buffer import HOST, Buffer, by_slot
from anygemm.arrays.coded import describe
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.arrays.results import Output
from anygemm.contract import screening
from anygemm.contract.metrics import Metric, MetricName
from anygemm.contract.preference import Preference
from anygemm.contract.program import Binding, Program
from anygemm.cuda.search import MOST_FUSED_K
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.runtime.calls import Call
from anygemm.runtime.devices import common_device
from anygemm.runtime.following import followed
from anygemm.runtime.paths import Path
from anygemm.runtime.site import Site, to_host
from anygemm.search.chunks import row_count, take_rows
from anygemm.search.filters import allowed_rows, read_among
from anygemm.search.inputs import (
    Rows,
    check_comparable,
    check_enough_rows,
    may_be_counts,
    read_count,
    read_device,
    read_flag,
    read_metric,
    read_rows,
    warn_of_counts,
)
from anygemm.search.ledger import Ledger
from anygemm.search.programs import Question, bind_pass, plan_search, relabelling, run_pass, score_format
from anygemm.search.scanning import find_best, rows_per_run
from anygemm.search.stretches import Stretch

SEARCHES = Path("search")
# Where an int8 copy, made for one call, beats the float32 product: the queries on a CPU and on a GPU, and the rows.
LEAST_QUERIES_TO_PAIR, LEAST_STEPS_TO_PAIR = (96, 48), 2**32
_LEAST_ROWS_PER_RESULT = 512
_MOST_QUERIES_FOR_HALVES = 64  # More run as fast on a GPU's 16-bit tensor cores, whatever the data.


@followed("topk")
def topk(
    queries: Any,
    database: Any,
    k: int,
    *,
    metric: MetricName = "hamming",
    device: Any = None,
    among: Any = None,
    pad: bool = False,
) -> tuple[Any, Any]:
    """The best `k` rows of the database for each query, exactly. Ties go to the lower index.

    Args:
        queries: `[M, K]`, or one query `[K]`. Bits are a `bin` Tensor, a bool array, or unsigned codes if the
            database is that too.
        database: `[N, K]`. One on the host is read in chunks, so it may be a mapped file of any size.
        k: From 1 to the number of rows that are allowed, or any number with `pad`.
        metric: "hamming", "tanimoto" or "dice" for bits; "dot", "cosine" or "l2" (squared) for any real format, with
            or without scales. The two distances come smallest first, and the others largest first.
        device: "cuda" or "cuda:N" searches host arrays on a GPU.
        among: The numbers of the rows that may be found, or a bool mask of length N.
        pad: Where there are fewer than `k` rows, the rest have index -1 and the worst score. That is always so if
            `among` and the results are on a GPU, since counting would wait for it.

    Returns:
        `(scores, indices)`, each `[M, k]` or `[k]` and best first, in the operands' library and on their device.
    """
    return search_arrays(queries, database, k, metric, device, None, among, pad)


def search_arrays(
    queries: Any,
    database: Any,
    k: Any,
    metric: Any,
    device: Any,
    preference: Preference | None,
    among: Any = None,
    pad: Any = False,
) -> tuple[Any, Any]:
    """`topk`, with limits on the choice of kernel."""
    options = (k, type(k), metric, device, preference, pad, type(pad))
    found: tuple[Any, Any] | None = SEARCHES.repeat(options, (queries, database), 0.0, 0.0) if among is None else None
    if found is not None:
        return found

    k, metric = read_count(k, "k"), read_metric(metric)
    request = _read_request(queries, database, metric, device)
    return request.answer(metric, k, among, pad, preference, options, (queries, database))


def outline_search(
    queries: Any, database: Any, k: Any, *, metric: Any = "hamming", among: Any = None, pad: Any = False
) -> tuple[Any, ...]:
    """Check the arguments of `topk`, and make its results with nothing in them."""
    k, metric = read_count(k, "k"), read_metric(metric)
    request = _read_request(queries, database, metric, None)
    request.read_among(among)
    if not read_flag(pad, "pad"):
        check_enough_rows(k, request.ledger.live)
    scores = score_format(request.asked.buffer, request.stretches[0].rows, metric)
    formats, lead = (scores, request.question(metric, k).index_format), request.lead
    return tuple(
        Output(lead.library, Storage.dense(each, request._shape(k)), lead.device).new().array for each in formats
    )


def _read_request(queries: Any, database: Any, metric: Metric, device: Any) -> SearchRequest:
    asked, rows = read_rows(queries, "queries", metric, or_one=True), read_rows(database, "database", metric)
    check_comparable(asked.kind, "queries", rows.kind, metric)
    warn_of_counts({"database": rows, "queries": asked}, metric)
    home = common_device(by_slot({"queries": asked.buffer, "database": rows.buffer}))
    lead = rows.buffer if asked.buffer.library is NUMPY else asked.buffer
    site = Site.beside(lead, read_device(home, device))
    return SearchRequest(site, lead, asked, [Stretch(rows.buffer)], Ledger.of_rows(site, row_count(rows.buffer)))


class SearchRequest(NamedTuple):
    """Checked queries and rows, where to search them, and the argument that the results go with."""

    site: Site
    lead: Buffer
    asked: Rows
    stretches: Sequence[Stretch]
    ledger: Ledger

    def question(self, metric: Metric, k: int | None, preference: Preference | None = None) -> Question:
        """The question of this caller."""
        format = self.lead.library.index_format()
        check_indices_fit(format, max(self.ledger.size, self.ledger.reach))
        pairs_dot = _pairs_dot(self.asked.buffer, self.stretches, k, self.site.device)
        if preference and preference.reproducible:
            raise Unsupported("reproducible covers products, not searches; take the top of a reproducible ag.matmul")
        return Question(metric, k, format, preference or Preference(), pairs_dot=pairs_dot)

    def read_among(self, among: Any) -> Buffer | None:
        """The `among=` argument."""
        return None if among is None else read_among(among, self.ledger, self.site.device)

    def among(self, among: Buffer | None) -> list[Stretch]:
        """The stretches, with the rows that may be found."""
        allowed = allowed_rows(self.site, self.ledger, among)
        return [each.allowing(allowed) for each in self.stretches]

    def answer(
        self,
        metric: Metric,
        k: int,
        among: Any,
        pad: Any,
        preference: Preference | None,
        options: Any,
        arguments: tuple[Any, ...],
    ) -> tuple[Any, Any]:
        """The results of a top-k search. `SEARCHES` learns to repeat one that takes these options and arguments."""
        wanted = self.read_among(among)
        if not (pad := read_flag(pad, "pad")):
            check_enough_rows(k, self.ledger.live)
        stretches, found = self.among(wanted), None
        filters = stretches[0].allowed if wanted else None
        if filters:  # It is one more argument, which may be anywhere at each call.
            arguments = (*arguments, filters.array)
            if filters.library is self.lead.library:
                found = SEARCHES.repeat(options, arguments, 0.0, 0.0)
        if found is None:
            question = self.question(metric, k, preference)
            found = self._in_one_run(stretches, question, options, arguments, filters)
        if found is None:
            found = self._in_chunks(stretches, question)
        if wanted and not pad and HOST in (wanted.device, self.lead.device) and row_count(self.asked.buffer):
            indices = describe(found[1], "the indices")
            first = to_host(indices if self.asked.is_vector else take_rows(indices, 0, 1))
            check_enough_rows(k, int((first != -1).sum()), "among allows")
        return found[0], found[1]

    def _shape(self, k: int | None) -> tuple[int, ...]:
        return (k or 0,) if self.asked.is_vector else (row_count(self.asked.buffer), k or 0)

    def _in_chunks(self, stretches: Sequence[Stretch], question: Question) -> list[Any]:
        site, shape = self.site, self._shape(question.k)
        best = list(find_best(site, self.asked.buffer, stretches, question))
        if ids := self.ledger.ids:
            descriptor = relabelling(row_count(self.asked.buffer) * shape[-1], question.index_format)
            run_pass(site, "gather", descriptor, {"source": ids.buffer, "places": best[1], "destination": best[1]})
        return [
            site.deliver(best.pop(0)._replace(storage=Storage.dense(format, shape)), self.lead)
            for format in [each.storage.format for each in best]
        ]

    def _in_one_run(
        self,
        stretches: Sequence[Stretch],
        question: Question,
        options: Any,
        arguments: tuple[Any, ...],
        filters: Buffer | None,
    ) -> Any:
        """The results of a search that is one fused run, or else None. Rows that are no argument must stay put."""
        stretch, queries, device, ids = stretches[0], self.asked.buffer, self.site.device, self.ledger.ids
        rows, m = stretch.rows, row_count(queries)
        if len(stretches) > 1 or not (m and stretch.size) or not queries.device == rows.device == device:
            return None
        if question.metric.on_bits and Format.bool in (queries.storage.format, rows.storage.format):
            return None
        plan = plan_search(queries, stretch, question, device)
        if plan.program is None or rows_per_run(queries, stretch, question, device) < stretch.size:
            return None
        given, held = (
            by_slot({"a": queries}),
            by_slot({"b": rows, **stretch.slots, **({"ids": ids.buffer} if ids else {})}),
        )
        if len(arguments) - bool(filters) > 1:
            given |= by_slot({"b": rows})
        if filters:
            given["allowed"] = filters
        formats = {"scores": plan.descriptor.score_format, "indices": question.index_format}
        shape, library = self._shape(question.k), self.lead.library
        results = {slot: Output(library, Storage.dense(format, shape), device) for slot, format in formats.items()}

        def bind() -> Binding:
            if "ids" not in fixed:
                return plan.bind()
            labelling = bind_pass("gather", relabelling(m * shape[-1], question.index_format), device)
            return plan.bind().then(labelling.renamed({"source": "ids", "places": "indices", "destination": "indices"}))

        fixed = {slot: buffer.pointer for slot, buffer in held.items() if slot not in given}
        call = Call(library, device, tuple(given), bind, results=results, fixed=fixed)
        needs_a_look = "b" in given and device == HOST and self.asked.kind.raw is not Format.uint8
        if not (needs_a_look and may_be_counts(self.asked.kind, question.metric)):
            SEARCHES.remember(options, arguments, given, call, first=0.0)
        return call.run(given, 0.0, 0.0, like=self.lead.array)


def program_of(
    queries: Any, database: Any, k: int, name: MetricName, preference: Preference | None = None
) -> Program[Any] | None:
    """The fused program for these operands where they are, if any. With several chunks, the first's."""
    metric = read_metric(name)
    asked, rows = read_rows(queries, "queries", metric), read_rows(database, "database", metric).buffer
    site = Site.beside(rows)
    return first_program(SearchRequest(site, rows, asked, [Stretch(rows)], Ledger(site)), metric, k, preference)


def first_program(
    request: SearchRequest, metric: Metric, k: int, preference: Preference | None = None
) -> Program[Any] | None:
    """The program of a request's first run."""
    queries, stretch, device = request.asked.buffer, request.stretches[0], request.site.device
    question = request.question(metric, k, preference)
    size = rows_per_run(queries, stretch, question, device)
    return plan_search(queries, stretch.part(0, size) if size < stretch.size else stretch, question, device).program


def check_indices_fit(format: Format, total: int) -> None:
    """Refuse a count that JAX's 32-bit indices cannot reach."""
    if total > format.largest:
        raise Unsupported(f"indices up to {total:,} need 64 bits; call jax.config.update('jax_enable_x64', True)")


def _pairs_dot(queries: Buffer, stretches: Sequence[Stretch], k: int | None, device: int) -> bool:
    """Whether dot products go through an int8 copy. All chunks agree, so that equal rows tie."""
    (m, length), rows, total = queries.storage.shape, stretches[0].rows, sum(each.size for each in stretches)
    is_float32 = rows.storage.format is Format.float32 and not rows.scaling
    if stretches[0].codes:
        is_resident = device == rows.device != HOST
        return is_float32 or not is_resident or (bool(k) and m <= _MOST_QUERIES_FOR_HALVES)
    pays = m >= LEAST_QUERIES_TO_PAIR[device != HOST] and m * total * length >= LEAST_STEPS_TO_PAIR
    is_selective = k is not None and k <= min(total // _LEAST_ROWS_PER_RESULT, MOST_FUSED_K)
    return is_float32 and pays and is_selective and length in screening.LENGTHS
