"""Tensors from any stack or file, behind one small interface."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from .dtypes import BFLOAT16, Array, DType
from .errors import InputError
from .wording import one_line


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when it is needed. One without a dtype is raw bytes."""

    shape: tuple[int, ...]
    dtype: DType | None
    read: Callable[[], Array]


def to_numpy(value: Any) -> Array:
    """A NumPy, PyTorch, JAX, CuPy or DLPack array from any device, in its own dtype and this machine's byte order."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:
            return value.view(torch.int16).numpy().view(BFLOAT16)
        is_float8 = value.is_floating_point() and value.element_size() == 1
        return (value.view(torch.uint8) if is_float8 else value).numpy()
    if cupy and isinstance(value, cupy.ndarray):
        value = value.get()
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return _from_dlpack(value)
    array = np.asarray(value)
    if array.dtype == "V2":  # what an .npz makes of bfloat16
        return array.view(BFLOAT16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        if not find_spec("torch"):
            raise
    # NumPy takes neither bfloat16 nor device memory this way.
    return to_numpy(import_module("torch").from_dlpack(value.__dlpack__()))


def as_lazy(value: Any) -> LazyTensor:
    if isinstance(value, LazyTensor):
        return value
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, BufferError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"a {type(value).__name__} cannot be read as an array: {one_line(error)}") from None
    return LazyTensor(array.shape, array.dtype, lambda: array)
