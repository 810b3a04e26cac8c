"""Draws batches until a backend fails one, and shrinks that."""

from random import Random
from tempfile import TemporaryDirectory

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir

from ..base.errors import InputError
from ..cases.catalogue import Entry
from ..cases.fields import Case
from ..cases.selection import Selection
from ..cases.strategies import ANY_DEVICE, edge_cases
from .session import Run, Session, with_omissions


def fuzz(session: Session, selection: Selection, examples: int, seed: int) -> tuple[list[Run], Run | None]:
    """Every run, and the smallest that failed. Its `needs` say whether it fails only among the others."""
    # Each case runs once, so that a backend with a race cannot confuse the shrinking.
    runs: dict[Case, Run] = {}

    def fails(case: Case) -> bool:
        if case not in runs:
            shrinking = any(run.failed for run in runs.values())
            if len(runs) >= examples and not shrinking:
                return False
            with session.progress(f"{'shrinking' if shrinking else 'drawing'}: batch {len(runs) + 1}", 0, 1):
                runs[case] = session.one(Entry("fuzz", (), "", (), case), diagnosed=False)
        return runs[case].failed

    # About a third of the draws repeat an earlier batch.
    settings = hypothesis.settings(max_examples=2 * examples, database=None, deadline=None)
    strategy = edge_cases(selection.target or ANY_DEVICE, selection.model, **selection.changes)
    with TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)  # not a .hypothesis in the user's folder
        try:
            smallest = runs[hypothesis.find(strategy, fails, settings=settings, random=Random(seed))]
        except hypothesis.errors.Unsatisfiable:
            raise InputError("no batch with those --set values is within the device's limits") from None
        except hypothesis.errors.NoSuchExample:
            everything = list(runs.values())
            judged = (with_omissions(run, everything, session.method) for run in everything)
            return everything, next((run for run in judged if run.failed), None)
    # The first failure had no other before it, so it cannot be the result of another's damage.
    first = next(run for run in runs.values() if run.failed)
    for suspect in (smallest, first):
        session.host.stop()
        if (alone := session.one(suspect.entry)).failed:
            return list(runs.values()), alone
    return list(runs.values()), first._replace(needs=tuple(entry for entry, _ in first.earlier))
