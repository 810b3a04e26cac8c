"""Calling a backend: a function from a golden's inputs to results by name."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from .errors import InputError, unknown
from .golden import Golden
from .names import call_prefix
from .reference.arrays import Array, widen
from .verdict.check import NothingToCheckError, check
from .verdict.expect import BY_OUTPUT_ROW
from .verdict.judge import CACHE
from .verdict.report import Report
from .verdict.results import MismatchError, read_table, results_by_call
from .wording import in_brief

Backend = Callable[..., Mapping[str, Any]]


def load_backend(target: str) -> Backend:
    """From FILE.py:FUNC or module:FUNC."""
    place, _, name = target.strip().rpartition(":")
    if not place or not name:
        raise InputError(f"{target!r} names no function; write FILE.py:FUNC or module:FUNC")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise InputError(f"{place}: No such file")
    # As `python FILE.py` and `python -m module` do, so that it can import its neighbours.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    try:
        module = _run_file(Path(place)) if is_file else import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {place}: {describe_exception(error)}") from None
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown("function", name, functions)
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_{path.stem}" if path.stem in sys.modules else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_exception(error: BaseException) -> str:
    """One line: what was raised, and where."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith("<")]
    outside = [each for each in frames if not Path(each.filename).is_relative_to(Path(__file__).parent)]
    where = f" ({outside[-1].filename}, line {outside[-1].lineno})" if outside else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"


def backend_results(backend: Backend, golden: Golden) -> Iterator[dict[str, Array]]:
    """The results of each call in turn. It gets the cache that the backend returned last, or else the reference's."""
    cache = golden.cache
    for index, expected in enumerate(golden.expected):
        (members,) = results_by_call(backend(**golden.arguments(index, cache)), calls=1)
        # Copied, since a backend may write its next results to the same buffers.
        yield {call_prefix(index, len(golden.calls)) + name: each.read().copy() for name, each in members.items()}
        cache = expected.values.get(CACHE)
        if cache is not None and CACHE in members and index + 1 < len(golden.calls):
            with suppress(MismatchError):  # the verdict reports it
                cache = widen(read_table(members[CACHE], CACHE, expected.call, cache, narrow=True)).reshape(cache.shape)


def call_backend(backend: Backend, golden: Golden) -> dict[str, Array]:
    return {key: values for results in backend_results(backend, golden) for key, values in results.items()}


@dataclass(frozen=True)
class Outcome:
    status: Literal["pass", "fail", "skip"]
    report: Report | None = None
    note: str = ""  # the exception, the reason for a skip, or how the repeats went
    identical: bool | None = None  # over the repeats


def try_backend(backend: Backend, golden: Golden, repeat: int = 1, **options: Any) -> Outcome:
    """Runs and checks a backend `repeat` times. NotImplementedError skips the case; any other exception fails it."""
    shown: Report | None = None
    failed: list[int] = []
    fingerprints = set()
    for attempt in range(1, repeat + 1):
        results: dict[str, Array] = {}
        done = 0
        try:
            for each in backend_results(backend, golden):
                results |= each
                done += 1
        except (Exception, SystemExit) as error:
            if isinstance(error, NotImplementedError) and attempt == 1:
                return Outcome("skip", note=f"not implemented: {error}".removesuffix(": "))
            return Outcome("fail", note=f"call {done}: " * (len(golden.calls) > 1) + describe_exception(error))
        try:
            report = check(golden, results, **options)
        except NothingToCheckError as error:
            if attempt == 1:
                return Outcome("skip", note=str(error))
            return Outcome("fail", note=f"repeat {attempt}: {error}")
        shown = shown if failed else report
        failed += [attempt] * bool(report.failures)
        if repeat > 1:
            fingerprints.add(_fingerprint(report))
    assert shown is not None
    status: Literal["pass", "fail", "skip"] = "fail" if failed else "pass" if shown.passed else "skip"
    if repeat == 1:
        return Outcome(status, shown)
    identical = len(fingerprints) == 1
    note = f"{repeat} repeats, {'bit-identical' if identical else 'not bit-identical'}"
    return Outcome(status, shown, note + (f"; failed: {in_brief(failed)}" if failed else ""), identical)


def _fingerprint(report: Report) -> bytes:
    """Of the results' bits, without the padding rows, which may hold anything."""
    digest = sha256()
    for finding in report.findings:
        if finding.values:
            table = report.judge.results.table(finding.call, finding.name)
            valid = np.flatnonzero(report.expected[finding.call].call.walk.valid_rows)
            digest.update((table[valid] if finding.name in BY_OUTPUT_ROW else table).tobytes())
    return digest.digest()
