"""Options that several commands share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..cases.catalogue import TAGS, Entry, variant_name
from ..cases.fields import MAX_GIB, Case, parse_fields, parse_settings
from ..errors import InputError
from ..names import ALLOWANCES, result_names, verdict_method

if TYPE_CHECKING:
    from ..verdict.report import Report

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


target = click.option("--target", metavar="950|a3", help="Only what an Ascend 950, or an Atlas A2/A3, can run.")
selection = _together(
    click.option("--case", "patterns", multiple=True, metavar="NAME", help="A case, or a glob such as 'serve_*'."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help=f"Cases with any of: {', '.join(TAGS)}."),
    click.option("--exclude", multiple=True, metavar="TAG", help="Leave out the cases with this tag."),
    target,
)
settings = click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _option, typed: parse_fields(parse_settings(typed)),
    help="Change a case field. Lists take commas, and `none` means absent.",
)
max_gib = click.option(
    "--max-gib",
    type=click.FloatRange(0, min_open=True),
    default=MAX_GIB,
    metavar="GIB",
    help=f"Refuse a case whose arrays are larger.  [default: {MAX_GIB:g}]",
)
dtype = click.option("--dtype", metavar="DTYPE", help="The io dtype of a file's own inputs, if the arrays do not tell.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verdict = _together(
    click.option(
        "--only", multiple=True, metavar="NAMES", help="Judge only these outputs, or forward, saved, backward."
    ),
    click.option("--allow", multiple=True, metavar="NAMES", help=f"Accept roundings: {', '.join(ALLOWANCES)}."),
    click.option("--rule", default="bounds", metavar="bounds|cann", help="`cann` applies CANN's own acceptance rule."),
)
plot = click.option("--plot", type=PATH, metavar="FILE.png", help="Draw error over bound, by row and column.")


def verdict_options(only: Sequence[str], allow: Sequence[str], rule: str) -> dict[str, Any]:
    """Checked here, so that a mistyped name is reported before any work is done."""
    allowed, rule = verdict_method(allow, rule)
    return {"only": result_names(only), "allow": sorted(allowed), "rule": rule}


def variants(entries: Iterable[Entry], changes: dict[str, Any], limit: float) -> dict[str, Case]:
    """The cases by name, with `--set` applied. All are checked before the first is generated."""
    from ..cases.data import refuse_oversize

    cases = {}
    for entry in entries:
        try:
            case = entry.case.changed(changes)
            refuse_oversize(case, limit)
        except InputError as error:
            raise InputError(f"{entry.name}: {error}") from None
        cases[variant_name(entry, case)] = case
    return cases


@dataclass(frozen=True)
class Plots:
    """`--plot`. With several results, each picture's name gains that of its result."""

    path: Path | None
    several: bool

    def __post_init__(self) -> None:
        if self.path:
            from ..verdict.plot import require_matplotlib

            require_matplotlib()
            if self.path.suffix.lower() not in (".png", ".svg", ".pdf"):
                raise InputError(f"--plot is {self.path}, but must end in .png, .svg or .pdf")

    def draw(self, report: "Report", name: str) -> None:
        if self.path and (report.failures or not self.several):
            from ..files.writing import replacing
            from ..verdict.plot import draw

            path = self.path.with_stem(f"{self.path.stem}-{name}") if self.several else self.path
            with replacing(path) as draft:
                draw(report, draft, path.suffix[1:].lower())
            click.echo(f"  plot: {path}", err=True)
