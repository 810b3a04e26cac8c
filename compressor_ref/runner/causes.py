"""Groups the failures of a run by their cause."""

from collections import Counter
from collections.abc import Sequence

from ..cases.catalogue import Entry
from ..cases.size import case_elements
from .trial import Outcome


def by_cause(failures: Sequence[tuple[Entry, Outcome]]) -> dict[str, list[Entry]]:
    """The commonest cause first, and in each group the smallest case."""
    named = Counter(name for _, outcome in failures for name in _faults(outcome))
    groups: dict[str, list[Entry]] = {}
    for entry, outcome in sorted(failures, key=lambda failure: case_elements(failure[0].case)):
        groups.setdefault(_cause(outcome, named), []).append(entry)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _faults(outcome: Outcome) -> list[str]:
    return [] if outcome.report is None else [fault.name for fault in outcome.report.diagnosis.faults]


def _cause(outcome: Outcome, named: Counter[str]) -> str:
    if outcome.cause or outcome.report is None:
        return outcome.cause
    # Several faults may give the same result on one case. The one that most cases name is the likeliest.
    if faults := _faults(outcome):
        return max(faults, key=named.__getitem__)
    diagnosis = outcome.report.diagnosis
    return f"roundings that --allow {','.join(diagnosis.allow)} accepts" if diagnosis.allow else diagnosis.symptom
