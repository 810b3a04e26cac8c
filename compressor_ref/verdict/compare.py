"""Comparing one output with its expected values, every valid element of it."""

from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base.blocks import as_rows, blocks, map_blocks
from ..base.dtypes import FLOAT32, Array, DType, Rows, widen
from ..bounds.limits import Limit, ProductLimit
from ..bounds.rounding import TAU, half_ulp, overflow_threshold

# So many wrong values, or blocks with any, show the pattern of a failure. Counting on would only keep the user waiting.
MOST_WRONG_VALUES, MOST_WRONG_BLOCKS = 2**16, 4


class Mismatch(NamedTuple):
    """The values that are out of bounds. Rows count among those that were compared."""

    by_row: Array  # how many in each row, as far as they were counted
    by_column: Array
    row: int  # of the worst one
    column: int
    got: float
    expected: float
    allowed: float

    @property
    def total(self) -> int:
        return int(self.by_row.sum())


@dataclass(frozen=True)
class Comparison:
    """`got` and `expected` are tables, [rows, columns]. Row `got_rows[i]` of one goes with `rows[i]` of the other."""

    got: Array
    got_rows: Array
    expected: Array
    rows: Array
    limit: Limit
    precision: DType

    @property
    def size(self) -> int:
        return len(self.rows) * self.expected.shape[1]

    def blocks(self) -> list[slice]:
        return blocks(len(self.rows), self.expected.shape[1])

    def take(self, chosen: Rows) -> tuple[Array, Array, Rows]:
        """Some of the rows that are compared: what came, what was expected, and where the latter is."""
        rows = as_rows(self.rows[chosen])
        return self.got[as_rows(self.got_rows[chosen])], self.expected[rows], rows

    def ratio(self, chosen: Rows) -> Array:
        """Error over bound: above 1 fails. NaN where there is no bound."""
        got, expected, rows = self.take(chosen)
        return self.limit.ratio(rows, excess(widen(got), expected, self.precision))

    def allowed(self, chosen: Rows) -> Array:
        """The usual size of the error that passes, the final cast included."""
        _, expected, rows = self.take(chosen)
        allowed = np.broadcast_to(self.limit.typical(rows), expected.shape)
        return allowed if self.precision == FLOAT32 else allowed + half_ulp(expected, self.precision) * (expected != 0)

    @np.errstate(all="ignore")
    def mismatch(self, count_all: bool = False) -> Mismatch | None:
        by_row, by_column = np.zeros(len(self.rows), int), np.zeros(self.expected.shape[1], int)
        worst, wrong_blocks = (1.0, 0.0, 0, 0), 0
        with closing(map_blocks(self._surely_right, self.blocks())) as answers:
            for block, right in zip(self.blocks(), answers, strict=True):
                if right or not (bad := (ratio := self.ratio(block)) > 1).any():
                    continue
                by_row[block] = np.count_nonzero(bad, axis=1)
                by_column += np.count_nonzero(bad, axis=0)
                worst = max(worst, self._worst(block, ratio), key=lambda each: each[:2])
                wrong_blocks += 1
                if not count_all and (wrong_blocks == MOST_WRONG_BLOCKS or by_column.sum() > MOST_WRONG_VALUES):
                    by_row = by_row[: block.stop]
                    break
        if not wrong_blocks:
            return None
        row, column = worst[2:]
        one = slice(row, row + 1)
        numbers = (float(each[0, column]) for each in (*self.take(one)[:2], self.allowed(one)))
        return Mismatch(by_row, by_column, row, column, *numbers)

    def _surely_right(self, block: slice) -> bool:
        got, expected, rows = self.take(block)
        if self.limit.exact and self.precision == FLOAT32:
            return bool((got == expected).all())
        got = widen(got)
        error = got - expected
        np.abs(error, out=error)
        if isinstance(self.limit, ProductLimit) and self.limit.surely_admits(rows, error, by_column=False):
            return True
        if self.precision != FLOAT32:
            cast = half_ulp(got, self.precision)
            error -= np.minimum(cast, error, out=cast)  # several times as fast as a maximum with 0 afterwards
        if isinstance(self.limit, ProductLimit):
            return self.limit.surely_admits(rows, error, by_column=True)
        return bool((error <= self.limit.typical(rows)).all())

    def _worst(self, block: slice, ratio: Array) -> tuple[float, float, int, int]:
        """Where the bound is 0, every ratio is infinite: then the largest error is the worst."""
        top, (got, expected, _) = np.nanmax(ratio), self.take(block)
        errors = np.where(ratio == top, np.abs(widen(got) - expected), -1)
        row, column = np.unravel_index(errors.argmax(), errors.shape)  # NaN counts as the largest
        return float(top), float(np.nan_to_num(errors[row, column], nan=np.inf)), block.start + int(row), int(column)


def excess(got: Array, expected: Array, precision: DType) -> Array:
    """The error beyond what the final cast explains. An infinity stands for anything past the overflow threshold."""
    result = np.abs(got - expected)
    if precision != FLOAT32:
        result -= half_ulp(got, precision)
    if not np.isfinite(result).all():
        result = np.where(np.isinf(got), overflow_threshold(precision) - np.sign(got) * expected, result)
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        result = np.where(same, 0, np.where(np.isnan(result), np.inf, result))
    if not got.all():
        result[(got == 0) & (np.abs(expected) < TAU)] = 0  # a kernel may flush subnormals
    return result
