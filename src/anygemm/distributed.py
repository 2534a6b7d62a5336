"""Search and products across the ranks of a `torch.distributed` group, over NCCL or gloo.

Every rank makes the same call with its own share of the operands, and gets the whole result. Shares are in rank order
and may differ in size. If one rank's arguments are wrong, every rank raises.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from anygemm import api
from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.coded import adopt_operand, describe
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.arrays.libraries.torch import LIBRARY as TORCH
from anygemm.arrays.results import result_storage
from anygemm.contract.descriptor import Activation, BitOp
from anygemm.contract.metrics import Metric, MetricName
from anygemm.errors import Error, InvalidProblem, Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.product.shapes import result_shape
from anygemm.runtime.following import untraced
from anygemm.runtime.site import Site, to_host
from anygemm.search import calls
from anygemm.search.chunks import row_count, take_rows
from anygemm.search.index import Index
from anygemm.search.inputs import (
    check_enough_rows,
    read_count,
    read_flag,
    read_ids,
    read_metric,
    read_rows,
    read_vector,
)
from anygemm.search.ledger import Ledger
from anygemm.search.programs import score_format
from anygemm.search.scanning import Best, merge_all

__all__ = ["matmul", "topk"]

_Local = TypeVar("_Local")


class _Share(NamedTuple):
    """What a rank tells the others before any array moves."""

    size: int  # Along the axis that is split.
    common: dict[str, Any]  # What must be the same on every rank.
    numbers: int = 0  # The row numbers that a shard has given out.
    has_ids: bool = False


@untraced
def topk(
    queries: Any,
    shard: Any,
    k: int,
    *,
    metric: MetricName | None = None,
    device: Any = None,
    group: Any = None,
    ids: Any = None,
    among: Any = None,
    pad: bool = False,
) -> tuple[Any, Any]:
    """`ag.topk` of the database that the ranks' shards make end to end.

    Args:
        queries: `[M, K]`, the same on every rank.
        shard: This rank's rows `[N, K]`, or an `Index` of them. It may have fewer than `k`, or none.
        k: From 1 to the allowed rows of all the shards, or any number with `pad`.
        metric: By default that of an `Index`, or else "hamming".
        device: Where this rank searches host arrays.
        group: The process group; by default, all the ranks.
        ids: Those of this rank's rows; an `Index` has its own. With none, row numbers count through the shards.
        among: The allowed ids or row numbers, or a bool mask over the rows of all the shards or of this one.
        pad: As in `ag.topk`.
    """
    own, shares = _agree(group, lambda: _Shard.read(queries, shard, k, metric, device, ids, pad))
    if len({share.has_ids for share in shares if share.size}) > 1:
        raise InvalidProblem("some shards have ids and others do not; give them to all or to none")
    k, rank, format = shares[0].common["k"], dist.get_rank(group), own.lead.library.index_format()
    calls.check_indices_fit(format, sum(share.numbers for share in shares))
    found, counts = _agree(group, lambda: own.search(k, among, shares, rank))
    widths, m = [each.size for each in counts], shares[0].common["the number of queries"]
    if not pad and m:
        check_enough_rows(k, sum(widths), "the database has" if among is None else "among allows")

    site, scores_format = _site_of(group, own.lead), Format(shares[0].common["the format of the scores"])
    scores, labels = (
        _gather(site, mine, [Storage.dense(each, (m, k))] * len(shares), group)
        for mine, each in zip(found, (scores_format, format), strict=True)
    )
    # Results are merged by their places among all the ranks', so that ties go to the earlier row whatever its id.
    places = torch.arange(k, dtype=labels[0].dtype, device=labels[0].device)
    results = [
        Best(describe(some, "scores"), describe(torch.where(each == -1, -1, places + k * number), "places"))
        for number, (some, each) in enumerate(zip(scores, labels, strict=True))
    ]
    best = merge_all(site, results, k, own.metric)
    bases = itertools.accumulate([0, *(share.numbers for share in shares)])
    labels = [each if share.has_ids else each + base for each, share, base in zip(labels, shares, bases, strict=False)]
    chosen = site.deliver(best.indices, describe(places, "places")).long()
    indices = torch.where(chosen < 0, -1, torch.cat(labels, 1).gather(1, chosen.clamp(min=0)))
    shape = (k,) if own.is_vector else (m, k)
    best_scores = best.scores._replace(storage=Storage.dense(scores_format, shape))
    return _deliver(best_scores, own.lead), _deliver(describe(indices.view(shape), "indices"), own.lead)


@untraced
def matmul(
    a: Any,
    b: Any,
    *,
    split: Literal["n", "k"],
    alpha: complex | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_format: Any = None,
    bit_op: BitOp | None = None,
    device: Any = None,
    group: Any = None,
) -> Any:
    """`ag.matmul` of operands that are split among the ranks. The other arguments are those of `ag.matmul`.

    Args:
        a: `[..., M, K]`: whole, or with `split="k"` this rank's columns.
        b: `[..., K, N]`: this rank's columns with `split="n"`, or its rows with `split="k"`.
        split: With "n" the ranks' results are joined. With "k" their sums are added, as int64, float32 or wider,
            and the epilogue follows.
        bias: With "n", that of this rank's columns. With "k", the whole of it.
        group: The process group; by default, all the ranks.
    """
    epilogue: dict[str, Any] = {"alpha": alpha, "bias": bias, "activation": activation}

    def multiply() -> tuple[tuple[Buffer, Format, Any], _Share]:
        if split not in ("n", "k"):
            raise InvalidProblem(f"split is {split!r}; use 'n' (each rank has columns of b) or 'k' (rows of b)")
        left, right = adopt_operand(a, "a"), adopt_operand(b, "b")
        shape, lead = result_shape(left.storage, right.storage, None), right if left.library is NUMPY else left
        if len(right.storage.shape) < 2:
            raise InvalidProblem(f"b has shape {right.storage.shape}, but it must be a matrix; reshape it to [K, 1]")
        product = api.plan(a, b, out_format=out_format, bit_op=bit_op, device=device, **epilogue).descriptor
        format = product.out_format
        if format.is_packed or not TORCH.has_dtype(format) or not lead.library.has_dtype(format):
            raise Unsupported(f"out_format is {format}, which has no plain array; use a wider one, and then ag.cast")
        mine = _new(shape, format if split == "n" else product.sum_format, lead.device)
        api.matmul(a, b, out=mine, bit_op=bit_op, device=device, **(epilogue if split == "n" else {}))
        common = {"split": split, "the shape": shape[:-1] if split == "n" else shape, "the format": str(format)}
        return (lead, format, mine), _Share(shape[-1], common | {"the type that is sent": str(mine.dtype)})

    (lead, format, mine), shares = _agree(group, multiply)
    site = _site_of(group, lead)
    if split == "n":
        storages = [result_storage(format, (*mine.shape[:-1], share.size)) for share in shares]
        pieces = [each.view(torch.uint8) for each in _gather(site, describe(mine, "out"), storages, group)]
        return _deliver(describe(torch.cat(pieces, -1).view(mine.dtype), "out"), lead)
    total = mine.to(_torch_device(site.device))
    dist.all_reduce(total.view(torch.int64) if total.dtype is torch.uint64 else total, group=group)
    total, out = total.to(mine.device), _new(tuple(mine.shape), format, lead.device)
    if any(step is not None for step in epilogue.values()):
        # The epilogue of a product with K = 0, whose `beta * c` stands for `alpha * sum`.
        nothing = total.new_empty((*total.shape[:-1], 0)), total.new_empty((0, total.shape[-1]))
        api.matmul(*nothing, c=total, beta=alpha, bias=bias, activation=activation, out=out)
    else:
        Site(TORCH, lead.device).copy(describe(total, "the sum"), describe(out, "out"))
    return _deliver(describe(out, "out"), lead)


class _Shard(NamedTuple):
    """This rank's checked rows. `find` takes `k` and the options of a filter."""

    find: Callable[..., tuple[Any, Any]]
    ledger: Ledger
    metric: Metric
    lead: Buffer
    is_vector: bool

    @classmethod
    def read(
        cls, queries: Any, shard: Any, k: Any, metric: MetricName | None, device: Any, ids: Any, pad: Any
    ) -> tuple[_Shard, _Share]:
        if ids is not None and not isinstance(shard, Index):
            shard, metric, device, ids = (
                Index(shard, metric=metric or "hamming", device=device, ids=ids),
                None,
                None,
                None,
            )
        if isinstance(shard, Index):
            if device is not None or ids is not None or metric not in (None, shard.metric):
                raise InvalidProblem(f"shard is {shard!r}, which has its own metric, device and ids; leave them out")
            ranking, (_, stretches, ledger, _) = shard._metric, shard._contents
            asked, rows = read_rows(queries, "queries", ranking, or_one=True), stretches[0].rows
            find, lead = functools.partial(shard.search, queries), asked.buffer
        else:
            ranking = read_metric("hamming" if metric is None else metric)
            asked, rows = read_rows(queries, "queries", ranking, or_one=True), read_rows(shard, "shard", ranking).buffer
            ledger, lead = (
                Ledger.of_rows(Site(NUMPY, HOST), row_count(rows)),
                rows if asked.buffer.library is NUMPY else asked.buffer,
            )
            find = functools.partial(calls.topk, queries, shard, metric=ranking.name, device=device)
        common = {
            "k": read_count(k, "k"),
            "metric": ranking.name,
            "pad": read_flag(pad, "pad"),
            "the number of queries": row_count(asked.buffer),
            "the length of a row": asked.kind.length,
            "the format of the scores": str(score_format(asked.buffer, rows, ranking)),
            "the format of the indices": str(lead.library.index_format()),
        }
        share = _Share(ledger.live, common, ledger.numbered or 0, has_ids=ledger.numbered is None)
        return cls(find, ledger, ranking, lead, asked.is_vector), share

    def search(self, k: int, among: Any, shares: Sequence[_Share], rank: int) -> tuple[list[Buffer], _Share]:
        """Its padded results, and how many of each query's are rows."""
        allowed = None if among is None else self._own_part(among, shares, rank)
        scores, labels = (describe(each, "the result") for each in self.find(k, among=allowed, pad=True))
        if allowed is None or 0 in labels.storage.shape:
            return [scores, labels], _Share(min(self.ledger.live, k), {})
        first = to_host(labels if self.is_vector else take_rows(labels, 0, 1))
        return [scores, labels], _Share(int((first != -1).sum()), {})

    def _own_part(self, among: Any, shares: Sequence[_Share], rank: int) -> Any:
        buffer = read_vector(among, "among", "the allowed ids, or a bool mask")
        numbers = [share.numbers for share in shares]
        if buffer.storage.format is not Format.bool:
            return among if shares[rank].has_ids else read_ids(among, "among", skips_huge=True) - sum(numbers[:rank])
        for sizes in ([share.size for share in shares], numbers):
            if row_count(buffer) == sum(sizes):
                return to_host(buffer)[sum(sizes[:rank]) : sum(sizes[: rank + 1])].astype(bool)
        return among


def _agree(group: Any, work: Callable[[], tuple[_Local, _Share]]) -> tuple[_Local, list[_Share]]:
    """Do this rank's own work, and learn how the others' went. A rank that raised alone would leave them waiting."""
    if not dist.is_initialized():
        raise InvalidProblem("there is no process group; call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise InvalidProblem("group does not hold this rank; call from its members alone")
    reports: list[Any] = [None] * dist.get_world_size(group)
    try:
        local, share = work()
    except Exception as error:
        dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
        raise
    dist.all_gather_object(reports, share, group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise Error(f"rank {rank} failed with {report}")
    for rank, report in enumerate(reports):
        for name, value in reports[0].common.items():
            if (other := report.common.get(name)) != value:
                raise InvalidProblem(f"{name} is {value} on rank 0, but {other} on rank {rank}; they must be equal")
    return local, reports


def _site_of(group: Any, lead: Buffer) -> Site:
    """Where arrays are exchanged: NCCL moves only GPU memory, and gloo is at home on the host."""
    backend = str(dist.get_backend(group))
    if lead.device != HOST and "nccl" in backend:
        return Site(TORCH, lead.device)
    return Site(TORCH, torch.cuda.current_device() if backend == "nccl" else HOST)


def _gather(site: Site, mine: Buffer | None, storages: Sequence[Storage], group: Any) -> list[Any]:
    """Every rank's dense array. They travel as bytes of one length, which is all that every back end takes."""
    sizes = [storage.extent[1] for storage in storages]
    sent, *received = (_new((max(*sizes, 1),), Format.uint8, site.device) for _ in range(len(sizes) + 1))
    if mine is not None:
        place = describe(sent, "the message")._replace(storage=mine.storage)
        Site(TORCH, max(site.device, mine.device)).copy(mine, place)
    dist.all_gather(received, sent, group)
    return [
        each[:size].view(_dtype(storage.format)).view(storage.shape)
        for each, size, storage in zip(received, sizes, storages, strict=True)
    ]


def _deliver(buffer: Buffer, lead: Buffer) -> Any:
    return Site(TORCH, max(buffer.device, lead.device)).deliver(buffer, lead)


def _new(shape: tuple[int, ...], format: Format, device: int) -> Any:
    return torch.empty(shape, dtype=_dtype(format), device=_torch_device(device))


def _dtype(format: Format) -> Any:
    return getattr(torch, str(format.dtype_name))


def _torch_device(device: int) -> Any:
    return torch.device("cpu") if device == HOST else torch.device("cuda", device)
