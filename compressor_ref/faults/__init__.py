"""Known faults. Each is a subclass of the specification that overrides a step."""

from . import addressing, arithmetic, gradients, norm_rope, quantize, sequences  # noqa: F401 (this registers them)
from .fault import FAULTS, Fault

__all__ = ["FAULTS", "Fault"]
