"""The errors of a call's forward, gathered while its pieces run. Errors go through the steps that values go through."""

import numpy as np

from ..base.blocks import blocks
from ..base.dtypes import FLOAT32, Array, Rows
from ..operator.call import Call
from ..operator.execute import StoredRows
from ..operator.pieces import Piece
from ..spec.compressor import Forward, Parameters
from .assumptions import Assumptions
from .pooling import pooling_errors
from .projection import row_errors
from .rounding import EXACT, after_rounding
from .weights import WeightNorms


class ForwardErrors:
    def __init__(
        self,
        call: Call,
        assumptions: Assumptions,
        parameters: Parameters,
        weights: WeightNorms | None,
        caches: tuple[Array, Array | None],
        saved: bool,
    ) -> None:
        """`caches` are the values before the call, and the errors that they were stored with, if there are any."""
        self._spec, self._assumptions, self._parameters, self._weights = call.spec, assumptions, parameters, weights
        self._cache, self._cache_errors = caches
        spec, rows = call.spec, call.layout.row_count
        # Zeros take no memory until they are written, which those of exact rows never are.
        self.pooled = np.zeros((rows, spec.D), FLOAT32)
        windows = (rows if saved else 0, spec.coff * spec.r, spec.D)
        self.softmax_score, self._kv = np.zeros(windows, FLOAT32), np.zeros(windows, FLOAT32)
        self._stored = StoredRows(call)
        self._exact_rows = self._exact_kv = True

    @property
    def kv(self) -> Array:
        return EXACT if self._exact_kv else self._kv

    @property
    def stored_rows(self) -> Array:
        return EXACT if self._exact_rows else self._stored.rows

    def of_windows(self, rows: Rows) -> tuple[Array, Array, Array]:
        """The errors of some output rows' softmax, kv and pooled value."""
        return self.softmax_score[rows], EXACT if self._exact_kv else self._kv[rows], self.pooled[rows]

    def observe(self, piece: Piece, x: Array, result: Forward) -> None:
        spec, allow = self._spec, self._assumptions.allow
        new = row_errors(spec, piece.batch, x, result.rows, self._parameters, self._weights, self._assumptions)
        if new is not None:
            self._exact_rows = False
            self._stored.take(piece, new)
        if not len(result.kv):
            return
        errors: tuple[Array, ...] = ()
        if new is not None or self._cache_errors is not None or "cache" in allow:
            self._exact_kv = False
            errors = self._window_errors(piece, np.zeros_like(result.rows) if new is None else new)
            if len(self._kv):
                self._kv[piece.rows] = errors[0]
        rows = np.arange(len(self.pooled))[piece.rows]
        for block in blocks(len(rows), result.kv[0].size):
            windows = result.scores[block], result.softmax_score[block], result.kv[block]
            softmax, self.pooled[rows[block]] = pooling_errors(spec, allow, windows, *(each[block] for each in errors))
            if len(self.softmax_score):
                self.softmax_score[rows[block]] = softmax

    def _window_errors(self, piece: Piece, new: Array) -> tuple[Array, Array]:
        """Of the windows' kv and scores."""
        spec, kv, scores = self._spec, [], []
        for s in piece.batch:
            if not s.groups:
                continue
            history = np.zeros((len(s.history), 2 * spec.C), FLOAT32)
            if s.history and self._cache_errors is not None:
                history = spec.read(s, self._cache_errors)
            if s.history and "cache" in self._assumptions.allow:
                history = np.maximum(history, after_rounding(spec.read(s, self._cache), 0.0, spec.io))
            kv.append(spec.windows(s, history[:, : spec.C], new[s.tokens, : spec.C], masked=0))
            scores.append(spec.windows(s, history[:, spec.C :], new[s.tokens, spec.C :], masked=0))
        return np.concatenate(kv), np.concatenate(scores)
