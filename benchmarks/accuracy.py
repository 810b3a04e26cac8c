"""The table of docs/verdict.md: how often each rule is wrong, on the default cases."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from compressor_ref.reference.arrays import rounded
from compressor_ref.verdict.faults import FAULTS, Fault
from compressor_ref.verdict.plant import planted
from measure import TOY
from support.kernels import KERNELS

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.cases.catalogue import select

RULES = ("bounds", "cann")


def rounding_its_row_gradients(fault):
    """As CANN's kernel does. Its rule fails any kernel that does not, which would count as catching the fault."""
    products = fault.grad_stages.products
    if fault.name == "row_gradients_truncated":
        return fault
    stages = replace(fault.grad_stages, products=lambda call, x, rows: products(call, x, rounded(rows, call.io)))
    return replace(fault, grad_stages=stages)


def faulty_results(golden):
    """Of each fault that changes any bit of them."""
    faultless = rounding_its_row_gradients(Fault("none", "", ""))
    base = replace(golden, expected=[
        replace(each, limits=own.limits)
        for each, own in zip(faultless.run(golden.expected, golden.cache, None), golden.expected, strict=True)
    ])  # fmt: skip
    right = planted(golden, faultless)
    for fault in FAULTS.values():
        try:
            results = planted(base, rounding_its_row_gradients(fault))
        except cr.InputError:
            continue
        if not all(np.array_equal(results[key], right[key], equal_nan=True) for key in right):
            yield fault, results


def main():
    for data in ("as in the catalogue", "normal"):
        runs, wrong, missed = Counter(), Counter(), Counter()
        for entry in select(["stored_only"] if TOY else []):
            golden = cr.generate(entry.name, **{"data": data} if data == "normal" else {})
            tokens = sum(each.call.walk.token_count for each in golden.expected)
            trials = [
                ("correct", "", call_backend(each, golden))
                for each in KERNELS.values()
                if not each.slow or tokens * entry.case.hidden * entry.case.head_dim < 1e7
            ]
            for fault, results in faulty_results(golden):
                trials += [
                    (kind, fault.name, results) for kind in ["faulty", "meant"][: 1 + (fault.name in entry.catches)]
                ]
            for kind, name, results in trials:
                runs[kind] += 1
                for rule in RULES:
                    mistaken = cr.check(golden, results, rule=rule).passed != (kind == "correct")
                    wrong[kind, rule] += mistaken
                    missed[name] += mistaken and (kind, rule) == ("faulty", "bounds")
        for rule in RULES:
            print(f"data {data}, {rule}:", *(f"{kind} {wrong[kind, rule]} of {runs[kind]};" for kind in runs))
        print("  the bounds passed:", dict(+missed), flush=True)


if __name__ == "__main__":
    main()
