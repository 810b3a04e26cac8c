"""Comparing one output with its expected values, every valid element of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..reference.arrays import FLOAT32, FLOAT64, Array, DType, Rows, pieces, rows_per_piece, widen
from .bounds.limits import Limit
from .bounds.rounding import TAU, half_ulp, overflow_threshold


@dataclass(frozen=True)
class Misfit:
    """The values that are out of bounds."""

    by_row: Array  # how many in each row
    by_column: Array
    row: int  # of the worst one
    column: int
    got: float
    expected: float
    allowed: float

    @property
    def count(self) -> int:
        return int(self.by_row.sum())


@dataclass(frozen=True)
class Tally:
    values: int
    unjudged: int
    misfit: Misfit | None


@dataclass(frozen=True)
class Comparison:
    """`got` and `expected` are tables, [rows, columns], of which `rows` count."""

    got: Array
    expected: Array
    rows: Array
    limit: Limit
    precision: DType
    strict: bool = False  # where there is no bound, still demand the expected value

    def pieces(self) -> Iterator[Rows]:
        return pieces(self.rows, rows_per_piece(self.expected.shape[1]))

    def _got(self, rows: Rows) -> Array:
        return widen(self.got[rows], FLOAT32)

    def _excess(self, got: Array, expected: Array) -> Array:
        """The error beyond what the final cast explains. NaN wherever either side is not finite."""
        excess = got - expected
        np.abs(excess, out=excess)
        if self.precision != FLOAT32:
            excess -= half_ulp(got, self.precision)
        return excess

    def excess(self, rows: Rows) -> Array:
        """The same, settled for special values. An infinity stands for anything past the overflow threshold."""
        got, expected = self._got(rows), self.expected[rows]
        overflowed = overflow_threshold(self.precision) - np.sign(got) * expected
        excess = np.where(np.isinf(got), overflowed, self._excess(got, expected))
        same = (got == expected) | (np.isnan(got) & np.isnan(expected)) | ((got == 0) & (np.abs(expected) < TAU))
        return np.where(same, 0, np.where(np.isnan(excess), np.inf, excess))

    @np.errstate(all="ignore")
    def ratio(self, rows: Rows) -> Array:
        """Error over bound: above 1 fails."""
        excess = self.excess(rows)
        ratio = self.limit.ratio(rows, excess)
        return np.where(np.isnan(ratio), np.where(self.strict & (excess > 0), np.inf, 0), ratio)

    @np.errstate(all="ignore")
    def tally(self, first_only: bool = False) -> Tally:
        """With `first_only`, stops at the first piece that has a value out of bounds."""
        every_row, width = np.arange(len(self.expected)), self.expected.shape[1]
        by_row, by_column = np.zeros(len(every_row), int), np.zeros(width, int)
        worst, unjudged = (1.0, 0.0, 0, 0), 0
        scale = self._scale()
        informative = self.limit.largest() <= scale / 2
        for rows in self.pieces():
            expected = self.expected[rows]
            admitted = self.limit.admits(rows, self._excess(self._got(rows), expected))
            if not (admitted and informative):
                # A bound says nothing if it lets through half of the value, and of the output's usual size.
                unjudged += int((~(self.limit.typical(rows) <= np.maximum(np.abs(expected), scale) / 2)).sum())
            if admitted:
                continue
            ratio = self.ratio(rows)
            if (top := float(ratio.max(initial=0))) > 1:
                bad = ratio > 1
                by_row[rows] = bad.sum(axis=1)
                by_column += bad.sum(axis=0)
                # Where the bound is 0, every ratio is infinite: the largest error is the worst.
                errors = np.where(ratio == top, self.excess(rows), 0)
                row, column = np.unravel_index(errors.argmax(), errors.shape)
                if (top, errors[row, column]) > worst[:2]:
                    worst = (top, float(errors[row, column]), int(every_row[rows][row]), int(column))
                if first_only:
                    break
        misfit = self._misfit(by_row, by_column, *worst[2:]) if by_row.any() else None
        return Tally(len(self.rows) * width, unjudged, misfit)

    def _scale(self) -> float:
        """The root mean square of some rows. If they are all zero, any finite bound says something."""
        sample = self.expected[self.rows[:: max(1, len(self.rows) // 16) | 1]].astype(FLOAT64)
        sample = sample[np.isfinite(sample)]
        return float(np.sqrt(np.mean(sample * sample))) if sample.any() else overflow_threshold(FLOAT32)

    def _misfit(self, by_row: Array, by_column: Array, row: int, column: int) -> Misfit:
        rows = slice(row, row + 1)
        got, expected = self._got(rows), self.expected[rows]
        allowed = np.broadcast_to(self.limit.typical(rows), expected.shape)
        if self.precision != FLOAT32:
            allowed = allowed + half_ulp(expected, self.precision) * (expected != 0)
        return Misfit(by_row, by_column, row, column, *(float(each[0, column]) for each in (got, expected, allowed)))
