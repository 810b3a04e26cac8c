"""A report: plain data that pickles, with its text and its JSON."""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from ..base.wording import counted
from ..diagnosis.causes import Diagnosis
from ..operator.keys import call_prefix
from ..verdict.finding import BY_SEVERITY, Finding, Status
from ..verdict.method import Method

_MARKS = {"fail": "FAIL", "missing": "FAIL", "inconclusive": "????", "pass": "pass", "not_checked": "----"}


@dataclass(frozen=True, repr=False)
class Report:
    case: str
    label: str
    golden_path: str | None
    calls: int
    method: Method
    findings: tuple[Finding, ...]
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    extra: tuple[str, ...] = ()  # results that the case does not have
    sequence_ids: tuple[int, ...] = ()  # the first few of the first call that failed

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.failed]

    @property
    def statuses(self) -> dict[str, Status]:
        """For each output, its worst status over all calls."""
        seen = {(finding.name, finding.status) for finding in self.findings}
        names = dict.fromkeys(finding.name for finding in self.findings)
        return {name: next(status for status in BY_SEVERITY if (name, status) in seen) for name in names}

    @property
    def verdict(self) -> str:
        worst = min((finding.status for finding in self.findings), key=BY_SEVERITY.index)
        return {"missing": "FAIL", "not_checked": "NOT CHECKED"}.get(worst, worst.upper())

    @property
    def passed(self) -> bool:
        """Something was judged, and all of it is right."""
        return self.verdict == "PASS"

    @property
    def unjudged(self) -> int:
        return sum(finding.unjudged for finding in self.findings)

    @property
    def roundings(self) -> str:
        """Where the kernel rounds after pooling, as the call with the most rows shows it."""
        told = (finding for finding in self.findings if finding.roundings)
        return max(told, key=lambda finding: finding.values, default=self.findings[0]).roundings

    def __bool__(self) -> bool:
        return self.passed  # so that `assert check(...)` cannot pass by mistake

    def heading(self) -> str:
        parts = [f"{self.verdict}  {self.label}"]
        if self.method.rule == "cann":
            parts.append("by CANN's rule")
        if self.method.allow:
            parts.append(f"with --allow {','.join(sorted(self.method.allow))}")
        if self.unjudged:
            parts.append(f"{counted(self.unjudged, 'value')} unjudged")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<Report {self.heading()}>"

    def __str__(self) -> str:
        lines = self._several_calls() if self.calls > 1 else self._of_call(0)
        if unchecked := [name for name, status in self.statuses.items() if status == "not_checked"]:
            lines.append(f"not checked: {', '.join(unchecked)}")
        if self.extra:
            lines.append(f"not checked, as the case does not have them: {', '.join(self.extra)}")
        return "\n  ".join([self.heading(), *lines, *self.diagnosis.lines()])

    def _of_call(self, call: int) -> list[str]:
        return [
            line for each in self.findings if each.call == call for line in _lines(each.name, each.status, each.lines)
        ]

    def _several_calls(self) -> list[str]:
        if failures := self.failures:
            first, wrong, judged = failures[0].call, len({each.call for each in failures}), self.findings[-1].call + 1
            among = f"{wrong} of {judged} did" if judged == self.calls else f"{wrong} of the first {judged} did"
            ids = ", ".join(map(str, self.sequence_ids))
            return [
                f"call {first} is the first that went wrong ({among}); its sequence ids: {ids}",
                *self._of_call(first),
            ]
        if unclear := next((each for each in self.findings if each.status == "inconclusive"), None):
            return [f"call {unclear.call} is the first that is inconclusive", *self._of_call(unclear.call)]
        passed = (name for name, status in self.statuses.items() if status == "pass")
        lines = [line for name in passed for line in _lines(name, "pass", (f"in all {self.calls} calls",))]
        return [*lines, self.roundings] if self.roundings else lines

    def as_json(self) -> dict[str, Any]:
        failures = self.failures
        outputs: dict[str, Any] = {name: {"status": status, "unjudged": 0} for name, status in self.statuses.items()}
        for finding in self.findings:
            outputs[finding.name]["unjudged"] += finding.unjudged
        outputs |= {call_prefix(each.call, self.calls) + each.name: _finding_json(each) for each in self.findings}
        return {
            "case": self.case,
            "golden": self.golden_path,
            "passed": self.passed,
            "rule": self.method.rule,
            "allow": sorted(self.method.allow),
            "unjudged": self.unjudged,
            "first_failed_call": failures[0].call if failures else None,
            "outputs": outputs,
            "faults": [fault.name for fault in self.diagnosis.faults],
            "diagnosis": self.diagnosis.lines(),
        }


def _lines(name: str, status: Status, lines: tuple[str, ...]) -> list[str]:
    heads = [f"{name:<16} {_MARKS[status]}", *[""] * len(lines)]
    return [f"{head:<21}  {line}" for head, line in zip(heads, lines, strict=False)]


def _finding_json(finding: Finding) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "status": finding.status,
        "values": finding.values,
        "unjudged": finding.unjudged,
        "out_of_bounds": finding.out_of_bounds,
        "message": "; ".join(finding.lines),
    }
    if finding.worst:
        numbers = {name: getattr(finding.worst, name) for name in ("got", "expected", "allowed")}
        strict = {name: number if isfinite(number) else str(number) for name, number in numbers.items()}
        entry["worst"] = {"index": list(finding.worst.index), **strict}
    return entry
