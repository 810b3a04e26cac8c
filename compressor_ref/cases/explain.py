"""Where each output row of a case comes from, and which cache rows it stores. It needs no data."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ..errors import InputError
from ..reference.arrays import Array
from ..reference.cache import Paging, Slots
from ..reference.walk import Span, Walk
from ..wording import counted, first_to_last, in_brief
from .data import walk_of
from .fields import Case
from .pages import lay_out

Item = TypeVar("Item")


def explain(case: Case, rows: Sequence[range] = (), calls: Collection[int] = ()) -> Iterator[str]:
    layout, steps = lay_out(case), case.steps
    if beyond := [index for index in calls if index >= len(steps)]:
        raise InputError(f"--call is {beyond[0]}, but the case has {counted(len(steps), 'call')}, from 0")
    chosen = sorted(calls) or range(len(steps))
    walks = {index: walk_of(case, steps[index]) for index in chosen}
    count = max(walk.row_count for walk in walks.values())
    if beyond := [each.start for each in rows if each.start >= count]:
        raise InputError(f"--row is {beyond[0]}, but there are {counted(count, 'output row')}, from 0")
    kind = "rings" if case.cache_mode == 2 else "pages"
    yield (
        f"{case.layout}, cmp_ratio {case.cmp_ratio}, coff {case.coff}, "
        f"a cache of {layout.pages} {kind} of {counted(case.block_size, 'row')}"
    )

    def one_call(index: int) -> Iterator[str]:
        paging = Paging(layout.tables[index], layout.pages, case.block_size, stride=0)
        if len(steps) > 1:
            yield f"\ncall {index}, with sequence ids {in_brief(steps[index].sequence_ids, most=16)}"
        yield from _Call(walks[index], paging, "x" if case.entry == "x" else "proj").lines(rows)

    yield from _abridged(chosen, len(chosen) if calls else 6, one_call, "\n... {} more calls; see them with --call")


def _abridged(items: Sequence[Item], most: int, show: Callable[[Item], Iterator[str]], gap: str) -> Iterator[str]:
    """The first few items and the last."""
    for item in items if len(items) <= most + 1 else items[: most - 1]:
        yield from show(item)
    if len(items) > most + 1:
        yield gap.format(len(items) - most)
        yield from show(items[-1])


class _Call:
    def __init__(self, walk: Walk, paging: Paging, tokens: str) -> None:
        self.walk, self.paging, self.tokens = walk, paging, tokens
        self.reads, self.stores = paging.reads(walk), paging.stores(walk)
        self.optional = paging.optional_stores(walk)

    def lines(self, rows: Sequence[range]) -> Iterator[str]:
        padding = np.flatnonzero(~self.walk.valid_rows).tolist()
        if rows:
            for span in self.walk.spans:
                for row, group in enumerate(span.groups, span.first_row):
                    if any(row in each for each in rows):
                        yield from self._row(span, group)
            padding = [row for row in padding if any(row in each for each in rows)]
        else:
            yield from _abridged(self.walk.spans, 6, self._sequence, "... {} more sequences; see their rows with --row")
        if padding:
            yield f"padding rows: {in_brief(padding)}"

    def _sequence(self, span: Span) -> Iterator[str]:
        sent = _some("position", span.positions) if span.positions else "no token used"
        yield f"sequence {span.sequence}: {sent}, {counted(len(span.groups), 'finished group')}"
        yield from _abridged(
            span.groups, 3, lambda group: self._row(span, group), "  ... {} more rows; see them with --row"
        )
        for verb, slots in (("stores", self.stores), ("may store", self.optional)):
            own = slots.where(slots.sequence == span.sequence)
            yield from _pages(own, f"  {verb}", "in", most=4)
        if not self.paging.ring and (skipped := len(span.positions) - (self.stores.sequence == span.sequence).sum()):
            yield f"  skips {counted(skipped, 'position')} on page 0, which means unallocated"

    def _row(self, span: Span, group: int) -> Iterator[str]:
        walk, row = self.walk, span.first_row + group - span.groups.start
        index = "" if walk.packed else " [{}, {}]".format(*divmod(row, walk.row_shape[1]))
        yield f"  row {row}{index}: sequence {span.sequence}, group {group}"
        for half in range(walk.coff):
            positions = walk.window_positions(range(group, group + 1), half)
            lead = f"    columns {first_to_last(range(half * walk.head_dim, (half + 1) * walk.head_dim)):<10}"
            if positions.start < 0:
                yield f"{lead} masked: there is no previous group"
            yield from _pages(self.reads.where(span.history_rows(positions)), lead, "from", most=16)
            if new := range(max(positions.start, span.positions.start), positions.stop):
                offset = span.first_token * walk.packed - span.positions.start
                tokens = first_to_last(range(new.start + offset, new.stop + offset))
                batch = "" if walk.packed else f"{span.sequence}, "
                yield f"{lead} {_some('position', new)} from {self.tokens}[{batch}{tokens}]"


def _some(noun: str, consecutive: range | Array) -> str:
    return f"{noun}{'s' * (len(consecutive) > 1)} {first_to_last(range(consecutive[0], consecutive[-1] + 1))}"


def _pages(slots: Slots, lead: str, preposition: str, most: int) -> Iterator[str]:
    """A line for each stretch of positions that lie in consecutive rows of one page."""

    def line(stretch: tuple[int, int]) -> Iterator[str]:
        _, position, page, row = slots.where(slice(*stretch))
        yield f"{lead} {_some('position', position)} {preposition} page {page[0]}, {_some('row', row)}"

    cuts = np.flatnonzero((np.diff(slots.page) != 0) | (np.diff(slots.row) != 1)) + 1
    stretches = list(pairwise([0, *cuts.tolist(), len(slots.row)])) if len(slots.row) else []
    return _abridged(stretches, most, line, lead + " ... {} more pages")
