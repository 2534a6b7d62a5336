"""Random searches in guarded buffers: every metric, filter and public call, checked against a brute force."""

import dataclasses

import numpy as np

import anygemm as ag
from anygemm import reference
from anygemm.contract.metrics import METRICS
from anygemm.formats.table import Format
from support.buffers import LAYOUTS, Guarded, on_device
from support.draws import draw_own_format, pick
from support.problems import random_values
from support.scaled import ScaleKind, scaled_operand
from support.searching import (
    assert_best,
    assert_nearly_best,
    assert_within,
    bit_scores,
    draw_bits,
    draw_vectors,
    on_host,
    rounding_of,
)

_BIT_DATA = ["random", "sparse", "few_values", "clustered", "worst_first"]
_FLOAT_DATA = ["random", "clustered", "near_duplicates", "duplicates", "far", "one_large_column", "worst_first"]
_VALUE_FORMATS = ["float32"] * 4 + ["int8"] * 3 + ["uint8", "int4", "float16", "bfloat16", "e4m3", "float64"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchProblem:
    """`m` queries in `n` rows of `length`. `among` is None, "mask" or "ids", and allows about `share` of the rows."""

    metric: str
    format: str
    call: str
    device: str
    m: int = 1
    n: int = 1
    length: int = 1
    k: int = 1
    layouts: tuple = ("padded", "padded")
    among: str | None = None
    share: float = 1
    scales: ScaleKind | None = None


def draw_search(rng, device, is_large):
    metric = pick(rng, list(METRICS))
    format = "bin" if METRICS[metric].on_bits else pick(rng, [*_VALUE_FORMATS, draw_own_format(rng, False)])
    scales = ScaleKind((1, pick(rng, [-1, 32]))) if format in ("int8", "int4") and rng.random() < 0.3 else None
    # Rounding decides which floats are within a threshold, and the scores of all pairs are too many to check.
    calls = ["topk", "topk", "index", "index", *["range"] * _is_exact(metric, format, scales)]
    call = pick(rng, calls if is_large else [*calls, "pairwise"])
    layouts = tuple(pick(rng, ["padded", "padded", "row", pick(rng, list(LAYOUTS))]) for _ in "qd")
    among = None if call == "pairwise" else pick(rng, [None, "mask", "ids"])
    options = {"metric": metric, "format": format, "call": call, "layouts": layouts, "among": among, "scales": scales}
    return resized(rng, SearchProblem(device=device, **options), is_large)


def resized(rng, problem, is_large):
    """The same search in another shape. A large one has more tiles of rows than a GPU has multiprocessors."""
    most_queries, rows, lengths = (8, (17_000, 36_000), 40) if is_large else (pick(rng, [4, 70]), (1, 900), 100)
    n, length = int(rng.integers(*rows)), int(rng.integers(1, lengths * (3 if problem.format == "bin" else 1)))
    k = min(n, int(rng.integers(1, pick(rng, [12, 12, 130]))))
    sizes = {"m": int(rng.integers(1, most_queries)), "n": n, "length": length, "k": k}
    return dataclasses.replace(problem, **sizes, share=pick(rng, [0.01, 0.5, 0.95]))


def nearby(rng, problem):
    """Fewer rows and other data, which most likely need no new kernel."""
    n = max(problem.n - 16 * int(rng.integers(problem.n // 128 + 1)), problem.k)
    return dataclasses.replace(problem, n=n, share=pick(rng, [0.01, 0.5, 0.95]))


def check_search(rng, problem):
    try:
        (queries, database), values, guarded = _operands(rng, problem)
        _check_call(rng, problem, queries, database, values)
        for each in guarded:
            assert not len(each.changed_bytes()), "an input changed"
    except Exception as error:
        error.add_note(f"problem: {problem}")
        raise


def _is_exact(metric, format, scales):
    return Format(format).is_integer and metric != "cosine" and not scales


def _operands(rng, problem):
    format, sizes = Format(problem.format), (problem.m, problem.n, problem.length)
    if format is Format.bin:
        values = [each.astype(np.int64) for each in draw_bits(rng, *sizes, pick(rng, _BIT_DATA))]
    elif format is Format.float32:
        values = list(draw_vectors(rng, *sizes, pick(rng, _FLOAT_DATA) if problem.length > 3 else "random"))
    else:  # The sums of small values survive fp8's short accumulator.
        data = "small" if format.bits <= 8 and not format.is_integer else "random"
        values = [random_values(rng, format, (rows, problem.length), data) for rows in sizes[:2]]
    guarded = [Guarded(values[0], format, problem.layouts[0], problem.device)]
    if problem.scales:  # Powers of two, since a GPU may round scaled codes to 16 bits.
        options = {"layout": problem.layouts[1], "device": problem.device, "data": "small"}
        database, values[1], parts = scaled_operand(rng, values[1], format, problem.scales, **options)
        return (guarded[0].operand, database), values, [*guarded, *parts.values()]
    guarded.append(Guarded(values[1], format, problem.layouts[1], problem.device))
    return [each.operand for each in guarded], values, guarded


def _check_call(rng, problem, queries, database, values):
    metric, n = problem.metric, problem.n
    if problem.call == "pairwise":
        return _check_pairs(rng, problem, queries, database, values)
    allowed, among = np.ones(n, bool), None
    if problem.among:
        allowed = rng.random(n) < problem.share
        allowed[rng.integers(n)] = True
        among = allowed.copy() if problem.among == "mask" else rng.permutation(np.flatnonzero(allowed))
        among = on_device(among, pick(rng, ["cpu", problem.device]))
    if problem.call == "topk":
        found = ag.topk(queries, database, problem.k, metric=metric, among=among, pad=True)
        return _check_best(problem, found, values, allowed)
    index, removed = ag.Index(database, metric=metric), np.flatnonzero(rng.random(n) < pick(rng, [0, 0, 0.1, 0.4]))
    removed = removed[removed != allowed.argmax()]
    assert index.remove(removed) == len(removed)
    allowed[removed] = False
    if problem.call == "index":
        return _check_best(problem, index.search(queries, problem.k, among=among, pad=True), values, allowed)
    scores = _exact_scores(problem, values)[:, allowed]
    threshold = rng.choice(scores.ravel()).item()
    starts, near, rows = map(on_host, index.range_search(queries, threshold, among=among))
    assert allowed[rows].all()
    return assert_within((starts, near, np.cumsum(allowed)[rows] - 1), scores, threshold, metric)


def _exact_scores(problem, values):
    if problem.format == "bin":
        return bit_scores(*(each.astype(bool) for each in values), problem.metric)
    return reference.scores(*values, problem.metric).astype(np.int32)


def _check_best(problem, found, values, allowed):
    k, (scores, rows) = min(problem.k, int(allowed.sum())), map(on_host, found)
    assert rows.shape == (problem.m, problem.k)
    assert (rows[:, k:] == -1).all()
    assert (scores[:, k:] == METRICS[problem.metric].worst_score(Format(scores.dtype))).all()
    scores, rows = scores[:, :k], rows[:, :k]
    if not _is_exact(problem.metric, problem.format, problem.scales):
        return assert_nearly_best((scores, rows), *values, k, problem.metric, allowed)
    exact = _exact_scores(problem, values)[:, allowed]
    assert allowed[rows].all()
    return assert_best((scores, np.cumsum(allowed)[rows] - 1), exact, k, problem.metric)


def _check_pairs(rng, problem, queries, database, values):
    format = Format(ag.pairwise(queries, database, metric=problem.metric).dtype)
    out = Guarded((problem.m, problem.n), format, problem.layouts[0], problem.device, rng=rng)
    ag.pairwise(queries, database, metric=problem.metric, out=out.operand)
    if _is_exact(problem.metric, problem.format, problem.scales):
        np.testing.assert_array_equal(out.values(), _exact_scores(problem, values))
    else:
        exact = reference.scores(*values, problem.metric)
        assert (np.abs(out.values() - exact) <= rounding_of(*values, exact, problem.metric)).all()
    assert not len(out.stray_bytes()), "bytes around out changed"
