"""A few values of a failed call, and whether a fault's predictions explain them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..base.dtypes import FLOAT32, Array, DType, bits, widen
from ..bounds.rounding import TAU, U, half_ulp
from ..verdict.compare import Mismatch

Probe = TypeVar("Probe")
# Where a fault rounds, a correct kernel's last float32 bit may tip it the other way. So a few values may stay wrong.
UNEXPLAINED = 0.1
FEWEST_WRONG = 3  # one or two values could match by chance


@dataclass(frozen=True)
class Sample:
    """Some columns of one row of a result."""

    name: str
    row: int
    got: Array
    expected: Array
    bound: Array
    precision: DType

    @cached_property
    def _tolerance(self) -> Array:
        """A fault's values have other bounds than the true ones, but of the same size relative to them."""
        bound, size = np.nan_to_num(self.bound), np.abs(np.nan_to_num(self.got, posinf=0, neginf=0))
        relative = bound.max() / (np.abs(np.nan_to_num(self.expected)).max() or np.inf)
        cast = 0 if self.precision == FLOAT32 else half_ulp(size, self.precision)
        return 1.5 * bound + (relative + 8 * U) * size + cast + TAU

    @cached_property
    def wrong(self) -> int:
        return self.unexplained(self.expected)

    def unexplained(self, predicted: Array | None) -> int:
        """None stands for memory that is never written."""
        if predicted is None:
            return 0 if constant(self.got) else self.got.size
        near = np.abs(self.got - predicted) <= self._tolerance
        if not near.all() and not np.isfinite(self.got).all():
            cast = widen(predicted.astype(self.precision))
            near |= (self.got == cast) | (np.isnan(self.got) & np.isnan(cast))
        return near.size - np.count_nonzero(near)


def explains(probes: Sequence[Probe], wrong: Sequence[int], unexplained: Callable[[Probe], int]) -> bool:
    """Whether a fault leaves next to nothing of the `wrong` counts. Most are ruled out by the first probe."""
    allowed = UNEXPLAINED * sum(wrong)
    for probe, count in zip(probes, wrong, strict=True):
        left = unexplained(probe)
        allowed -= left
        if allowed < 0 or 0 < count <= 2 * left:
            return False
    return sum(wrong) >= FEWEST_WRONG


def constant(values: Array) -> bool:
    """Whether it looks like memory that was filled and never written."""
    pattern = bits(np.ascontiguousarray(values))
    return bool((pattern == pattern.flat[0]).all())


def a_few(rows: Array, count: int) -> list[int]:
    """The first, the last, and some between."""
    steps = max(1, count - 1)
    return list(dict.fromkeys(int(rows[(len(rows) - 1) * step // steps]) for step in range(count if len(rows) else 0)))


def wrong_then_right(mismatch: Mismatch | None, count: int) -> list[int]:
    """A few of `count` compared rows: wrong ones, the worst first, and right ones."""
    if mismatch is None:
        return a_few(np.arange(count), 2)
    wrong = dict.fromkeys([mismatch.row, *a_few(np.flatnonzero(mismatch.by_row), 3)])
    return [*wrong, *a_few(np.flatnonzero(mismatch.by_row == 0), 2)]


def some_columns(wrong: Iterable[int], width: int, count: int) -> Array:
    """Half of them wrong ones, if there are so many."""
    chosen = dict.fromkeys([*a_few(np.array(list(wrong), int), count // 2), *a_few(np.arange(width), count)])
    return np.sort(list(chosen)[:count])
