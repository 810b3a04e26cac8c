"""Cuts a long call into pieces, each a small call of the specification, so that its temporaries stay small."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..base.blocks import as_rows
from ..base.dtypes import Rows
from ..spec.compressor import Compressor, Sequence
from .layout import BatchLayout, spread

PIECE_TOKENS = 2048  # enough to run a matrix product at full speed


class Piece(NamedTuple):
    batch: list[Sequence]  # whose tokens count within the piece, and whose output rows are those of the call
    tokens: Rows  # the piece's tokens, in the call
    rows: Rows  # the output rows of its groups
    repeated: int = 0  # how many of its first tokens the piece before has too


def forward_excerpt(spec: Compressor, s: Sequence, own: range) -> Sequence:
    """The part of a sequence that stores the positions `own`, and pools the groups that they finish.

    It takes the earlier positions of those windows too, from the tokens or the history as the whole sequence does.
    """
    groups = _overlap(s.groups, range(own.start // spec.r, own.stop // spec.r))
    first = spec.window_positions(groups).start if groups else own.start
    positions = _overlap(s.positions, range(first, own.stop))
    return _excerpt(s, positions, groups)._replace(
        history=_overlap(s.history, range(first, own.stop)), stored=_overlap(s.stored, own)
    )


def backward_excerpt(spec: Compressor, s: Sequence, own: range) -> Sequence:
    """The part of a sequence that gives the positions `own` their gradients: every window that they are in."""
    return _excerpt(s, own, _overlap(s.groups, range(own.start // spec.r, own[-1] // spec.r + spec.coff)))


def as_piece(excerpts: Iterable[Sequence]) -> Piece:
    batch, tokens, count = [], [], 0
    for s in excerpts:
        batch.append(s if s.first_token == count else s._replace(first_token=count))
        tokens.append(range(s.first_token, s.first_token + len(s.positions)))
        count += len(s.positions)
    if len(batch) == 1:
        return Piece(batch, slice(tokens[0].start, tokens[0].stop), batch[0].rows)
    rows = spread(range(s.first_row, s.first_row + len(s.groups)) for s in batch)[1]
    return Piece(batch, as_rows(spread(tokens)[1]), as_rows(rows))


def forward_pieces(layout: BatchLayout) -> list[Piece]:
    return _cut(layout, [s.positions for s in layout.batch], forward_excerpt)


def backward_pieces(layout: BatchLayout) -> list[Piece]:
    return _cut(layout, [layout.spec.pooled(s) for s in layout.batch], backward_excerpt)


def _cut(
    layout: BatchLayout, wanted: list[range], excerpt: Callable[[Compressor, Sequence, range], Sequence]
) -> list[Piece]:
    """Pieces of about equal size, cut at the ends of groups."""
    spec, total = layout.spec, sum(map(len, wanted))
    count = -(-total // PIECE_TOKENS)
    if count > 1:
        count += count % 2  # so that two cores finish together
    size = room = -(-total // max(1, count))
    pieces: list[list[Sequence]] = [[]]
    repeated = [0]
    for s, positions in zip(layout.batch, wanted, strict=True):
        while positions:
            # At least two groups, so that only a sequence's first excerpt reads history.
            stop = -(-(positions.start + max(room, 2 * spec.r)) // spec.r) * spec.r
            own, positions = positions[: stop - positions.start], positions[stop - positions.start :]
            pieces[-1].append(s if own == s.positions else excerpt(spec, s, own))
            repeated[-1] += own.start - pieces[-1][-1].positions.start
            room -= len(own)
            if room <= 0:
                pieces.append([])
                repeated.append(0)
                room = size
    return [as_piece(each)._replace(repeated=count) for each, count in zip(pieces, repeated, strict=True) if each]


def _excerpt(s: Sequence, positions: range, groups: range) -> Sequence:
    first_token, first_row = (
        s.first_token + positions.start - s.positions.start,
        s.first_row + groups.start - s.groups.start,
    )
    return Sequence(s.b, positions, groups, range(0), range(0), first_token, first_row)


def _overlap(one: range, other: range) -> range:
    start = max(one.start, other.start)
    return range(start, max(start, min(one.stop, other.stop)))
