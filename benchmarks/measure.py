"""Timing helpers. Every figure is a ratio of two things measured in turn, in one run."""

import os
import subprocess
import sys
import time

# The tests run the benchmarks at toy sizes, to see that they work. The figures then mean nothing.
TOY = bool(os.environ.get("BENCHMARK_TOY_SIZES"))


def ratio(work, other, runs=5):
    """Of their shortest times. They take turns, so that a slow moment hits them alike."""
    times = [], []
    for _ in range(1 if TOY else runs):
        for each, taken in zip((work, other), times, strict=True):
            began = time.perf_counter()
            each()
            taken.append(time.perf_counter() - began)
    return f"{min(times[0]) / min(times[1]):.2f} ({1000 * min(times[0]):.0f} ms)"


def scaled(count):
    return max(4, count // 128) if TOY else count


def python(*words, cwd=None, status=0):
    """Runs a Python process, and returns its peak memory in bytes."""
    process = subprocess.Popen([sys.executable, *map(str, words)], cwd=cwd, stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        raise SystemExit(f"{words} ended with status {process.returncode}")
    return usage.ru_maxrss * 1024


def command(*words, **options):
    return python("-m", "compressor_ref", *words, **options)


def show(what, *figures):
    print(f"{what:80}", *(f"{figure:>26}" for figure in figures), flush=True)
