"""From a golden and a kernel's results to a report."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .diagnosis.causes import Diagnosis
from .goldens.golden import Golden
from .operator.tensors import RESULT_ORDER
from .report.report import Report
from .verdict.finding import Finding
from .verdict.judge import CallJudge, Judge
from .verdict.method import Method


def check(
    golden: Golden,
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
    return report_on(golden, outputs, Method.of(only, allow, rule))


def report_on(golden: Golden, outputs: Mapping[str, Any], method: Method, diagnosed: bool = True) -> Report:
    judge = Judge(golden, outputs, method)
    if method.rule == "cann":
        from .verdict.cann import CannJudge

        findings = judge.findings(CannJudge)
    else:
        findings = judge.findings(CallJudge)
    if not any(finding.values or finding.failed for finding in findings):  # right shapes alone are no pass
        findings = [replace(finding, status="not_checked") for finding in findings]
    extra = tuple(
        name for name in RESULT_ORDER if name in judge.given and name not in (*judge.due, *golden.calls[0].inputs)
    )
    report = Report(golden.name, golden.label, golden.path, len(golden.calls), method, tuple(findings), extra=extra)
    if judge.evidence is None or not diagnosed:
        return report
    ids = tuple(golden.calls[judge.evidence.call].inputs["sequence_ids"][:16].tolist())
    return replace(report, diagnosis=_diagnosis(judge, findings, outputs), sequence_ids=ids)


def _diagnosis(judge: Judge, findings: list[Finding], outputs: Mapping[str, Any]) -> Diagnosis:
    from .diagnosis.diagnose import diagnose  # a passing check need not load the faults

    if judge.method.rule == "bounds":
        return diagnose(judge, findings)
    # CANN's rule fails some correct kernels, which any fault without an effect would reproduce.
    by_bounds = report_on(judge.golden, outputs, Method(judge.method.only))
    if by_bounds.passed:
        return Diagnosis(notes=("it passes the derived bounds",), symptom="CANN's rule alone fails it")
    return by_bounds.diagnosis
