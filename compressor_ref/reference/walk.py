"""Which groups finish in a call, and where each row of their windows comes from.

A *position* counts from the start of a sequence, across calls. A *token* is a row of `x`, and an *output row* a row
of `cmp_kv`; both count through the whole batch, so BSH is TH with fixed offsets. Group g is positions [g·r, (g+1)·r).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from .arrays import Array, rows_per_piece


def finished_groups(start: int, used: int, ratio: int) -> range:
    """Groups whose last token arrives in this call.

    >>> list(finished_groups(start=5, used=10, ratio=4))
    [1, 2]
    """
    return range(start // ratio, (start + used) // ratio)


def oldest_needed(position: int, ratio: int, coff: int) -> int:
    """The first position in the window of the group that `position` belongs to.

    >>> oldest_needed(9, ratio=4, coff=1), oldest_needed(9, ratio=4, coff=2), oldest_needed(3, ratio=4, coff=2)
    (8, 4, 0)
    """
    return max(0, (position // ratio - (coff - 1)) * ratio)


class Span(NamedTuple):
    """One sequence's share of a call."""

    sequence: int
    positions: range  # [start, end): its used tokens
    groups: range  # those that finish
    history: range  # positions read from the cache
    first_token: int
    first_row: int
    first_history: int  # in the history of the whole batch

    def tokens(self, positions: range) -> slice:
        """The tokens of those `positions` that arrive in this call."""
        return _part(positions, self.positions, self.first_token)

    def history_rows(self, positions: range) -> slice:
        """The history rows of those `positions` that come from the cache."""
        return _part(positions, self.history, self.first_history)


class Run(NamedTuple):
    """Consecutive finished groups of one sequence: few enough to pool within the processor's cache."""

    span: Span
    groups: range
    rows: slice


@dataclass(frozen=True)
class Walk:
    ratio: int
    coff: int
    head_dim: int
    token_shape: tuple[int, ...]  # (T,) or (B, S)
    lengths: Sequence[int]
    spans: Sequence[Span] = ()

    def placed(self, positions: Iterable[range]) -> "Walk":
        """The walk in which each sequence's used tokens are at `positions`."""
        spans, token, row, history_row = [], 0, 0, 0
        rows_each = None if self.packed else self.row_shape[1]
        for sequence, (length, used) in enumerate(zip(self.lengths, positions, strict=True)):
            groups = finished_groups(used.start, len(used), self.ratio)
            history = range(oldest_needed(used.start, self.ratio, self.coff) if groups else used.start, used.start)
            spans.append(Span(sequence, used, groups, history, token, row, history_row))
            token += length
            row += len(groups) if rows_each is None else rows_each
            history_row += len(history)
        return replace(self, spans=spans)

    @property
    def width(self) -> int:
        """C: the columns of one projection."""
        return self.coff * self.head_dim

    @property
    def window_shape(self) -> tuple[int, int]:
        return self.coff * self.ratio, self.head_dim

    @property
    def packed(self) -> bool:
        """TH packs the sequences' tokens and output rows; BSH gives each sequence its own."""
        return len(self.token_shape) == 1

    @property
    def token_count(self) -> int:
        return prod(self.token_shape)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """R: the leading axes of the outputs, padding included."""
        batch, tokens = len(self.lengths), self.token_shape[-1]
        return (min(tokens, tokens // self.ratio + batch),) if self.packed else (batch, -(-tokens // self.ratio))

    @property
    def row_count(self) -> int:
        return prod(self.row_shape)

    def window_positions(self, groups: range, half: int) -> range:
        """The positions that give `groups` their window rows half, half + coff, ..., from columns [half·D, (half+1)·D).

        With coff=2, half 0 is the previous group and half 1 the current one. Group 0's previous positions are negative.
        """
        shift = half - (self.coff - 1)
        return range((groups.start + shift) * self.ratio, (groups.stop + shift) * self.ratio)

    @cached_property
    def runs(self) -> list[Run]:
        size, runs = rows_per_piece(self.ratio * self.width), []
        for span in self.spans:
            for done in range(0, len(span.groups), size):
                groups, row = span.groups[done : done + size], span.first_row + done
                runs.append(Run(span, groups, slice(row, row + len(groups))))
        return runs

    @cached_property
    def valid_rows(self) -> Array:
        """For each output row: whether it is not padding."""
        valid = np.zeros(self.row_count, bool)
        for run in self.runs:
            valid[run.rows] = True
        return valid

    @cached_property
    def token_positions(self) -> Array:
        """For each token: its position, or -1 if it is unused."""
        positions = np.full(self.token_count, -1)
        sequence, position = spread(span.positions for span in self.spans)
        positions[self.token_at(sequence, position)] = position
        return positions

    @cached_property
    def used_tokens(self) -> Array:
        return np.flatnonzero(self.token_positions >= 0)

    @cached_property
    def pooled_tokens(self) -> Array:
        """The tokens in a finished window: the only ones with a gradient."""
        pooled = (range(span.positions.start, span.groups.stop * self.ratio) for span in self.spans)
        return self.token_at(*spread(pooled))

    def token_at(self, sequence: Array, position: Array) -> Array:
        return np.array([span.first_token - span.positions.start for span in self.spans], int)[sequence] + position


def spread(ranges: Iterable[range]) -> tuple[Array, Array]:
    """Every value of every range, beside the index of its range.

    >>> spread([range(5, 7), range(0), range(2, 3)])
    (array([0, 0, 2]), array([5, 6, 2]))
    """
    starts, counts = np.array([(each.start, len(each)) for each in ranges], int).reshape(-1, 2).T
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(counts) - counts))[owner]


def _part(wanted: range, held: range, first: int) -> slice:
    """Where the `wanted` positions are in an array that has the `held` ones from index `first` on."""
    start = max(wanted.start, held.start)
    stop = max(start, min(wanted.stop, held.stop))
    return slice(first + start - held.start, first + stop - held.start)
