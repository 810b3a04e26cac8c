"""Known faults. Each is a small function that changes a call, replaces one stage, or changes the results."""

from . import addressing, arithmetic, gradients, sequences  # noqa: F401 (importing them registers their faults)
from .fault import FAULTS, Fault

__all__ = ["FAULTS", "Fault"]
