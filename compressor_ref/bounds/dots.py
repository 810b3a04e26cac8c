"""How far a float32 matrix product can be from the true one, whatever the order of its sums.

A dot product a·b of length K errs by at most u·(√K·‖a‖‖b‖ + K·P) + 2K·τ. The first term covers roundings of either
sign. The second covers an accumulator that truncates, which loses a little of the running sum P at every step.
"""

from itertools import pairwise
from math import frexp, sqrt

import numpy as np

from ..base.blocks import blocks
from ..base.dtypes import FLOAT32, FLOAT64, Array, widen
from .rounding import TAU, U

FLUSH = TAU / U  # added to a norm, this covers operands that are flushed to zero
OVERFLOW = 2.0**120  # with ‖a‖‖b‖ past this, a sum of such products may not stay finite
NO_GRID = 2.0**64  # the grid of nothing but zeros


def sum_of_squares(values: Array, axis: int) -> Array:
    """Of each row (axis=1) or column (axis=0) of float32 values, in float64."""
    subscripts = "ij,ij->i" if axis else "ij,ij->j"
    sums = np.einsum(subscripts, values, values).astype(FLOAT64)
    # The squares may have left float32's range.
    if (suspect := np.flatnonzero(~((sums > 2.0**-80) & (sums < OVERFLOW)))).size:
        wide = values.take(suspect, axis=1 - axis).astype(FLOAT64)
        sums[suspect] = np.einsum(subscripts, wide, wide)
    return sums


def grid_of(values: Array, grid: float = NO_GRID) -> float:
    """The largest power of two up to `grid` that divides all values; 0 if they span more bits than a sum can hold.

    >>> grid_of(np.float32([0.75, -6, 0])), grid_of(np.float32([1, 1e-10]))
    (0.25, 0.0)
    """
    if grid == 0 or (grid <= 1 and _whole(values * np.float32(1 / grid))):  # scaling up loses no bit
        return grid
    largest = float(np.abs(values).max(initial=0))
    if largest == 0:
        return grid
    if not 2.0**-80 < largest < 2.0**80:
        return 0.0
    finest = 2.0 ** (frexp(largest)[1] - 24)
    steps = values * np.float32(1 / finest)
    if not _whole(steps) or np.count_nonzero(steps) < np.count_nonzero(values):
        return 0.0
    used_bits = int(np.bitwise_or.reduce(steps.astype(np.int32), axis=None))
    return min(grid, finest * (used_bits & -used_bits))


def _whole(values: Array) -> bool:
    return bool((np.rint(values) == values).all())


def row_norms_and_grid(matrix: Array) -> tuple[Array, float]:
    squares, grid = np.empty(len(matrix)), grid_of(matrix[:1])
    for block in blocks(*matrix.shape):
        squares[block], grid = sum_of_squares(matrix[block], axis=1), grid_of(matrix[block], grid)
    return np.sqrt(squares), grid


def column_squares(matrix: Array) -> Array:
    parts = (sum_of_squares(widen(matrix[block]), axis=0) for block in blocks(*matrix.shape))
    return sum(parts, np.zeros(matrix.shape[1]))


def sums_exactly(reach: float, grid: float) -> bool:
    """Whether float32 holds every multiple of `grid` up to `reach`, with a margin for the error of the norms."""
    return grid >= TAU and reach * 1.001 <= min(2**24 * grid, OVERFLOW)


def unit_columns(matrix: Array, norms: Array) -> Array:
    return np.nan_to_num(widen(matrix) / (norms + FLUSH).astype(FLOAT32), nan=0, posinf=0, neginf=0, copy=False)


def dot_error(norms: Array, length: int, peaks: Array | None) -> Array:
    """For each row a of the left operand: the error of a·b for each unit of ‖b‖.

    `peaks` are measured running sums. Without them the data is zero-mean and independent: the sums are a random walk
    of deviation ‖a‖‖b‖/√K, and four deviations stand in for P.
    """
    running = 4 * norms / sqrt(max(1, length)) if peaks is None else 2 * peaks
    return U * (sqrt(length) * (norms + FLUSH) + length * running)


def running_peaks(left: Array, right: Array) -> Array:
    """For each row of `left`, the largest running sum of its dot products with the columns of `right`.

    The sums are taken in 8 blocks of even and odd terms. In any order of those, a running sum stays between the total
    of the negative ones and the total of the positive ones.
    """
    edges = np.linspace(0, len(right), 9).astype(int)
    parts = [slice(start + lane, stop, 2) for start, stop in pairwise(edges) for lane in (0, 1) if start + lane < stop]
    peaks = np.zeros(len(left))
    for begin in range(0, len(left), 512):
        rows = left[begin : begin + 512]
        total, absolute, partial = np.zeros((3, len(rows), right.shape[1]), FLOAT32)
        for part in parts:
            np.matmul(np.ascontiguousarray(rows[:, part]), right[part], out=partial)
            total += partial
            absolute += np.abs(partial, out=partial)
        peaks[begin : begin + 512] = (absolute + np.abs(total)).max(axis=1, initial=0) / 2
    return peaks


def spectral_norm(shape: tuple[int, int], unit: Array | None) -> float:
    """σ of a [K, H] matrix with unit columns, with 10% to spare. It is never above √H.

    Without the matrix the data is independent, and σ is near 1 + √(H/K). With it, 16 power iterations measure σ.
    """
    length, width = shape
    if unit is None:
        return min(sqrt(width), 1.1 * (1 + (sqrt(width) + 4) / sqrt(max(1, length))))
    vector, gain = np.cos(np.arange(width) ** 2.0).astype(FLOAT32), 0.0
    for _ in range(16):
        vector = (unit @ (vector / (np.linalg.norm(vector) or 1))) @ unit
        gain = float(np.linalg.norm(vector))
    return min(sqrt(width), 1.1 * sqrt(max(1, gain)))
