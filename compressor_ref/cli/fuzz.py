import shlex
import sys
from collections import Counter
from importlib.util import find_spec
from random import Random

import click

from ..base.errors import InputError
from ..cases.selection import Selection, reproducer
from ..verdict.method import Method
from . import options
from .output import WRONG, working_on
from .run import as_text


@click.command("fuzz")
@options.hosting
@click.option("--examples", type=click.IntRange(1), default=300, show_default=True, help="How many batches to draw.")
@click.option("--seed", type=int, help="Draw the same batches as an earlier run.")
@options.selection("patterns", "tags", "exclude")
@options.method
def command(hosting: options.Hosting, examples: int, seed: int | None, selection: Selection, method: Method) -> None:
    """Try a backend on random edge batches of the sizes that devices take, and shrink a failure.

    --set fixes a field that would be drawn.
    """
    if not find_spec("hypothesis"):
        raise InputError("fuzz needs Hypothesis: pip install hypothesis")
    seed = Random().randrange(10**6) if seed is None else seed
    with hosting.host() as host:
        from ..runner.fuzzing import fuzz
        from ..runner.session import Session

        runs, smallest = fuzz(Session(host, method, progress=working_on), selection, examples, seed)
    if smallest is None:
        counts = Counter(run.outcome.status for run in runs)
        if not counts["pass"]:
            raise InputError(f"nothing was checked: all {len(runs)} batches were skipped or inconclusive")
        # A batch whose data cannot tell was a poor draw, and says nothing against the kernel.
        click.echo(f"PASS  {counts['pass']} batches passed, {len(runs) - counts['pass']} skipped (--seed {seed})")
        return
    words = [*hosting.as_words(), *method.as_words()]
    if smallest.needs:
        again = [
            "compressor-ref",
            "fuzz",
            *words,
            *selection.as_words([]),
            "--examples",
            str(examples),
            "--seed",
            str(seed),
        ]
        lines = ["it fails only among other batches:", shlex.join(again)]
    else:
        lines = [f"shrunk in {len(runs)} runs (--seed {seed}); the smallest failing case:"]
        lines += [reproducer(each, "fuzz", smallest.entry.case) for each in (["gen"], ["run", *words])]
    click.echo(as_text("fuzz", smallest.outcome, lines))
    sys.exit(WRONG)
