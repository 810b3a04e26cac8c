"""Page tables: shuffled, with page 0 left out, and with freed pages reused dirty."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..reference.arrays import Array
from ..reference.walk import oldest_needed
from .fields import Case
from .steps import Step

SPARE_PAGES = 2  # page 0, and one more that nothing may touch
Key = tuple[int, int]  # the sequence that owns a page, and the page's column in its table


@dataclass(frozen=True)
class Layout:
    pages: int
    tables: list[Array]  # one for each call


def live_columns(case: Case, positions: range) -> range:
    """The table columns that need a page while a sequence sends `positions`."""
    if case.cache_mode == 2:
        return range(1)
    if case.pages != "all" and not positions:
        return range(0)
    first = 0 if case.pages == "all" else oldest_needed(positions.start, case.cmp_ratio, case.coff)
    return range(first // case.block_size, -(-positions.stop // case.block_size))


def table_width(case: Case, step: Step) -> int:
    """Wider than needed, so that a kernel that takes unused tokens for used ones stays inside the table."""
    if case.cache_mode == 2:
        return 1
    reach = max(step.start_pos or (0,), default=0) + max(step.lengths, default=0) + case.spare_tokens
    return reach // case.block_size + 1


def lay_out(case: Case) -> Layout:
    """Gives each page a slot from the first call that needs it to the last, then shuffles the slots."""
    steps = case.steps
    needs = [list(_needs(case, step)) for step in steps]
    last_use = {key: index for index, need in enumerate(needs) for _, _, key in need}
    slots: dict[Key, int] = {}
    freed: list[int] = []
    tables = []
    for index, (step, need) in enumerate(zip(steps, needs, strict=True)):
        table = np.zeros((len(step.lengths), table_width(case, step)), np.int32)
        for row, column, key in need:
            if key not in slots:
                slots[key] = freed.pop() if freed else len(slots) + 1
            table[row, column] = slots[key]
        tables.append(table)
        freed += [slots.pop(key) for _, _, key in need if last_use[key] == index and key in slots]

    pages = len(freed) + SPARE_PAGES
    shuffled = 1 + np.argsort(np.random.PCG64([case.seed, pages]).random_raw(pages - 1), kind="stable")
    page_of_slot = np.concatenate([[0], shuffled]).astype(np.int32)
    if case.cache_mode == 1:
        return Layout(pages, [page_of_slot[table] for table in tables])
    if case.pages == "page0":
        page_of_slot[1] = 0
    return Layout(pages, [page_of_slot[table[:, 0]] for table in tables])


def _needs(case: Case, step: Step) -> Iterator[tuple[int, int, Key]]:
    """The table entries of a call that need a page, as (batch row, column, key)."""
    for row, (sequence, positions) in enumerate(zip(step.sequence_ids, step.positions, strict=True)):
        for column in live_columns(case, positions):
            first, stop = column * case.block_size, (column + 1) * case.block_size
            if case.pages == "page0" and case.cache_mode == 1:
                history = first < positions.start
                if not history and stop <= oldest_needed(positions.stop, case.cmp_ratio, case.coff):
                    continue  # nothing will read it, so an engine may leave it unallocated
            # Past the prefix, every sequence reads the copy that sequence 0 wrote.
            shared = stop <= case.shared_prefix <= positions.start
            yield row, column, (0 if shared else sequence, column)
