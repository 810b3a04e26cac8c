"""A call's batch as index arrays: which tokens, output rows and cache rows it uses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from ..base.dtypes import Array
from ..spec.compressor import Compressor, Sequence


class Slots(NamedTuple):
    """Positions of sequences, and the cache row that each lives in."""

    sequence: Array
    position: Array
    page: Array
    row: Array

    def where(self, chosen: Array | slice) -> "Slots":
        return Slots(*(field[chosen] for field in self))

    def describe(self, index: int) -> str:
        return f"sequence {self.sequence[index]}, position {self.position[index]}"


NO_SLOTS = Slots(*np.zeros((4, 0), np.int64))


@dataclass(frozen=True, eq=False)
class BatchLayout:
    spec: Compressor
    token_shape: tuple[int, ...]  # (T,) or (B, S)
    lengths: list[int]
    seqused: list[int]
    start_pos: list[int]

    @property
    def packed(self) -> bool:
        """TH packs the sequences' tokens and output rows; BSH gives each sequence its own."""
        return len(self.token_shape) == 1

    @property
    def token_count(self) -> int:
        return prod(self.token_shape)

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """R: the leading axes of the outputs, padding included."""
        batch, tokens, r = len(self.lengths), self.token_shape[-1], self.spec.r
        return (min(tokens, tokens // r + batch),) if self.packed else (batch, -(-tokens // r))

    @property
    def row_count(self) -> int:
        return prod(self.row_shape)

    @cached_property
    def batch(self) -> list[Sequence]:
        cu_seqlens = [0, *accumulate(self.lengths)]
        return self.spec.sequences(cu_seqlens, self.seqused, self.start_pos, None if self.packed else self.row_shape[1])

    @cached_property
    def rows(self) -> Array:
        """The output rows that are not padding."""
        return spread(range(s.first_row, s.first_row + len(s.groups)) for s in self.batch)[1]

    @cached_property
    def valid_rows(self) -> Array:
        valid = np.zeros(self.row_count, bool)
        valid[self.rows] = True
        return valid

    @cached_property
    def row_groups(self) -> tuple[Array, Array]:
        """For each output row: its sequence and its group, both −1 in padding."""
        sequence, group = np.full((2, self.row_count), -1)
        sequence[self.rows], group[self.rows] = spread(s.groups for s in self.batch)
        return sequence, group

    @property
    def row_positions(self) -> Array:
        """For each output row: where RoPE places it, which is its group's first position; 0 in padding."""
        return np.maximum(self.row_groups[1], 0) * self.spec.r

    @cached_property
    def token_positions(self) -> tuple[Array, Array]:
        """For each token: its sequence and its position, both −1 if it is unused."""
        owner, position = spread(s.positions for s in self.batch)
        sequences, positions = np.full((2, self.token_count), -1)
        tokens = self.token_at(owner, position)
        sequences[tokens], positions[tokens] = owner, position
        return sequences, positions

    @cached_property
    def pooled_tokens(self) -> Array:
        return self.token_at(*spread(map(self.spec.pooled, self.batch)))

    def token_at(self, sequence: Array, position: Array) -> Array:
        return np.array([s.first_token - s.positions.start for s in self.batch], np.int64)[sequence] + position

    def locate(self, positions: Iterable[range]) -> Slots:
        """The slots of each sequence's `positions`."""
        sequence, position = spread(positions)
        if self.spec.table is None or not len(position):
            return NO_SLOTS
        page, row = self.spec.slots(sequence, position)
        return Slots(sequence, position, page.astype(np.int64), row)

    def flat(self, slots: Slots) -> Array:
        """Row numbers in the cache seen as [pages·block_size, 2C]."""
        return slots.page * self.spec.block_size + slots.row

    @cached_property
    def reads(self) -> Slots:
        return self.locate(s.history for s in self.batch)

    @cached_property
    def stores(self) -> Slots:
        slots = self.locate(s.stored for s in self.batch)
        return slots.where(self.spec.allocated(slots.page))

    @cached_property
    def optional_stores(self) -> Slots:
        """What a ring may store besides: the rest of what the policy `last` stores."""
        if not self.spec.ring:
            return NO_SLOTS
        last = replace(self.spec, ring_policy="last")
        return self.locate(range(last.stored(s.positions).start, s.stored.start) for s in self.batch)

    @cached_property
    def writable(self) -> Slots:
        """The stores, then the optional ones."""
        if not self.spec.ring:
            return self.stores
        return Slots(*map(np.concatenate, zip(self.stores, self.optional_stores, strict=True)))


def spread(ranges: Iterable[range]) -> tuple[Array, Array]:
    """Every value of every range, beside the index of its range.

    >>> spread([range(5, 7), range(0), range(2, 3)])
    (array([0, 0, 2]), array([5, 6, 2]))
    """
    starts, counts = np.array([(each.start, len(each)) for each in ranges], np.int64).reshape(-1, 2).T
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(counts) - counts))[owner]
