"""Runs the specification on a call, piece by piece, and gathers its outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.blocks import as_rows, map_products
from ..base.dtypes import Array, DType
from ..spec.compressor import Backward, Forward, Parameters
from .call import Call
from .pieces import Piece, backward_pieces, forward_pieces
from .tensors import RESULT_SETS

# Called with each piece, its tokens and what it gave, while those are at hand. It may be called from several threads.
OnForward = Callable[[Piece, Array, Forward], None]
OnBackward = Callable[[Piece, Array, Backward], None]


def run_forward(
    call: Call, parameters: Parameters, cache: Any, saved: bool, in_place: bool, observe: OnForward | None = None
) -> dict[str, Array]:
    """The outputs with R as one axis, and cmp_kv as pooled: not rounded, and before any norm.

    Unless the cache is updated `in_place`, `stored_rows` has a row for each of the layout's `writable` slots.
    """
    spec, layout = call.spec, call.layout
    shapes: dict[str, tuple[int, ...]] = {"cmp_kv": (layout.row_count, spec.D)}
    if saved:
        shapes |= dict.fromkeys(RESULT_SETS["saved"], (layout.row_count, spec.coff * spec.r, spec.D))
    outputs = {name: np.zeros(shape, spec.accumulator) for name, shape in shapes.items()}
    stored = None if in_place else StoredRows(call)

    def one_piece(piece: Piece) -> None:
        x = call.tokens(piece.tokens).astype(spec.accumulator, copy=False)
        batch = piece.batch if in_place else [s._replace(stored=range(0)) for s in piece.batch]
        result = spec.forward(batch, x, parameters, cache)
        for name, output in outputs.items():
            output[piece.rows] = getattr(result, name)
        if stored:
            stored.take(piece, result.rows)
        if observe:
            observe(piece, x, result)

    pieces = forward_pieces(layout)
    # In a ring, a later piece may overwrite the history of an earlier one, so they must take turns.
    for together in [[piece] for piece in pieces] if in_place and spec.ring else [pieces]:
        list(map_products(one_piece, together))
    return outputs | {"stored_rows": stored.rows} if stored else outputs


class StoredRows:
    """Collects, from the rows [T, 2C] of the pieces, those that the call may store."""

    def __init__(self, call: Call) -> None:
        layout = call.layout
        slots = layout.writable
        self.rows = np.zeros((len(slots.row), 2 * call.spec.C), call.spec.accumulator)
        self._index = np.full(layout.token_count, -1)
        self._index[layout.token_at(slots.sequence, slots.position)] = np.arange(len(self.rows))

    def take(self, piece: Piece, rows: Array) -> None:
        index, rows = self._index[piece.tokens][piece.repeated :], rows[piece.repeated :]
        stored = index >= 0
        self.rows[as_rows(index[stored])] = rows if stored.all() else rows[stored]


def run_backward(
    call: Call, w: Array | None, softmax_score: Array, kv: Array, rounds_to: DType, observe: OnBackward | None = None
) -> dict[str, Array]:
    """The gradients with T as one axis, from saved tensors with R as one. `rounds_to` is io, or wider."""
    spec, tokens, d_cmp_kv = replace(call.spec, io=rounds_to), call.layout.token_count, call.flat("d_cmp_kv")
    if w is None:
        in_io = call.inputs["kv_proj"].dtype == call.io
        by_token = np.zeros((tokens, 2 * spec.C), rounds_to if in_io else spec.accumulator)
    else:
        by_token = np.zeros((tokens, w.shape[1]), rounds_to)

    def one_piece(piece: Piece) -> tuple[Array, Array]:
        x = call.tokens(piece.tokens)
        result = spec.backward(piece.batch, x, w, d_cmp_kv, softmax_score, kv)
        by_token[piece.tokens] = result.d_rows if w is None else result.d_x
        if observe:
            observe(piece, x, result)
        return result.d_ape, result.d_w

    d_ape, d_w = np.zeros((spec.r, spec.C), spec.accumulator), None
    with np.errstate(all="ignore"):
        for piece_d_ape, piece_d_w in map_products(one_piece, backward_pieces(call.layout)):
            d_ape += piece_d_ape
            d_w = piece_d_w if d_w is None else np.add(d_w, piece_d_w, out=d_w)
        if w is None:
            return {"d_kv_proj": by_token[:, : spec.C], "d_score_proj": by_token[:, spec.C :], "d_ape": d_ape}
        d_w = np.zeros(w.shape, rounds_to) if d_w is None else d_w.astype(rounds_to, copy=False)
    return {"d_x": by_token, "d_wkv": d_w[: spec.C], "d_wgate": d_w[spec.C :], "d_ape": d_ape}
