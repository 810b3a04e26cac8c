"""Exit statuses, tables, and progress."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from shutil import get_terminal_size
from threading import Event, Thread

import click

PASSED, WRONG, UNUSABLE = 0, 1, 2


def complain(problem: object, kind: str = "error") -> None:
    click.echo(f"{kind}: {problem}", err=True)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextmanager
def working_on(what: str, done: int = 0, total: int = 1) -> Iterator[None]:
    """Shows what is going on and for how long, on a terminal only. The line is gone afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    label, began, finished = f"[{done + 1}/{total}] " * (total > 1) + what, time.monotonic(), Event()

    def show() -> None:
        line = f"{label} ... {time.monotonic() - began:.0f} s"
        click.echo(f"\r{line[: get_terminal_size().columns - 1]}\x1b[K", nl=False, err=True)

    def tick() -> None:
        while not finished.wait(0.5):
            show()

    show()
    ticker = Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        finished.set()
        ticker.join()
        click.echo("\r\x1b[K", nl=False, err=True)
