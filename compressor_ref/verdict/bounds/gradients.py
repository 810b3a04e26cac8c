"""The limits of the four gradients."""

import numpy as np

from ...reference.arrays import FLOAT32, Array, pieces, rows_per_piece, widen
from ...reference.backward import ape_gradient, scatter
from ...reference.call import Call
from ...reference.forward import weighted_sum
from . import dots
from .limits import ElementLimit, Limit, ProductLimit
from .pooling import ForwardErrors
from .premises import Operands
from .rounding import TAU, U, after_rounding


def gradient_limits(
    call: Call,
    independent: bool,
    operands: Operands | None,
    softmax: Array,
    kv: Array,
    errors: ForwardErrors,
    d_rows: Array,
) -> dict[str, Limit]:
    walk = call.walk
    row_errors = scatter(call, lambda rows: _window_errors(call, errors, rows, softmax[rows], kv[rows]))
    d_ape_error = ape_gradient(call, row_errors)
    if operands is None:
        kv_error, score_error = call.halves(row_errors)
        limits: dict[str, Limit] = {"d_kv_proj": ElementLimit(kv_error), "d_score_proj": ElementLimit(score_error)}
        sizes = np.abs(d_rows)
    else:
        for tokens in pieces(walk.pooled_tokens, rows_per_piece(d_rows.shape[1])):
            row_errors[tokens] = after_rounding(d_rows[tokens], row_errors[tokens], call.io)
        limits = _product_limits(call, independent, operands, d_rows, row_errors)
        sizes = np.abs(d_rows, out=row_errors)
    # d_ape sums over n windows, and with repeated tokens all its roundings point the same way.
    d_ape_error += (int(walk.valid_rows.sum()) + 2) * U * ape_gradient(call, sizes)
    return limits | {"d_ape": ElementLimit(d_ape_error)}


def _window_errors(call: Call, errors: ForwardErrors, rows: slice, p: Array, kv: Array) -> tuple[Array, Array]:
    """The errors of g·p and of g·p·(kv − pooled), with g the incoming gradient."""
    assert call.d_cmp_kv is not None
    g = np.abs(widen(call.d_cmp_kv[rows, None], FLOAT32)) + dots.FLUSH
    pooled, p_error = weighted_sum(p, kv)[:, None], errors.softmax_score[rows]
    distance = np.abs(kv - pooled)
    # A kernel may multiply the difference out, and then rounds both terms. |kv| is at most distance + |pooled|.
    distance_error = 4 * U * distance + (errors.cmp_kv[rows, None] + 8 * U * np.abs(pooled))
    if errors.kv.ndim:
        distance_error += errors.kv[rows]
    distance_error *= p + p_error
    kv_error = g * p_error + 2 * TAU
    return kv_error, kv_error * distance + g * distance_error + (kv.shape[1] + 2) * TAU


def _product_limits(
    call: Call, independent: bool, operands: Operands, d_rows: Array, row_errors: Array
) -> dict[str, Limit]:
    pooled, width = call.walk.pooled_tokens, call.walk.width
    gradient, slack = (dots.survey(matrix, pooled, independent) for matrix in (d_rows, row_errors))
    w_norms, x_norms = operands.weights.column_norms, operands.x_survey.columns
    unit_w = unit_x = d_x_peaks = d_w_peaks = None
    if not independent:
        unit_w = dots.unit_columns(operands.weights.matrix, w_norms)
        unit_x = dots.unit_columns(operands.x[pooled], x_norms)
        d_x_peaks, d_w_peaks = dots.running_peaks(d_rows, unit_w), dots.running_peaks(d_rows[pooled].T, unit_x)
    d_x = _limit(gradient.rows, slack.rows, d_x_peaks, w_norms, 2 * width, unit_w)
    d_weights = _limit(gradient.columns, slack.columns, d_w_peaks, x_norms, len(pooled), unit_x)
    return {"d_x": d_x, "d_wkv": d_weights.of_rows(slice(width)), "d_wgate": d_weights.of_rows(slice(width, None))}


def _limit(
    norms: Array, slack: Array, peaks: Array | None, column_norms: Array, length: int, unit: Array | None
) -> ProductLimit:
    """For G·B, from the norms of G's rows and of their errors, and B's columns of `length` entries."""
    may_overflow = norms * np.nanmax(column_norms, initial=0) > dots.OVERFLOW
    return ProductLimit(
        slack=np.where(may_overflow, np.nan, slack),
        summation=dots.dot_error(norms + slack, length, peaks) * (slack != 0),
        column_norms=column_norms + dots.FLUSH,
        sigma=np.array(dots.spectral_norm((length, len(column_norms)), unit)),
        flush=np.array(2 * length * TAU),
    )
