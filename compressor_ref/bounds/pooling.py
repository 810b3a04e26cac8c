"""The error of the softmax and of the pooled value. All arrays of windows are [groups, N, D]."""

from math import log

import numpy as np

from ..base.dtypes import Array
from ..spec.compressor import Compressor
from .rounding import EXACT, TAU, U, io_rounding


def pooling_errors(
    spec: Compressor,
    allow: frozenset[str],
    windows: tuple[Array, Array, Array],
    kv_error: Array = EXACT,
    score_error: Array = EXACT,
) -> tuple[Array, Array]:
    """The errors of the softmax [groups, N, D] and of the pooled value [groups, D], from (scores, softmax, kv)."""
    scores, p, kv = windows
    top = scores.max(axis=1, keepdims=True)

    # ε is the error of an exponent: the score's own, and a few roundings of the subtraction, of the change to base 2
    # and of exp itself. Far below the top, where a masked row is, a score has no weight whatever its error.
    eps = np.minimum(np.abs(scores), 2 * np.abs(top) + 200)
    eps += np.abs(top) + 4
    eps *= 4 * U
    if score_error.ndim:
        eps += score_error
    # No weight exceeds h = p·exp(ε + Σ p·ε), and none drifts by more than h·(ε + Σ h·ε). As the weights sum to 1, none
    # drifts by more than all the others together either. h is formed from its logarithm, since p may have underflowed.
    h = scores - top
    h += eps
    h += spec.pool(p, eps)[:, None] + np.log(p.max(axis=1, keepdims=True))
    np.exp(h, out=h)
    drift = h * (eps + spec.pool(h, eps)[:, None])
    highest = np.minimum(h, 1, out=h)
    np.fmin(drift, highest, out=drift)
    np.minimum(drift, drift.sum(axis=1, keepdims=True) - drift, out=drift)

    # A kernel that takes exp(s − logsumexp) rounds top + log(total), which scales all the weights alike. That costs
    # two roundings of its size, but no more than log(total) itself, which is below the weight of all rows but the top.
    below_top = highest.sum(axis=1, keepdims=True) - highest.max(axis=1, keepdims=True)
    common = np.minimum(2 * U * (np.abs(top) + log(p.shape[1])), 2 * below_top)

    # Drift moves weight between rows, so it costs only their distance from the pooled value.
    rounding, error = rounding_errors(spec, allow, highest, kv, kv_error, common)
    distance = kv - spec.pool(p, kv)[:, None]
    error += spec.pool(drift, np.abs(distance, out=distance))
    return np.add(drift, rounding, out=drift), error


def rounding_errors(
    spec: Compressor, allow: frozenset[str], highest: Array, kv: Array, kv_error: Array, common: Array = EXACT
) -> tuple[Array, Array]:
    """What roundings cost the weights, which are at most `highest`, and the pooled value.

    They cost a row's whole size: N additions that may truncate, and a few operations around them.
    """
    rows = kv.shape[1]
    relative, absolute = io_rounding(spec.io, "softmax" in allow)
    rounding = highest * (common + ((2 * rows + 8) * U + relative))
    rounding += 2 * TAU + absolute
    size = np.abs(kv)
    error = spec.pool(rounding, size) + 2 * rows * TAU
    if kv_error.ndim:
        error += spec.pool(highest + rounding, kv_error)
    if "products" in allow:
        relative, absolute = io_rounding(spec.io, True)
        error += relative * spec.pool(highest + rounding, size + kv_error) + rows * absolute
    return rounding, error
