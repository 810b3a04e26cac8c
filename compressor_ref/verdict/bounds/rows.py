"""The error of the rows that a call projects, stores and reads: kv beside score, 2C wide."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...reference.arrays import FLOAT32, FLOAT64, Array, Rows, pieces, rows_per_piece
from ...reference.call import Call
from ...reference.forward import Forward, exchange, project
from . import dots
from .premises import EXACT, Operands, Premises
from .rounding import TAU, U, after_rounding


@dataclass(frozen=True)
class RowErrors:
    new: Array  # [T, 2C]
    history: Array  # [n, 2C]
    cache: Array  # the error that each row of the cache was stored with, after this call


def row_errors(
    call: Call,
    premises: Premises,
    operands: Operands | None,
    result: Forward,
    cache_shape: tuple[int, ...],
    earlier: RowErrors | None,
) -> RowErrors | None:
    """None while every row so far is exact. Errors go through the cache as values do, so history keeps its own."""
    new = _new_row_errors(call, premises, operands, result.rows)
    if new is None and earlier is None and "cache" not in premises.allow:
        return None
    new = np.zeros_like(result.rows) if new is None else new
    cache = np.zeros(cache_shape, FLOAT32) if earlier is None else earlier.cache.copy()
    history = exchange(call, cache, new)
    call.store(cache, call.optional_stores, new)
    if "cache" in premises.allow:
        history = np.maximum(history, after_rounding(result.history, 0.0, call.io))
    return RowErrors(new, history, cache)


def _new_row_errors(call: Call, premises: Premises, operands: Operands | None, rows: Array) -> Array | None:
    walk = call.walk
    if not walk.used_tokens.size:
        return None
    ape = np.zeros((walk.ratio, 2 * walk.width), FLOAT32)
    if call.ape is not None:
        call.halves(ape)[1][...] = call.ape
    product_error = operands and _product_error(call, premises, operands, ape)
    if operands and not product_error and not premises.allow & {"projections", "cache"}:
        return None

    before_ape = project(call) if not operands or "projections" in premises.allow else rows
    errors = np.zeros_like(rows)
    for tokens in pieces(walk.used_tokens, rows_per_piece(rows.shape[1])):
        added, values = ape[walk.token_positions[tokens] % walk.ratio], rows[tokens]
        error = product_error(tokens, added) if product_error else EXACT
        if not operands:
            # Given projections leave one addition, which is either exact or off by one truncation.
            inexact = before_ape[tokens].astype(FLOAT64) + added != values
            error = np.where(inexact, 2 * U * np.abs(values) + TAU, EXACT)
        if "projections" in premises.allow:
            error = after_rounding(before_ape[tokens], error, call.io) + 4 * U * np.abs(values) * (added != 0)
        errors[tokens] = after_rounding(values, error, call.io) if "cache" in premises.allow else error
    return errors if errors.any() else None


def _product_error(
    call: Call, premises: Premises, operands: Operands, ape: Array
) -> Callable[[Rows, Array], Array] | None:
    """The error of some tokens' rows, given their ape; None if no sum, in any order, is ever rounded."""
    x, weights, hidden = operands.x_survey, operands.weights, operands.x.shape[1]
    exact = [
        dots.sums_exactly(x.rows.max() * w.rows.max() + np.abs(added).max(), min(x.grid * w.grid, dots.grid_of(added)))
        for w, added in zip(weights.halves, call.halves(ape), strict=True)
    ]
    if all(exact):
        return None
    peaks, used = None, call.walk.used_tokens
    if not premises.independent:
        peaks = np.zeros(len(operands.x))
        peaks[used] = dots.running_peaks(operands.x[used], dots.unit_columns(weights.matrix.T, weights.row_norms))
    by_token, by_column = dots.dot_error(x.rows, hidden, peaks), weights.row_norms + dots.FLUSH
    by_token[x.rows * np.nanmax(by_column, initial=0) > dots.OVERFLOW] = np.nan
    exact_columns = np.repeat(exact, call.walk.width)

    def error(tokens: Rows, added: Array) -> Array:
        # An accumulator may start from ape, which is then part of every running sum.
        result = np.outer(by_token[tokens].astype(FLOAT32), by_column.astype(FLOAT32))
        result += U * (hidden + 2) * np.abs(added) + 2 * hidden * TAU
        result[:, exact_columns] = 0
        return result

    return error
