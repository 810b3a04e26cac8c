"""DeepSeek-V4's KV Compressor, forward and backward.

T tokens, H hidden size, D head size, r ratio, C = coff·D columns of a projection, N = coff·r rows of a window.
A position counts from the start of a sequence, across calls. Group g is the positions [g·r, (g+1)·r).
A token is a row of x and an output row a row of cmp_kv; both count through the batch, so BSH is TH with fixed offsets.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


class Sequence(NamedTuple):
    """One sequence's share of a call."""

    b: int  # its place in the batch
    positions: range  # of its used tokens
    groups: range  # those whose last token arrives in this call; each gives an output row
    history: range  # the positions that are read from the cache
    stored: range  # the positions that are stored in it
    first_token: int
    first_row: int

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + len(self.positions))

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.groups))


class Parameters(NamedTuple):
    w: Array | None  # [2C, H]: wkv above wgate. None if x is already kv_proj beside score_proj, [T, 2C]
    ape: Array | None  # [r, C]
    descale: Array | None = None  # [2C], for QuantCompressor: x_descale times wkv_descale, then times wgate_descale


class Forward(NamedTuple):
    """G counts the finished groups of the batch. `Sequence.rows` says where they go in the padded outputs."""

    rows: Array  # [T, 2C]: each token's kv beside its score
    scores: Array  # [G, N, D]
    kv: Array  # [G, N, D]
    softmax_score: Array  # [G, N, D]
    cmp_kv: Array  # [G, D], before it is rounded to io


class Backward(NamedTuple):
    d_rows: Array  # [T, 2C]: d_kv_proj beside d_score_proj
    d_ape: Array  # [r, C]
    d_x: Array  # [T, H], before it is rounded to io; empty without weights
    d_w: Array  # [2C, H]: d_wkv above d_wgate, likewise


@dataclass(frozen=True)
class Compressor:
    r: int
    coff: int  # 2 if a window overlaps the previous group, else 1
    D: int
    io: np.dtype[Any]  # of x, the weights, cmp_kv and their gradients
    table: Array | None = None  # the pages of a linear cache, [B, n], or of rings, [B]. None without a cache
    block_size: int = 1  # the rows of a page
    ring_policy: str = "needed"

    @property
    def C(self) -> int:
        return self.coff * self.D

    @property
    def ring(self) -> bool:
        return self.table is not None and self.table.ndim == 1

    @property
    def accumulator(self) -> np.dtype[Any]:
        """The dtype of all arithmetic: float32, unless io is float64."""
        return np.promote_types(self.io, np.float32)

    # Which tokens, rows and positions belong to a sequence.

    def sequences(self, cu_seqlens: list[int], seqused: list[int], start_pos: list[int], rows_each: int | None
                  ) -> list[Sequence]:  # fmt: skip
        """TH packs the output rows. BSH has cu_seqlens[b] = b·S, and gives each sequence `rows_each` = ceil(S/r)."""
        batch, row = [], 0
        for b, (start, used) in enumerate(zip(start_pos, seqused, strict=True)):
            positions = range(start, start + used)
            groups = range(positions.start // self.r, positions.stop // self.r)
            history = range(self.oldest(start) if groups else start, start)
            batch.append(Sequence(b, positions, groups, history, self.stored(positions), cu_seqlens[b], row))
            row += len(groups) if rows_each is None else rows_each
        return batch

    def window_positions(self, groups: range) -> range:
        """The positions that the windows of `groups` cover. Those below 0 do not exist, and are masked."""
        return range((groups.start - self.coff + 1) * self.r, groups.stop * self.r)

    def oldest(self, position: int) -> int:
        """The first position in the window of the group that `position` belongs to."""
        return max(0, (position // self.r - self.coff + 1) * self.r)

    def pooled(self, s: Sequence) -> range:
        """The positions of this call that are in a finished window. Only they have a gradient."""
        return range(s.positions.start, min(s.positions.stop, s.groups.stop * self.r))

    # The cache is [pages, block_size, 2C]. A row holds kv beside the score, with ape already added.

    def stored(self, positions: range) -> range:
        """A linear cache stores every position. A ring stores what later windows need, or the last that fit."""
        if self.table is None:
            return range(0)
        if not self.ring:
            return positions
        first = positions.stop - self.block_size if self.ring_policy == "last" else self.oldest(positions.stop)
        return range(max(positions.start, first), positions.stop)

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        """The page and the row of each position of sequence b."""
        assert self.table is not None
        page = np.full_like(positions, self.table[b]) if self.ring else self.table[b, positions // self.block_size]
        return page, positions % self.block_size

    def allocated(self, page: Array) -> Array:
        """In a linear cache page 0 means unallocated, and a store to it is dropped."""
        return (page != 0) | self.ring

    def read(self, s: Sequence, cache: Array) -> Array:
        """[history, 2C]"""
        return cache[self.slots(s.b, _each(s.history))]

    def store(self, s: Sequence, new: Array, cache: Array) -> None:
        positions = _each(s.stored)
        page, row = self.slots(s.b, positions)
        kept = self.allocated(page)
        cache[page[kept], row[kept]] = new[positions[kept] - s.positions.start]

    # Forward.

    def forward(self, batch: list[Sequence], x: Array, parameters: Parameters, cache: Array) -> Forward:
        """x is [T, H]. The cache is updated in place."""
        rows = self.project(x, parameters)  # [T, 2C]
        none = np.empty((0, self.coff * self.r, self.D), self.accumulator)
        kv_windows, score_windows = [none], [none]
        for s in batch:
            new = rows[s.tokens]  # [positions, 2C]
            if parameters.ape is not None:
                self.add_ape(s, new, parameters.ape)
            # Read first: in a ring, the stores may overwrite the history.
            history = self.read(s, cache) if s.history else new[:0]
            if s.stored:
                self.store(s, new, cache)
            if s.groups:
                kv_windows.append(self.windows(s, history[:, : self.C], new[:, : self.C], masked=0))
                score_windows.append(self.windows(s, history[:, self.C :], new[:, self.C :], masked=-np.inf))
        kv, scores = np.concatenate(kv_windows), np.concatenate(score_windows)  # [G, N, D]
        softmax_score = self.softmax(scores)
        return Forward(rows, scores, kv, softmax_score, self.pool(softmax_score, kv))

    def project(self, x: Array, parameters: Parameters) -> Array:
        """[T, 2C]: x·wkvᵀ beside x·wgateᵀ."""
        if parameters.w is None:
            return x.astype(self.accumulator)
        rows = x.astype(self.accumulator, copy=False) @ parameters.w.T
        return rows if parameters.descale is None else rows * parameters.descale

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        """The score of position p gains ape[p % r]."""
        new[:, self.C :] += ape[_each(s.positions) % self.r]

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        """[groups, N, D], from the kv or the scores of the history and the new tokens, each [positions, C].

        With coff=2, row 2j is the first D columns of the previous group's position j, and row 2j+1 the last D columns
        of this group's.
        """
        covered = self.window_positions(s.groups)
        missing = np.full((s.positions.start - len(history) - covered.start, self.C), masked, new.dtype)
        groups = np.concatenate([missing, history, new])[: len(covered)].reshape(-1, self.r, self.C)
        if self.coff == 1:
            return groups
        previous, current = groups[:-1, :, : self.D], groups[1:, :, self.D :]  # [groups, r, D]
        return np.concatenate([previous, current], axis=2).reshape(-1, 2 * self.r, self.D)

    def softmax(self, scores: Array) -> Array:
        """[G, N, D]: down each column of each window."""
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def pool(self, softmax_score: Array, kv: Array) -> Array:
        """[G, D]: the weighted sum down each column."""
        return np.einsum("gnd,gnd->gd", softmax_score, kv)

    # Backward.

    def backward(self, batch: list[Sequence], x: Array, w: Array | None, d_cmp_kv: Array, softmax_score: Array,
                 kv: Array) -> Backward:  # fmt: skip
        """d_cmp_kv is [output rows, D] and the saved tensors [output rows, N, D]. Their padding is never read."""
        d_rows, d_ape = np.zeros((len(x), 2 * self.C), self.accumulator), np.zeros((self.r, self.C), self.accumulator)
        pooled = np.zeros(len(x), bool)
        for s in batch:
            if s.groups:
                d_kv, d_scores = self.pool_grad(d_cmp_kv[s.rows], softmax_score[s.rows], kv[s.rows])
                d_rows[s.tokens, : self.C] = self.scatter(s, d_kv)
                d_rows[s.tokens, self.C :] = self.scatter(s, d_scores)
                d_ape += self.ape_grad(s, d_rows[s.tokens, self.C :])
                pooled[s.first_token : s.first_token + len(self.pooled(s))] = True
        if w is None:
            return Backward(d_rows, d_ape, d_rows[:0], d_rows[:0])
        return Backward(d_rows, d_ape, *self.project_grad(d_rows, x, w, pooled))

    def pool_grad(self, d_cmp_kv: Array, softmax_score: Array, kv: Array) -> tuple[Array, Array]:
        """The gradients of the windows' kv and scores, each [groups, N, D]."""
        d_kv = d_cmp_kv.astype(self.accumulator)[:, None] * softmax_score
        return d_kv, d_kv * (kv - self.pool(softmax_score, kv)[:, None])

    def scatter(self, s: Sequence, windows: Array) -> Array:
        """[positions, C]: each row of the windows, back where `windows` took it from. History gets no gradient."""
        halves = windows.reshape(len(s.groups), self.r, self.coff, self.D)
        groups = np.zeros((len(s.groups) + self.coff, self.r, self.coff, self.D), windows.dtype)  # the last unfinished
        for half in range(self.coff):
            groups[half : half + len(s.groups), :, half] = halves[:, :, half]
        first = s.positions.start - self.window_positions(s.groups).start
        return groups.reshape(-1, self.C)[first : first + len(s.positions)]

    def ape_grad(self, s: Sequence, d_scores: Array) -> Array:
        """[r, C]: row j sums the score gradients of the positions p with p % r = j."""
        d_ape = np.zeros((self.r, self.C), d_scores.dtype)
        for offset, position in enumerate(s.positions[: self.r]):
            d_ape[position % self.r] = d_scores[offset :: self.r].sum(axis=0)
        return d_ape

    def project_grad(self, d_rows: Array, x: Array, w: Array, pooled: Array) -> tuple[Array, Array]:
        """d_x [T, H] and d_w [2C, H]. As in CANN, the row gradients are rounded to io first."""
        d_rows = d_rows.astype(self.io, copy=False).astype(self.accumulator, copy=False)
        x = x.astype(self.accumulator)
        x[~pooled] = 0  # any other token may hold NaN
        return d_rows @ w, d_rows.T @ x


def _each(positions: range) -> Array:
    return np.arange(positions.start, positions.stop)
