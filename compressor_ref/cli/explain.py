import re
from pathlib import Path

import click

from ..base.errors import InputError
from ..base.typed import words
from ..cases.selection import Selection
from . import options


@click.command("explain")
@options.selection("tags", "exclude")
@options.table
@click.option("--row", "rows", multiple=True, metavar="ROWS", help="Only these output rows: 5, or 3..7. BSH counts on.")
@click.option("--call", "calls", multiple=True, type=click.IntRange(0), metavar="N", help="Only this call.")
@options.max_gib
def command(selection: Selection, table: Path | None, rows: list[str], calls: list[int], max_gib: float) -> None:
    """Show which positions feed each output row, where they come from, and which cache rows and bytes are stored."""
    from ..cases.explain import explain

    if not selection.patterns:
        raise InputError("say which case: --case NAME")
    entry = options.only_entry(selection, table, max_gib)
    click.echo(f"{entry.name}: " + "\n".join(explain(entry.case, [_rows(word) for word in words(rows)], set(calls))))


def _rows(typed: str) -> range:
    match = re.fullmatch(r"(\d{1,12})(?:(?:\.\.|-)(\d{1,12}))?", typed)
    rows = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not rows:
        raise InputError(f"--row is {typed!r}, but must be a row such as 5, or first..last such as 3..7")
    return rows
