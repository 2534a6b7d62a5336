"""Rewrites the chart, and the marked parts of README.md and docs/benchmarks.md, from the files in results/.

Run `python benchmarks/publish.py` after any of those files changes.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from anygemm.bench.chart import write_chart
from anygemm.bench.report import digits, duration
from anygemm.bench.results import Record, machine_name, peer_wins, read_results, records_of, shape_of
from anygemm.bench.suites import CUBES, LAYERS, TOKENS

_PAGES = ("README.md", "docs/benchmarks.md")
_PART = re.compile(r"(<!-- results: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The cases of each table, by the first word of their names. The rest are plain products.
_KINDS = {
    "models": ("model",),
    "quantized": ("scaled", "quantize"),
    "training": ("training", "fake_quantize", "jax.jit"),
    "wide": ("reproducible", "wide"),
    "search": ("search",),
    "elements": ("ops.",),
    "start": ("first", "stall", "Linear"),
}
_PACKAGES = (
    "torch",
    "nvidia-cublas",
    "nvidia-cuda-nvrtc",
    "triton",
    "transformers",
    "humming-kernels",
    "numkong",
    "faiss-cpu",
    "onnxruntime",
)
# The cases that stand under each of the README's examples.
_GAINS = {
    "multiplying": {
        "int8 8192x8192x8192": "int8, 8192³",
        "scaled bfloat16 x int4/128 1x14336x4096": "bfloat16 by int4 weights, 1x14336x4096",
    },
    "a model": {
        "model Llama 3 8B, 32 layers, int4: ag.torch.generate, 128 tokens": "Llama 3 8B's shapes",
        "model Llama 3 8B, 32 layers, int4: model.generate, 32 tokens": "The same by `model.generate`",
    },
    "searching": {
        "search float32 cosine top-10 1024x1048576x768 Index": "1,024 queries in 2^20 rows of 768 floats",
        "search hamming top-10 4096x1048576x1024": "4,096 queries in 2^20 rows of 1,024 bits",
    },
    "reproducing": {"reproducible float32 8192x8192x8192 nt": "8192³"},
}
_CLEAR_LOSS = 0.95  # The README names only the losses that are well past the spread between runs.


def publish(root: Path) -> None:
    """Update the project in the folder `root`."""
    folder = root / "benchmarks/results"
    write_chart(folder, root / "benchmarks/chart.svg")
    machines = {path.stem: read_results(path) for path in sorted(folder.glob("*.json"))}
    gpu, cpus = machines["h100"], [results for results in machines.values() if results["device"] == "cpu"]
    parts: dict[str, Callable[[], str]] = {
        **{f"gain of {job}": partial(_gains, gpu, labels) for job, labels in _GAINS.items()},
        "clear losses": partial(_clear_losses, gpu, cpus),
        "gpu": partial(_heading, gpu),
        **{kind: partial(_cases, _of_kind(gpu, kind)) for kind in ("products", *_KINDS)},
        "models": partial(_models, _of_kind(gpu, "models")),
        "suites": partial(_suites, gpu),
        "misses": partial(_misses, [gpu, *cpus]),
        "losses": partial(_losses, [gpu, *cpus]),
        "cpus": lambda: "\n\n".join(f"{_heading(results)}\n\n{_cases(results['cases'])}" for results in cpus),
    }
    for page in (root / name for name in _PAGES):
        text = _PART.sub(lambda part: f"{part[1]}\n{parts[part[2]]()}\n\n{part[3]}", page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")


def _gains(gpu: Record, labels: dict[str, str]) -> str:
    def line(label: str, record: Record | None) -> str:
        if record is None:
            return f"- {label}: not measured."
        if "generate" not in record["case"]:
            return f"- {label}: **{_ratio(record)}** {record['peer']}."
        ours, peer = (_speed(record, record[key]) for key in ("seconds", "peer_seconds"))
        return f"- {label}: {ours}, **{_ratio(record)}** the {peer} of bfloat16 in the same loop."

    records = {record["case"]: record for record in gpu["cases"] if record["ratio"]}
    return "\n".join(line(label, records.get(name)) for name, label in labels.items())


def _speed(record: Record, seconds: float | None) -> str:
    return f"{1 / seconds:.0f} tokens/s" if seconds and "generate" in record["case"] else duration(seconds)


def _clear_losses(gpu: Record, cpus: list[Record]) -> str:
    """Of a case that several CPUs lose, the worst figure."""
    lines = []
    for place, machines in (("", [gpu]), (" on a CPU", cpus)):
        worst: dict[str, Record] = {}
        for record in _worst_first(each for results in machines for each in results["cases"] if peer_wins(each)):
            worst.setdefault(record["case"], record)
        losses = [record for record in worst.values() if record["ratio"] < _CLEAR_LOSS]
        for peer in dict.fromkeys(map(_library, losses)):
            own = [record for record in losses if _library(record) == peer]
            named = [f"{record['case']} ({_ratio(record)})" for record in own[:3]]
            more = f", and {len(own) - len(named)} more" if len(own) > len(named) else ""
            lines.append(f"- {peer}{place}: {', '.join(named)}{more}.")
    return "\n".join(lines) or "None."


def _library(record: Record) -> str:
    return re.sub(r"^cuBLAS.*", "cuBLAS", record["peer"])


def _heading(results: Record) -> str:
    versions = ", ".join(f"{name} {results['versions'][name]}" for name in _PACKAGES if name in results["versions"])
    bandwidth = results["machine"].get("copy_bytes_per_second")
    copy = f" A copy moves {bandwidth / 1e12:.2f} TB/s." if bandwidth else ""
    return f"**{machine_name(results)}**, on {results['date']}, with {versions}.{copy}"


def _of_kind(results: Record, kind: str) -> list[Record]:
    def kind_of(record: Record) -> str:
        return next((name for name, starts in _KINDS.items() if record["case"].startswith(starts)), "products")

    return [record for record in results["cases"] if not record.get("suite") and kind_of(record) == kind]


def _cases(records: list[Record]) -> str:
    """A column is left out where no case has a figure for it."""
    cells: dict[str, Callable[[Record], str]] = {
        "Case": lambda record: record["case"],
        ">Time": _time,
        ">TOP/s": lambda record: _scaled(record["operations_per_second"], 1e12),
        ">Scratch MB": lambda record: _scaled(record.get("scratch_bytes"), 1e6),
        "Peer": lambda record: record["peer"] or "none",
        ">Ratio": _ratio,
        ">Target": _target,
    }
    shown = {heading: cell for heading, cell in cells.items() if any(map(cell, records))}
    return _table(list(shown), [[cell(record) for cell in shown.values()] for record in records])


def _models(records: list[Record]) -> str:
    """Both sides' speeds, since much of a replayed step's gain is not the format's."""
    rows = [
        (
            each["case"],
            _speed(each, each["seconds"]),
            _speed(each, each["peer_seconds"]),
            _ratio(each),
            _target(each),
        )
        for each in records
    ]
    return _table(("Case", ">Quantized", ">bfloat16", ">Ratio", ">Target"), rows)


def _suites(gpu: Record) -> str:
    headings = ("Suite", "Peer", ">Shapes", ">Geometric mean", ">Target", ">Worst", "Worst shape")
    rows = [
        (
            each["suite"],
            each["peer"] or "none",
            f"{each['compared']} of {each['shapes']}",
            _ratio(each),
            _target(each),
            f"{each['worst_ratio']:.2f}x" if each["worst_ratio"] else "",
            each["worst_shape"] or "",
        )
        for each in gpu["suites"]
    ]
    grids = [
        (_layer_grid if name.startswith("suite") else _shape_grid)(name, records_of(name, gpu["cases"]))
        for name in (summary["suite"] for summary in gpu["suites"] if summary["compared"])
    ]
    return "\n\n".join((_table(headings, rows), *grids))


def _layer_grid(name: str, records: list[Record]) -> str:
    """A row for each weight and a column for each M, and the cubes beneath."""
    cells = {(record["m"], record["n"], record["k"]): _grid_cell(record) for record in records}
    rows = [(f"Mx{n}x{k}", *(cells.get((m, n, k), "") for m in TOKENS)) for n, k in LAYERS]
    grid = _table((name, *(f">M = {m}" for m in TOKENS)), rows)
    cubes = [f"{side}³ {cells[side, side, side]}" for side in CUBES if (side, side, side) in cells]
    return f"{grid}\n\nCubes: {', '.join(cubes)}." if len(cubes) > 1 else grid


def _shape_grid(name: str, records: list[Record]) -> str:
    """Three shapes to a row, by rising M."""
    ordered = sorted(records, key=lambda record: record["m"])
    cells = [cell for record in ordered for cell in (shape_of(record), _grid_cell(record))]
    return _table((name, ">Ratio", *("Shape", ">Ratio") * 2), [cells[i : i + 6] for i in range(0, len(cells), 6)])


def _misses(machines: list[Record]) -> str:
    rows = [
        (
            record.get("case") or f"{record['suite']}, geometric mean",
            _place(results),
            record["peer"],
            _ratio(record),
            _aim(record),
        )
        for results in machines
        for record in (*results["suites"], *results["cases"])
        if record["meets_target"] is False
    ]
    return _table(("Case", "On", "Peer", ">Ratio", ">Target"), rows)


def _losses(machines: list[Record]) -> str:
    rows = []
    for results in machines:
        losses = _worst_first(filter(peer_wins, results["cases"]))
        for record in (record for record in losses if not record.get("suite")):
            rows.append((_place(results), record["peer"], f"{record['case']} ({_ratio(record)})"))
        for summary in results["suites"]:
            if shapes := [f"{shape_of(each)} ({_ratio(each)})" for each in records_of(summary["suite"], losses)]:
                rows.append((_place(results), summary["peer"], f"{summary['suite']}: {', '.join(shapes)}"))
    return _table(("On", "Peer", "Cases, with our speed over the peer's"), rows)


def _worst_first(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record["ratio"])


def _place(results: Record) -> str:
    return "H100" if results["device"] == "cuda" else machine_name(results).partition(" ")[2]


def _time(record: Record) -> str:
    return "failed" if record["error"] else duration(record["seconds"]).replace(" us", " µs")


def _scaled(value: float | None, unit: float) -> str:
    return digits(value / unit) if value else ""


def _ratio(record: Record) -> str:
    return f"{record['ratio']:.2f}x" if record["ratio"] else ""


def _aim(record: Record) -> str:
    return f"{record['target']:.2f}x" if record["target"] else ""


def _target(record: Record) -> str:
    return _aim(record) + (" **missed**" if record["meets_target"] is False else "")


def _grid_cell(record: Record) -> str:
    text = _ratio(record).removesuffix("x") or ("failed" if record["error"] else "no peer")
    return f"*{text}*" if peer_wins(record) else text


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A heading that starts with ">" aligns its column right."""
    if not rows:
        return "The stored results have none."
    rule = "|".join("--:" if heading.startswith(">") else "---" for heading in headings)
    head, *body = (f"| {' | '.join(row)} |" for row in ([heading.lstrip(">") for heading in headings], *rows))
    return "\n".join((head, f"|{rule}|", *body))


if __name__ == "__main__":
    publish(Path(__file__).resolve().parents[1])
