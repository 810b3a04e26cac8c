import re
from typing import Any

import click

from ..cases.catalogue import find
from ..errors import InputError
from ..names import words
from . import options


@click.command("explain")
@click.option("--case", "name", required=True, metavar="NAME", help="The case.")
@options.settings
@click.option("--row", "rows", multiple=True, metavar="ROWS", help="Only these output rows: 5, or 3..7. BSH counts on.")
@click.option("--call", "calls", multiple=True, type=click.IntRange(0), metavar="N", help="Only this call.")
@options.max_gib
def command(name: str, changes: dict[str, Any], rows: list[str], calls: list[int], max_gib: float) -> None:
    """Show which positions feed each output row, where they come from, and which cache rows are stored."""
    from ..cases.explain import explain

    ((name, case),) = options.variants([find(name)], changes, max_gib).items()
    click.echo(f"{name}: " + "\n".join(explain(case, [_rows(word) for word in words(rows)], set(calls))))


def _rows(typed: str) -> range:
    match = re.fullmatch(r"(\d{1,12})(?:(?:\.\.|-)(\d{1,12}))?", typed)
    rows = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not rows:
        raise InputError(f"--row is {typed!r}, but must be a row such as 5, or first..last such as 3..7")
    return rows
