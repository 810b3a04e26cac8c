"""One case: runs the backend on it, and judges what comes back."""

from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal

from ..backend.calling import Results, call_by_call
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..base.wording import in_brief
from ..checking import report_on
from ..goldens.golden import Golden
from ..operator.keys import split_key
from ..operator.tensors import RESULT_SETS, RESULTS
from ..report.report import Report
from ..verdict.method import Method
from ..verdict.results import MismatchError, names_to_report, read_table, rows_in
from ..verdict.submission import NothingToCheckError
from .hosts import Host
from .reply import Trouble


@dataclass(frozen=True)
class Outcome:
    status: Literal["pass", "fail", "inconclusive", "skip"]
    report: Report | None = None
    note: str = ""  # the trouble, the reason for a skip, or how the repeats went
    cause: str = ""  # of a failure or a skip that the report does not explain
    identical: bool | None = None  # over the repeats

    def sets(self, judged: bool) -> set[str]:
        """The sets of results that the case has, and that the backend gave, or left out."""
        statuses = self.report.statuses if self.report is not None else {}
        given = {RESULTS[name].part for name, status in statuses.items() if status != "not_checked"}
        return given if judged else {part for part, names in RESULT_SETS.items() if statuses.keys() & names} - given


class _Stopped(Exception):
    def __init__(self, trouble: Trouble) -> None:
        self.trouble = trouble


def run_calls(host: Host, golden: Golden) -> tuple[list[Results], Trouble | None]:
    """The results of each call, up to the first that had trouble."""

    def one_call(arguments: dict[str, Any]) -> Results:
        if isinstance(reply := host.call(arguments), Trouble):
            raise _Stopped(reply)
        return reply

    done: list[Results] = []
    try:
        for results in call_by_call(one_call, golden, host.ready()):
            done.append(results)  # one by one, so that they are kept if a later call has trouble
    except _Stopped as stopped:
        return done, stopped.trouble
    return done, None


def try_case(host: Host, golden: Golden, method: Method, repeat: int = 1, diagnosed: bool = True) -> Outcome:
    """Only NotImplementedError skips a case that has something to check."""
    if method.only and not any(names_to_report(golden, set(), method.only).values()):
        return _skipped("--only picks none of its outputs")
    shown, failed, fingerprints = None, list[int](), set()
    for attempt in range(1, repeat + 1):
        calls, trouble = run_calls(host, golden)
        results = {key: values for each in calls for key, values in each.items()}
        if trouble:
            outcome = _troubled(golden, method, len(calls), results, trouble)
            return (
                outcome if attempt == 1 else replace(outcome, status="fail", note=f"repeat {attempt}: {outcome.note}")
            )
        outcome = _judged(golden, results, method, diagnosed and not failed)
        shown = shown if failed else outcome
        if outcome.status == "fail":
            failed.append(attempt)
        if repeat > 1:
            fingerprints.add(_fingerprint(golden, results))
    assert shown is not None
    if repeat == 1:
        return shown
    identical = len(fingerprints) == 1
    notes = [shown.note, f"{repeat} repeats, {'bit-identical' if identical else 'not bit-identical'}"]
    if failed:
        notes.append(f"failed: {in_brief(failed)}")
    return replace(shown, note="; ".join(filter(None, notes)), identical=identical)


def _skipped(reason: str) -> Outcome:
    return Outcome("skip", note=reason, cause=reason)


def _judged(golden: Golden, results: Results, method: Method, diagnosed: bool) -> Outcome:
    try:
        report = report_on(golden, results, method, diagnosed)
    except NothingToCheckError as error:
        return Outcome("fail", note=str(error), cause="it returned none of the case's results")
    if report.verdict == "NOT CHECKED":
        return _skipped("the outputs that are judged have no valid value")
    if report.verdict == "INCONCLUSIVE" and method.allow:
        return _skipped("with the roundings that --allow accepts, the case leaves no useful bound")
    return Outcome("fail" if report.failures else "pass" if report.passed else "inconclusive", report)


def _troubled(golden: Golden, method: Method, done: int, results: Results, trouble: Trouble) -> Outcome:
    note = f"call {done}: {trouble.text}" if len(golden.calls) > 1 else trouble.text
    if not trouble.not_implemented:
        return Outcome("fail", note=note, cause=trouble.cause)
    if done:  # a wrong call before it still counts
        earlier = _judged(
            replace(golden, calls=golden.calls[:done], expected=golden.expected[:done]), results, method, True
        )
        if earlier.status == "fail":
            return replace(earlier, note=note)
    return Outcome("skip", note=note, cause=trouble.cause)


def _fingerprint(golden: Golden, results: Results) -> bytes:
    """Of the results' bits, without the padding rows, which may hold anything."""
    digest = sha256()
    for key, values in sorted(results.items()):
        index, name = split_key(key)
        call = golden.calls[index or 0]
        if name in golden.result_names and RESULTS[name].rows == "R":
            with suppress(MismatchError, InputError):
                table = read_table(as_lazy(values), name, call)
                values = table[rows_in(table, call, call.exit_rows)]
        if name in golden.result_names:
            digest.update(values.tobytes())
    return digest.digest()
