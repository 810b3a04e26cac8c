"""The limits of a call's gradients, gathered while the pieces of its backward run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..base.blocks import blocks
from ..base.dtypes import FLOAT32, Array, Rows, widen
from ..operator.call import Call
from ..operator.pieces import Piece, backward_excerpt
from ..spec.compressor import Backward, Sequence
from . import dots
from .assumptions import Assumptions
from .limits import ElementLimit, Limit, ProductLimit
from .pooling import rounding_errors
from .rounding import EXACT, TAU, U, after_rounding
from .weights import WeightNorms

WindowErrors = Callable[[Rows], tuple[Array, Array, Array]]  # of some output rows' softmax, kv and pooled value


def errors_as_inputs(call: Call, allow: frozenset[str], softmax_score: Array, kv: Array) -> WindowErrors:
    """For a backward that is given these very tensors, and has only its own roundings to answer for."""

    def errors(rows: Rows) -> tuple[Array, Array, Array]:
        kv_error = after_rounding(kv[rows], 0.0, call.io) if "cache" in allow else EXACT
        rounding, pooled = rounding_errors(call.spec, allow, np.abs(softmax_score[rows]), kv[rows], kv_error)
        return rounding, kv_error, pooled

    return errors


class _Sums(NamedTuple):
    """Over tokens. The first three are [r, C], for d_ape; the others are by column, for d_wkv and d_wgate."""

    score_errors: Array
    score_sizes: Array
    score_squares: Array
    gradient_squares: Array
    error_squares: Array
    x_squares: Array


class GradientErrors:
    def __init__(
        self,
        call: Call,
        assumptions: Assumptions,
        weights: WeightNorms | None,
        saved: tuple[Array, Array],
        window_errors: WindowErrors,
    ) -> None:
        self._call, self._independent, self._weights = call, assumptions.independent, weights
        self._saved, self._window_errors = saved, window_errors
        tokens, width = call.layout.token_count, 2 * call.spec.C
        self._sums: dict[tuple[int, int], _Sums] = {}
        self._norms, self._slack = np.zeros((2, tokens))
        # With weights and the user's data, the row gradients; without weights, their errors.
        self._by_token = np.zeros((0 if weights and self._independent else tokens, width), FLOAT32)

    def observe(self, piece: Piece, x: Array, result: Backward) -> None:
        spec, tokens = self._call.spec, np.arange(self._call.layout.token_count)[piece.tokens]
        sums = self._no_sums()
        errors = np.zeros_like(result.d_rows)
        for whole in piece.batch:
            if not whole.groups:
                continue
            d_scores = result.d_rows[whole.tokens, spec.C :]
            sums.score_sizes[...] += spec.ape_grad(whole, np.abs(d_scores))
            sums.score_squares[...] += spec.ape_grad(whole, np.square(d_scores, dtype=np.float64))
            for block in blocks(len(whole.positions), 2 * spec.C):
                s = backward_excerpt(spec, whole, whole.positions[block])
                errors[s.tokens, : spec.C], errors[s.tokens, spec.C :] = self._row_errors(s)
            sums.score_errors[...] += spec.ape_grad(whole, errors[whole.tokens, spec.C :])
        self._sums[piece.batch[0].b, piece.batch[0].positions.start] = sums
        if len(self._by_token):
            self._by_token[piece.tokens] = result.d_rows if self._weights else errors
        if self._weights:
            sums.x_squares[...] = dots.column_squares(x)
            for block in blocks(len(tokens), errors.shape[1]):
                gradient = result.d_rows[block]
                error = after_rounding(gradient, errors[block], self._call.io)
                sums.gradient_squares[...] += dots.sum_of_squares(gradient, axis=0)
                sums.error_squares[...] += dots.sum_of_squares(error, axis=0)
                self._norms[tokens[block]] = _balanced_norms(gradient, self._weights)
                self._slack[tokens[block]] = _balanced_norms(error, self._weights)

    def _row_errors(self, s: Sequence) -> tuple[Array, Array]:
        """The errors [positions, C] of g·p and of g·p·(kv − pooled), with g the incoming gradient."""
        spec, p, kv = self._call.spec, self._saved[0][s.rows], self._saved[1][s.rows]
        p_error, kv_error, pooled_error = self._window_errors(s.rows)
        g = np.abs(widen(self._call.flat("d_cmp_kv")[s.rows, None])) + dots.FLUSH
        pooled = spec.pool(p, kv)[:, None]
        distance = np.abs(kv - pooled)
        # A kernel may multiply the difference out, and then rounds both terms. |kv| is at most distance + |pooled|.
        distance_error = 4 * U * distance + (pooled_error[:, None] + 8 * U * np.abs(pooled))
        if kv_error.ndim:
            distance_error += kv_error
        distance_error *= np.abs(p) + p_error
        d_kv_error = g * p_error + 2 * TAU
        d_score_error = d_kv_error * distance + g * distance_error + (kv.shape[1] + 2) * TAU
        return spec.scatter(s, d_kv_error), spec.scatter(s, d_score_error)

    def limits(self) -> dict[str, Limit]:
        call, width = self._call, self._call.spec.C
        in_order = (self._sums[key] for key in sorted(self._sums))  # whichever thread finished first
        sums = _Sums._make(sum(parts) for parts in zip(self._no_sums(), *in_order, strict=True))
        limits: dict[str, Limit] = {"d_ape": ElementLimit(self._ape_error(sums).astype(FLOAT32))}
        if self._weights is None:
            kv, scores = (np.ascontiguousarray(half) for half in np.split(self._by_token, 2, axis=1))
            return limits | {"d_kv_proj": ElementLimit(kv), "d_score_proj": ElementLimit(scores)}

        weights, pooled, x_norms = self._weights, call.layout.pooled_tokens, np.sqrt(sums.x_squares)
        unit_w = unit_x = d_x_peaks = d_w_peaks = None
        if not self._independent:
            unit_w, unit_x = weights.balanced_unit_columns, dots.unit_columns(call.tokens(pooled), x_norms)
            d_x_peaks = dots.running_peaks(self._by_token * weights.by_row, unit_w)
            d_w_peaks = dots.running_peaks(self._by_token[pooled].T, unit_x)
        d_x = _product_limit(self._norms, self._slack, d_x_peaks, weights.balanced_columns, 2 * width, unit_w)
        norms, slack = np.sqrt(sums.gradient_squares), np.sqrt(sums.error_squares)
        d_w = _product_limit(norms, slack, d_w_peaks, x_norms, len(pooled), unit_x)
        return limits | {"d_x": d_x, "d_wkv": d_w.of_rows(slice(width)), "d_wgate": d_w.of_rows(slice(width, None))}

    def _no_sums(self) -> _Sums:
        spec, hidden = self._call.spec, self._weights.hidden if self._weights else 0
        return _Sums._make([*np.zeros((3, spec.r, spec.C)), *np.zeros((2, 2 * spec.C)), np.zeros(hidden)])

    def _ape_error(self, sums: _Sums) -> Array:
        """d_ape sums over n windows, and with repeated tokens all its roundings point the same way."""
        terms = len(self._call.layout.rows) + 2
        summation = terms * U * sums.score_sizes
        if self._independent:  # then it is a dot product with a vector of ones
            summation = np.minimum(summation, dots.dot_error(np.sqrt(sums.score_squares), terms, None) * terms**0.5)
        return sums.score_errors + summation


def _balanced_norms(rows: Array, weights: WeightNorms) -> Array:
    kv, scores = (dots.sum_of_squares(half, axis=1) for half in np.split(rows, 2, axis=1))
    return np.sqrt(kv * weights.balance[0] ** 2 + scores * weights.balance[1] ** 2)


def _product_limit(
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
