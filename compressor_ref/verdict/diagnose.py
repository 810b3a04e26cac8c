"""Why a result failed. A wrong name is worse than none, so a fault is named only if it reproduces the whole result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..names import ALLOWANCES, RESULT_SETS
from ..reference.arrays import widen
from ..reference.backward import GradStages, products
from ..reference.call import Call, Tokens
from .expect import BY_OUTPUT_ROW, Expected, expect
from .faults import FAULTS, Fault
from .judge import Finding, Judge
from .probe import SEPARABLE, Probe
from .symptoms import constant, symptoms

if TYPE_CHECKING:
    from .report import Report

BUDGET = 5.0  # in `_cost`'s estimate of seconds on two cores. It is not a clock, so every machine says the same.
RUN_COST = 1e-4  # of a turn of the reference's loop, however narrow its rows
BACKWARD = RESULT_SETS["backward"]


@dataclass
class Diagnosis:
    faults: list[Fault] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)  # values of --allow, each of which makes it pass
    symptoms: list[str] = field(default_factory=list)
    complete: bool = True  # false if the case was too large to try everything

    def lines(self) -> list[str]:
        lines = [f"matches a known fault: {fault.sentence} ({fault.name}; {fault.source})" for fault in self.faults]
        for option in self.allow:
            what = " and ".join(ALLOWANCES[name] for name in option.split(","))
            lines.append(f"passes with --allow {option}: use that only if the kernel is meant to have {what}")
        if not lines and not self.complete:
            lines.append("too large to try every known fault; for a name, reproduce it with fewer tokens")
        return lines + self.symptoms


@np.errstate(all="ignore")
def diagnose(report: "Report") -> Diagnosis:
    diagnosis = Diagnosis()
    search = _Search(report)
    if search.wrong:
        diagnosis.faults = search.faults()
        if diagnosis.faults:
            diagnosis.allow = [search.option([each.allowance]) for each in diagnosis.faults if each.allowance]
        elif report.rule == "bounds":
            diagnosis.allow = search.allowances()
        diagnosis.complete = search.complete
    if not diagnosis.faults:
        diagnosis.symptoms = list(symptoms(report))
    return diagnosis


def _cost(call: Call) -> float:
    passes, tokens, width = 1 + 2 * (call.d_cmp_kv is not None), len(call.walk.used_tokens), 2 * call.walk.width
    hidden = call.source.x.shape[1] if isinstance(call.source, Tokens) else 0
    elements = (tokens + width) * hidden + 5 * tokens * width
    return 1e-3 + passes * (1e-11 * tokens * width * hidden + 2e-9 * elements + RUN_COST * len(call.walk.runs))


class _Search:
    def __init__(self, report: "Report") -> None:
        self.report, self.golden, self.results = report, report.golden, report.judge.results
        self.left, self.complete = BUDGET, True
        # An output that is missing, or has the wrong shape, has no values to reproduce.
        unread = {finding.name for finding in report.failures if not finding.located}
        self.wrong = [finding for finding in report.failures if finding.name not in unread]
        self.failed = {finding.name for finding in self.wrong}
        judged = [name for name, status in report.statuses.items() if status != "not_checked" and name not in unread]
        # The backward is a kernel of its own, and may have been fed right saved tensors.
        self.backward = bool(self.failed & set(BACKWARD))
        self.judged = [name for name in judged if self.backward or name not in BACKWARD]
        self.calls = [
            each if self.backward else replace(each, call=replace(each.call, d_cmp_kv=None))
            for each in self.golden.expected
        ]

    def _paid(self, calls: Iterator[Expected]) -> Iterator[tuple[int, Expected | None]]:
        """The calls as long as the budget lasts, and then None."""
        for index, each in enumerate(self.calls):
            if _cost(each.call) > self.left:
                self.complete = False
                yield index, None
                return
            self.left -= _cost(each.call)
            yield index, next(calls)

    def _findings(self, judge: Judge, index: int, expected: Expected) -> Iterator[Finding]:
        names = sorted(self.judged, key=lambda name: name not in self.failed)
        return (judge.finding(index, name, expected, quick=True) for name in names)

    def faults(self) -> list[Fault]:
        if self.report.rule == "cann" and not self._fails_the_bounds():
            return []
        if any(finding.unjudged and finding.name in self.failed for finding in self.report.findings):
            return []  # bounds that say little would let almost any fault match
        of_results = [fault for fault in FAULTS.values() if self.failed <= set(fault.touches)]
        named = []
        for fault in (*of_results, *self._suspects()):
            if self._reproduces(fault):
                named.append(fault)
                self.left = min(self.left, BUDGET / 5)  # others that give the same result are worth less waiting
        return named

    def _suspects(self) -> list[Fault]:
        """The faults that are worth a whole run, the likeliest first."""
        suspects = [fault for fault in FAULTS.values() if not fault.change_results]
        if not self.backward:
            suspects = [fault for fault in suspects if fault.grad_stages == GradStages()]
        first, rope = self.calls[0], self.calls[0].call.rope
        pooling = sum(bool(span.groups) for span in first.call.walk.spans)
        if max(_cost(first.call), len(suspects) * RUN_COST * pooling) > BUDGET:
            self.complete = False
            return []
        if len(self.calls) > 1:
            return suspects
        if name := next((name for name in SEPARABLE if name in self.failed and not (rope and name == "cmp_kv")), None):
            probe = self._probe(name)
            shares = {fault.name: _share_left(probe, fault) for fault in suspects}
            return sorted((each for each in suspects if shares[each.name] <= 0.25), key=lambda each: shares[each.name])
        if "d_ape" in self.judged:  # it passed, so the row gradients are right
            return [fault for fault in suspects if fault.grad_stages.products is not products]
        return sorted(suspects, key=lambda fault: not _changes_rope(fault, first.call))

    def _probe(self, name: str) -> Probe:
        finding = next(finding for finding in self.wrong if finding.name == name)
        comparison, _ = Judge(self.results).comparison(0, name, self.golden.expected[0])
        if finding.misfit:
            row, column = finding.misfit.row, finding.misfit.column
        else:
            row = int(finding.stray_rows[0])
            column = int(np.argmax(widen(comparison.got[row]) != comparison.expected[row]))
        return Probe(self.calls[0], self.golden.cache, name, comparison, row, column)

    def _reproduces(self, fault: Fault) -> bool:
        judge = Judge(self.results, strict=True)
        try:
            calls = fault.run(self.calls, self.golden.cache, self.golden.premises(self.results.allow))
            changed = False
            for index, expected in enumerate(calls) if fault.change_results else self._paid(calls):
                if expected is None or not self._unwritten_rows_fit(index, expected):
                    return False
                changed |= expected is not self.calls[index]
                if not changed and index >= self.wrong[0].call:
                    return False
                if fault.blank:
                    expected = self._filled(expected, fault)
                if any(finding.failed for finding in self._findings(judge, index, expected)):
                    return False
        except InputError:
            return False
        return True

    def _fails_the_bounds(self) -> bool:
        """CANN's rule also fails correct kernels, which any fault without an effect would reproduce."""
        judge = Judge(self.results)
        return any(
            finding.failed
            for index, expected in enumerate(self.calls)
            for finding in self._findings(judge, index, expected)
        )

    def _unwritten_rows_fit(self, index: int, expected: Expected) -> bool:
        """Rows that the fault never writes must look unwritten."""
        rows = np.flatnonzero(self.calls[index].call.walk.valid_rows & ~expected.call.walk.valid_rows)
        names = [name for name in BY_OUTPUT_ROW if name in self.judged and rows.size]
        return all(constant(self.results.table(index, name)[rows]) for name in names)

    def _filled(self, expected: Expected, fault: Fault) -> Expected:
        """Unwritten memory holds one value throughout, whichever the backend filled it with."""
        misfit = self.wrong[0].misfit
        fill = np.float32(misfit.got if misfit else np.nan)
        values = {
            name: np.where(np.isnan(each), fill, each)
            for name, each in expected.values.items()
            if name in fault.touches
        }
        return replace(expected, values=expected.values | values)

    def option(self, names: Iterable[str]) -> str:
        return ",".join(sorted({*self.results.allow, *names}))

    def allowances(self) -> list[str]:
        """The smallest sets of further roundings that make the result pass."""
        right = {finding.name for finding in self.report.findings if finding.values} - self.failed
        if "cmp_kv" in right and self.failed <= set(BACKWARD):
            return []  # they are all roundings of the forward
        ruled_out = {*self.results.allow, *(() if self.calls[0].call.rope else ["rope"])}
        if "state_cache_out" in right:
            ruled_out |= {"projections", "cache"}
        choices = [name for name in ALLOWANCES if name not in ruled_out]
        self.left = max(self.left, BUDGET / 2)
        if not choices or not self._passes(choices):
            return []
        for count in range(1, len(choices)):
            if passing := [self.option(each) for each in combinations(choices, count) if self._passes(each)]:
                return passing
        return [self.option(choices)]

    def _passes(self, names: Iterable[str]) -> bool:
        allow = self.results.allow | set(names)
        judge = Judge(replace(self.results, allow=allow))
        calls = expect(
            [each.call for each in self.calls], self.golden.cache, self.golden.saved, self.golden.premises(allow)
        )
        return all(
            expected is not None
            and all(
                finding.status == "pass" or (finding.status == "not_checked" and finding.name not in self.failed)
                for finding in self._findings(judge, index, expected)
            )
            for index, expected in self._paid(calls)
        )


def _share_left(probe: Probe, fault: Fault) -> float:
    try:
        return probe.share_left(fault)
    except InputError:
        return 1.0


def _changes_rope(fault: Fault, call: Call) -> bool:
    try:
        return fault.change_call is not None and fault.change_call(call).rope is not call.rope
    except InputError:
        return False
