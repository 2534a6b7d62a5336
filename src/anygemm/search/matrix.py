"""`pairwise`: the whole matrix of scores."""

from __future__ import annotations

from typing import Any

from anygemm.arrays.buffer import Buffer, by_slot
from anygemm.arrays.coded import adopt
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.arrays.overlap import check_apart, check_writable
from anygemm.arrays.results import Output
from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.metrics import MetricName
from anygemm.errors import InvalidProblem
from anygemm.formats.storage import Storage
from anygemm.runtime.devices import common_device
from anygemm.runtime.following import untraced
from anygemm.runtime.site import Site
from anygemm.search import chunks
from anygemm.search.chunks import chunks_of, row_count, take_rows
from anygemm.search.inputs import check_comparable, read_device, read_metric, read_rows, warn_of_counts
from anygemm.search.programs import Question, score_format
from anygemm.search.scanning import bring
from anygemm.search.stretches import Stretch
from anygemm.search.unfused import write_scores


@untraced
def pairwise(a: Any, b: Any, *, metric: MetricName, out: Any = None, device: Any = None) -> Any:
    """The score of each row of `a` with each row of `b`.

    Args:
        a: `[M, K]`, as the queries of `topk`.
        b: `[N, K]`, as its database.
        metric: Any of `topk`'s.
        out: `[M, N]`, in the format of the scores, to be filled and returned.
        device: "cuda" or "cuda:N" computes for host arrays on a GPU.

    Returns:
        `[M, N]`, in the operands' library and on their device.
    """
    ranking = read_metric(metric)
    left, right = read_rows(a, "a", ranking), read_rows(b, "b", ranking)
    check_comparable(left.kind, "a", right.kind, ranking, "b")
    warn_of_counts({"a": left, "b": right}, ranking)
    queries, rows = left.buffer, right.buffer
    arguments = by_slot({"a": queries, "b": rows})
    home, lead = common_device(arguments), rows if queries.library is NUMPY else queries
    site = Site.beside(lead, read_device(home, device))
    storage = Storage.dense(score_format(queries, rows, ranking), (row_count(queries), row_count(rows)))
    result = Output(lead.library, storage, home)
    whole = result.new() if out is None else _read_out(out, storage, arguments)

    if 0 not in storage.shape:
        stretch, question = Stretch(bring(site, rows, ranking)), Question(ranking, None)
        if whole.device == site.device and whole.storage == storage and not whole.pointer % FULL_ALIGNMENT:
            write_scores(site, bring(site, queries, ranking), stretch, question, whole)
        else:
            for start, some in chunks_of(queries, chunks.CHUNK_BYTES // storage.strides[0]):
                block = site.dense(storage.format, row_count(some), stretch.size)
                write_scores(site, bring(site, some, ranking), stretch, question, block)
                site.copy(block, take_rows(whole, start, start + row_count(some)))
    if out is None:
        return result.deliver(whole.array, lead.array)
    whole.finish_write()
    return out


def _read_out(out: Any, storage: Storage, arguments: dict[str, Buffer]) -> Buffer:
    buffer = adopt(out, "out")
    given = buffer.storage
    if (given.format, given.shape) != (storage.format, storage.shape):
        found, wanted = (f"{each.format} of shape {each.shape}" for each in (given, storage))
        raise InvalidProblem(f"out is {found}, but the scores are {wanted}")
    common_device({**arguments, "out": buffer})
    check_writable(buffer, "out")
    check_apart(buffer, arguments, ())
    return buffer
