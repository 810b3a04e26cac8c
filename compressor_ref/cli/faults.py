import json
from contextlib import suppress

import click

from ..cases.selection import Selection
from . import options
from .output import as_table, working_on


@click.command("faults")
@options.selection()
@options.as_json
def command(selection: Selection, as_json: bool) -> None:
    """Plant every known fault in every case but the large ones, and show which cases catch which."""
    from ..checking import report_on
    from ..faults import FAULTS
    from ..faults.fault import OUT_OF_BOUNDS
    from ..faults.plant import Planter
    from ..goldens.make import golden_of
    from ..verdict.method import Method

    entries = selection.entries(skipped_by_default=["large"])
    caught_by: dict[str, list[str]] = {name: [] for name in FAULTS}
    for done, entry in enumerate(entries):
        with working_on(entry.name, done, len(entries)):
            planter = Planter(golden := golden_of(entry.case, entry.name))
            for fault in filter(planter.bears_on, FAULTS.values()):
                with suppress(*OUT_OF_BOUNDS):
                    if report_on(golden, planter.results(fault), Method(), diagnosed=False).failures:
                        names = caught_by[fault.name]  # the cases that are meant for it come first
                        names.insert(0 if fault.name in entry.catches else len(names), entry.name)
    if as_json:
        for fault in FAULTS.values():
            described = {"name": fault.name, "sentence": fault.sentence, "source": fault.source}
            click.echo(json.dumps(described | {"caught_by": caught_by[fault.name]}))
        return
    rows = [("fault", "cases", "caught by (--json lists all)", "what goes wrong")]
    for fault, cases in zip(FAULTS.values(), caught_by.values(), strict=True):
        first_few = ", ".join(cases[:2]) + (", ..." if len(cases) > 2 else "")
        rows.append((fault.name, str(len(cases)), first_few or "none", f"{fault.sentence} ({fault.source})"))
    click.echo(as_table(rows))
    click.echo(f"{len(entries)} cases catch {sum(map(bool, caught_by.values()))} of {len(FAULTS)} faults")
