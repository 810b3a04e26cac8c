"""The verdict on each output of each call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ..members import Member
from ..names import RESULT_SETS
from ..reference.arrays import FLOAT32, Array, pieces, rounded, rows_per_piece, widen
from .compare import Comparison, Misfit, Tally
from .expect import BY_OUTPUT_ROW, Expected, as_table, precision
from .results import MismatchError, read_table

Status = Literal["pass", "fail", "missing", "not_checked"]
CACHE = "state_cache_out"
_NO_ROWS = np.zeros(0, int)
_HELD_IN_IO = {CACHE: "cache", "kv": "cache", "softmax_score": "softmax"}


@dataclass(frozen=True)
class Finding:
    call: int
    name: str
    status: Status
    values: int = 0
    unjudged: int = 0
    misfit: Misfit | None = None
    stray_rows: Array = field(default_factory=lambda: _NO_ROWS)  # cache rows that changed, and must not
    problem: str = ""  # a failure that has no place, such as a wrong shape

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "missing")

    @property
    def located(self) -> bool:
        """Whether it has wrong values, as opposed to none or unreadable ones."""
        return bool(self.misfit or self.stray_rows.size)


@dataclass(frozen=True)
class Results:
    """A backend's results, beside the golden that says how to read them."""

    members: Sequence[dict[str, Member]]
    golden: Sequence[Expected]
    allow: frozenset[str]

    def table(self, index: int, name: str) -> Array:
        expected, narrow = self.golden[index], _HELD_IN_IO.get(name) in self.allow
        return read_table(self.members[index][name], name, expected.call, expected.values[name], narrow)

    def table_if_usable(self, index: int, name: str) -> Array | None:
        """For judging one output by another: None if that is absent, or fails for its shape or dtype."""
        try:
            return self.table(index, name) if name in self.members[index] else None
        except MismatchError:
            return None

    def due(self, only: Sequence[str] | None) -> list[str]:
        """The outputs that must be there: those that `only` picks, or else all of each set that is partly there."""
        names = self.golden[0].values
        if only is None:
            given = {name for members in self.members for name in members if name in names}
            only = [name for group in RESULT_SETS.values() if given & set(group) for name in group]
        return [name for name in names if name in only]


class Judge:
    """Judges results by the derived bounds."""

    def __init__(self, results: Results, strict: bool = False) -> None:
        self.results, self.strict = results, strict

    def findings(self, index: int, expected: Expected, due: Sequence[str], quick: bool = False) -> Iterator[Finding]:
        for name in expected.values:
            if name not in due:
                yield Finding(index, name, "not_checked")
            elif name not in self.results.members[index]:
                yield Finding(index, name, "missing")
            else:
                try:
                    finding = self.finding(index, name, expected, quick)
                except MismatchError as mismatch:
                    finding = Finding(index, name, "fail", problem=str(mismatch))
                yield finding

    def finding(self, index: int, name: str, expected: Expected, quick: bool) -> Finding:
        comparison, stray = self.comparison(index, name, expected)
        tally = comparison.tally(first_only=quick)
        return self.conclude(index, name, tally, stray, failed=bool(tally.misfit or stray.size))

    def conclude(self, index: int, name: str, tally: Tally, stray: Array, failed: bool) -> Finding:
        status: Status = "fail" if failed else "not_checked" if 0 < tally.values == tally.unjudged else "pass"
        return Finding(index, name, status, tally.values, tally.unjudged, tally.misfit, stray)

    def comparison(self, index: int, name: str, expected: Expected) -> tuple[Comparison, Array]:
        """What to compare; and for the cache, the rows that changed though they must not."""
        got, values = self.results.table(index, name), as_table(name, expected.values[name])
        rows = np.arange(len(values))
        if name in BY_OUTPUT_ROW:
            rows = np.flatnonzero(expected.call.walk.valid_rows & self.results.golden[index].call.walk.valid_rows)
        comparison = Comparison(
            got, values, rows, expected.limits[name], precision(name, expected.call.io), self.strict
        )
        return self._split_cache(index, expected, comparison) if name == CACHE else (comparison, _NO_ROWS)

    def _split_cache(self, index: int, expected: Expected, whole: Comparison) -> tuple[Comparison, Array]:
        call, values = expected.call, whole.expected
        assert call.paging is not None
        stored, optional = call.paging.flat(call.stores), call.paging.flat(call.optional_stores)
        # A row that is not stored keeps the reference's bits, or those of the backend's own previous cache.
        changed = _changed_rows(whole.got, values, np.setdiff1d(whole.rows, stored))
        if changed.size and index and (previous := self.results.table_if_usable(index - 1, CACHE)) is not None:
            changed = _changed_rows(whole.got, previous, changed)
        if changed.size and "cache" in self.results.allow:
            changed = _changed_rows(whole.got, rounded(values, call.io), changed)
        written = np.isin(optional, changed)
        if written.any():
            values = values.copy()
            values[optional[written]] = expected.optional_rows[written]
        rows = np.union1d(stored, optional[written])
        return replace(whole, expected=values, rows=rows), np.setdiff1d(changed, optional)


@np.errstate(all="ignore")
def _changed_rows(got: Array, before: Array, rows: Array) -> Array:
    """Those of `rows` whose bits differ. NaN differs from itself, so values would not do."""
    changed = np.zeros(len(got), bool)
    for piece in pieces(rows, rows_per_piece(got.shape[1])):
        now, then = (widen(table[piece], FLOAT32).view(np.uint32) for table in (got, before))
        changed[piece] = (now != then).any(axis=1)
    return np.flatnonzero(changed)
