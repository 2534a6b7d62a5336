"""One SVG chart of stored results: a bar from the peer's speed to ours, for each headline case and each suite."""

import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from anygemm.bench.results import Record, machine_name, peer_wins, read_results, records_of
from anygemm.console.output import check_output
from anygemm.errors import InvalidProblem
from anygemm.files.atomic import write_atomically

_HEADLINES = {
    "search hamming top-10 4096x1048576x1024": "Hamming top-10, 4,096 in 2^20 rows",
    "search hamming top-10 1000x200000x1024": "Hamming top-10, 1,000 in 200,000 rows",
    "bin 8192x8192x65536": "1-bit, 8192x8192x65536",
    "bin 2048x16384x1024": "1-bit, 2048x16384x1024",
    "scaled bfloat16 x int4/128 1x14336x4096": "int4 weights, 1x14336x4096",
    "int8 8192x8192x8192": "int8, 8192³",
    "int8 4096x4096x4096 against Triton": "int8, 4096³",
    "int8 2048x2048x2048 any peer": "int8, 2048³",
    "bfloat16 8192x8192x8192": "bfloat16, 8192³",
    "e4m3 8192x8192x8192": "e4m3, 8192³",
    "float32 4096x4096x4096": "float32, 4096³",
    "reproducible float32 8192x8192x8192 nt": "Reproducible float32, 8192³",
}
_SUITE_LABELS = {
    "suite bfloat16": "bfloat16, {} cubes and layers",
    "suite e4m3": "e4m3, {} cubes and layers",
    "suite int4": "int4 weights, {} layers",
    "random bfloat16": "bfloat16, {} random shapes",
    "random e4m3": "e4m3, {} random shapes",
    "ordinary": "{} ordinary calls",
}
_WIDTH, _MARGIN, _LINE = 860, 16, 19
_PEER_X, _PLOT_LEFT, _PLOT_RIGHT = 320, 492, 790
# The chart brings its own background, so it reads on a page whose theme is not the system's.
_STYLE = """
text { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 15px } .title, .machine, .ratio { font-weight: 600 } .muted { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .grid { stroke: #e4e8ec } .parity { stroke: #59636e }
.ahead { fill: #2f81d8 } .behind { fill: #d9720d } .range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .range { stroke: #e6edf3 } .muted { fill: #9ea7b3 }
  .card { fill: #0d1117; stroke: #3d444d } .grid { stroke: #262c36 } .parity { stroke: #9ea7b3 }
}
"""


class Bar(NamedTuple):
    """One line of the chart. A suite's ratio is the geometric mean of its `shapes`."""

    label: str
    peer: str
    ratio: float
    shapes: tuple[float, ...] = ()


def write_chart(folder: Path, path: Path) -> None:
    """Draw every results file of a folder."""
    if path.suffix.lower() != ".svg":
        raise InvalidProblem(f"the chart is an SVG file, so its name must end in .svg; got {path}")
    sources = sorted(folder.glob("*.json"))
    check_output(path, force=True, inputs=sources)
    machines = [results for results in map(read_results, sources) if bars_of(results)]
    if not machines:
        raise InvalidProblem(f"{folder} has no results to draw; write some there with `anygemm bench --json`")
    svg = draw(machines)
    write_atomically(path, lambda draft: draft.write_text(svg, encoding="utf-8"))


def bars_of(results: Record) -> list[Bar]:
    """The headline cases, the suites, and the case that a peer wins by most, from the best ratio down."""
    records = [record for record in results["cases"] if record["ratio"] and not record.get("suite")]
    # Nobody meets a forced pipeline's speed without asking for it.
    losses = [record for record in records if peer_wins(record) and "mma_sync" not in record["case"]]
    worst = min(losses, key=lambda record: record["ratio"], default=None)
    bars = [
        Bar(_HEADLINES.get(record["case"], record["case"].removeprefix("scaled ")), record["peer"], record["ratio"])
        for record in records
        if record["case"] in _HEADLINES or record is worst
    ]
    for summary in results["suites"]:
        if shapes := tuple(each["ratio"] for each in records_of(summary["suite"], results["cases"]) if each["ratio"]):
            bars.append(
                Bar(_SUITE_LABELS[summary["suite"]].format(len(shapes)), summary["peer"], summary["ratio"], shapes)
            )
    return sorted(bars, key=lambda bar: -bar.ratio)


def draw(machines: list[Record]) -> str:
    """The SVG document, with GPUs first."""
    ordered = sorted(machines, key=lambda results: results["device"] != "cuda")
    groups = [(machine_name(results), bars_of(results)) for results in ordered]
    ratios = [ratio for _, bars in groups for bar in bars for ratio in (bar.ratio, *bar.shapes)]
    axis = _Axis(math.floor(math.log2(min(0.5, *ratios))), math.ceil(math.log2(max(2, *ratios))))
    top = 62
    bottom = top + _LINE * sum(len(bars) + 1 for _, bars in groups) + 6 * len(groups)
    height = bottom + 28
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}", role="img")
    svg.attrib |= {"width": str(_WIDTH), "height": str(height)}
    ElementTree.SubElement(svg, "title").text = "anygemm's speed over each peer's"
    ElementTree.SubElement(svg, "style").text = _STYLE
    _add(svg, "rect", "card", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=6)
    _text(svg, "title", _MARGIN, 28, "anygemm's speed over the peer's, in the same run")
    legend = "The scale is logarithmic, and left of 1x the peer wins."
    if any(bar.shapes for _, bars in groups for bar in bars):
        legend += " Over many shapes: the geometric mean, and a line from worst to best."
    _text(svg, "muted", _MARGIN, 47, legend)
    for power in range(axis.lowest, axis.highest + 1):
        x = axis.x(2.0**power)
        _add(svg, "line", "grid" if power else "parity", x1=x, x2=x, y1=top, y2=bottom)
        _text(svg, "muted", x, bottom + 16, f"{2.0**power:g}x", anchor="middle")
    y = top
    for name, bars in groups:
        _text(svg, "machine", _MARGIN, y + 14, name)
        for line, bar in enumerate(bars, 1):
            _draw_bar(svg, axis, bar, y + _LINE * line + 10)
        y += _LINE * (len(bars) + 1) + 6
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


class _Axis(NamedTuple):
    """The ends are powers of two."""

    lowest: int
    highest: int

    def x(self, ratio: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * (math.log2(ratio) - self.lowest) / (self.highest - self.lowest)


def _draw_bar(svg: ElementTree.Element, axis: _Axis, bar: Bar, middle: float) -> None:
    _text(svg, "label", _MARGIN + 10, middle + 4, bar.label)
    _text(svg, "muted", _PEER_X, middle + 4, bar.peer)
    left, right = sorted((axis.x(1), axis.x(bar.ratio)))
    side = "behind" if round(bar.ratio, 2) < 1 else "ahead"
    _add(svg, "rect", side, x=left, y=middle - 6.5, width=max(right - left, 1), height=13)
    if bar.shapes:
        worst, best = axis.x(min(bar.shapes)), axis.x(max(bar.shapes))
        _add(svg, "line", "range", x1=worst, x2=best, y1=middle, y2=middle)
        for end in (worst, best):
            _add(svg, "line", "range", x1=end, x2=end, y1=middle - 3.5, y2=middle + 3.5)
    digits = 1 if bar.ratio >= 10 else 2
    _text(svg, "ratio", _WIDTH - _MARGIN, middle + 4, f"{bar.ratio:.{digits}f}x", anchor="end")


def _text(svg: ElementTree.Element, style: str, x: float, y: float, text: str, anchor: str = "start") -> None:
    element = _add(svg, "text", style, x=x, y=y)
    element.set("text-anchor", anchor)
    element.text = "".join(filter(str.isprintable, text))  # XML has no way to write most control characters.


def _add(svg: ElementTree.Element, tag: str, style: str, **lengths: float) -> ElementTree.Element:
    attributes = {name: f"{round(length, 1):g}" for name, length in lengths.items()}
    return ElementTree.SubElement(svg, tag, {"class": style, **attributes})
