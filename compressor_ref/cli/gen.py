import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base.errors import InputError
from ..base.typed import choose
from ..cases.catalogue import Entry
from ..cases.selection import Selection
from ..operator.tensors import RESULT_SETS
from . import options
from .output import complain, working_on

if TYPE_CHECKING:
    from ..goldens.golden import Golden

FORMATS = ("npz", "safetensors", "bin", "ttk")


@click.command("gen")
@options.selection()
@click.option("--all", "everything", is_flag=True, help="Every case but the large ones.")
@options.table
@click.option("--inputs", type=options.PATH, metavar="FILE", help="Your own inputs, or a batch .pt of CANN's pytest.")
@options.dtype
@click.option("--format", "format_", metavar="|".join(FORMATS), help="By default the suffix of -o decides, else npz.")
@click.option(
    "-o", "--output", metavar="PATH", help=f"The golden, or a folder for several.  [default: {options.GOLDENS}/]"
)
@options.max_gib
def command(
    selection: Selection,
    everything: bool,
    table: Path | None,
    inputs: Path | None,
    dtype: str | None,
    format_: str | None,
    output: str | None,
    max_gib: float,
) -> None:
    """Write goldens: inputs, expected results and their bounds."""
    from ..formats.golden_file import write_golden

    format_ = format_ and choose("format", format_, FORMATS)
    many = bool(everything or table or selection.tags or not selection.patterns)
    chooses_cases = everything or table or selection.patterns or selection.tags or selection.model or selection.target
    if inputs:
        if chooses_cases or selection.changes:
            raise InputError("--inputs takes the place of a case, so it goes without --case, --tag, --all and --set")
        goldens, several = _of_own_inputs(inputs, dtype, max_gib), False
    elif not chooses_cases:
        raise InputError(
            "say what to write: --case NAME, --tag TAG, --all, --table or --inputs; `list` shows the cases"
        )
    elif dtype:
        raise InputError(f"--dtype is for --inputs; for a case, write --set dtype={dtype}")
    else:
        source = options.source(table)
        entries = selection.entries(["large"], source) if everything else selection.entries(source=source)
        goldens, several = _of_cases(options.within_limit(entries, max_gib), max_gib), many or len(entries) > 1
    if format_ == "ttk":
        _write_replay(goldens, _expanded(output) if output else options.GOLDENS / "ttk")
        return
    for golden in goldens:
        path = _destination(output, golden.name if not inputs else inputs.absolute().stem, format_, several)
        if inputs and path.resolve() == inputs.resolve():
            raise InputError(f"the golden would replace {inputs}, its own source; choose another path with -o")
        write_golden(golden, path, format_)
        click.echo(f"wrote {path}" if several else _instructions(golden, path))


def _of_cases(entries: list[Entry], max_gib: float) -> Iterator["Golden"]:
    from ..goldens.make import golden_of

    for done, entry in enumerate(entries):
        with working_on(entry.name, done, len(entries)):
            golden = golden_of(entry.case, entry.name, max_gib)
        yield golden


def _of_own_inputs(path: Path, dtype: str | None, max_gib: float) -> Iterator["Golden"]:
    from ..formats.reading import open_tensors
    from ..formats.result_file import own_golden

    with working_on(str(path)), open_tensors(path) as tensors:
        golden = own_golden(path, tensors, dtype, max_gib)
    yield golden


def _write_replay(goldens: Iterator["Golden"], folder: Path) -> None:
    from ..formats.ttk_replay import ReplayFolder, obstacle

    replay, written = ReplayFolder(folder), 0
    try:
        for golden in goldens:
            if reason := obstacle(golden):
                complain(f"{golden.name}: {reason}", "left out")
            else:
                click.echo(f"wrote {replay.add(golden)}")
                written += 1
    finally:
        if written:
            replay.write_table()
    if not written:
        raise InputError("TTK can replay none of these cases")
    words = [
        "-i",
        str(replay.table),
        "--plugin",
        "attention/compressor/tests/assets",
        "--manual-data-dirs",
        str(folder),
    ]
    click.echo(f"wrote {replay.table}; replay it with: python3 -m ttk aclnn {shlex.join(words)} -o result.csv")


def _expanded(output: str) -> Path:
    try:
        return Path(output).expanduser()
    except RuntimeError:
        raise InputError(f"cannot write {output}: there is no such home folder") from None


def _destination(output: str | None, name: str, format_: str | None, several: bool) -> Path:
    from ..formats.writing import file_name

    own_name = file_name(name) if format_ == "bin" else f"{file_name(name)}.{format_ or 'npz'}"
    if output is None:
        return options.GOLDENS / own_name
    path = _expanded(output)
    if several and path.suffix in (".npz", ".safetensors"):
        raise InputError(f"-o is {output}, but for several cases it must be a folder")
    return path / own_name if several or (format_ != "bin" and (path.is_dir() or output.endswith("/"))) else path


def _instructions(golden: "Golden", path: Path) -> str:
    call, calls = golden.calls[0], len(golden.calls)
    arrays = {name: value for name, value in call.inputs.items() if getattr(value, "ndim", 0)}
    lines = [
        f"wrote {path} ({golden.dtype})",
        "  inputs:   " + ", ".join(f"{name} {list(value.shape)}" for name, value in arrays.items()),
    ]
    if calls > 1:
        lines.append(f"  {calls} calls: each one's keys begin with call0. to call{calls - 1}., in the results too")
    for part, names in RESULT_SETS.items():
        shapes = {name: ", ".join(map(str, call.required_shape(name))) for name in names if name in golden.result_names}
        if shapes:
            described = ", ".join(f"{name} {call.dtype(name)} [{shape}]" for name, shape in shapes.items())
            lines.append(f"  {part + ':':<9} {described.replace(', kv_cache_out', ' or kv_cache_out')}")
    check = ["compressor-ref", "check", "out.npz", "--golden", str(path)]
    return "\n".join([*lines, f"  save any whole set of results under those names, then: {shlex.join(check)}"])
