import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..cases.catalogue import CATALOGUE, find
from ..errors import InputError
from ..names import GOLDENS, RESULTS
from . import options
from .output import PASSED, UNUSABLE, WRONG, complain, table, working_on

if TYPE_CHECKING:
    from ..golden import Golden


@click.command("check")
@click.argument("results", nargs=-1, required=True, type=options.PATH, metavar="RESULT...")
@click.option("--golden", "golden_path", type=options.PATH, help="The golden, in any format.")
@click.option("--case", "case_name", metavar="NAME", help=f"The case: from ./{GOLDENS} if it is there, else generated.")
@options.settings
@options.dtype
@options.verdict
@options.plot
@options.as_json
@options.max_gib
def command(
    results: list[Path],
    golden_path: Path | None,
    case_name: str | None,
    changes: dict[str, Any],
    dtype: str | None,
    plot: Path | None,
    as_json: bool,
    max_gib: float,
    **verdict: Any,
) -> None:
    """Judge a kernel's results: .npz, .safetensors or .pt files, or folders of NAME.npy or NAME.bin.

    A result that holds its inputs is judged on them. Otherwise its golden is the one in ./goldens whose shapes fit, or
    if several do, the one named in the result's file name.
    """
    from ..files.finding import Goldens

    verdict, plots = options.verdict_options(**verdict), options.Plots(plot, len(results) > 1)
    with working_on("reading the golden"):
        goldens = Goldens(_named_golden(golden_path, case_name, changes, max_gib), dtype)
    status, summary = PASSED, []
    for done, path in enumerate(results):
        try:
            with working_on(str(path), done, len(results)):
                report = goldens.check(path, **verdict)
                text = json.dumps({"result": str(path), **report.as_json()}) if as_json else str(report)
        except InputError as error:
            complain(error if str(path) in str(error) else f"{path}: {error}")
            if as_json:
                unusable: dict[str, Any] = {
                    "result": str(path),
                    "case": None,
                    "passed": False,
                    "outputs": {},
                    "error": str(error),
                }
                click.echo(json.dumps(unusable))
            status = UNUSABLE
            summary.append({"result": str(path), "verdict": "UNUSABLE"})
            continue
        click.echo(text)
        plots.draw(report, path.absolute().stem if _stems_differ(results) else str(done + 1))
        status = max(status, PASSED if report.passed else WRONG if report.failures else UNUSABLE)
        cells = {name: {"fail": "FAIL", "not_checked": "-"}.get(each, each) for name, each in report.statuses.items()}
        summary.append({"result": str(path), "case": report.golden.name, "verdict": report.verdict, **cells})
        del report  # and its golden with it, before the next is read
    if len(results) > 1 and not as_json:
        columns = [name for name in ("case", *RESULTS, "verdict", "result") if any(name in row for row in summary)]
        click.echo("\n" + table([columns, *([row.get(name, "") for name in columns] for row in summary)]))
    sys.exit(status)


def _stems_differ(results: list[Path]) -> bool:
    return len({path.absolute().stem for path in results}) == len(results)


def _named_golden(path: Path | None, name: str | None, changes: dict[str, Any], max_gib: float) -> "Golden | None":
    from ..golden import golden_of, load

    if path and name:
        raise InputError("--golden and --case both name a golden; give one of them")
    if changes and not name:
        raise InputError("--set changes a case, so it needs --case")
    if name is None:
        return load(path) if path else None
    stored = {file.stem.lower(): file for file in Path(GOLDENS).glob("*.npz")}
    typed = name.strip().lower()
    if not changes and typed in stored and typed.replace("-", "_") not in CATALOGUE:
        return load(stored[typed])  # a name that `gen` made up: with the hash of its --set, or from --inputs
    ((name, case),) = options.variants([find(name)], changes, max_gib).items()
    golden = load(stored[name]) if name in stored else None
    return golden if golden and golden.case == case else golden_of(case, name, max_gib)
