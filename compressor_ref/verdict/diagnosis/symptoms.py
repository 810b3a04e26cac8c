"""What can be seen in a failed result that no known fault explains."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...reference.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, widen
from ...reference.call import Call
from ...wording import counted, in_brief
from ..compare import Comparison
from ..expect import BY_OUTPUT_ROW, BY_TOKEN, Expected
from ..judge import CACHE, Finding, Judge, Results
from ..locate import bad_columns, group_of_row, uses_history

if TYPE_CHECKING:
    from ..report import Report

# In the order in which an error travels.
STAGES = {
    CACHE: "the projections or the cache",
    "kv": "gathering the windows",
    "softmax_score": "the scores or their softmax",
    "cmp_kv": "pooling, or what follows it",
    "d_ape": "the row gradients",
    "d_kv_proj": "the row gradients",
    "d_score_proj": "the row gradients",
    "d_x": "the backward's products",
    "d_wkv": "the backward's products",
    "d_wgate": "the backward's products",
}
SAMPLE_ROWS = 64


def constant(values: Array) -> bool:
    """Whether it looks like memory that was filled and never written."""
    bits = widen(values).view(np.uint32)
    return bool((bits == bits.flat[0]).all())


def symptoms(report: "Report") -> Iterator[str]:
    index, judge = report.failures[0].call, report.judge
    expected = report.expected[index]
    findings = {finding.name: finding for finding in report.findings if finding.call == index}
    staged = [findings[name] for name in STAGES if name in findings]
    for finding in staged:
        mostly_wrong = finding.problem or (finding.misfit and 2 * finding.misfit.count > finding.values)
        if mostly_wrong and _wrong_sixteen_bits(judge.results, expected, finding):
            io = expected.call.io
            yield f"{finding.name} holds {io} bits read as {_other(expected.call)}; save them as uint16, or widen first"
            return
    wrong = [finding for finding in staged if finding.failed and finding.located]
    if not wrong:
        return
    first = wrong[0]
    right = [finding.name for finding in staged[: staged.index(first)] if finding.status == "pass"]
    yield f"the first stage that is wrong is {first.name}{f', after a right {right[-1]}' if right else ''}: " + (
        f"look at {STAGES[first.name]}" if right or first.name == CACHE else "earlier stages were not checked"
    )
    before = report.golden.cache if index == 0 else report.golden.expected[index - 1].values.get(CACHE)
    for finding in wrong:
        if finding is first or finding.name == "cmp_kv":
            comparison, _ = judge.comparison(index, finding.name, expected)
            yield from (f"{finding.name}: {each}" for each in _patterns(expected.call, finding, comparison, before))


def _other(call: Call) -> np.dtype[np.generic]:
    return FLOAT16 if call.io == BFLOAT16 else BFLOAT16


@np.errstate(all="ignore")
def _wrong_sixteen_bits(results: Results, expected: Expected, finding: Finding) -> bool:
    """Whether the result is right once its values, as the other 16-bit float, are taken for bits of io."""
    member, name = results.members[finding.call][finding.name], finding.name
    if name not in ("cmp_kv", "d_x", "d_wkv", "d_wgate") or expected.call.io == FLOAT32:
        return False
    if member.dtype is None or not (member.dtype == BFLOAT16 or member.dtype.kind == "f"):
        return False
    as_bits = replace(
        member, dtype=expected.call.io, read=lambda: member.read().astype(_other(expected.call)).view(expected.call.io)
    )
    members = [each | {name: as_bits} if index == finding.call else each for index, each in enumerate(results.members)]
    retried = Judge(replace(results, members=members)).findings(finding.call, expected, [name], quick=True)
    return any(each.status == "pass" and each.values for each in retried)


def _patterns(call: Call, finding: Finding, comparison: Comparison, before: Array | None) -> Iterator[str]:
    name, misfit = finding.name, finding.misfit
    if misfit is None:
        return
    rows = np.flatnonzero(misfit.by_row)
    got = widen(comparison.got[rows[:: len(rows) // 1024 + 1]])
    which = "it was" if len(rows) == len(comparison.rows) else "the wrong rows were"
    if name == CACHE and before is not None:
        old = before.reshape(-1, got.shape[1])[rows[:: len(rows) // 1024 + 1]]
        if np.array_equal(got, old, equal_nan=True):
            yield f"{which} never written, and still holds what the call was given"
            return
    if got.size > 1 and constant(got):
        yield f"{which} never written, it seems: every value is {got.flat[0]:g}"
        return
    if shift := _shift(comparison, rows):
        yield f"the wrong rows are shifted by {abs(shift)}: row i holds what belongs in row i{shift:+d}"
    if name in BY_OUTPUT_ROW and len(rows) < len(comparison.rows) and _only_with_history(call, rows):
        yield "only windows that used history are wrong"
    if name in BY_TOKEN and not np.isin(rows, call.walk.pooled_tokens).any():
        yield "only tokens in no finished window are wrong: a kernel must write zeros there"
    columns, width = bad_columns(call, name, misfit)
    band = columns[-1] - columns[0] + 1
    if band <= width * 0.75 and misfit.count >= 8 and len(columns) > band / 2:
        yield f"only a band of {counted(band, 'column')} is wrong: {in_brief(range(columns[0], columns[-1] + 1))}"


def _only_with_history(call: Call, rows: Array) -> bool:
    return all(uses_history(call, *group_of_row(call, row)) for row in rows)


@np.errstate(all="ignore")
def _shift(comparison: Comparison, wrong: Array) -> int:
    """k, if each wrong row i that has one holds the expected row i + k, within its bounds."""
    valid = comparison.rows
    probes = wrong[:: len(wrong) // 4 + 1]
    lead = comparison.expected[valid, :16]
    for probe in probes:
        distance = np.nan_to_num(np.abs(lead - widen(comparison.got[probe, :16])).sum(axis=1), nan=np.inf)
        shift = int(valid[distance.argmin()] - probe)
        sources = np.intersect1d(wrong + shift, valid)
        if shift and 2 * len(sources) >= len(wrong) and comparison.expected[sources[0]].any():
            sample = sources[:: len(sources) // SAMPLE_ROWS + 1]
            moved = np.zeros(comparison.expected.shape, np.float32)
            moved[sample] = comparison.got[sample - shift]
            if replace(comparison, got=moved, rows=sample, strict=True).tally(first_only=True).misfit is None:
                return shift
    return 0
