"""The float types, and conversions between them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from .errors import InputError
from .typed import dtype_name

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Rows: TypeAlias = slice | Array  # picks rows of an array

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
UINT8: DType = np.dtype(np.uint8)
FLOATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
SIXTEEN_BITS = (np.dtype(np.uint16), np.dtype(np.int16))  # how io is saved as raw bits


def float_dtype(dtype: Any) -> DType:
    name = dtype_name(dtype)
    for known in FLOATS:
        if known.name == name:
            return known
    raise InputError(f"dtype is {dtype!r}, but must be one of {', '.join(known.name for known in FLOATS)}")


def widen(values: Array) -> Array:
    return values.astype(FLOAT32, copy=False)


def rounded(values: Array, dtype: DType) -> Array:
    """The nearest values that `dtype` can hold, ties to even, in the dtype they came in."""
    return values.astype(dtype, copy=False).astype(values.dtype, copy=False)


def bits(values: Array) -> Array:
    """For comparing: NaN differs from itself, and −0 equals 0, so values would not do."""
    return values.view(f"u{values.dtype.itemsize}")


@np.errstate(all="ignore")
def narrowed(values: Array, dtype: DType) -> Array | None:
    """The same values in a narrower float, or None if it cannot hold them."""
    flat, narrow, size = values.reshape(-1), np.empty(values.size, dtype), 1 << 17
    for begin in range(0, len(flat), size):
        piece = slice(begin, begin + size)
        narrow[piece] = flat[piece]
        back = narrow[piece].astype(flat.dtype)
        if not np.array_equal(back, flat[piece]) and not np.array_equal(back, flat[piece], equal_nan=True):
            return None
    return narrow.reshape(values.shape)
