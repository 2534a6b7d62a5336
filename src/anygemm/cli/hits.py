"""The results of `anygemm search`, as a table or a file."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygemm.cli import files
from anygemm.errors import InvalidProblem, printable
from anygemm.files.atomic import write_atomically
from anygemm.files.container import write_container
from anygemm.search.ranking import Array


class Hits(NamedTuple):
    """Query i has the scores and rows `starts[i]:starts[i + 1]`. `k` is set if each has that many."""

    starts: Array
    scores: Array
    rows: Array
    k: int | None = None
    query_ids: Sequence[Any] | Array | None = None
    row_ids: Sequence[Any] | Array | None = None

    @classmethod
    def of_best(cls, scores: Array, rows: Array) -> "Hits":
        """From a top-k search."""
        return cls(np.arange(len(rows) + 1) * rows.shape[1], scores.ravel(), rows.ravel(), rows.shape[1])

    def at_most(self, k: int) -> "Hits":
        """Each query's first `k`."""
        counts = np.diff(self.starts)
        kept = np.arange(len(self.rows)) - np.repeat(self.starts[:-1], counts) < k
        return Hits(np.concatenate(([0], np.cumsum(np.minimum(counts, k)))), self.scores[kept], self.rows[kept])

    def records(self) -> Iterator[list[str]]:
        """The headings, and then each hit."""
        named = {"query_id": self.query_ids, "id": self.row_ids}
        yield ["query", "rank", "index", "score", *(heading for heading, ids in named.items() if ids is not None)]
        for query in range(len(self.starts) - 1):
            for rank, at in enumerate(range(self.starts[query], self.starts[query + 1]), 1):
                row = self.rows[at]
                names = [ids[i] for ids, i in zip(named.values(), (query, row), strict=True) if ids is not None]
                yield [*map(str, (query, rank, row, self.scores[at], *names))]


def check_suffix(path: Path, *, is_range: bool) -> None:
    """Refuse an output that cannot hold the results."""
    if path.suffix.lower() not in (".csv", ".npy", ".safetensors"):
        raise InvalidProblem(f"cannot write {path}: the name must end in .csv, .npy or .safetensors")
    if is_range and path.suffix.lower() == ".npy":
        raise InvalidProblem(f"cannot write {path}: queries differ in their matches, so use .csv or .safetensors")


def print_table(hits: Hits) -> None:
    """A line at a time, since there may be millions. Ids come from files, so their control characters are escaped."""
    score = "-" * 12 if hits.scores.dtype.kind == "f" else hits.scores.max(initial=0)
    largest = len(hits.starts) - 1, np.diff(hits.starts).max(initial=0), hits.rows.max(initial=0), score
    records = hits.records()
    headings = next(records)
    widths = [max(len(heading), len(str(cell))) for heading, cell in zip(headings, largest, strict=False)]
    name_width = 0 if hits.query_ids is None else max(len(str(each)) for each in ("query_id", *hits.query_ids))
    for record in itertools.chain([headings], records):
        names = [printable(name) for name in record[4:]]
        print(*map(str.rjust, record, widths), *(name.ljust(name_width) for name in names[:-1]), *names[-1:], sep="  ")


def write(path: Path, hits: Hits) -> None:
    """In the format that the name gives."""
    if path.suffix.lower() == ".csv":
        write_atomically(path, partial(_write_csv, hits))
        return
    arrays = {"scores": hits.scores, "indices": hits.rows}
    if isinstance(hits.row_ids, np.ndarray):
        arrays["ids"] = hits.row_ids[hits.rows]
    if hits.k is None:
        write_container(path, {"starts": hits.starts, **arrays})
    elif path.suffix.lower() == ".npy":
        files.save(path, arrays.get("ids", hits.rows).reshape(-1, hits.k))
    else:
        write_container(path, {name: each.reshape(-1, hits.k) for name, each in arrays.items()})


def _write_csv(hits: Hits, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(hits.records())
