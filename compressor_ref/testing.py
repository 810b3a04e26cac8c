"""For pytest: the cases, an assertion that raises with the full report, and Hypothesis strategies.

@pytest.mark.parametrize("case", cases())
def test_kernel(case):
    assert_conforms(backend, case)
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from unittest import SkipTest

from .backend import Backend, call_backend
from .cases.catalogue import reproducer, select
from .cases.fields import Case
from .golden import Golden, generate, golden_of
from .verdict.check import check

if TYPE_CHECKING:
    from .cases.strategies import edge_cases as edge_cases
    from .cases.strategies import serving_cases as serving_cases


def cases(
    *patterns: str, tags: str | Iterable[str] = (), exclude: str | Iterable[str] = (), target: str | None = None
) -> list[str]:
    """Names of cases, for `parametrize`. With no pattern and no tag, the default set."""
    return [entry.name for entry in select(patterns, tags, exclude, target)]


def assert_conforms(
    backend: Backend,
    case: str | Case | Golden,
    *,
    only: str | Iterable[str] | None = None,
    allow: str | Iterable[str] = (),
    rule: str = "bounds",
    **fields: Any,
) -> None:
    """Runs a backend on a case, with any fields overridden. NotImplementedError from the backend skips the test."""
    __tracebackhide__ = True
    if isinstance(case, Golden):
        if fields:
            raise TypeError(f"a golden's fields cannot be overridden, but got {', '.join(fields)}")
        golden = case
    else:
        golden = generate(case, **fields) if isinstance(case, str) else golden_of(case.changed(fields), "drawn")
    try:
        results = call_backend(backend, golden)
    except NotImplementedError as error:
        raise SkipTest(f"not implemented: {error}") from None
    report = check(golden, results, only=only, allow=allow, rule=rule)
    if not report.passed:
        again = f"\n  its golden: {reproducer(['gen'], golden.name, golden.case)}" if golden.case else ""
        raise AssertionError(f"{report}{again}")


def __getattr__(name: str) -> Any:
    if name not in ("edge_cases", "serving_cases"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .cases import strategies  # only they need Hypothesis

    return getattr(strategies, name)
