"""The headline of docs/verdict.md: damages a plain kernel mechanically, and runs the catalogue on each mutant.

It takes a few minutes on two cores, and 6 GB of memory.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # there is a process for each core

import multiprocessing
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from measure import TOY
from mutate import mutants
from survivors import why_it_is_right

from compressor_ref.backend import call_backend
from compressor_ref.cases.selection import Selection
from compressor_ref.cases.size import case_elements
from compressor_ref.checking import report_on
from compressor_ref.goldens.make import golden_of
from compressor_ref.verdict.method import Method

SECONDS_FOR_A_CASE = 30  # a mutant that takes longer hangs, which `run` fails


def goldens(*patterns, tags=(), **changes):
    entries = sorted(Selection(patterns, tags, changes=changes).entries(), key=lambda each: case_elements(each.case))
    return [golden_of(entry.case, entry.name) for entry in entries[: 2 if TOY else None]]


def suites():
    """For each function of the kernel: the smoke cases, and all the cases that a user of that step runs."""
    smoke, quantized = goldens(tags="smoke"), goldens(tags="quantized")
    everything = goldens(tags="ring_last") + goldens() + ([] if TOY else goldens("*_past_15_bits", tags="large"))
    return {
        "forward": (smoke, everything),
        "backward": ([each for each in smoke if each.saved], [each for each in everything if each.saved]),
        "norm_and_rope": (goldens(tags="smoke", exit="rope"), goldens(tags="rope") + quantized),
        "quantize": ([], quantized),
    }


def hang(*_):
    raise TimeoutError


def first_failure(backend, suite):
    """How the first case that fails does so, or None."""
    for golden in suite:
        signal.alarm(SECONDS_FOR_A_CASE)
        try:
            if report_on(golden, call_backend(backend, golden), Method(), diagnosed=False).failures:
                return "wrong"
        except Exception:
            return "raised"
        finally:
            signal.alarm(0)
    return None


def fate(index):
    """Whether smoke catches the mutant, and how it fails, if it does."""
    backend, (smoke, everything) = MUTANTS[index].load()["backend"], SUITES[MUTANTS[index].function]
    with np.errstate(all="ignore"):
        in_smoke = first_failure(backend, smoke)
        return bool(in_smoke), in_smoke or first_failure(backend, everything)


def limit_worker():
    signal.signal(signal.SIGALRM, hang)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**32,) * 2)


def the_kernel_itself_passes(namespace):
    for name, (smoke, everything) in SUITES.items():
        assert first_failure(namespace["backend"], [*smoke, *everything]) is None, name


if __name__ == "__main__":
    SUITES = {name: suite for name, suite in suites().items() if name in sys.argv[1:] or not sys.argv[1:]}
    source = Path(__file__).with_name("plain_kernel.py").read_text(encoding="utf-8")
    MUTANTS = mutants(source, SUITES, the_kernel_itself_passes)[:: 150 if TOY else 1]
    counts = Counter()
    with multiprocessing.get_context("fork").Pool(initializer=limit_worker) as pool:
        for mutant, (in_smoke, failure) in zip(MUTANTS, pool.imap(fate, range(len(MUTANTS))), strict=True):
            reason = None if failure else why_it_is_right(mutant)
            counts[mutant.function, failure or ("right" if reason else "missed")] += 1
            counts[mutant.function, "smoke"] += in_smoke
            if not failure:
                print(
                    f"passes: {mutant.function}: {mutant.line}: {mutant.change}: {reason or 'NOT EXPLAINED'}",
                    flush=True,
                )
            elif not in_smoke and SUITES[mutant.function][0]:
                print(f"not in smoke: {mutant.function}: {mutant.change}", flush=True)
    print(f"\n{'':14} {'wrong values':>13} {'raised':>7} {'right':>6} {'missed':>7} {'in smoke':>9}")
    for name in SUITES:
        wrong, raised, right, missed, smoke = (
            counts[name, each] for each in ("wrong", "raised", "right", "missed", "smoke")
        )
        print(f"{name:14} {wrong:13} {raised:7} {right:6} {missed:7} {smoke:9}")
