import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from ..base.errors import InputError
from ..cases.catalogue import CATALOGUE
from ..cases.selection import Selection
from ..operator.tensors import RESULT_ORDER
from ..verdict.method import Method
from . import options
from .output import PASSED, UNUSABLE, WRONG, as_table, complain, working_on

if TYPE_CHECKING:
    from ..formats.ttk_dumps import Dump
    from ..goldens.golden import Golden
    from ..report.report import Report


class _Job(NamedTuple):
    result: str
    short_name: str
    report: Callable[[], "Report"]


@click.command("check")
@click.argument("results", nargs=-1, required=True, type=options.PATH, metavar="RESULT...")
@click.option("--golden", "golden_path", type=options.PATH, help="The golden, in any format.")
@options.selection("tags", "exclude")
@options.table
@options.dtype
@options.method
@options.plot
@options.as_json
@options.max_gib
def command(
    results: list[Path],
    golden_path: Path | None,
    selection: Selection,
    table: Path | None,
    dtype: str | None,
    method: Method,
    plot: Path | None,
    as_json: bool,
    max_gib: float,
) -> None:
    """Judge a kernel's results: .npz, .safetensors or .pt files, or folders of NAME.npy or NAME.bin.

    A result that holds its inputs is judged on them. Otherwise its golden is the one in ./goldens that its file name
    names, or else the one whose shapes fit. With --table and no --case, a result is a folder of TTK's dumps.
    """
    from ..formats.result_file import ResultChecker

    method = method._replace(maps=bool(plot))
    if table and not selection.patterns and not golden_path:
        from ..formats.ttk_dumps import find_dumps

        dumps = [(folder, dump) for folder in results for dump in find_dumps(folder, table)]
        jobs = [
            _Job(f"{at}: {dump.name}", dump.name, partial(_check_dump, dump, method, max_gib)) for at, dump in dumps
        ]
    else:
        with working_on("reading the golden"):
            named = _named_golden(golden_path, selection, table, max_gib)
        checker = ResultChecker(named, options.GOLDENS, dtype, method, max_gib)
        jobs = [_Job(str(path), path.absolute().stem, partial(checker.check, path)) for path in results]
    sys.exit(_report(jobs, options.Plots(plot, len(jobs) > 1), as_json))


def _report(jobs: list[_Job], plots: options.Plots, as_json: bool) -> int:
    """Prints each verdict, and gives the exit status."""
    names_differ = len({job.short_name for job in jobs}) == len(jobs)
    summary = []
    for done, job in enumerate(jobs):
        try:
            with working_on(job.result, done, len(jobs)):
                report = job.report()
        except InputError as error:
            complain(error if job.result in str(error) else f"{job.result}: {error}")
            if as_json:
                unusable: dict[str, object] = {
                    "result": job.result,
                    "case": None,
                    "passed": False,
                    "outputs": {},
                    "error": str(error),
                }
                click.echo(json.dumps(unusable))
            summary.append({"result": job.result, "verdict": "UNUSABLE"})
            continue
        click.echo(json.dumps({"result": job.result, **report.as_json()}) if as_json else str(report))
        plots.draw(report, job.short_name if names_differ else str(done + 1))
        cells = {name: {"fail": "FAIL", "not_checked": "-"}.get(each, each) for name, each in report.statuses.items()}
        summary.append({"result": job.result, "case": report.case, "verdict": report.verdict, **cells})
    if len(jobs) > 1 and not as_json:
        columns = [name for name in ("case", *RESULT_ORDER, "verdict", "result") if any(name in row for row in summary)]
        click.echo("\n" + as_table([columns, *([row.get(name, "") for name in columns] for row in summary)]))
    verdicts = {row["verdict"] for row in summary}
    if "FAIL" in verdicts and "UNUSABLE" not in verdicts:
        return WRONG
    return PASSED if verdicts == {"PASS"} else UNUSABLE


def _check_dump(dump: "Dump", method: Method, max_gib: float) -> "Report":
    from ..checking import report_on
    from ..goldens.make import golden_of_own_inputs

    tensors = dump.tensors()
    return report_on(golden_of_own_inputs(tensors, None, dump.name, max_gib), tensors, method)


def _named_golden(path: Path | None, selection: Selection, table: Path | None, max_gib: float) -> "Golden | None":
    from ..formats.golden_file import read_golden
    from ..formats.shelf import Shelf
    from ..goldens.make import golden_of

    if path and selection.patterns:
        raise InputError("--golden and --case both name a golden; give one of them")
    changed = selection.changes or selection.model or selection.target or table
    if not selection.patterns:
        if changed:
            raise InputError("--set, --model, --target and --table change or hold a case, so they need --case")
        return read_golden(path) if path else None
    shelf = Shelf(options.GOLDENS)
    # This may also be a name that `gen` made up: with the hash of its --set, or from --inputs.
    if not changed and len(selection.patterns) == 1:
        typed = selection.patterns[0].strip()
        for header in shelf.named(typed):
            if header.meta["case"].lower() == typed.lower() or typed.lower() not in CATALOGUE:
                return read_golden(header.path)
    entry = options.only_entry(selection, table, max_gib)
    for header in [] if table else shelf.named(entry.name):
        if header.meta["case"] == entry.name:
            return read_golden(header.path)
    return golden_of(entry.case, entry.name, max_gib)
