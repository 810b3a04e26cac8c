import sys
from collections import Counter
from importlib.util import find_spec
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import click

from ..cases.catalogue import reproducer
from ..cases.fields import Case
from ..errors import InputError
from . import options
from .output import WRONG, working_on
from .run import as_text, verdict_words


@click.command("fuzz")
@click.argument("function", metavar="FILE.py:FUNC")
@click.option("--examples", type=click.IntRange(1), default=300, show_default=True, help="How many batches to draw.")
@click.option("--seed", type=int, help="Draw the same batches as an earlier run.")
@options.target
@options.settings
@options.verdict
def command(
    function: str,
    examples: int,
    seed: int | None,
    target: str | None,
    changes: dict[str, Any],
    **verdict: Any,
) -> None:
    """Try a backend on random edge batches within the device's limits, and shrink a failure.

    --set fixes a field that would be drawn.
    """
    if not find_spec("hypothesis"):
        raise InputError("fuzz needs Hypothesis: pip install hypothesis")
    import hypothesis
    from hypothesis.configuration import set_hypothesis_home_dir

    from ..backend import Outcome, load_backend, try_backend
    from ..cases.strategies import edge_cases
    from ..golden import golden_of

    verdict, backend = options.verdict_options(**verdict), load_backend(function)
    seed = Random().randrange(10**6) if seed is None else seed
    # Each case runs once, so that a backend with a race cannot confuse the shrinking.
    statuses: dict[Case, str] = {}
    failures: dict[Case, Outcome] = {}

    def fails(case: Case) -> bool:
        if case not in statuses:
            with working_on(f"{'shrinking' if failures else 'drawing'}: batch {len(statuses) + 1}"):
                outcome = try_backend(backend, golden_of(case, "fuzz"), **verdict)
            statuses[case] = outcome.status
            if outcome.status == "fail":
                failures[case] = outcome
        return case in failures

    settings = hypothesis.settings(max_examples=examples, database=None, deadline=None)
    with TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)  # not a .hypothesis in the user's folder
        try:
            smallest = hypothesis.find(
                edge_cases(target or "950", **changes), fails, settings=settings, random=Random(seed)
            )
        except hypothesis.errors.Unsatisfiable:
            raise InputError("no batch with those --set values is within the device's limits") from None
        except hypothesis.errors.NoSuchExample:
            counts = Counter(statuses.values())
            if not counts["pass"]:
                raise InputError(f"nothing was checked: all {counts['skip']} batches were skipped") from None
            click.echo(f"PASS  {counts['pass']} batches passed, {counts['skip']} skipped (--seed {seed})")
            return
    lines = [
        f"shrunk in {len(statuses)} runs (--seed {seed}); the smallest failing case:",
        reproducer(["gen"], "fuzz", smallest),
        reproducer(["run", function, *verdict_words(verdict)], "fuzz", smallest),
    ]
    click.echo(as_text("fuzz", failures[smallest], lines))
    sys.exit(WRONG)
