"""What one rounding can cost. Throughout, a bound of NaN means that a correct kernel may give anything."""

from functools import cache

import ml_dtypes
import numpy as np

from ..base.dtypes import FLOAT16, Array, DType, rounded

U = 2.0**-24  # float32's unit roundoff; truncation costs up to twice as much
TAU = 2.0**-126  # float32's smallest normal number: a kernel may flush what is below it
EXACT = np.zeros((), np.float32)  # the error of a whole tensor that has none
_EXPONENT = np.uint32(0x7F800000)


@cache
def unit_roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2


@cache
def overflow_threshold(dtype: DType) -> float:
    """Values from here up round to infinity.

    >>> overflow_threshold(FLOAT16)
    65520.0
    """
    info = ml_dtypes.finfo(dtype)
    return min(float(info.max) + 2.0 ** (info.maxexp - 1) * unit_roundoff(dtype), float(np.finfo(np.float32).max))


def half_ulp(values: Array, dtype: DType) -> Array:
    """Half the spacing of `dtype` around float32 `values`: what a cast may cost, whichever way it breaks ties.

    >>> half_ulp(np.float32([1.5, -4]), FLOAT16).tolist() == [2**-11, 2**-9]
    True
    """
    half = (values.view(np.uint32) & _EXPONENT).view(np.float32)
    half *= np.float32(unit_roundoff(dtype))
    return np.maximum(half, np.float32(2.0**-25), out=half) if dtype == FLOAT16 else half


@np.errstate(invalid="ignore")
def after_rounding(values: Array, error: Array | float, dtype: DType) -> Array:
    """The error of `values` once a kernel, whose own are within `error` of them, may have rounded to `dtype`.

    Its value moves by at most half an ulp, and no further than to the number that ours rounds to.
    """
    reach = np.abs(values) + error
    result = np.minimum(np.abs(rounded(values, dtype) - values) + error, half_ulp(reach, dtype) + TAU) + error
    if not reach.max(initial=0) < overflow_threshold(dtype):
        result[reach >= overflow_threshold(dtype)] = np.nan
        result[np.isinf(values) & (error == 0)] = 0  # such as a masked score
    return result


def io_rounding(io: DType, allowed: bool) -> tuple[float, float]:
    """The relative and the absolute cost of one more rounding to io, if it is allowed."""
    if not allowed:
        return 0.0, 0.0
    return unit_roundoff(io), 2.0**-25 if io == FLOAT16 else TAU
