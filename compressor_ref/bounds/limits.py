"""The two kinds of limit on an output's excess: its error beyond the half ulp that the final cast may cost.

Outputs are seen as [rows, columns]. A ratio above 1 is out of bounds, and NaN says that there is no bound.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from ..base.dtypes import Array, Rows
from .dots import sum_of_squares


@dataclass(frozen=True)
class ElementLimit:
    bound: Array  # one for each element; or a single one, which is 0 where the values are exact

    @property
    def exact(self) -> bool:
        return not self.bound.ndim and not self.bound

    def typical(self, rows: Rows) -> Array:
        return self.bound[rows] if self.bound.ndim else self.bound

    def largest(self, rows: Rows) -> float:
        return float(self.typical(rows).max(initial=0))

    def ratio(self, rows: Rows, excess: Array) -> Array:
        return _over(excess, self.typical(rows))


@dataclass(frozen=True)
class ProductLimit:
    """For a product G·B, where a kernel's row G_i may be off by a vector of norm `slack[i]`.

    With z_ij the excess beyond the sums' own error, over ‖B_j‖, a row needs max z_ij ≤ slack and ‖z_i‖ ≤ σ·slack.
    """

    slack: Array  # [rows]; 0 where the row must be exactly zero
    summation: Array  # [rows]: the error of the sums, for each unit of ‖B_j‖
    column_norms: Array  # [columns]: ‖B_j‖
    sigma: Array  # the spectral norm of B with unit columns
    flush: Array  # what flushing subnormals can cost

    exact = False

    def of_rows(self, rows: slice) -> "ProductLimit":
        return replace(self, slack=self.slack[rows], summation=self.summation[rows])

    @property
    def _share(self) -> float:
        """The part of its slack that a row may use up in all columns at once."""
        return float(self.sigma) / sqrt(max(1, len(self.column_norms)))

    def typical(self, rows: Rows) -> Array:
        by_row = self.slack[rows] * self._share + self.summation[rows]
        return np.outer(by_row, self.column_norms) + self.flush * (self.slack[rows, None] != 0)

    def largest(self, rows: Rows) -> float:
        by_row = self.slack[rows] * self._share + self.summation[rows]
        return float(by_row.max(initial=0) * self.column_norms.max(initial=0) + self.flush)

    def surely_admits(self, rows: Rows, error: Array, by_column: bool) -> bool:
        """Quick, and stricter than `ratio`: it allows nothing for the sums. `error` is not negative.

        Unless `by_column`, it is quicker still, and takes every column of B for the shortest.
        """
        slack = self.slack[rows]
        if by_column:
            error = error * (self.column_norms.min() / self.column_norms).astype(error.dtype)
        allowed = slack * self.column_norms.min()
        if not (sum_of_squares(error, axis=1) <= (self.sigma * allowed) ** 2).all():
            return False
        return bool((error.max(axis=1) <= allowed).all())

    def ratio(self, rows: Rows, excess: Array) -> Array:
        slack = self.slack[rows, None]
        z = (excess - self.flush * (slack != 0)) / self.column_norms - self.summation[rows, None]
        z = _over(np.where(slack == 0, excess, z), slack)
        # A row that is too far as a whole is blamed on its elements from the root mean square up.
        whole = np.linalg.norm(np.where(np.isfinite(z), z, 0), axis=1, keepdims=True) / self.sigma
        return np.where(z >= 0.999 * self._share * np.maximum(whole, 1), np.maximum(z, whole), z)


Limit = ElementLimit | ProductLimit


def _over(excess: Array, bound: Array) -> Array:
    return np.where(np.isfinite(bound), np.where(excess <= 0, 0, excess / bound), np.nan)
