"""For pytest: the cases, an assertion that raises with the full report, and Hypothesis strategies.

@pytest.mark.parametrize("case", cases())
def test_kernel(case):
    assert_conforms(backend, case)
"""

import atexit
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any
from unittest import SkipTest

from .backend import Backend
from .base.limits import TIMEOUT
from .cases.fields import Case
from .cases.selection import Selection, reproducer
from .goldens.golden import Golden
from .goldens.make import golden_of
from .library import generate
from .runner.hosts import InProcess, Worker
from .runner.trial import try_case
from .verdict.method import Method

if TYPE_CHECKING:
    from .cases.strategies import edge_cases as edge_cases
    from .cases.strategies import serving_cases as serving_cases


def cases(
    *patterns: str,
    tags: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    target: str | None = None,
    model: str | None = None,
) -> list[str]:
    """Names of cases, for `parametrize`. With no pattern and no tag, the default set."""
    return [entry.name for entry in Selection(patterns, tags, exclude, target, model).entries()]


def assert_conforms(
    backend: Backend | str,
    case: str | Case | Golden,
    *,
    only: str | Iterable[str] | None = None,
    allow: str | Iterable[str] = (),
    rule: str = "bounds",
    timeout: float = TIMEOUT,
    **fields: Any,
) -> None:
    """Runs a backend on a case, with any fields overridden. NotImplementedError from the backend skips the test.

    A backend given as "FILE.py:FUNC" runs in a worker process, as `run` does it, which is replaced after a failure.
    """
    __tracebackhide__ = True
    golden: Golden
    if isinstance(case, Golden):
        if fields:
            raise TypeError(f"a golden's fields cannot be overridden, but got {', '.join(fields)}")
        golden = case
    else:
        golden = generate(case, **fields) if isinstance(case, str) else golden_of(case.changed(fields), "drawn")
    host = _worker(backend, timeout) if isinstance(backend, str) else InProcess(backend, raises=True)
    outcome = try_case(host, golden, Method.of(only, allow, rule))
    if outcome.status == "skip":
        raise SkipTest(outcome.note)
    if outcome.status != "pass":
        host.stop()
        lines = [f"FAIL  {golden.label}" if outcome.report is None else str(outcome.report), outcome.note]
        if golden.case:
            lines.append(f"its golden: {reproducer(['gen'], golden.name, golden.case)}")
        raise AssertionError("\n  ".join(filter(None, lines)))


@cache
def _worker(target: str, timeout: float) -> Worker:
    worker = Worker(target, timeout)
    atexit.register(worker.stop, gently=True)
    return worker


def __getattr__(name: str) -> Any:
    if name not in ("edge_cases", "serving_cases"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .cases import strategies  # only they need Hypothesis

    return getattr(strategies, name)
