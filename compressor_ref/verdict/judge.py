"""Judges the calls of a golden in turn."""

import numpy as np

from .call_judge import CallJudge, Carried
from .evidence import Evidence
from .finding import Finding
from .submission import Submission

MOST_WRONG_CALLS = 16  # later calls build on these, so judging them would add nothing


@np.errstate(all="ignore")
def judge_calls(submission: Submission, judge_of_call: type[CallJudge]) -> tuple[list[Finding], Evidence | None]:
    """The findings, and the evidence of the first call that failed."""
    golden, calls = submission.golden, submission.golden.expected
    if submission.method.allow - {"rope"}:  # that one only bears on what follows the stored bounds
        calls = submission.reference.expect(golden.calls, golden.saved or golden.calls[0].has_backward)
    findings: list[Finding] = []
    evidence, wrong_calls, carried = None, 0, Carried({}, None)
    for index, expected in enumerate(calls):
        judge = judge_of_call(submission, index, expected, carried)
        own = [
            judge.finding(name) if due else Finding(index, name, "not_checked") for name, due in submission.due.items()
        ]
        findings += own
        if any(finding.failed for finding in own):
            evidence = evidence or judge.evidence()
            wrong_calls += 1
        if wrong_calls == MOST_WRONG_CALLS:
            break
        carried = judge.carried
    return findings, evidence
