"""The error of the softmax, the pooled value, and norm and RoPE."""

from dataclasses import dataclass

import numpy as np

from ...reference.arrays import FLOAT16, FLOAT64, Array
from ...reference.call import Call
from ...reference.forward import Forward, Stages, weighted_sum
from ...reference.rope import Rope, normalise, quarter_turn, root_mean_square
from .premises import EXACT
from .rounding import TAU, U, after_rounding, unit_roundoff
from .rows import RowErrors


@dataclass(frozen=True)
class ForwardErrors:
    """In the shapes of `Forward`'s fields."""

    cmp_kv: Array
    softmax_score: Array
    kv: Array  # or EXACT


def forward_errors(
    call: Call, allow: frozenset[str], stages: Stages, result: Forward, rows: RowErrors | None
) -> ForwardErrors:
    saved_shape = result.kv.shape
    errors = ForwardErrors(
        np.zeros(result.cmp_kv.shape, call.working),
        np.zeros(saved_shape, call.working),
        np.zeros(saved_shape, call.working) if rows else EXACT,
    )
    for run in call.walk.runs:
        kv, scores = stages.windows(call, run, result.rows, result.history)
        kv_error = score_error = EXACT
        if rows:
            halves = zip(call.halves(rows.new), call.halves(rows.history), strict=True)
            kv_error, score_error = (stages.gather(call, run, new, history, 0.0) for new, history in halves)
        softmax_error, pooled, error = _pooling_errors(call, allow, kv, scores, kv_error, score_error)
        errors.cmp_kv[run.rows] = _rope_error(call, allow, call.rope, pooled, error, run.rows) if call.rope else error
        if len(result.kv):
            errors.softmax_score[run.rows] = softmax_error
            if rows:
                errors.kv[run.rows] = kv_error
    return errors


def _io_rounding(call: Call, allowed: bool) -> tuple[float, float]:
    """The relative and the absolute cost of one more rounding to io."""
    return (unit_roundoff(call.io), 2.0**-25 if call.io == FLOAT16 else TAU) if allowed else (0.0, 0.0)


def _pooling_errors(
    call: Call, allow: frozenset[str], kv: Array, scores: Array, kv_error: Array, score_error: Array
) -> tuple[Array, Array, Array]:
    """The softmax's error [groups, N, D], then the pooled value and its error [groups, D]."""
    rows = kv.shape[1]
    top = scores.max(axis=1, keepdims=True)
    exponent = scores - top
    p = np.exp(exponent)
    total = p.sum(axis=1, keepdims=True)
    p /= total
    pooled = weighted_sum(p, kv)

    # ε is the error of an exponent: the score's own, and a few roundings of the subtraction, of the change to base 2
    # and of exp itself. Far below the top, where a masked row is, a score has no weight whatever its error.
    eps = np.minimum(np.abs(scores), 2 * np.abs(top) + 200)
    eps += np.abs(top) + 4
    eps *= 4 * U
    eps += score_error
    # No weight exceeds h = p·exp(ε + Σ p·ε), and none drifts by more than h·(ε + Σ h·ε). As the weights sum to 1, none
    # drifts by more than all the others together either.
    exponent += eps
    exponent += weighted_sum(p, eps)[:, None] - np.log(total)
    h = np.exp(exponent, out=exponent)
    drift = h * (eps + weighted_sum(h, eps)[:, None])
    highest = np.minimum(h, 1, out=h)
    np.fmin(drift, highest, out=drift)
    np.minimum(drift, drift.sum(axis=1, keepdims=True) - drift, out=drift)

    # Drift moves weight between rows, so it costs only their distance from the pooled value. Roundings cost their
    # whole size: N additions that may truncate, and a few operations around them.
    relative, absolute = _io_rounding(call, "softmax" in allow)
    rounding = highest * ((2 * rows + 8) * U + relative) + (2 * TAU + absolute)
    size = np.abs(kv)
    error = weighted_sum(drift, np.abs(kv - pooled[:, None])) + weighted_sum(rounding, size) + 2 * rows * TAU
    if kv_error.ndim:
        error += weighted_sum(highest + rounding, kv_error)
    if "products" in allow:
        relative, absolute = _io_rounding(call, True)
        error += relative * weighted_sum(highest + rounding, size + kv_error) + rows * absolute
    return drift + rounding, pooled, error


def _rope_error(call: Call, allow: frozenset[str], rope: Rope, pooled: Array, error: Array, rows: slice) -> Array:
    relative, absolute = _io_rounding(call, "rope" in allow)
    if relative:
        error = after_rounding(pooled, error, call.io)
    # The root mean square ρ moves by at most δ: that of the errors, and what flushing its squares can cost.
    rho = root_mean_square(pooled, rope.norm_eps)
    delta = root_mean_square(error.astype(FLOAT64), 0.0) + TAU**0.5
    lowest = np.where(np.isfinite(rho) & (rho > delta), rho - delta, np.nan)
    error = np.abs(rope.norm_weight) * (error + np.abs(pooled) * delta / rho) / lowest
    size = np.abs(normalise(rope, pooled)) + error
    # ρ sums D squares, which may truncate. Then come the division and the weight.
    error += ((pooled.shape[1] + 8) * U + 2 * relative) * size + 2 * (TAU + absolute)
    # The rotation rounds sin and cos, the two products, and their sum.
    tail = (error + (6 * U + 2 * relative) * size)[:, rope.columns]
    turned = quarter_turn(tail, rope.rotary_mode) * rope.sin[rows]
    error[:, rope.columns] = tail * np.abs(rope.cos[rows]) + np.abs(turned) + 2 * (TAU + absolute)
    return error
