"""The verdict, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import TYPE_CHECKING, Any

from ..names import call_prefix
from ..wording import counted
from .expect import Expected
from .judge import Finding, Judge, Status
from .locate import describe, index_of

if TYPE_CHECKING:
    from ..golden import Golden
    from .diagnosis import Diagnosis

_BY_SEVERITY: tuple[Status, ...] = ("fail", "missing", "pass", "not_checked")


@dataclass(frozen=True, repr=False)
class Report:
    golden: "Golden"
    judge: Judge
    expected: Sequence[Expected]  # as judged: `allow` changes the limits, and CANN's rule the values
    findings: Sequence[Finding]
    rule: str

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.failed]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something was judged."""
        return not self.failures and "pass" in self.statuses.values()

    @property
    def verdict(self) -> str:
        return "FAIL" if self.failures else "PASS" if self.passed else "NOT CHECKED"

    @property
    def statuses(self) -> dict[str, Status]:
        """For each output, its worst status over all calls."""
        seen = {(finding.name, finding.status) for finding in self.findings}
        return {name: next(each for each in _BY_SEVERITY if (name, each) in seen) for name in self.expected[0].values}

    @property
    def unjudged(self) -> int:
        return sum(finding.unjudged for finding in self.findings)

    @cached_property
    def diagnosis(self) -> "Diagnosis":
        """Worked out when a failed report is first shown."""
        from .diagnosis import diagnose

        return diagnose(self)

    def heading(self) -> str:
        notes = ["by CANN's rule"] * (self.rule == "cann")
        if self.judge.results.allow:
            notes.append(f"with --allow {','.join(sorted(self.judge.results.allow))}")
        if self.unjudged:
            notes.append(f"{counted(self.unjudged, 'value')} unjudged")
        return ", ".join([f"{self.verdict}  {self.golden.label}", *notes])

    def __repr__(self) -> str:
        return f"<Report {self.heading()}>"

    def __bool__(self) -> bool:
        return self.passed  # so that `assert check(...)` cannot pass by mistake

    def __str__(self) -> str:
        calls, failures, lines = len(self.expected), self.failures, []
        shown = failures[0].call if failures else max(self.findings, key=lambda finding: finding.unjudged).call
        if calls > 1 and failures:
            wrong = len({finding.call for finding in failures})
            ids = ", ".join(map(str, self.golden.calls[shown]["sequence_ids"][:16]))
            lines.append(f"call {shown} is the first that went wrong ({wrong} of {calls} did); its sequence ids: {ids}")
        if calls > 1 and not failures:
            lines += [
                f"{name:<16} pass  in all {calls} calls" for name, each in self.statuses.items() if each == "pass"
            ]
        for finding in self.findings:
            if finding.call == shown and (calls == 1 or failures or finding.unjudged):
                status = "FAIL" if finding.failed else "pass" if finding.status == "pass" else "----"
                for number, line in enumerate(describe(finding, self.expected[shown], self.rule)):
                    lines.append(f"{'' if number else f'{finding.name:<16} {status}':<21}  {line}")
        if unchecked := [name for name, status in self.statuses.items() if status == "not_checked"]:
            lines.append(f"not checked: {', '.join(unchecked)}")
        given = dict.fromkeys(name for members in self.judge.results.members for name in members)
        if extra := [name for name in given if name not in self.statuses]:
            lines.append(f"not checked, as the case does not have them: {', '.join(extra)}")
        if failures:
            lines += self.diagnosis.lines()
        return "\n  ".join([self.heading(), *lines])

    def as_json(self) -> dict[str, Any]:
        calls, failures = len(self.expected), self.failures
        outputs: dict[str, Any] = {
            name: {"status": status, "unjudged": sum(each.unjudged for each in self.findings if each.name == name)}
            for name, status in self.statuses.items()
        }
        outputs |= {call_prefix(each.call, calls) + each.name: self._finding_json(each) for each in self.findings}
        return {
            "case": self.golden.name,
            "golden": self.golden.path,
            "passed": self.passed,
            "rule": self.rule,
            "allow": sorted(self.judge.results.allow),
            "unjudged": self.unjudged,
            "first_failed_call": failures[0].call if failures else None,
            "outputs": outputs,
            "faults": [fault.name for fault in self.diagnosis.faults] if failures else [],
            "diagnosis": self.diagnosis.lines() if failures else [],
        }

    def _finding_json(self, finding: Finding) -> dict[str, Any]:
        expected, misfit = self.expected[finding.call], finding.misfit
        entry: dict[str, Any] = {
            "status": finding.status,
            "values": finding.values,
            "unjudged": finding.unjudged,
            "out_of_bounds": misfit.count if misfit else 0,
            "message": "; ".join(describe(finding, expected, self.rule)),
        }
        if misfit:
            numbers = {"got": misfit.got, "expected": misfit.expected, "allowed": misfit.allowed}
            worst = {key: number if isfinite(number) else str(number) for key, number in numbers.items()}
            entry["worst"] = {"index": index_of(expected, finding.name, misfit), **worst}
        return entry
