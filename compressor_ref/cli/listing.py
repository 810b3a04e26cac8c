import json

import click

from ..cases.catalogue import OPT_IN_TAGS, select
from . import options
from .output import table


@click.command("list")
@options.selection
@options.as_json
def command(patterns: list[str], tags: list[str], exclude: list[str], target: str | None, as_json: bool) -> None:
    """Show the catalogue of cases.

    Those tagged large, projected or rope are outside the default set: `run` takes them only when asked.
    """
    entries = select(patterns, tags, exclude, target, skipped_by_default=())
    if not as_json:
        click.echo(table([(entry.name, ",".join(entry.tags), entry.purpose) for entry in entries]))
        return
    described = (
        {"name": entry.name, "tags": entry.tags, "default": OPT_IN_TAGS.isdisjoint(entry.tags)}
        | {"purpose": entry.purpose, "catches": entry.catches}
        | vars(entry.case)
        for entry in entries
    )
    click.echo("[\n" + ",\n".join(map(json.dumps, described)) + "\n]")
