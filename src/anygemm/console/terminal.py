"""Printing. Names from files and users are never read as markup, and their control characters are spelled out."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from anygemm.errors import printable

_UNLIMITED_WIDTH = 10_000


def show(*items: str | Table) -> None:
    """Print to standard output, one line for each row: a table squeezed into a narrow terminal is unreadable."""
    console = Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH, height=1)
    with console.capture() as capture:
        for item in items:
            console.print("\n".join(map(printable, item.split("\n"))) if isinstance(item, str) else item)
    for line in capture.get().splitlines():
        print(line.rstrip())


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A table with a rule under its headings. A heading that starts with ">" aligns its column right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    return table
