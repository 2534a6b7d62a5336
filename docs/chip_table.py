"""Writes the table of formats by chip into gpu.md, from the routes: `python docs/chip_table.py`."""

import re
from pathlib import Path

from anygemm import Format, GemmDescriptor, Preference, cuda
from anygemm.contract.panels import PanelledProgram
from anygemm.cuda.target import CARDS

PAGE = Path(__file__).with_name("gpu.md")
RUN_ON_HARDWARE = {90}


def cell(format: Format, capability: int) -> str:
    """How a large product of two operands in this format reaches an instruction."""
    descriptor = GemmDescriptor(4096, 4096, 4096, format, format, b_layout="column")
    program = cuda.select(descriptor, cuda.Target.named(f"sm_{capability}"), Preference())
    if isinstance(program, PanelledProgram):
        return "int8 planes"
    route = program.kernel.task.route
    words = [] if route.a.keeps_bits else [f"as {route.a.math}"]
    if route.instruction.unit == "cuda cores":
        words.append("CUDA cores")
    if route.instruction.emulated:
        words.append("emulated")
    return ", ".join(words) or "native"


def page_with_table() -> str:
    """The page, with its table made afresh."""
    chips = [f"sm_{each} ({CARDS[each][0]}{'' if each in RUN_ON_HARDWARE else '; never run'})" for each in CARDS]
    formats_by_cells: dict[tuple[str, ...], list[str]] = {}
    for format in Format:
        formats_by_cells.setdefault(tuple(cell(format, each) for each in CARDS), []).append(f"`{format}`")
    rows = [["Formats", *chips], ["---"] * (len(chips) + 1)]
    rows += [[", ".join(formats), *cells] for cells, formats in formats_by_cells.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)^\| Formats \|.*\n(\|.*\n)*", table, PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), encoding="utf-8")
