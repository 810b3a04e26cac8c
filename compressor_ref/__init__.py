"""The reference for DeepSeek-V4's KV Compressor: the operator, goldens, and a verdict with derived bounds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base.errors import InputError as InputError
    from .checking import check as check
    from .library import Golden as Golden
    from .library import generate as generate
    from .library import golden_for as golden_for
    from .library import load as load
    from .operator.functions import compressor as compressor
    from .operator.functions import compressor_grad as compressor_grad
    from .operator.functions import compressor_projected as compressor_projected
    from .operator.functions import compressor_projected_grad as compressor_projected_grad
    from .operator.functions import compressor_rope as compressor_rope
    from .operator.functions import dequantize as dequantize
    from .operator.functions import quant_compressor as quant_compressor
    from .operator.functions import quantize as quantize
    from .report.report import Report as Report

__version__ = "0.2.0"

# Imported on first use, so that `--help` and `list` do not wait for NumPy.
_NAMES = {
    "base.errors": "InputError",
    "checking": "check",
    "library": "Golden generate golden_for load",
    "operator.functions": "compressor compressor_grad compressor_projected compressor_projected_grad compressor_rope "
    "quant_compressor quantize dequantize",
    "report.report": "Report",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
