"""Which known faults give a failed result. A wrong name is worse than none, so a fault must reproduce all of it."""

from dataclasses import replace

import numpy as np

from ...errors import InputError
from ...reference.arrays import widen
from ...reference.backward import GradStages, products
from ..expect import BY_OUTPUT_ROW, Expected
from ..faults import FAULTS, Fault
from ..judge import Judge
from .probe import SEPARABLE, Probe
from .retrial import RUN_COST, Retrial, cost
from .symptoms import constant


def matching_faults(retrial: Retrial) -> list[Fault]:
    if retrial.report.rule == "cann" and not _fails_the_bounds(retrial):
        return []  # that rule also fails correct kernels, which any fault without an effect would reproduce
    if all(finding.unjudged for finding in retrial.wrong):
        return []  # bounds that say little would let almost any fault match
    of_results = [fault for fault in FAULTS.values() if retrial.failed <= set(fault.touches)]
    named = []
    for fault in (*of_results, *_suspects(retrial)):
        if _reproduces(retrial, fault):
            named.append(fault)
            retrial.left = min(retrial.left, retrial.budget / 5)  # others with the same result are worth less waiting
    return named


def _fails_the_bounds(retrial: Retrial) -> bool:
    judge = Judge(retrial.results)
    return any(each.failed for call in enumerate(retrial.calls) for each in retrial.findings(judge, *call))


def _suspects(retrial: Retrial) -> list[Fault]:
    """The faults that are worth a whole run, the likeliest first."""
    suspects = [fault for fault in FAULTS.values() if not fault.change_results]
    if not retrial.backward:
        suspects = [fault for fault in suspects if fault.grad_stages == GradStages()]
    call = retrial.calls[0].call
    probing = len(suspects) * RUN_COST * sum(bool(span.groups) for span in call.walk.spans)
    if not retrial.affords(max(cost(call), probing)):
        return []
    if len(retrial.calls) > 1:
        return suspects
    separable = (name for name in SEPARABLE if name in retrial.failed and not (call.rope and name == "cmp_kv"))
    if name := next(separable, None):
        probe = _probe(retrial, name)
        shares = {fault.name: probe.share_left(fault) for fault in suspects}
        return sorted((fault for fault in suspects if shares[fault.name] <= 0.25), key=lambda each: shares[each.name])
    if "d_ape" in retrial.judged:  # it passed, so the row gradients are right
        return [fault for fault in suspects if fault.grad_stages.products is not products]
    return sorted(suspects, key=lambda fault: not fault.after_pooling)


def _probe(retrial: Retrial, name: str) -> Probe:
    finding = next(finding for finding in retrial.wrong if finding.name == name)
    comparison, _ = Judge(retrial.results).comparison(0, name, retrial.golden.expected[0])
    if finding.misfit:
        row, column = finding.misfit.row, finding.misfit.column
    else:
        row = int(finding.stray_rows[0])
        column = int(np.argmax(widen(comparison.got[row]) != comparison.expected[row]))
    return Probe(retrial.calls[0], retrial.golden.cache, name, comparison, row, column)


def _reproduces(retrial: Retrial, fault: Fault) -> bool:
    golden, judge = retrial.golden, Judge(retrial.results, strict=True)
    try:
        calls = fault.run(retrial.calls, golden.cache, golden.premises(retrial.results.allow))
    except InputError:
        return False
    for index, expected in enumerate(calls if fault.change_results else retrial.paying_for(calls)):
        if expected is None or not _unwritten_rows_fit(retrial, index, expected):
            return False
        if expected is retrial.calls[index] and index == retrial.wrong[0].call:
            return False  # the fault changed nothing here
        if fault.blank:
            expected = _filled(retrial, expected, fault)
        if any(finding.failed for finding in retrial.findings(judge, index, expected)):
            return False
    return True


def _unwritten_rows_fit(retrial: Retrial, index: int, expected: Expected) -> bool:
    """Rows that the fault never writes must look unwritten."""
    rows = np.flatnonzero(retrial.calls[index].call.walk.valid_rows & ~expected.call.walk.valid_rows)
    names = [name for name in BY_OUTPUT_ROW if name in retrial.judged and rows.size]
    return all(constant(retrial.results.table(index, name)[rows]) for name in names)


def _filled(retrial: Retrial, expected: Expected, fault: Fault) -> Expected:
    """Unwritten memory holds one value throughout, whichever the backend filled it with."""
    misfit = retrial.wrong[0].misfit
    fill = np.float32(misfit.got if misfit else np.nan)
    blank = {name: values for name, values in expected.values.items() if name in fault.touches}
    filled = {name: np.where(np.isnan(values), fill, values) for name, values in blank.items()}
    return replace(expected, values=expected.values | filled)
