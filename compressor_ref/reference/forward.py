"""The forward pass. Letters: T tokens, H hidden size, D head size, r ratio, C = coff·D, N = coff·r."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arrays import PRODUCT_PIECE, Array, multiply_into, pieces, rows_per_piece, widen
from .call import Call, Projected
from .rope import norm_and_rotate
from .walk import Run


def project(call: Call) -> Array:
    """[T, 2C]: x·wkvᵀ beside x·wgateᵀ. Unused tokens get zeros."""
    source, used = call.source, call.walk.used_tokens
    rows = np.zeros((call.walk.token_count, 2 * call.walk.width), call.working)
    if isinstance(source, Projected):
        kv, score = call.halves(rows)
        for tokens in pieces(used, PRODUCT_PIECE):
            kv[tokens], score[tokens] = source.kv_proj[tokens], source.score_proj[tokens]
        return rows
    weights = source.weights(call.working)
    buffer = np.empty((min(len(used), PRODUCT_PIECE), weights.shape[1]), call.working)
    for tokens in pieces(used, PRODUCT_PIECE):
        multiply_into(rows, tokens, widen(source.x[tokens], call.working, buffer), weights.T)
    return rows


def add_ape(call: Call, rows: Array) -> None:
    """The score of position p gains ape[p % r]."""
    if call.ape is not None:
        walk, (_, score) = call.walk, call.halves(rows)
        for tokens in pieces(walk.used_tokens, rows_per_piece(walk.width)):
            score[tokens] += call.ape[walk.token_positions[tokens] % walk.ratio]


def exchange(call: Call, cache: Array, rows: Array) -> Array:
    """Reads the history [n, 2C], and only then stores the new rows: in a ring they may overwrite it."""
    history = cache[call.reads.page, call.reads.row].astype(rows.dtype, copy=False)
    call.store(cache, call.stores, rows)
    return history


def gather(call: Call, run: Run, new: Array, history: Array, masked: float) -> Array:
    """The windows [groups, N, D] of a run, from kv or from scores: new [T, C] and history [n, C].

    With coff=2, row 2j is columns [0, D) of the previous group's position j, and row 2j+1 is columns [D, 2D) of the
    current group's. Group 0 has no previous group: those rows are `masked`.
    """
    walk, span, size = call.walk, run.span, call.walk.head_dim
    windows = np.empty((len(run.groups), *walk.window_shape), new.dtype)
    for half in range(walk.coff):
        positions, columns = walk.window_positions(run.groups, half), slice(half * size, (half + 1) * size)
        rows = new[span.tokens(positions), columns]
        if len(rows) < len(positions):
            older = history[span.history_rows(positions), columns]
            missing = np.full((len(positions) - len(older) - len(rows), size), masked, new.dtype)
            rows = np.concatenate([missing, older, rows])
        windows[:, half :: walk.coff] = rows.reshape(-1, walk.ratio, size)
    return windows


def pool(call: Call, kv: Array, scores: Array) -> tuple[Array, Array]:
    """The softmax [groups, N, D] down each column of each window, and the average [groups, D] that it weights."""
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, weighted_sum(weights, kv)


def weighted_sum(weights: Array, values: Array) -> Array:
    """Σ weights ⊙ values down the rows of each window: [groups, N, D] -> [groups, D]."""
    return np.einsum("gnd,gnd->gd", weights, values)


@dataclass(frozen=True)
class Stages:
    """The steps of `forward`, so that one can be studied or swapped on its own."""

    project: Callable[[Call], Array] = project
    add_ape: Callable[[Call, Array], None] = add_ape
    exchange: Callable[[Call, Array, Array], Array] = exchange
    gather: Callable[[Call, Run, Array, Array, float], Array] = gather
    pool: Callable[[Call, Array, Array], tuple[Array, Array]] = pool

    def windows(self, call: Call, run: Run, rows: Array, history: Array) -> tuple[Array, Array]:
        """A run's kv and scores. A masked row has kv 0 and score -inf."""
        (new_kv, new_scores), (old_kv, old_scores) = call.halves(rows), call.halves(history)
        return self.gather(call, run, new_kv, old_kv, 0.0), self.gather(call, run, new_scores, old_scores, -np.inf)


@dataclass(frozen=True)
class Forward:
    rows: Array  # [T, 2C]: kv and score, ape included
    history: Array  # [n, 2C]
    cmp_kv: Array  # [output rows, D]
    softmax_score: Array  # [output rows, N, D]; no rows unless saved
    kv: Array  # the same


@np.errstate(all="ignore")  # like a device, let NaN and infinity run through
def forward(call: Call, cache: Array, save: bool, stages: Stages = Stages()) -> Forward:
    """Updates `cache` in place. Padding rows of the outputs are zero."""
    walk = call.walk
    rows = stages.project(call)
    stages.add_ape(call, rows)
    history = stages.exchange(call, cache, rows)

    cmp_kv = np.zeros((walk.row_count, walk.head_dim), call.rounds_to)
    saved_shape = (walk.row_count if save else 0, *walk.window_shape)
    saved_softmax, saved_kv = np.zeros(saved_shape, call.working), np.zeros(saved_shape, call.working)
    for run in walk.runs:
        kv, scores = stages.windows(call, run, rows, history)
        softmax, pooled = stages.pool(call, kv, scores)
        cmp_kv[run.rows] = norm_and_rotate(call.rope, pooled, run.rows) if call.rope else pooled
        if save:
            saved_softmax[run.rows], saved_kv[run.rows] = softmax, kv
    return Forward(rows, history, cmp_kv, saved_softmax, saved_kv)
