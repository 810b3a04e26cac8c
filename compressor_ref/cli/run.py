import json
import shlex
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base.limits import MAX_GIB
from ..base.wording import counted
from ..cases.selection import Selection
from ..verdict.method import Method
from . import options
from .output import PASSED, UNUSABLE, WRONG, complain, working_on

if TYPE_CHECKING:
    from ..runner.session import Run
    from ..runner.trial import Outcome


@click.command("run")
@options.hosting
@options.selection()
@options.table
@click.option("--repeat", type=click.IntRange(1), default=1, metavar="N", help="Run each case N times, to find races.")
@click.option("--invariant", is_flag=True, help="Also require the same bits alone, in a batch and in chunks.")
@options.method
@options.plot
@options.as_json
@options.max_gib
def command(
    hosting: options.Hosting,
    selection: Selection,
    table: Path | None,
    repeat: int,
    invariant: bool,
    method: Method,
    plot: Path | None,
    as_json: bool,
    max_gib: float,
) -> None:
    """Check a backend function on the catalogue, with no files. FUNC may also be module:FUNC.

    It gets a case's inputs as keyword arguments, and returns a mapping by result name. Raising NotImplementedError
    skips the case. It runs in a worker process, so a crash or a hang fails one case and the rest go on.
    """
    entries = selection.entries(source=options.source(table))
    plots = options.Plots(plot, len(entries) > 1)
    again = ["compressor-ref", "run", *hosting.as_words(), *method.as_words()]
    for option, value, default in (("--table", table, None), ("--repeat", repeat, 1), ("--max-gib", max_gib, MAX_GIB)):
        if value != default:
            again += [option, str(value)]
    if invariant:
        again.append("--invariant")

    def reproducer(run: "Run") -> str:
        return shlex.join([*again, *selection.as_words([*run.needs, run.entry])])

    runs = []
    with hosting.host() as host:
        from ..runner.session import Session

        session = Session(host, method._replace(maps=bool(plot)), repeat, invariant, max_gib, working_on)
        for run in session.run(options.within_limit(entries, max_gib)):
            runs.append(run)
            if not as_json and not run.failed:
                click.echo(as_text(run.entry.name, run.outcome, []))
    order = {entry.name: index for index, entry in enumerate(entries)}
    runs.sort(key=lambda run: order[run.entry.name])
    if as_json:
        click.echo("\n".join(_as_json(run, reproducer(run)) for run in runs))
    else:
        _show_failures([run for run in runs if run.failed], reproducer)
    for run in runs:
        if run.outcome.report is not None:
            plots.draw(run.outcome.report, run.entry.name)
    sys.exit(summarise([run.outcome for run in runs], to_stderr=as_json))


def _show_failures(failures: list["Run"], reproducer: Callable[["Run"], str]) -> None:
    """For each cause, its smallest case in full, and a line for each of the others."""
    from ..runner.causes import by_cause

    by_name = {run.entry.name: run for run in failures}
    for cause, (smallest, *others) in by_cause([(run.entry, run.outcome) for run in failures]).items():
        if len(failures) > 1:
            click.echo(f"\n{counted(1 + len(others), 'case')} failed: {cause}")
        run = by_name[smallest.name]
        click.echo(as_text(smallest.name, run.outcome, [f"reproduce: {reproducer(run)}"]))
        for entry in others:
            click.echo(f"FAIL  {entry.name}; reproduce: {reproducer(by_name[entry.name])}")


def summarise(outcomes: list["Outcome"], to_stderr: bool = False) -> int:
    """Prints the counts, with the skips by reason, and gives the exit status."""
    counts = Counter(outcome.status for outcome in outcomes)
    for reason, count in Counter(each.cause for each in outcomes if each.status == "skip").most_common():
        click.echo(f"{count} skipped: {reason}", err=to_stderr)
    unclear = f", {counts['inconclusive']} inconclusive" if counts["inconclusive"] else ""
    click.echo(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped{unclear}", err=to_stderr)
    if counts["skip"] == len(outcomes):
        complain("nothing was checked")
    return WRONG if counts["fail"] else PASSED if counts["pass"] and not unclear else UNUSABLE


def as_text(name: str, outcome: "Outcome", after_failure: list[str]) -> str:
    report = outcome.report
    if outcome.status == "skip":
        return f"SKIP  {name}: {outcome.note}"
    if report is None or outcome.status != "pass":
        return "\n  ".join(
            filter(None, [f"FAIL  {name}" if report is None else str(report), outcome.note, *after_failure])
        )
    unchecked = ", ".join(name for name, status in report.statuses.items() if status == "not_checked")
    return "; ".join(
        filter(None, [report.heading(), report.roundings, unchecked and f"not checked: {unchecked}", outcome.note])
    )


def _as_json(run: "Run", reproducer: str) -> str:
    outcome = run.outcome
    report = (
        {"case": run.entry.name, "passed": False, "outputs": {}} if outcome.report is None else outcome.report.as_json()
    )
    extra = {"status": outcome.status, "note": outcome.note, "identical": outcome.identical, "reproduce": reproducer}
    return json.dumps(report | extra)
