"""How far a float32 matrix product can be from the true one, whatever the order of its sums.

A dot product a·b of length K errs by at most u·(√K·‖a‖‖b‖ + K·P) + 2K·τ. The first term covers roundings of either
sign. The second covers an accumulator that truncates, which loses a little of the running sum P at every step.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import frexp, sqrt

import numpy as np

from ...reference.arrays import FLOAT32, FLOAT64, PRODUCT_PIECE, Array, pieces, rows_per_piece, widen
from .rounding import TAU, U

FLUSH = TAU / U  # added to a norm, this covers operands that are flushed to zero
OVERFLOW = 2.0**120  # with ‖a‖‖b‖ past this, a sum of such products may not stay finite


@dataclass(frozen=True)
class Survey:
    """What the bounds need to know of a matrix."""

    rows: Array  # the norm of each row
    columns: Array  # the norm of each column
    grid: float  # a power of two that divides every entry, or 0


def survey(
    matrix: Array, rows: Array, independent: bool, *, summed: Array | None = None, find_grid: bool = False
) -> Survey:
    """One pass over the `rows` of a matrix. Only the `summed` ones count in the column norms."""
    dtype = FLOAT32 if independent else FLOAT64  # the squares of users' data may leave float32's range
    left_out = np.zeros(len(matrix), bool)
    if summed is not None:
        left_out[rows], left_out[summed] = True, False
    size, width = rows_per_piece(matrix.shape[1]), matrix.shape[1]
    row_squares, column_squares = np.zeros(len(matrix)), np.zeros(width)
    buffer, ones, grid = np.empty((size, width), dtype), np.ones(max(size, width), dtype), 2.0**64 * find_grid
    for piece in pieces(rows, size):
        values = widen(matrix[piece], dtype, buffer)
        grid = grid and _grid(values, grid)
        squares = np.square(values, out=values)
        row_squares[piece] = squares @ ones[:width]
        squares[left_out[piece]] = 0
        column_squares += ones[: len(squares)] @ squares
    return Survey(np.sqrt(row_squares), np.sqrt(column_squares), grid)


def _grid(values: Array, grid: float) -> float:
    """The largest power of two up to `grid` that divides all values; 0 if they span more bits than a sum can hold."""
    steps = values * values.dtype.type(1 / grid)
    if grid <= 1 and np.array_equal(np.rint(steps), steps):
        return grid
    largest = float(np.abs(values).max(initial=0))
    if largest == 0:
        return grid
    if not 2.0**-60 < largest < 2.0**60:
        return 0.0
    finest = 2.0 ** (frexp(largest)[1] - 24)
    steps = values * values.dtype.type(1 / finest)
    if not np.array_equal(np.rint(steps), steps):
        return 0.0
    bits = int(np.bitwise_or.reduce(steps.astype(np.int32), axis=None))
    return min(grid, finest * (bits & -bits))


def grid_of(values: Array) -> float:
    """
    >>> grid_of(np.float32([0.75, -6, 0])), grid_of(np.float32([1, 1e-10]))
    (0.25, 0.0)
    """
    return _grid(values, 2.0**64)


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
    for rows in pieces(np.arange(len(left)), PRODUCT_PIECE // 4):
        piece = widen(left[rows])
        total, absolute, partial = np.zeros((3, len(piece), right.shape[1]), FLOAT32)
        for part in parts:
            np.matmul(np.ascontiguousarray(piece[:, part]), right[part], out=partial)
            total += partial
            absolute += np.abs(partial, out=partial)
        peaks[rows] = (absolute + np.abs(total)).max(axis=1, initial=0) / 2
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
