"""Benchmark rows as a table and as JSON records."""

from rich.table import Table

from anygemm.bench.results import Record
from anygemm.bench.row import Row
from anygemm.console.terminal import plain_table


def as_record(row: Row) -> Record:
    """A row in base units, with None for what is unknown."""
    case, timing = row.case, row.timing
    ratio, has_rate = timing.ratio if timing else None, case.operations and not case.host_time
    return {
        "case": case.name,
        "suite": case.suite or None,
        "format": case.format,
        "m": case.m,
        "n": case.n,
        "k": case.k,
        "seconds": timing.seconds if timing else None,
        "operations_per_second": case.operations / timing.seconds if timing and has_rate else None,
        "share_of_limit": row.limit_seconds / timing.seconds if timing and row.limit_seconds else None,
        "peer": row.peer,
        "peer_kernel": row.peer_kernel,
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


def as_suite_table(summaries: list[Record]) -> Table:
    """One line for each suite."""
    headings = ("Suite", "Peer", ">Shapes", ">Geometric mean", ">Target", ">Worst", "Worst shape")
    return plain_table(headings, [_suite_cells(summary) for summary in summaries])


def as_progress(row: Row) -> str:
    """The outcome of one case in a few words, so that an interrupted run has not been in vain."""
    if row.timing is None:
        return f"FAILED: {row.error}" if row.error else f"left out: {'; '.join(row.peer_faults)}"
    against = f"{row.timing.ratio:.2f}x {row.peer}" if row.timing.ratio else "no peer"
    return f"{duration(row.timing.seconds)}, {against}"


def _cells(row: Row) -> list[str]:
    record = as_record(row)
    rate, share, ratio = record["operations_per_second"], record["share_of_limit"], record["ratio"]
    kernel = " + ".join(filter(None, (row.kernel, *row.passes)))
    if row.scratch_bytes is not None:
        kernel += f"; {digits(row.scratch_bytes / 1e6)} MB of scratch"
    return [
        row.case.name,
        "FAILED" if row.error else duration(record["seconds"]),
        digits(rate / 1e12) if rate else "",
        f"{share:.0%}" if share else "",
        row.peer or ("" if row.error else "none"),
        duration(record["peer_seconds"]),
        _times(ratio),
        _verdict(record),
        "; ".join(filter(None, (kernel, row.error, *([] if ratio else row.peer_faults)))),
    ]


def _suite_cells(summary: Record) -> list[str]:
    return [
        summary["suite"],
        summary["peer"] or "none",
        f"{summary['compared']} of {summary['shapes']}",
        _times(summary["ratio"]),
        _verdict(summary),
        _times(summary["worst_ratio"]),
        summary["worst_shape"] or "",
    ]


def _verdict(record: Record) -> str:
    return _times(record["target"]) + {True: " met", False: " MISSED", None: ""}[record["meets_target"]]


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def duration(seconds: float | None) -> str:
    """A time with its unit."""
    if seconds is None:
        return ""
    return f"{digits(seconds * 1e6)} us" if seconds < 0.01 else f"{digits(seconds * 1e3)} ms"


def digits(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
