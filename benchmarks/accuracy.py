"""The table of docs/verdict.md: how often each rule is wrong, on the default cases. It takes several minutes."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from measure import TOY, show
from support.kernels import KERNELS

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.cases.catalogue import CATALOGUE
from compressor_ref.checking import report_on
from compressor_ref.faults import FAULTS
from compressor_ref.faults.plant import Planter
from compressor_ref.testing import cases
from compressor_ref.verdict.method import Method

RULES = ("bounds", "cann")


def correct_results(golden):
    work = sum(call.layout.token_count for call in golden.calls) * golden.case.hidden * golden.case.head_dim
    for kernel in KERNELS.values():
        if work < 1e7 or not kernel.slow:
            yield call_backend(kernel, golden)


def judged(golden, results, rule):
    with np.errstate(all="ignore"):
        return report_on(golden, results, Method(rule=rule), diagnosed=False)


def main():
    runs, mistakes, outputs = Counter(), Counter(), Counter()
    for name in cases("stored_only") if TOY else cases():
        entry, golden = CATALOGUE[name], cr.generate(name)
        # CANN's tolerances were never meant for data far from 1, so those cases are counted apart.
        kind = "far from 1" if "range" in entry.tags else "with a backward" if golden.saved else "forward only"
        for results in correct_results(golden):
            runs[f"correct runs that failed, {kind}"] += 1
            for rule in RULES:
                report = judged(golden, results, rule)
                mistakes[f"correct runs that failed, {kind}", rule] += not report.passed
                outputs.update({(rule, kind, finding.name) for finding in report.failures})
        for fault in entry.catches:
            runs["faults that passed a case meant for them"] += 1
            results = Planter(golden).results(FAULTS[fault])
            for rule in RULES:
                mistakes["faults that passed a case meant for them", rule] += not judged(golden, results, rule).failures
    for what, count in sorted(runs.items()):
        show(what, *(f"{rule}: {mistakes[what, rule]} of {count}" for rule in RULES))
    for (rule, kind, output), count in sorted(outputs.items()):
        print(f"{rule}, {kind}: {output} failed in {count} correct runs")


if __name__ == "__main__":
    main()
