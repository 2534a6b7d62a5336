"""`anygemm search`: the best rows of one file for each row of another."""

import contextlib
import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import track

import anygemm as ag
from anygemm.arrays.buffer import HOST
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.cli import files, hits
from anygemm.cli.fingerprints import is_fps, read_fps
from anygemm.cli.hits import Hits
from anygemm.console.output import check_output
from anygemm.console.terminal import show
from anygemm.contract.metrics import METRICS, MetricName
from anygemm.errors import InvalidProblem
from anygemm.files.container import reading
from anygemm.formats.table import Format
from anygemm.runtime.site import Site, host_buffer
from anygemm.search.inputs import check_enough_rows, read_count, read_ids
from anygemm.search.ledger import Ledger
from anygemm.search.ranking import Array
from anygemm.search.scanning import Best, merge_all, ordered_matches
from anygemm.search.storing import batches_in

_PLAIN = ("signed", "unsigned")
_ON_HOST = Site(NUMPY, HOST)
# A step of the progress bar searches this many rows or pairs, or fewer if they would take this many bytes.
STEP_ROWS, STEP_PAIRS, STEP_BYTES = 1 << 16, 1 << 30, 1 << 28


def search(
    context: typer.Context,
    database: Annotated[str, typer.Argument(metavar="DATABASE", help="A file that holds [N, K], of any size.")],
    queries: Annotated[str, typer.Argument(metavar="QUERIES", help="A file that holds [M, K], or one row.")],
    k: Annotated[int, typer.Option("-k", metavar="COUNT", help="How many rows to find for each query.")] = 10,
    metric: Annotated[
        MetricName, typer.Option(help="The first three compare bits. For .fps files, the default is tanimoto.")
    ] = "hamming",
    threshold: Annotated[
        float | None, typer.Option(metavar="SCORE", help="Find all rows that score this or better, or -k of them.")
    ] = None,
    ids: Annotated[str | None, typer.Option(metavar="FILE", help="A vector with an integer id for each row.")] = None,
    among: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The allowed ids: a vector, a bool mask, or a .txt of one a line."),
    ] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="What both files' bytes hold, such as binary.")
    ] = None,
    query_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="The same for QUERIES alone.")] = None,
    binarize: Annotated[bool, typer.Option("--binarize", help="Turn floats into bits, set where x > 0.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .csv, .npy or .safetensors file.")
    ] = None,
    device: Annotated[str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")] = "cpu",
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Find the nearest rows of a .npy, .safetensors or .fps file, or of a saved index, exactly.

    Choose one tensor of several as FILE.safetensors:NAME.
    """
    if output:
        hits.check_suffix(output, is_range=threshold is not None)
        inputs = [files.locate(source).path for source in (database, queries, ids, among) if source]
        check_output(output, force=force, inputs=inputs)
    given = {name for name in ("k", "metric") if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
    batches, row_ids, own_metric = _open_database(database, format, binarize)
    asked = _Rows.open(queries, query_format or format, binarize)
    metric, total, k = metric if "metric" in given else own_metric or metric, sum(map(len, batches)), read_count(k, "k")
    if METRICS[metric].on_bits:
        _check_bits(batches[0], asked, metric)
    row_ids = _read_row_ids(ids, total) if ids else row_ids
    allowed = _read_allowed(among, row_ids, total) if among else None
    if threshold is None:
        check_enough_rows(k, *((total,) if allowed is None else (int(allowed.sum()), "--among allows")), can_pad=False)
    with contextlib.closing(_steps(batches, len(asked), allowed)) as steps:
        if threshold is None:
            found, summary = _best(asked[:], steps, k, metric, device), f"the best {k:,}"
        else:
            found = _within(asked[:], steps, threshold, metric, device)
            found = found.at_most(k) if "k" in given else found
            summary = f"{len(found.rows):,} matches at {metric} {threshold:g} or better,"
    found = found._replace(query_ids=asked.ids, row_ids=row_ids)
    if output:
        hits.write(output, found)
        show(f"{output}: {summary} of {total:,} rows for {len(asked):,} queries")
    else:
        hits.print_table(found)


class _Rows:
    """A mapped file, whose rows are read as their format only a few at a time, since that may copy them."""

    @classmethod
    def open(cls, source: str, format: str | None, binarize: bool) -> "_Rows":
        path = files.locate(source).path
        stored, ids = read_fps(path) if is_fps(path) else (files.load_stored(source, format, mapped=True), None)
        return cls(path, stored, format, binarize, ids)

    def __init__(self, path: Path, stored: Any, format: str | None, binarize: bool, ids: list[str] | None) -> None:
        self.path, self._binarize, self.ids = path, binarize, ids
        if len(stored.shape) == 1:
            stored = _as_one_row(stored)
        if len(stored.shape) != 2:
            raise InvalidProblem(f"{self.path} holds shape {stored.shape}, but a search takes [rows, K]")
        self._stored = stored
        # A file that knows its format keeps it, so float queries can meet a database of packed bytes.
        self._format = format if isinstance(stored, np.ndarray) and _format_of(stored).family in _PLAIN else None
        block = getattr(stored, "block", None)
        self.row_step = math.lcm(64, block[0] if block else 1)
        self.row_bytes = stored.shape[1] * _format_of(stored).bits // 8

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, rows: slice) -> Any:
        some = self._stored[rows]
        with reading(self.path):
            some = ag.view(some, self._format) if self._format else some
        is_real = _format_of(some).family == "float" or getattr(some, "scale", None) is not None
        return ag.cast(some, "bin") if self._binarize and is_real else some


def _as_one_row(vector: Any) -> Any:
    if not isinstance(vector, ag.Tensor):
        return vector[None]
    values = np.asarray(vector)[None]
    return ag.cast(values, vector.format) if vector.scale is None else values


def _format_of(rows: Any) -> Format:
    return rows.format if isinstance(rows, ag.Tensor) else Format(rows.dtype)


def _check_bits(database: _Rows, queries: _Rows, metric: MetricName) -> None:
    """The library's checks, with the flags that are their remedies here."""
    plain = []
    for rows in (database, queries):
        sample = rows[:0]
        format = _format_of(sample)
        if format.family == "unsigned" and isinstance(sample, np.ndarray):
            plain.append(rows)
        elif format not in (Format.bin, Format.bool):
            remedy = "--binarize to set a bit where x > 0"
            if format.is_integer and isinstance(sample, np.ndarray):
                remedy = "--format binary for sentence-transformers' bytes, --format bin for other bits or 0s and 1s"
            fault = f"{rows.path} holds {format}, but {metric} compares bits"
            raise InvalidProblem(f"{fault}; pass {remedy}, or --metric dot")
    if len(plain) == 1:
        raise InvalidProblem(
            f"{plain[0].path} holds plain bytes, whose bit order need not be that of the other file; "
            "pass --format bin for faiss codes, or --format ubinary for numpy.packbits and sentence-transformers"
        )


_Ids = Sequence[str] | Array | None
_Steps = Generator[tuple[int, Any, Array | None], None, None]  # The first row's number, the rows, and their mask.


def _open_database(source: str, format: str | None, binarize: bool) -> tuple[list[_Rows], _Ids, MetricName | None]:
    """Its rows, and any ids and metric that the file implies."""
    path, name = files.locate(source)
    if name is None and (index := batches_in(path)):
        return [_Rows(path, each, format, binarize, None) for each in index.batches], index.ids, index.metric
    rows = _Rows.open(source, format, binarize)
    return [rows], rows.ids, "tanimoto" if is_fps(path) else None


def _read_row_ids(source: str, total: int) -> Array:
    with reading(files.locate(source).path):
        ids = read_ids(files.load(source), "it")
        if len(ids) != total:
            raise InvalidProblem(f"it has {len(ids):,} ids for {total:,} rows; give one for each")
        Ledger(_ON_HOST).added(total, ids)  # It refuses repeats.
    return ids


def _read_allowed(source: str, ids: _Ids, total: int) -> Array:
    """A bool for each row."""
    path = files.locate(source).path
    with reading(path):
        if path.suffix.lower() == ".txt":
            names = {line.strip() for line in path.read_text("utf-8-sig", "surrogateescape").splitlines()}
            return np.fromiter((str(each) in names for each in (range(total) if ids is None else ids)), bool, total)
        wanted = files.load(source)
        if isinstance(wanted, np.ndarray) and wanted.dtype == bool:
            if wanted.shape != (total,):
                raise InvalidProblem(
                    f"it is a mask of shape {wanted.shape}; give it one entry for each of {total:,} rows"
                )
            return wanted
        numbers = ids if isinstance(ids, np.ndarray) else np.arange(total)
        return np.isin(numbers, read_ids(wanted, "it", skips_huge=True))


def _steps(batches: Sequence[_Rows], queries: int, allowed: Array | None) -> _Steps:
    places, base = [], 0
    for batch in batches:
        step = min(max(STEP_ROWS, STEP_PAIRS // max(queries, 1)), STEP_BYTES // max(batch.row_bytes, 1))
        step = max(step // batch.row_step, 1) * batch.row_step
        places += [(batch, base, slice(start, start + step)) for start in range(0, len(batch) or 1, step)]
        base += len(batch)
    for batch, base, some in track(places, "Searching", console=Console(stderr=True), disable=len(places) == 1):
        rows, first = batch[some], base + some.start
        yield first, rows, None if allowed is None else allowed[first : first + len(rows)]


def _best(queries: Any, steps: _Steps, k: int, metric: MetricName, device: str) -> Hits:
    def search_step(first: int, rows: Any, allowed: Array | None) -> Best:
        scores, found = ag.topk(queries, rows, min(k, len(rows)), metric=metric, device=device, among=allowed, pad=True)
        return Best(host_buffer(scores), host_buffer(np.where(found < 0, found, found + first)))

    best = merge_all(_ON_HOST, (search_step(*step) for step in steps), k, METRICS[metric])
    return Hits.of_best(*map(_ON_HOST.fetch, best))


def _within(queries: Any, steps: _Steps, threshold: float, metric: MetricName, device: str) -> Hits:
    pieces = []
    for first, rows, allowed in steps:
        starts, scores, found = ag.Index(rows, metric=metric, device=device).range_search(
            queries, threshold, among=allowed
        )
        pieces.append((scores, found + first, np.repeat(np.arange(len(queries), dtype=np.int32), np.diff(starts))))
    return Hits(*ordered_matches(pieces, len(queries), Format(scores.dtype), METRICS[metric]))
