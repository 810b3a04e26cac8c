"""Which `--allow` would make a failed result pass."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations

from ...names import ALLOWANCES
from ..expect import expect
from ..judge import Judge
from .retrial import BACKWARD, Retrial


def as_option(retrial: Retrial, names: Iterable[str]) -> str:
    return ",".join(sorted({*retrial.results.allow, *names}))


def passing_allowances(retrial: Retrial) -> list[str]:
    """The smallest sets of further roundings that do it, leaving out those that a right output disproves."""
    right = {finding.name for finding in retrial.report.findings if finding.values} - retrial.failed
    if "cmp_kv" in right and retrial.failed <= BACKWARD:
        return []  # they are all roundings of the forward
    ruled_out = {*retrial.results.allow, *(() if retrial.calls[0].call.rope else ["rope"])}
    if "state_cache_out" in right:
        ruled_out |= {"projections", "cache"}
    choices = [name for name in ALLOWANCES if name not in ruled_out]
    retrial.left = max(retrial.left, retrial.budget / 2)
    if not choices or not _passes(retrial, choices):
        return []
    for count in range(1, len(choices)):
        if passing := [each for each in combinations(choices, count) if _passes(retrial, each)]:
            return [as_option(retrial, each) for each in passing]
    return [as_option(retrial, choices)]


def _passes(retrial: Retrial, names: Iterable[str]) -> bool:
    golden, allow = retrial.golden, retrial.results.allow | set(names)
    judge = Judge(replace(retrial.results, allow=allow))
    calls = expect([each.call for each in retrial.calls], golden.cache, golden.saved, golden.premises(allow))
    for index, expected in enumerate(retrial.paying_for(calls)):
        if expected is None:
            return False
        for finding in retrial.findings(judge, index, expected):
            if finding.failed or (finding.status == "not_checked" and finding.name in retrial.failed):
                return False
    return True
