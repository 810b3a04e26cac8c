"""What the bounds need to know of the weights. The calls of a case share it."""

from functools import cached_property

import numpy as np

from ..base.blocks import blocks, map_blocks
from ..base.dtypes import FLOAT32, Array
from . import dots


class WeightNorms:
    """Of w [2C, H]. What comes in pairs is for wkv and for wgate."""

    def __init__(self, w: Array) -> None:
        self.w, self.hidden = w, w.shape[1]
        parts = [half[block] for half in np.split(w, 2) for block in blocks(*half.shape)]
        measured = map_blocks(lambda part: (*dots.row_norms_and_grid(part), dots.column_squares(part)), parts)
        norms, grids, squares = zip(*measured, strict=True)
        self.rows = np.concatenate(norms)
        self.grids = np.reshape(grids, (2, -1)).min(axis=1)
        columns = np.sqrt(np.reshape(squares, (2, len(parts) // 2, self.hidden)).sum(axis=1))

        # d_x = G·w is also (G·diag(balance))·(w/balance). That has a far sharper bound if one half of w is much larger
        # than the other, since the halves of G are then unequal the other way round.
        sizes = np.nan_to_num(np.linalg.norm(columns, axis=1), nan=1, posinf=1)
        self.balance = np.maximum(sizes / (sizes.max() or 1), 2.0**-100)
        self.balanced_columns = np.linalg.norm(columns / self.balance[:, None], axis=0)

    @cached_property
    def unit_rows(self) -> Array:
        """[H, 2C]"""
        return dots.unit_columns(self.w.T, self.rows)

    @cached_property
    def balanced_unit_columns(self) -> Array:
        """[2C, H]"""
        return dots.unit_columns(self.w / self.by_row[:, None], self.balanced_columns)

    @property
    def by_row(self) -> Array:
        """[2C]: the balance."""
        return np.repeat(self.balance, len(self.w) // 2).astype(FLOAT32)
