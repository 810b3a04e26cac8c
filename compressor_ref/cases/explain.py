"""Where each output row of a case comes from, and which cache rows it stores. It needs no data."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ..base.dtypes import Array
from ..base.errors import InputError
from ..base.wording import counted, first_to_last, in_brief
from ..operator.layout import BatchLayout, Slots
from ..spec import compressor
from .fields import Case
from .pages import kv_format_of, kv_pages, kv_stride, quantizer_of, state_pages

Item = TypeVar("Item")


def explain(case: Case, rows: Sequence[range] = (), calls: Collection[int] = ()) -> Iterator[str]:
    pages, steps = state_pages(case), case.steps
    if beyond := [index for index in calls if index >= len(steps)]:
        raise InputError(f"--call is {beyond[0]}, but the case has {counted(len(steps), 'call')}, from 0")
    chosen = sorted(calls) or range(len(steps))
    count = max(pages.layouts[index].row_count for index in chosen)
    if beyond := [each.start for each in rows if each.start >= count]:
        raise InputError(f"--row is {beyond[0]}, but there are {counted(count, 'output row')}, from 0")
    kind = "rings" if case.cache_mode == 2 else "pages"
    yield (
        f"{case.layout}, cmp_ratio {case.cmp_ratio}, coff {case.coff}, "
        f"a cache of {pages.count} {kind} of {counted(case.block_size, 'row')}"
    )
    kv = kv_pages(case, pages.layouts) if case.exit == "quantized" else None
    if kv:
        yield (
            f"{kv_format_of(case)}, {case.kv_layout}: a byte cache of {kv.shape[0]} pages of "
            f"{counted(case.kv_page_rows, 'row')}, {kv.shape[1]} bytes apart"
        )

    def one_call(index: int) -> Iterator[str]:
        if len(steps) > 1:
            yield f"\ncall {index}, with sequence ids {in_brief(steps[index].sequence_ids, most=16)}"
        yield from _Call(case, pages.layouts[index], kv.slots[index] if kv else None).lines(rows)

    yield from _abridged(chosen, len(chosen) if calls else 6, one_call, "\n... {} more calls; see them with --call")


def _abridged(items: Sequence[Item], most: int, show: Callable[[Item], Iterator[str]], gap: str) -> Iterator[str]:
    """The first few items and the last."""
    for item in items if len(items) <= most + 1 else items[: most - 1]:
        yield from show(item)
    if len(items) > most + 1:
        yield gap.format(len(items) - most)
        yield from show(items[-1])


class _Call:
    def __init__(self, case: Case, layout: BatchLayout, kv_slots: Array | None) -> None:
        self.case, self.layout, self.kv_slots = case, layout, kv_slots

    def lines(self, rows: Sequence[range]) -> Iterator[str]:
        padding = np.flatnonzero(~self.layout.valid_rows).tolist()
        if rows:
            for s in self.layout.batch:
                for row, group in enumerate(s.groups, s.first_row):
                    if any(row in each for each in rows):
                        yield from self._row(s, group)
            padding = [row for row in padding if any(row in each for each in rows)]
        else:
            gap = "... {} more sequences; see their rows with --row"
            yield from _abridged(self.layout.batch, 6, self._sequence, gap)
        if padding:
            yield f"padding rows: {in_brief(padding)}"

    def _sequence(self, s: compressor.Sequence) -> Iterator[str]:
        layout = self.layout
        sent = _some("position", s.positions) if s.positions else "no token used"
        yield f"sequence {s.b}: {sent}, {counted(len(s.groups), 'finished group')}"
        yield from _abridged(s.groups, 3, lambda group: self._row(s, group), "  ... {} more rows; see them with --row")
        for verb, slots in (("stores", layout.stores), ("may store", layout.optional_stores)):
            yield from _pages(slots.where(slots.sequence == s.b), f"  {verb}", "in", most=4)
        if skipped := len(s.stored) - (layout.stores.sequence == s.b).sum():
            yield f"  skips {counted(skipped, 'position')} on page 0, which means unallocated"

    def _row(self, s: compressor.Sequence, group: int) -> Iterator[str]:
        layout, spec, row = self.layout, self.layout.spec, s.first_row + group - s.groups.start
        index = "" if layout.packed else " [{}, {}]".format(*divmod(row, layout.row_shape[1]))
        yield f"  row {row}{index}: sequence {s.b}, group {group}"
        window, reads = spec.window_positions(range(group, group + 1)), layout.reads
        for half in range(spec.coff):
            positions = window[half * spec.r : (half + 1) * spec.r]
            lead = f"    columns {first_to_last(range(half * spec.D, (half + 1) * spec.D)):<10}"
            if positions.start < 0:
                yield f"{lead} masked: there is no previous group"
            from_cache = (reads.sequence == s.b) & np.isin(reads.position, positions)
            yield from _pages(reads.where(from_cache), lead, "from", most=16)
            if new := range(max(positions.start, s.positions.start), positions.stop):
                offset = (s.first_token if layout.packed else 0) - s.positions.start
                tokens = first_to_last(range(new.start + offset, new.stop + offset))
                source = "proj" if self.case.entry.startswith("projected") else "x"
                yield f"{lead} {_some('position', new)} from {source}[{'' if layout.packed else f'{s.b}, '}{tokens}]"
        if self.case.exit != "pooled" and self.case.rope_head_dim:
            yield f"    RoPE at position {layout.row_positions[row]}"
        if self.kv_slots is not None:
            yield f"    {self._bytes(self.kv_slots[row : row + 1])}"

    def _bytes(self, slot: Array) -> str:
        quantizer, stride = quantizer_of(self.case), kv_stride(self.case)
        if not quantizer.stored(slot).item():
            return f"slot {slot.item()}: not stored"
        data, scales = (int(each.item()) for each in quantizer.offsets(slot, stride))
        parts = {"data": (data % stride, quantizer.data_bytes), "scales": (scales % stride, quantizer.scale_bytes)}
        places = (f"{what} in {_some('byte', range(at, at + count))}" for what, (at, count) in parts.items() if count)
        return f"slot {slot.item()}: page {data // stride}, {', '.join(places)}"


def _some(noun: str, consecutive: range | Array) -> str:
    return f"{noun}{'s' if len(consecutive) > 1 else ''} {first_to_last(range(consecutive[0], consecutive[-1] + 1))}"


def _pages(slots: Slots, lead: str, preposition: str, most: int) -> Iterator[str]:
    """A line for each stretch of positions that lie in consecutive rows of one page."""

    def line(stretch: tuple[int, int]) -> Iterator[str]:
        _, position, page, row = slots.where(slice(*stretch))
        yield f"{lead} {_some('position', position)} {preposition} page {page[0]}, {_some('row', row)}"

    cuts = np.flatnonzero((np.diff(slots.page) != 0) | (np.diff(slots.row) != 1)) + 1
    stretches = list(pairwise([0, *cuts.tolist(), len(slots.row)])) if len(slots.row) else []
    return _abridged(stretches, most, line, lead + " ... {} more pages")
