"""For PyTorch: a decorator that makes a backend of a function of tensors, and a stand-in for CANN's operator."""

from .buffers import backend
from .convert import from_numpy
from .stand_in import CacheMode, compressor, compressor_v2

__all__ = ["CacheMode", "backend", "compressor", "compressor_v2", "from_numpy"]
