import json
from pathlib import Path

import click

from ..cases.catalogue import OPT_IN_TAGS
from ..cases.selection import Selection
from . import options
from .output import as_table


@click.command("list")
@options.selection("changes")
@options.table
@options.as_json
def command(selection: Selection, table: Path | None, as_json: bool) -> None:
    """Show the catalogue of cases.

    Those tagged large, projected, hifloat8, rope, quantized or ring_last are outside the default set: `run` takes them
    only when asked.
    """
    # With a tag, it shows what `run` would take.
    entries = selection.entries(OPT_IN_TAGS if selection.tags else (), options.source(table))
    if not as_json:
        click.echo(as_table([(entry.name, ",".join(entry.tags), entry.purpose) for entry in entries]))
        return
    described = (
        {"name": entry.name, "tags": entry.tags, "default": OPT_IN_TAGS.isdisjoint(entry.tags)}
        | {"purpose": entry.purpose, "catches": entry.catches}
        | entry.case.as_dict()
        for entry in entries
    )
    click.echo("[\n" + ",\n".join(map(json.dumps, described)) + "\n]")
