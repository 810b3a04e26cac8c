"""Faults in the backward."""

from dataclasses import replace

import numpy as np

from ...names import RESULT_SETS
from ...reference.arrays import Array, widen
from ...reference.backward import ape_gradient, products, row_gradients, scatter, window_gradients
from ...reference.call import Call, Tokens
from ..expect import BY_TOKEN, as_table
from .arithmetic import truncated
from .fault import Values, fault


def _nan_in_tokens(values: Values, tokens: Array) -> Values:
    changed = {name: values[name].copy() for name in BY_TOKEN if name in values and tokens.size}
    for name, gradient in changed.items():
        as_table(name, gradient)[tokens] = np.nan
    return changed


@fault("results", "NVIDIA/cudnn-frontend#427", touches=BY_TOKEN, blank=True)
def gradient_rows_unwritten(call: Call, values: Values) -> Values:
    """The gradient of a token in no finished window is left unwritten, instead of zero."""
    return _nan_in_tokens(values, np.setdiff1d(np.arange(call.walk.token_count), call.walk.pooled_tokens))


@fault("results", "NVIDIA-NeMo/Automodel#2731", touches=RESULT_SETS["backward"])
def masked_window_nan(call: Call, values: Values) -> Values:
    """A window of nothing but pad tokens gives NaN, which the backward spreads."""
    walk = call.walk
    if walk.packed or "d_ape" not in values:
        return {}
    used = np.array([len(span.positions) for span in walk.spans], int)
    tokens = np.flatnonzero(np.arange(walk.token_shape[1]) // walk.ratio * walk.ratio >= used[:, None])
    sums = [name for name in ("d_wkv", "d_wgate", "d_ape") if name in values and tokens.size]
    return _nan_in_tokens(values, tokens) | {name: np.full_like(values[name], np.nan) for name in sums}


@fault("row_gradients")
def history_in_d_ape(call: Call, d_cmp_kv: Array, softmax: Array, kv: Array) -> tuple[Array, Array]:
    """Window rows that came from the cache count in d_ape."""
    valid = call.walk.valid_rows
    _, d_scores = window_gradients(widen(d_cmp_kv[valid, None]), softmax[valid], kv[valid])
    return row_gradients(call, d_cmp_kv, softmax, kv)[0], d_scores.sum(axis=0).reshape(call.walk.ratio, -1)


@fault("row_gradients")
def softmax_sum_dropped(call: Call, d_cmp_kv: Array, softmax: Array, kv: Array) -> tuple[Array, Array]:
    """The softmax's backward leaves out its sum over the window."""
    d_kv = widen(d_cmp_kv)[:, None] * softmax
    d_rows = scatter(call, lambda rows: (d_kv[rows], d_kv[rows] * kv[rows]))
    return d_rows, ape_gradient(call, d_rows)


@fault("row_gradients")
def overlap_gradient_dropped(call: Call, d_cmp_kv: Array, softmax: Array, kv: Array) -> tuple[Array, Array]:
    """The previous group's rows of a window get no gradient."""
    d_rows, _ = row_gradients(call, d_cmp_kv, softmax, kv)
    for half in call.halves(d_rows):
        half[:, : -call.walk.head_dim] = 0
    return d_rows, ape_gradient(call, d_rows)


@fault("products")
def last_token_missing(call: Call, source: Tokens, d_rows: Array) -> tuple[Array, Array]:
    """The last pooled token is missing from the weight gradients."""
    x = source.x.copy()
    x[call.walk.pooled_tokens[-1:]] = 0
    return products(call, replace(source, x=x), d_rows)


@fault("products")
def d_x_without_gate(call: Call, source: Tokens, d_rows: Array) -> tuple[Array, Array]:
    """d_x leaves out the scores' share, d_score_proj · wgate."""
    return products(call, replace(source, wgate=np.zeros_like(source.wgate)), d_rows)


@fault("products")
def row_gradients_truncated(call: Call, source: Tokens, d_rows: Array) -> tuple[Array, Array]:
    """The row gradients are truncated to io, instead of rounded, before the products."""
    return products(call, source, truncated(d_rows, call.io))
