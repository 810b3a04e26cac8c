"""What one call of a backend comes to, as plain data that can cross to another process."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..backend.calling import Backend, BrokenRuleError, Results, invoke
from ..backend.loading import describe_exception, raised_at
from ..base.wording import one_line

# What device runtimes raise. A CUDA error sticks to its process, so that process must go.
_DEVICE_ERRORS = (RuntimeError, OSError, MemoryError)


class Trouble(NamedTuple):
    text: str
    cause: str  # the same for every case with this trouble
    not_implemented: bool = False
    taints_process: bool = False


def attempt(
    backend: Backend, arguments: Mapping[str, Any], caches_are_its_own: bool, raises: bool = False
) -> Results | Trouble:
    try:
        return invoke(backend, arguments, caches_are_its_own)
    except NotImplementedError as error:
        text = f"not implemented: {one_line(error)}".removesuffix(": ")
        return Trouble(text, text, not_implemented=True)
    except BrokenRuleError as error:
        return Trouble(str(error), error.rule)
    except BaseException as error:  # sys.exit and pytest.skip among them
        if raises or isinstance(error, KeyboardInterrupt):
            raise
        cause = f"{type(error).__name__}{raised_at(error)}"
        return Trouble(describe_exception(error), cause, taints_process=isinstance(error, _DEVICE_ERRORS))
