"""A kernel's results for all the calls of a golden, and which of them are to be judged."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..base.errors import InputError
from ..goldens.expect import Reference
from ..goldens.golden import Golden, ReferenceCaches
from .method import Method
from .results import names_to_report, results_by_call


class NothingToCheckError(InputError):
    """None of the outputs that the case has are among the results."""


class Submission:
    def __init__(self, golden: Golden, outputs: Mapping[str, Any], method: Method) -> None:
        self.golden, self.method = golden, method
        self.results = results_by_call(outputs, len(golden.calls))
        self.given = {name for results in self.results for name in results}
        self.due = names_to_report(golden, self.given, method.only)
        if not any(self.due.values()):
            found = "--only picks none" if method.only else "the results hold none"
            raise NothingToCheckError(f"nothing to check: {found} of {', '.join(golden.result_names)}")
        self.caches = ReferenceCaches(golden)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.golden.calls[0], self.golden.assumptions(self.method.allow))
