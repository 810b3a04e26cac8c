"""Finds the function that FILE.py:FUNC or module:FUNC names."""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.errors import InputError, unknown
from ..base.wording import one_line

_PACKAGE = Path(__file__).parents[1]


def load_backend(target: str) -> Callable[..., Any]:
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
    except KeyboardInterrupt:
        raise
    except BaseException as error:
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


def raised_at(error: BaseException) -> str:
    """The last line outside this package that it passed through, if there is one."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith("<")]
    outside = [each for each in frames if not Path(each.filename).is_relative_to(_PACKAGE)]
    return f" ({outside[-1].filename}, line {outside[-1].lineno})" if outside else ""


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}{raised_at(error)}"
