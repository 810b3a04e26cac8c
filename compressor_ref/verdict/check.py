"""Checking a backend's results against a golden."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..names import result_names, verdict_method
from .cann import CannJudge, cann_expected
from .judge import Judge, Results
from .report import Report
from .results import results_by_call

if TYPE_CHECKING:
    from ..golden import Golden


class NothingToCheckError(InputError):
    """None of the outputs that the case has are among the results."""


def check(
    golden: "Golden",
    outputs: Mapping[str, Any],
    *,
    only: str | Iterable[str] | None = None,
    allow: str | Iterable[str] = (),
    rule: str = "bounds",
) -> Report:
    """Judges `outputs`, a mapping by result name.

    `only` picks outputs, `allow` accepts deliberate roundings, and `rule="cann"` applies CANN's acceptance rule in
    place of the derived bounds.
    """
    allowed, rule = verdict_method(allow, rule)
    results = Results(results_by_call(outputs, len(golden.expected)), golden.expected, allowed)
    due = results.due(result_names(only) if only else None)
    if not due:
        found = "--only picks none" if only else "the results hold none"
        raise NothingToCheckError(f"nothing to check: {found} of {', '.join(golden.expected[0].values)}")

    if rule == "cann":
        judge: Judge = CannJudge(results)
        expected = [cann_expected(results, index) for index in range(len(golden.expected))]
    else:
        judge = Judge(results)
        expected = list(golden.recompute(allowed) if allowed else golden.expected)
    findings = [finding for index, each in enumerate(expected) for finding in judge.findings(index, each, due)]
    return Report(golden, judge, expected, findings, rule)
