"""The backward pass, in the letters of `forward`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arrays import PRODUCT_PIECE, Array, multiply_into, pieces, rounded, rows_per_piece, widen
from .call import Call, Projected, Tokens
from .forward import weighted_sum


def window_gradients(d_out: Array, softmax: Array, kv: Array) -> tuple[Array, Array]:
    """The gradients [groups, N, D] of the windows' kv and scores, from d_out [groups, 1, D]."""
    d_kv = d_out * softmax
    return d_kv, d_kv * (kv - weighted_sum(softmax, kv)[:, None])


def scatter(call: Call, windows: Callable[[slice], tuple[Array, Array]]) -> Array:
    """[T, 2C]: each row of the kv and score `windows` of some output rows, back where `gather` took it from.

    Rows that were masked or came from history go nowhere. Everything else is zero.
    """
    walk, size = call.walk, call.walk.head_dim
    result = np.zeros((walk.token_count, 2 * walk.width), call.working)
    for run in walk.runs:
        for target, values in zip(call.halves(result), windows(run.rows), strict=True):
            for half in range(walk.coff):
                tokens = run.span.tokens(walk.window_positions(run.groups, half))
                rows = values[:, half :: walk.coff].reshape(-1, size)
                target[tokens, half * size : (half + 1) * size] = rows[len(rows) - (tokens.stop - tokens.start) :]
    return result


def ape_gradient(call: Call, d_rows: Array) -> Array:
    """[r, C]: row j sums the score gradients of the tokens whose position p has p % r = j."""
    walk, (_, d_score) = call.walk, call.halves(d_rows)
    d_ape = np.zeros((walk.ratio, walk.width), call.working)
    for run in walk.runs:
        rows = d_score[run.span.tokens(walk.window_positions(run.groups, walk.coff - 1))]
        partial = len(rows) % walk.ratio  # the first group may have begun in an earlier call
        d_ape[walk.ratio - partial :] += rows[:partial]
        d_ape += rows[partial:].reshape(-1, walk.ratio, walk.width).sum(axis=0)
    return d_ape


def row_gradients(call: Call, d_cmp_kv: Array, softmax: Array, kv: Array) -> tuple[Array, Array]:
    """d_kv_proj beside d_score_proj [T, 2C], and d_ape."""
    d_out = widen(d_cmp_kv, call.working)[:, None]
    d_rows = scatter(call, lambda rows: window_gradients(d_out[rows], softmax[rows], kv[rows]))
    return d_rows, ape_gradient(call, d_rows)


def products(call: Call, source: Tokens, d_rows: Array) -> tuple[Array, Array]:
    """d_x [T, H], and d_wkv above d_wgate [2C, H]. Only pooled tokens take part, so a NaN elsewhere stays out."""
    pooled = call.walk.pooled_tokens
    if call.rounds_to != call.working:
        for tokens in pieces(pooled, rows_per_piece(d_rows.shape[1])):
            d_rows[tokens] = rounded(d_rows[tokens], call.rounds_to)
    weights = source.weights(call.working)
    d_x, d_weights = np.zeros(source.x.shape, call.rounds_to), np.zeros(weights.shape, call.working)
    buffer = np.empty((min(len(pooled), PRODUCT_PIECE), weights.shape[1]), call.working)
    for done, tokens in enumerate(pieces(pooled, PRODUCT_PIECE)):
        gradient, x = d_rows[tokens], widen(source.x[tokens], call.working, buffer)
        if done:
            d_weights += gradient.T @ x
        else:
            np.matmul(gradient.T, x, out=d_weights)
        multiply_into(d_x, tokens, gradient, weights)
    return d_x, d_weights.astype(call.rounds_to, copy=False)


@dataclass(frozen=True)
class GradStages:
    """The steps of `backward`, so that one can be studied or swapped on its own."""

    row_gradients: Callable[[Call, Array, Array, Array], tuple[Array, Array]] = row_gradients
    products: Callable[[Call, Tokens, Array], tuple[Array, Array]] = products


@dataclass(frozen=True)
class Backward:
    d_rows: Array  # [T, 2C]
    gradients: dict[str, Array]  # by result name, in their final shapes


@np.errstate(all="ignore")
def backward(call: Call, softmax: Array, kv: Array, stages: GradStages = GradStages()) -> Backward:
    """From the saved tensors [output rows, N, D], whose padding rows are never read."""
    assert call.d_cmp_kv is not None
    source, tokens, width = call.source, call.walk.token_shape, call.walk.width
    d_rows, d_ape = stages.row_gradients(call, call.d_cmp_kv, softmax, kv)
    if isinstance(source, Projected):
        dtype = call.rounds_to if source.kv_proj.dtype == call.io else call.working
        d_kv, d_score = (half.astype(dtype).reshape(*tokens, width) for half in call.halves(d_rows))
        return Backward(d_rows, {"d_kv_proj": d_kv, "d_score_proj": d_score, "d_ape": d_ape})
    d_x, d_weights = stages.products(call, source, d_rows)
    d_x = d_x.reshape(*tokens, source.x.shape[1])
    return Backward(d_rows, {"d_x": d_x, "d_wkv": d_weights[:width], "d_wgate": d_weights[width:], "d_ape": d_ape})
