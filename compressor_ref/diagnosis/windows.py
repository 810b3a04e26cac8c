"""Runs a fault on one window or one cache row of a call, and on a few of its columns."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ..base.dtypes import FLOAT32, Array, Rows, widen
from ..faults.fault import Fault, Operands
from ..operator.call import Call
from ..operator.layout import BatchLayout, spread
from ..operator.pieces import as_piece, forward_excerpt
from ..operator.tensors import STATE_CACHE
from ..spec.compressor import Compressor, Forward, Sequence

Excerpts = tuple[list[Sequence], Array]  # with their tokens


class Columns:
    """A call with only some of its D columns. Before the norm, no column depends on another."""

    def __init__(self, call: Call, cache: Array | None, chosen: Array | None) -> None:
        self.call, self._cache, self.chosen = call, cache, chosen
        self.D = call.spec.D if chosen is None else len(chosen)
        self.true_excerpts: dict[tuple[bool, int], Excerpts | None] = {}

    def of(self, parts: int) -> Rows:
        """The columns of a row that holds so many parts of D columns."""
        if self.chosen is None:
            return slice(None)
        return (self.call.spec.D * np.arange(parts)[:, None] + self.chosen).ravel()

    @cached_property
    def operands(self) -> Operands:
        call, coff, inputs = self.call, self.call.spec.coff, dict(self.call.inputs)
        for name in ("wkv", "wgate", "wkv_descale", "wgate_descale"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][self.of(coff)]
        if inputs["ape"] is not None:
            inputs["ape"] = inputs["ape"][:, self.of(coff)]
        narrow = Call(inputs, replace(call.layout, spec=replace(call.spec, D=self.D)))
        return Operands(call, narrow.parameters(), self.of(2 * coff))

    def cache(self) -> "_CacheView":
        return _CacheView(self._cache, self.of(2 * self.call.spec.coff))


class _CacheView:
    """Stands in for the cache, which is too large to copy for every fault. Stores go to a dictionary."""

    def __init__(self, cache: Array | None, columns: Rows) -> None:
        self._cache, self._columns = cache, columns
        self._stored: dict[tuple[int, int], Array] = {}

    def __getitem__(self, slots: tuple[Array, Array]) -> Array:
        assert self._cache is not None
        page, row = slots
        if isinstance(self._columns, slice):
            values = self._cache[page, row]
        else:
            values = self._cache[page[:, None], row[:, None], self._columns]
        for index, slot in enumerate(zip(page.tolist(), row.tolist(), strict=True) if self._stored else ()):
            values[index] = self._stored.get(slot, values[index])
        return widen(values)

    def row(self, flat: int, block_size: int) -> Array:
        page, row = divmod(flat, block_size)
        return self[np.array([page]), np.array([row])][0]

    def __setitem__(self, slots: tuple[Array, Array], values: Array) -> None:
        self._stored.update(zip(zip(slots[0].tolist(), slots[1].tolist(), strict=True), values, strict=True))


class Trial:
    """One fault, on one call."""

    def __init__(self, fault: Fault, columns: Columns) -> None:
        self._columns, self._call = columns, columns.call
        self._spec = fault.spec(columns.operands, columns.D)
        self._layout = fault.layout(self._spec, self._call)

    def predict(self, name: str, row: int) -> Array | None:
        """One row of a result, flat; for cmp_kv, as pooled. None if the fault never writes it."""
        is_cache, cache = name == STATE_CACHE, self._columns.cache()
        known = self._columns.true_excerpts if self._layout is self._call.layout else {}
        if (is_cache, row) not in known:
            excerpts = _storing(self._layout, row) if is_cache else _pooling(self._spec, self._layout, row)
            known[is_cache, row] = self._with_tokens(excerpts) if excerpts else None
        result: Forward | None = None
        if found := known[is_cache, row]:
            result = self._spec.forward(*found, self._columns.operands.parameters, cache)  # type: ignore[arg-type]
        if is_cache:
            return cache.row(row, self._spec.block_size)
        return None if result is None else getattr(result, name)[0].reshape(-1).astype(FLOAT32, copy=False)

    def may_leave(self, row: int) -> bool:
        """Whether a cache row is one that a ring need not store."""
        return self._spec.ring and row in self._layout.flat(self._layout.optional_stores)

    def before(self, row: int) -> Array:
        return self._columns.cache().row(row, self._spec.block_size)

    def _with_tokens(self, excerpts: list[Sequence]) -> Excerpts:
        """Each excerpt's tokens are followed by the next one of the call, which a fault may run on into."""
        longer = as_piece(s._replace(positions=range(s.positions.start, s.positions.stop + 1)) for s in excerpts)
        batch = [s._replace(positions=s.positions[:-1]) for s in longer.batch]
        tokens = spread(range(s.first_token, s.tokens.stop + 1) for s in excerpts)[1] % self._layout.token_count
        return batch, self._columns.operands.tokens(tokens)


def _storing(layout: BatchLayout, row: int) -> list[Sequence]:
    """The one token that is stored in a cache row, if any is. What a ring only may store counts too."""
    slots = layout.writable
    if not (writers := np.flatnonzero(layout.flat(slots) == row)).size:
        return []
    s, position = layout.batch[slots.sequence[writers[-1]]], int(slots.position[writers[-1]])
    return [_only_storing(layout.spec, s, range(position, position + 1))]


def _pooling(spec: Compressor, layout: BatchLayout, row: int) -> list[Sequence]:
    """The window behind an output row; and in a ring, the stores that could overwrite its history."""
    b, group = (int(each[row]) for each in layout.row_groups)
    if b < 0:
        return []
    s = layout.batch[b]
    window = forward_excerpt(spec, s, range(group * spec.r, (group + 1) * spec.r))._replace(stored=range(0))
    return [window, _only_storing(spec, s, s.stored)] if spec.ring and window.history and s.stored else [window]


def _only_storing(spec: Compressor, s: Sequence, positions: range) -> Sequence:
    return forward_excerpt(spec, s._replace(groups=range(0), history=range(0), stored=positions), positions)
