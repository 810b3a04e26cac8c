"""Timing helpers. Every figure is a ratio of two things measured in turn, in one run."""

import os
import subprocess
import sys
import time

# The tests run the benchmarks at toy sizes, to see that they work. The figures then mean nothing.
TOY = bool(os.environ.get("BENCHMARK_TOY_SIZES"))


def best(*works, runs=5):
    """The shortest time of each piece of work. They take turns, so that a slow moment hits them alike."""
    times = [[] for _ in works]
    for _ in range(1 if TOY else runs):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [min(taken) for taken in times]


def tokens(count):
    return max(1, count // 64) if TOY else count


def python(*words, cwd=None):
    """Runs a Python process, and returns its peak memory in bytes."""
    process = subprocess.Popen([sys.executable, *map(str, words)], cwd=cwd, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{words} ended with status {process.returncode}")
    return usage.ru_maxrss * 1024


def command(*words, cwd=None):
    return python("-m", "compressor_ref", *words, cwd=cwd)


def show(what, figure, target=""):
    print(f"{what:58} {figure:>22}  {target}", flush=True)
