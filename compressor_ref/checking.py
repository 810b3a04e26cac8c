"""From a golden and a kernel's results to a report."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .diagnosis.causes import Diagnosis
from .goldens.golden import Golden
from .operator.tensors import RESULT_ORDER
from .report.report import Report
from .verdict.call_judge import CallJudge
from .verdict.judge import judge_calls
from .verdict.method import Method
from .verdict.submission import Submission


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
    submission = Submission(golden, outputs, method)
    if method.rule == "cann":
        from .verdict.cann import CannJudge

        findings, evidence = judge_calls(submission, CannJudge)
    else:
        findings, evidence = judge_calls(submission, CallJudge)
    if not any(finding.values or finding.failed for finding in findings):  # right shapes alone are no pass
        findings = [replace(finding, status="not_checked") for finding in findings]
    known = {*submission.due, *golden.calls[0].inputs}
    extra = tuple(name for name in RESULT_ORDER if name in submission.given - known)
    report = Report(golden.name, golden.label, golden.path, len(golden.calls), method, tuple(findings), extra=extra)
    if evidence is None or not diagnosed:
        return report
    from .diagnosis.diagnose import diagnose  # a passing check need not load the faults

    if method.rule == "cann":
        diagnosis = _diagnosis_by_bounds(golden, outputs, method)
    else:
        diagnosis = diagnose(submission, findings, evidence)
    ids = tuple(golden.calls[evidence.call].inputs["sequence_ids"][:16].tolist())
    return replace(report, diagnosis=diagnosis, sequence_ids=ids)


def _diagnosis_by_bounds(golden: Golden, outputs: Mapping[str, Any], method: Method) -> Diagnosis:
    """CANN's rule fails some correct kernels, which any fault without an effect would reproduce."""
    report = report_on(golden, outputs, Method(method.only))
    if report.passed:
        return Diagnosis(notes=("it passes the derived bounds",), symptom="CANN's rule alone fails it")
    return report.diagnosis
