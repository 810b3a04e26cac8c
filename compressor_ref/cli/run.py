import json
import sys
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..cases.catalogue import reproducer, select
from ..cases.fields import MAX_GIB
from . import options
from .output import PASSED, UNUSABLE, WRONG, complain, working_on

if TYPE_CHECKING:
    from ..backend import Outcome


@click.command("run")
@click.argument("function", metavar="FILE.py:FUNC")
@options.selection
@options.settings
@click.option("--repeat", type=click.IntRange(1), default=1, metavar="N", help="Run each case N times, to find races.")
@options.verdict
@options.plot
@options.as_json
@options.max_gib
def command(
    function: str,
    patterns: list[str],
    tags: list[str],
    exclude: list[str],
    target: str | None,
    changes: dict[str, Any],
    repeat: int,
    plot: Path | None,
    as_json: bool,
    max_gib: float,
    **verdict: Any,
) -> None:
    """Check a backend function on the catalogue, with no files. FUNC may also be module:FUNC.

    It gets a case's inputs as keyword arguments, and returns a mapping by result name. Raising NotImplementedError
    skips the case.
    """
    from ..backend import load_backend, try_backend
    from ..golden import golden_of

    verdict = options.verdict_options(**verdict)
    cases = options.variants(select(patterns, tags, exclude, target), changes, max_gib)
    plots = options.Plots(plot, len(cases) > 1)
    again = ["run", function, *verdict_words(verdict), *["--repeat", str(repeat)] * (repeat > 1)]
    again += ["--max-gib", f"{max_gib:g}"] * (max_gib > MAX_GIB)
    # What a backend prints must not end up among the JSON.
    aside = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with aside:
        backend = load_backend(function)
    counts: Counter[str] = Counter()
    for done, (name, case) in enumerate(cases.items()):
        with working_on(name, done, len(cases)), aside:
            outcome = try_backend(backend, golden_of(case, name, max_gib), repeat, **verdict)
            line = reproducer(again, name, case)
            text = _as_json(name, outcome, line) if as_json else as_text(name, outcome, [f"reproduce: {line}"])
        click.echo(text)
        if outcome.report is not None:
            plots.draw(outcome.report, name)
        counts[outcome.status] += 1
    click.echo(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped", err=as_json)
    if not counts["pass"] and not counts["fail"]:
        complain("nothing was checked")
    sys.exit(WRONG if counts["fail"] else PASSED if counts["pass"] else UNUSABLE)


def verdict_words(verdict: dict[str, Any]) -> list[str]:
    """The options of the verdict, as they are typed."""
    words = [word for name in ("only", "allow") if verdict[name] for word in (f"--{name}", ",".join(verdict[name]))]
    return words + ["--rule", "cann"] * (verdict["rule"] == "cann")


def as_text(name: str, outcome: "Outcome", after_failure: list[str]) -> str:
    report = outcome.report
    if outcome.status == "fail":
        return "\n  ".join(
            filter(None, [f"FAIL  {name}" if report is None else str(report), outcome.note, *after_failure])
        )
    if report is None:
        return f"SKIP  {name}: {outcome.note}"
    unchecked = ", ".join(name for name, status in report.statuses.items() if status == "not_checked")
    return "; ".join(filter(None, [report.heading(), unchecked and f"not checked: {unchecked}", outcome.note]))


def _as_json(name: str, outcome: "Outcome", line: str) -> str:
    report = {"case": name, "passed": False, "outputs": {}} if outcome.report is None else outcome.report.as_json()
    extra = {"status": outcome.status, "note": outcome.note, "identical": outcome.identical, "reproduce": line}
    return json.dumps(report | extra)
