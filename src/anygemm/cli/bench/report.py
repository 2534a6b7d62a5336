"""Benchmark rows as a table and as JSON records."""

from typing import Any

from rich.table import Table

from anygemm.cli.bench.row import Row
from anygemm.cli.terminal import plain_table


def as_record(row: Row) -> dict[str, Any]:
    """A row in base units, with None for what is unknown."""
    case, timing = row.case, row.timing
    ratio, has_rate = timing.ratio if timing else None, case.operations and not case.host_time
    return {
        "case": case.name,
        "format": case.format,
        "m": case.m,
        "n": case.n,
        "k": case.k,
        "seconds": timing.seconds if timing else None,
        "operations_per_second": case.operations / timing.seconds if timing and has_rate else None,
        "share_of_limit": row.limit_seconds / timing.seconds if timing and row.limit_seconds else None,
        "peer": row.peer,
        "peer_seconds": timing.peer_seconds if timing else None,
        "ratio": ratio,
        "target": row.target,
        "meets_target": ratio >= row.target if ratio and row.target else None,
        "kernel": row.kernel,
        "passes": row.passes,
        "scratch_bytes": row.scratch_bytes,
        "peer_faults": row.peer_faults,
        "error": row.error,
    }


def as_table(rows: list[Row]) -> Table:
    """One line for each case."""
    headings = ("Case", ">Time", ">TOP/s", ">Of limit", "Peer", ">Peer time", ">Ratio", ">Target", "Kernel")
    return plain_table(headings, [_cells(row) for row in rows])


def as_progress(row: Row) -> str:
    """The outcome of one case in a few words, so that an interrupted run has not been in vain."""
    if row.timing is None:
        return f"FAILED: {row.error}"
    against = f"{row.timing.ratio:.2f}x {row.peer}" if row.timing.ratio else "no peer"
    return f"{_duration(row.timing.seconds)}, {against}"


def _cells(row: Row) -> list[str]:
    record = as_record(row)
    rate, share, ratio = record["operations_per_second"], record["share_of_limit"], record["ratio"]
    verdict = {True: " met", False: " MISSED", None: ""}[record["meets_target"]]
    kernel = " + ".join(filter(None, (row.kernel, *row.passes)))
    if row.scratch_bytes is not None:
        kernel += f"; {_digits(row.scratch_bytes / 1e6)} MB of scratch"
    return [
        row.case.name,
        "FAILED" if row.error else _duration(record["seconds"]),
        _digits(rate / 1e12) if rate else "",
        f"{share:.0%}" if share else "",
        row.peer or ("" if row.error else "none"),
        _duration(record["peer_seconds"]),
        f"{ratio:.2f}x" if ratio else "",
        f"{row.target:.2f}x{verdict}" if row.target else "",
        "; ".join(filter(None, (kernel, row.error, *([] if ratio else row.peer_faults)))),
    ]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{_digits(seconds * 1e6)} us" if seconds < 0.01 else f"{_digits(seconds * 1e3)} ms"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
