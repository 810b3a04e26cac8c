import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..cases.catalogue import select
from ..errors import InputError
from ..names import FORMATS, GOLDENS, RESULT_SETS, choose
from . import options
from .output import working_on

if TYPE_CHECKING:
    from ..golden import Golden


@click.command("gen")
@options.selection
@click.option("--all", "everything", is_flag=True, help="Every case but the large ones.")
@options.settings
@click.option("--inputs", type=options.PATH, metavar="FILE", help="Your own inputs, in place of a case.")
@options.dtype
@click.option("--format", "format_", metavar="|".join(FORMATS), help="By default the suffix of -o decides, else npz.")
@click.option("-o", "--output", metavar="PATH", help=f"The golden, or a folder for several.  [default: {GOLDENS}/]")
@options.max_gib
def command(
    patterns: list[str],
    tags: list[str],
    exclude: list[str],
    target: str | None,
    everything: bool,
    changes: dict[str, Any],
    inputs: Path | None,
    dtype: str | None,
    format_: str | None,
    output: str | None,
    max_gib: float,
) -> None:
    """Write goldens: inputs, expected results and their bounds."""
    from ..files.finding import golden_of_own_inputs
    from ..files.reading import open_tensors
    from ..golden import golden_of

    chosen = format_ and choose("format", format_, FORMATS)
    if inputs:
        if patterns or tags or everything or changes:
            raise InputError("--inputs takes the place of a case, so it goes without --case, --tag, --all and --set")
        path = _destination(output, inputs.absolute().stem, chosen, several=False)
        if path.resolve() == inputs.resolve():
            raise InputError(f"the golden would replace {inputs}, its own source; choose another path with -o")
        with working_on(str(inputs)):
            golden = golden_of_own_inputs(inputs, open_tensors(inputs), dtype)
            golden.save(path, chosen)
        click.echo(_instructions(golden, path))
        return
    if not (patterns or tags or everything):
        raise InputError("say what to write: --case NAME, --tag TAG, --all or --inputs FILE; `list` shows the cases")
    if dtype:
        raise InputError(f"--dtype is for --inputs; for a case, write --set dtype={dtype}")
    cases = options.variants(select(patterns, tags, exclude, target, skipped_by_default=["large"]), changes, max_gib)
    several = len(cases) > 1 or bool(tags or everything)
    for done, (name, case) in enumerate(cases.items()):
        path = _destination(output, name, chosen, several)
        with working_on(name, done, len(cases)):
            golden = golden_of(case, name, max_gib)
            golden.save(path, chosen)
        click.echo(f"wrote {path}" if several else _instructions(golden, path))


def _destination(output: str | None, name: str, format_: str | None, several: bool) -> Path:
    file_name = name if format_ == "bin" else f"{name}.{format_ or 'npz'}"
    if output is None:
        return Path(GOLDENS, file_name)
    path = Path(output).expanduser()
    if several and path.suffix in (".npz", ".safetensors"):
        raise InputError(f"-o is {output}, but for several cases it must be a folder")
    return path / file_name if several or (format_ != "bin" and (path.is_dir() or output.endswith("/"))) else path


def _instructions(golden: "Golden", path: Path) -> str:
    from ..verdict.expect import precision

    first, calls = golden.expected[0], len(golden.expected)
    arrays = {name: value for name, value in golden.calls[0].items() if getattr(value, "ndim", 0)}
    lines = [
        f"wrote {path} ({golden.dtype})",
        "  inputs:   " + ", ".join(f"{name} {list(value.shape)}" for name, value in arrays.items()),
    ]
    if calls > 1:
        lines.append(f"  {calls} calls: each one's keys begin with call0. to call{calls - 1}., in the results too")
    for set_name, names in RESULT_SETS.items():
        wanted = (name for name in names if name in first.values)
        described = [f"{name} {precision(name, first.call.io)} {list(first.values[name].shape)}" for name in wanted]
        lines += [f"  {set_name + ':':<9} {', '.join(described)}"] * bool(described)
    check = ["compressor-ref", "check", "out.npz", "--golden", str(path)]
    return "\n".join([*lines, f"  save any whole set of results under those names, then: {shlex.join(check)}"])
