"""Dtypes, and working through large arrays in pieces."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Rows: TypeAlias = slice | Array

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

CACHE_PIECE = 1 << 17  # elements: a few float32 arrays of this size stay in a core's cache
PRODUCT_PIECE = 2048  # tokens: enough to run a matrix product at full speed


def widen(values: Array, dtype: DType = FLOAT32, buffer: Array | None = None) -> Array:
    """`values` in a wider float, in the first rows of `buffer` if there is one."""
    if buffer is None and values.dtype == dtype:
        return values
    wide = np.empty(values.shape, dtype) if buffer is None else buffer[: len(values)]
    if values.dtype == BFLOAT16 and dtype == FLOAT32:
        # bfloat16 is the top half of a float32, and the shift is faster than the cast.
        np.left_shift(values.view(np.uint16), 16, out=wide.view(np.uint32), dtype=np.uint32)
    else:
        wide[...] = values
    return wide


def rounded(values: Array, dtype: DType) -> Array:
    """The nearest values that `dtype` can hold, ties to even, in the dtype they came in."""
    return widen(values.astype(dtype, copy=False), values.dtype)


def pieces(indices: Array, size: int) -> Iterator[Rows]:
    """Increasing `indices`, `size` at a time. A piece without gaps is a slice, which copies nothing.

    >>> list(pieces(np.array([0, 1, 2, 5]), 2))
    [slice(0, 2, None), array([2, 5])]
    """
    for begin in range(0, len(indices), size):
        piece = indices[begin : begin + size]
        first, last = int(piece[0]), int(piece[-1])
        yield slice(first, last + 1) if last - first + 1 == len(piece) else piece


def rows_per_piece(width: int) -> int:
    return max(1, CACHE_PIECE // max(1, width))


def multiply_into(out: Array, rows: Rows, left: Array, right: Array) -> None:
    """out[rows] = left @ right, without a temporary where that is possible."""
    if isinstance(rows, slice) and out.dtype == left.dtype:
        np.matmul(left, right, out=out[rows])
    else:
        out[rows] = left @ right
