import json

import click

from ..cases.catalogue import select
from . import options
from .output import table, working_on


@click.command("faults")
@options.selection
@options.as_json
def command(patterns: list[str], tags: list[str], exclude: list[str], target: str | None, as_json: bool) -> None:
    """Plant every known fault in every case but the large ones, and show which cases catch which."""
    from ..golden import generate
    from ..verdict.faults import FAULTS
    from ..verdict.plant import catches

    entries = select(patterns, tags, exclude, target, skipped_by_default=["large"])
    caught_by: dict[str, list[str]] = {name: [] for name in FAULTS}
    for done, entry in enumerate(entries):
        with working_on(entry.name, done, len(entries)):
            golden = generate(entry.name)
            for fault in FAULTS.values():
                if catches(golden, fault):
                    # The cases that are meant for a fault come first.
                    names = caught_by[fault.name]
                    names.insert(0 if fault.name in entry.catches else len(names), entry.name)
    if as_json:
        for fault in FAULTS.values():
            described = {"name": fault.name, "sentence": fault.sentence, "source": fault.source}
            click.echo(json.dumps(described | {"caught_by": caught_by[fault.name]}))
        return
    rows = [
        (
            name,
            str(len(cases)),
            ", ".join(cases[:2] + ["..."] * (len(cases) > 2)) or "none",
            f"{fault.sentence} ({fault.source})",
        )
        for (name, cases), fault in zip(caught_by.items(), FAULTS.values(), strict=True)
    ]
    click.echo(table([("fault", "cases", "caught by (--json lists all)", "what goes wrong"), *rows]))
    click.echo(f"{len(entries)} cases catch {sum(map(bool, caught_by.values()))} of {len(FAULTS)} faults")
