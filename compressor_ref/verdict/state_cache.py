"""Splits a returned state cache into the rows to compare, and those that changed though they must not."""

from collections.abc import Iterable

import numpy as np

from ..base.blocks import as_rows, blocks, map_blocks
from ..base.dtypes import FLOAT32, Array, bits, widen
from ..goldens.golden import Bounded
from ..operator.layout import BatchLayout
from .compare import Comparison


def split_cache(layout: BatchLayout, got: Array, stored: Bounded, earlier: Iterable[Array]) -> tuple[Comparison, Array]:
    """A row that is not stored must keep the bits that it has in one of the `earlier` tables."""
    slots, count = layout.flat(layout.writable), len(layout.stores.row)
    others = np.ones(len(got), bool)
    others[slots[:count]] = False
    changed = np.flatnonzero(others)
    for table in earlier:
        changed = changed_rows(got, table, changed)
        if not changed.size:
            break
    # A row that a ring may store is compared if it changed.
    rows = np.concatenate([np.arange(count), count + np.flatnonzero(np.isin(slots[count:], changed))])
    stray = changed[~np.isin(changed, slots[count:])] if changed.size else changed
    return Comparison(got, slots[rows], stored.values, rows, stored.limit, FLOAT32), stray


def changed_rows(got: Array, before: Array, rows: Array) -> Array:
    """Those of `rows` whose bits differ."""

    def changed(block: slice) -> Array:
        chosen = as_rows(rows[block])
        differ = bits(widen(got[chosen])) != bits(widen(before[chosen]))
        return rows[block][differ.any(axis=1)] if differ.any() else rows[:0]

    return np.concatenate([rows[:0], *map_blocks(changed, blocks(len(rows), got.shape[1]))])
