"""Judging a failed result again, against other expectations and within a budget."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ...names import RESULT_SETS
from ...reference.call import Call, Tokens
from ..expect import Expected
from ..judge import Finding, Judge

if TYPE_CHECKING:
    from ..report import Report

BUDGET = 5.0  # in `cost`'s estimate of seconds on two cores. It is not a clock, so every machine says the same.
RUN_COST = 1e-4  # of a turn of the reference's loop, however narrow its rows
BACKWARD = set(RESULT_SETS["backward"])


def cost(call: Call) -> float:
    passes, tokens, width = 1 + 2 * (call.d_cmp_kv is not None), len(call.walk.used_tokens), 2 * call.walk.width
    hidden = call.source.x.shape[1] if isinstance(call.source, Tokens) else 0
    elements = (tokens + width) * hidden + 5 * tokens * width
    return 1e-3 + passes * (1e-11 * tokens * width * hidden + 2e-9 * elements + RUN_COST * len(call.walk.runs))


class Retrial:
    def __init__(self, report: "Report") -> None:
        self.report, self.golden, self.results = report, report.golden, report.judge.results
        self.budget = self.left = BUDGET
        self.complete = True
        # An output that is missing, or has the wrong shape, has no values to reproduce.
        unread = {finding.name for finding in report.failures if not finding.located}
        self.wrong = [finding for finding in report.failures if finding.name not in unread]
        self.failed = {finding.name for finding in self.wrong}
        # The backward is a kernel of its own. If it passed, it may have been fed right saved tensors: leave it out.
        self.backward = bool(self.failed & BACKWARD)
        left_out = unread if self.backward else unread | BACKWARD
        self.judged = [name for name, each in report.statuses.items() if each != "not_checked" and name not in left_out]
        self.calls = [
            each if self.backward else replace(each, call=replace(each.call, d_cmp_kv=None))
            for each in self.golden.expected
        ]

    def affords(self, estimate: float) -> bool:
        self.complete &= estimate <= self.left
        return estimate <= self.left

    def paying_for(self, calls: Iterator[Expected]) -> Iterator[Expected | None]:
        """The calls, which are computed one by one, as long as the budget lasts. Then None."""
        for each in self.calls:
            if not self.affords(cost(each.call)):
                yield None
                return
            self.left -= cost(each.call)
            yield next(calls)

    def findings(self, judge: Judge, index: int, expected: Expected) -> Iterator[Finding]:
        """The outputs that failed come first, as they are the likeliest to fail again."""
        names = sorted(self.judged, key=lambda name: name not in self.failed)
        return (judge.finding(index, name, expected, quick=True) for name in names)
