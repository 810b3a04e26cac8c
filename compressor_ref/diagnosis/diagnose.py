"""From the first call that failed to its causes. A wrong name is worse than none."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from ..bounds.assumptions import ALLOWANCES
from ..faults import FAULTS
from ..faults.fault import NO_FAULT, Fault, Faulty, FaultyNormRope, together
from ..faults.gradients import BACKWARD_STEPS
from ..faults.quantize import PLACING_STEPS
from ..operator.tensors import RESULTS
from ..verdict.evidence import Compared, ComparedBytes, Evidence
from ..verdict.finding import Finding
from ..verdict.submission import Submission
from . import formats, symptoms
from .backward import BackwardProbes
from .causes import Diagnosis, NamedFault
from .forward import ForwardProbes
from .pages import PageProbes
from .tail import TailProbes


@np.errstate(all="ignore")
def diagnose(submission: Submission, findings: Sequence[Finding], evidence: Evidence) -> Diagnosis:
    return _Failure(submission, findings, evidence).diagnosis()


class _Failure:
    def __init__(self, submission: Submission, findings: Sequence[Finding], evidence: Evidence) -> None:
        self.evidence, self.allow = evidence, submission.method.allow
        self.call, self.results = submission.golden.calls[evidence.call], submission.results[evidence.call]
        self.findings = {finding.name: finding for finding in findings if finding.call == self.evidence.call}
        self.passed = [name for name, finding in self.findings.items() if finding.status in ("pass", "inconclusive")]
        self.wrong = [name for name in RESULTS if name in self.evidence.wrong]  # the earliest stage first
        self.judged = [*self.passed, *self.wrong]
        self.rows: TailProbes | None = None
        self.pages: PageProbes | None = None

    def diagnosis(self) -> Diagnosis:
        if note := self._saved_wrongly():
            return Diagnosis(notes=(note,), symptom="results that were saved or converted wrongly")
        if not self.wrong:
            unread = next(finding for finding in self.findings.values() if finding.failed)
            return Diagnosis(symptom=f"{unread.name} is {'missing' if unread.status == 'missing' else 'malformed'}")
        first = self.wrong[0]
        stage = symptoms.first_stage(first, self.passed)
        nothing_written, unwritten = symptoms.never_written(self.call, self.evidence, first)
        if nothing_written and not self._another_gradient_is_written(first):
            return Diagnosis(notes=(stage, unwritten), symptom=f"{first} is never written")

        faults, roundings = self._backward_faults() if RESULTS[first].part == "backward" else self._forward_faults()
        named = tuple(NamedFault(fault.name, fault.sentence, fault.source) for fault in faults)
        allow = tuple(name for name in ALLOWANCES if name in roundings or name in self.allow) if roundings else ()
        notes = list(formats.other_settings(self.call, self.rows, self.pages)) if self.call.quantizer else []
        if named or allow or notes:
            return Diagnosis(named, allow, tuple(notes), notes[0] if notes else "")
        if first == "cmp_kv" and (note := formats.decoded_values(self.call, self.evidence, self.results)):
            return Diagnosis(notes=(note,), symptom="cmp_kv was quantised and decoded")
        notes = [stage, unwritten] if unwritten else [stage, *symptoms.patterns(self.call, self.evidence.wrong, first)]
        if "cmp_kv" in self.wrong[1:]:
            notes += symptoms.patterns(self.call, self.evidence.wrong, "cmp_kv")
        return Diagnosis(notes=tuple(notes), symptom=f"{first} is the first stage that is wrong")

    def _another_gradient_is_written(self, first: str) -> bool:
        """Then a constant one was computed: it underflowed, or a NaN spread."""
        gradients = (name for name in self.judged if RESULTS[name].part == RESULTS[first].part == "backward")
        return any(
            name in self.passed or not symptoms.never_written(self.call, self.evidence, name)[0] for name in gradients
        )

    def _saved_wrongly(self) -> str:
        call, evidence = self.call, self.evidence
        for name, finding in self.findings.items():
            note = ""
            if finding.status == "missing":
                note = formats.decoded_values(call, evidence, self.results) if call.quantizer else ""
            elif finding.misshapen:
                note = formats.format_of_width(call, self.results[name]) if name == "kv_rows" else ""
            elif finding.failed and call.dtype(name).itemsize == 2 and name not in self.wrong[1:]:
                compared = evidence.wrong.get(name)  # absent if it failed for its dtype
                got = compared.comparison.got if isinstance(compared, Compared) else self.results[name].read()
                note = symptoms.other_sixteen_bits(call, evidence.expected, name, got)
            if note:
                return note
        return ""

    def _candidates(self, backward: bool) -> list[Fault]:
        chosen = (fault for fault in FAULTS.values() if fault.steps.isdisjoint(BACKWARD_STEPS) != backward)
        return [fault for fault in chosen if fault.allowance not in self.allow and fault.bears_on(self.call)]

    def _backward_faults(self) -> tuple[list[Fault], set[str]]:
        if not self.call.backward_alone and "kv" not in self.evidence.expected.values:
            return [], set()
        probes = BackwardProbes(self.call, self.evidence, self.judged)
        return list(filter(probes.explained_by, self._candidates(backward=True))), set()

    def _forward_faults(self) -> tuple[list[Fault], set[str]]:
        """The faults that explain it, and the deliberate roundings that do."""
        explains = self._explainer()
        candidates = self._candidates(backward=False)
        # Those after pooling are cheap to try, since the pooled rows are known.
        faults = [fault for fault in candidates if not issubclass(fault.model, Faulty) and explains(fault)]
        faults = faults or [fault for fault in candidates if issubclass(fault.model, Faulty) and explains(fault)]
        if faults:
            return faults, {fault.allowance for fault in faults[:1] if fault.allowance}
        if self.rows and not self.rows.is_slight:
            return [], set()
        deliberate = [fault for fault in candidates if fault.allowance]
        for count in range(2, len(ALLOWANCES) + 1):
            for chosen in combinations(deliberate, count):
                names = {fault.allowance for fault in chosen if fault.allowance}
                if len(names) == count and explains(*chosen):
                    return [], names
        return [], set()

    def _explainer(self) -> Callable[..., bool]:
        call, evidence = self.call, self.evidence
        early = ForwardProbes(call, evidence, self.judged)
        compared = next(
            (evidence.wrong[name] for name in self.wrong if RESULTS[name].stage == RESULTS["cmp_kv"].stage), None
        )
        if call.norm_rope and isinstance(compared, Compared):
            self.rows = TailProbes(call, evidence, compared, self.allow)
        if isinstance(compared, ComparedBytes):
            self.rows = TailProbes(call, evidence, compared, self.allow) if compared.wrong.any() else None
            self.pages = None if compared.got.cache is None else PageProbes(call, evidence, compared)
        rows, pages = self.rows, self.pages

        def explains(*faults: Fault) -> bool:
            before_norm = _combined(tuple(fault.name for fault in faults if issubclass(fault.model, Faulty)))
            after = next((fault for fault in faults if not issubclass(fault.model, Faulty)), NO_FAULT)
            if early.any_wrong:
                if before_norm is NO_FAULT or not early.explained_by(before_norm):
                    return False
                return rows is None or rows.explained_by(before_norm, early.whole, after)
            if after.steps & PLACING_STEPS:
                return pages is not None and pages.explained_by(after.quantizer(call))
            if rows is None:
                return False
            if before_norm is not NO_FAULT and not early.may_change(before_norm, rows.rows, rows.pooled):
                return False
            if after is NO_FAULT or issubclass(after.model, FaultyNormRope):
                return rows.explained_by(before_norm, early.whole, after)
            return rows.encoded_by(after.quantizer(call))

        return explains


@cache
def _combined(names: tuple[str, ...]) -> Fault:
    if len(names) < 2:
        return FAULTS[names[0]] if names else NO_FAULT
    return together([FAULTS[name] for name in names])
