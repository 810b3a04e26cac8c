"""The error of the rows that a call projects: kv beside score, [tokens, 2C]."""

import numpy as np

from ..base.dtypes import FLOAT32, FLOAT64, Array
from ..spec.compressor import Compressor, Parameters, Sequence
from . import dots
from .assumptions import Assumptions
from .rounding import EXACT, TAU, U, after_rounding
from .weights import WeightNorms


def row_errors(
    spec: Compressor,
    batch: list[Sequence],
    x: Array,
    rows: Array,
    parameters: Parameters,
    weights: WeightNorms | None,
    assumptions: Assumptions,
) -> Array | None:
    """None if they are exact: no sum, in any order, is ever rounded."""
    exact = [False, False]
    if weights:
        x_norms, x_grid = dots.row_norms_and_grid(x)
        exact = _exact_halves(x_norms.max(), x_grid, weights, parameters)
        if all(exact) and not assumptions.allow & {"projections", "cache"}:
            return None
    ape = np.zeros_like(rows)
    if parameters.ape is not None:
        for s in batch:
            spec.add_ape(s, ape[s.tokens], parameters.ape)

    if weights is None:
        # Given projections leave one addition, which is either exact or off by one truncation.
        error = np.where(x.astype(FLOAT64) + ape != rows, 2 * U * np.abs(rows) + TAU, EXACT)
    else:
        error = _product_error(x, x_norms, weights, assumptions.independent)
        if parameters.descale is not None:  # three factors, multiplied in any order
            error = error * np.abs(parameters.descale) + 6 * U * np.abs(rows - ape) + 2 * U * np.abs(rows) + TAU
        error += U * (weights.hidden + 2) * np.abs(ape)  # an accumulator may start from ape
        error[:, np.repeat(exact, spec.C)] = 0
    if "projections" in assumptions.allow:
        error = after_rounding(spec.project(x, parameters), error, spec.io) + 4 * U * np.abs(rows) * (ape != 0)
    if "cache" in assumptions.allow:
        error = after_rounding(rows, error, spec.io)
    return error if error.any() else None


def _exact_halves(x_norm: float, x_grid: float, weights: WeightNorms, parameters: Parameters) -> list[bool]:
    """For kv and for the scores: whether float32 holds every partial sum."""
    if parameters.descale is not None:
        return [False, False]
    nothing = np.zeros(1, FLOAT32)
    added = (nothing, nothing if parameters.ape is None else parameters.ape)
    return [
        dots.sums_exactly(x_norm * norms.max() + np.abs(ape).max(), min(x_grid * grid, dots.grid_of(ape)))
        for norms, grid, ape in zip(np.split(weights.rows, 2), weights.grids, added, strict=True)
    ]


def _product_error(x: Array, x_norms: Array, weights: WeightNorms, independent: bool) -> Array:
    peaks = None if independent else dots.running_peaks(x, weights.unit_rows)
    by_token, by_column = dots.dot_error(x_norms, weights.hidden, peaks), weights.rows + dots.FLUSH
    by_token[x_norms * np.nanmax(by_column, initial=0) > dots.OVERFLOW] = np.nan
    return np.outer(by_token.astype(FLOAT32), by_column.astype(FLOAT32)) + 2 * weights.hidden * TAU
