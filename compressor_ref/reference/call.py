"""One validated call of the operator, with tokens and output rows flattened."""

from dataclasses import dataclass, replace

import numpy as np

from .arrays import FLOAT32, FLOAT64, Array, DType, pieces, rows_per_piece, widen
from .cache import Paging, Slots
from .rope import Rope
from .walk import Walk


@dataclass(frozen=True)
class Tokens:
    x: Array  # [T, H]
    wkv: Array  # [C, H]
    wgate: Array  # [C, H]

    def weights(self, dtype: DType) -> Array:
        """[2C, H]: both projections as one matrix."""
        both = np.empty((2, *self.wkv.shape), dtype)
        widen(self.wkv, dtype, both[0])
        widen(self.wgate, dtype, both[1])
        return both.reshape(2 * len(self.wkv), self.wkv.shape[1])


@dataclass(frozen=True)
class Projected:
    kv_proj: Array  # [T, C]
    score_proj: Array  # [T, C], without ape


@dataclass(frozen=True)
class Call:
    io: DType
    rounds_to: DType  # io, as a device does; or `working`, to leave the results unrounded
    walk: Walk
    source: Tokens | Projected
    ape: Array | None  # [r, C]
    paging: Paging | None  # None without a cache
    reads: Slots
    stores: Slots
    rope: Rope | None
    d_cmp_kv: Array | None  # [output rows, D]

    @property
    def working(self) -> DType:
        """The dtype of all arithmetic."""
        return FLOAT64 if self.io == FLOAT64 else FLOAT32

    def unrounded(self) -> "Call":
        return replace(self, rounds_to=self.working)

    def store(self, cache: Array, slots: Slots, rows: Array) -> None:
        """Puts into each of the cache's `slots` the one of `rows` [T, 2C] that has its position."""
        tokens = self.walk.token_at(slots.sequence, slots.position)
        for part in pieces(np.arange(len(tokens)), rows_per_piece(rows.shape[1])):
            cache[slots.page[part], slots.row[part]] = rows[tokens[part]]

    @property
    def optional_stores(self) -> Slots:
        return self.paging.optional_stores(self.walk) if self.paging else self.stores

    def halves(self, rows: Array) -> tuple[Array, Array]:
        """The kv and the score columns of rows that are 2C wide, as the cache's are."""
        return rows[..., : self.walk.width], rows[..., self.walk.width :]
