"""The reference for DeepSeek-V4's KV Compressor: the operator, goldens, and a verdict with derived bounds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import InputError as InputError
    from .golden import Golden as Golden
    from .golden import generate as generate
    from .golden import golden_for as golden_for
    from .golden import load as load
    from .reference.api import compressor as compressor
    from .reference.api import compressor_grad as compressor_grad
    from .reference.api import compressor_projected as compressor_projected
    from .reference.api import compressor_projected_grad as compressor_projected_grad
    from .reference.api import compressor_rope as compressor_rope
    from .verdict.check import check as check
    from .verdict.report import Report as Report

__version__ = "0.1.0"

# Imported on first use, so that `--help` and `list` do not wait for NumPy.
_HOMES = {
    "InputError": "errors",
    "Golden": "golden",
    "generate": "golden",
    "golden_for": "golden",
    "load": "golden",
    "compressor": "reference.api",
    "compressor_grad": "reference.api",
    "compressor_projected": "reference.api",
    "compressor_projected_grad": "reference.api",
    "compressor_rope": "reference.api",
    "check": "verdict.check",
    "Report": "verdict.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
