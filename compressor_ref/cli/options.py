"""Options that several commands share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..base.errors import InputError
from ..base.limits import MAX_GIB, TIMEOUT
from ..bounds.assumptions import ALLOWANCES
from ..cases.catalogue import CATALOGUE, TAGS, Entry
from ..cases.fields import parse_fields, parse_settings
from ..cases.models import MODELS
from ..cases.selection import Selection
from ..cases.targets import TARGETS
from ..verdict.method import Method

if TYPE_CHECKING:
    from ..report.report import Report
    from ..runner.hosts import Host

Command = Callable[..., None]
Decorator = Callable[[Any], Any]
GOLDENS = Path("goldens")  # under the current folder
PATH = click.Path(path_type=Path, readable=False)  # the commands say what is wrong with a path, in one line


def _gathered(name: str, build: Callable[..., Any], keys: Iterable[str], *options: Decorator) -> Decorator:
    """Options that reach the command as one value."""

    def decorate(command: Command) -> Any:
        @wraps(command)
        def gather(**values: Any) -> None:
            built = build(**{key: values.pop(key) for key in keys if key in values})
            command(**values, **{name: built})

        for option in reversed(options):
            gather = option(gather)
        return gather

    return decorate


_SELECTING = {
    "patterns": click.option("--case", "patterns", multiple=True, metavar="NAME", help="A case, or a glob: 'serve_*'."),
    "tags": click.option("--tag", "tags", multiple=True, metavar="TAG", help=f"Cases with any of: {', '.join(TAGS)}."),
    "exclude": click.option("--exclude", multiple=True, metavar="TAG", help="Leave out the cases with this tag."),
    "model": click.option("--model", metavar="|".join(MODELS), help="Recast the cases to this shape of the model."),
    "target": click.option("--target", metavar="|".join(TARGETS), help="Adapt the cases to this Ascend device."),
    "changes": click.option(
        "--set",
        "changes",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _option, typed: parse_fields(parse_settings(typed)),
        help="Change a case field. Lists take commas, and `none` means absent.",
    ),
}


def selection(*without: str) -> Decorator:
    return _gathered(
        "selection", Selection, _SELECTING, *(each for key, each in _SELECTING.items() if key not in without)
    )


method = _gathered(
    "method",
    Method.of,
    ("only", "allow", "rule"),
    click.option(
        "--only", multiple=True, metavar="NAMES", help="Judge only these outputs, or forward, saved, backward."
    ),
    click.option("--allow", multiple=True, metavar="NAMES", help=f"Accept roundings: {', '.join(ALLOWANCES)}."),
    click.option("--rule", default="bounds", metavar="bounds|cann", help="`cann` applies CANN's own acceptance rule."),
)
table = click.option("--table", type=PATH, metavar="FILE", help="A case table of CANN's pytest or TTK: .xlsx or CSV.")
max_gib = click.option(
    "--max-gib",
    type=click.FloatRange(0, min_open=True),
    default=MAX_GIB,
    metavar="GIB",
    help=f"Refuse a golden whose arrays are larger.  [default: {MAX_GIB:g}]",
)
dtype = click.option("--dtype", metavar="DTYPE", help="The io dtype of a file's own inputs, if the arrays do not tell.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
plot = click.option("--plot", type=PATH, metavar="FILE.png", help="Draw error over bound, by row and column.")


def source(table: Path | None) -> dict[str, Entry]:
    """The cases to choose from."""
    if table is None:
        return CATALOGUE
    from ..formats.case_tables import read_table

    return read_table(table)


def within_limit(entries: list[Entry], limit: float) -> list[Entry]:
    """All are checked before the first is generated."""
    from ..cases.size import case_elements, refuse_oversize

    for entry in entries:
        try:
            refuse_oversize(case_elements(entry.case), limit)
        except InputError as error:
            raise InputError(f"{entry.name}: {error}") from None
    return entries


def only_entry(selection: Selection, table: Path | None, limit: float) -> Entry:
    first, *others = within_limit(selection.entries(source=source(table)), limit)
    if others:
        raise InputError(f"--case matches {first.name}, {others[0].name} and maybe more, but must name one case")
    return first


@dataclass(frozen=True)
class Hosting:
    """Where the backend runs."""

    function: str
    timeout: float
    in_process: bool

    @contextmanager
    def host(self) -> Iterator["Host"]:
        from ..runner.hosts import InProcess, Worker

        host = InProcess(self.function) if self.in_process else Worker(self.function, self.timeout)
        try:
            yield host
            host.stop(gently=True)
        finally:
            host.stop()

    def as_words(self) -> list[str]:
        words = [self.function, "--in-process"] if self.in_process else [self.function]
        return words if self.timeout == TIMEOUT else [*words, "--timeout", f"{self.timeout:g}"]


hosting = _gathered(
    "hosting",
    Hosting,
    ("function", "timeout", "in_process"),
    click.argument("function", metavar="FILE.py:FUNC"),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 10**6, min_open=True),
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"For one call of the backend.  [default: {TIMEOUT:g}]",
    ),
    click.option("--in-process", is_flag=True, help="Use no worker process, for debuggers and profilers."),
)


@dataclass(frozen=True)
class Plots:
    """`--plot`. With several results, each picture's name gains that of its result."""

    path: Path | None
    several: bool

    def __post_init__(self) -> None:
        if self.path and not find_spec("matplotlib"):
            raise InputError("--plot needs matplotlib: pip install matplotlib")
        if self.path and self.path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot is {self.path}, but must end in .png, .svg or .pdf")

    def draw(self, report: "Report", name: str) -> None:
        if self.path and (report.failures or not self.several):
            from ..formats.drafts import replacing
            from ..formats.writing import file_name
            from ..report.plot import draw

            path = self.path.with_stem(f"{self.path.stem}-{file_name(name)}") if self.several else self.path
            with replacing(path) as draft:
                draw(report, draft, path.suffix[1:].lower())
            click.echo(f"  plot: {path}", err=True)
