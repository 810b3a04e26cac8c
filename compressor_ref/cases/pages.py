"""Page tables and slots: shuffled, with page 0 left out, and with freed pages reused dirty."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..base.dtypes import Array, float_dtype
from ..operator.layout import BatchLayout
from ..operator.tensors import KV_FORMATS
from ..operator.validate_caches import check_format
from ..spec.compressor import Compressor
from ..spec.quantize import FORMATS, Quantizer
from .fields import Case
from .steps import Step

Key = tuple[int, int]  # the sequence that owns a page, and the page's column in its table


@dataclass(frozen=True)
class StatePages:
    count: int
    layouts: list[BatchLayout]  # one for each call, with its table


@dataclass(frozen=True)
class KvPages:
    shape: tuple[int, int]  # pages, and the bytes from one to the next
    slots: list[Array]  # for each call, one for each output row


def spec_of(case: Case) -> Compressor:
    """Without a page table."""
    io = float_dtype(case.dtype)
    return Compressor(case.cmp_ratio, case.coff, case.head_dim, io, None, case.block_size, case.ring_policy)


def layout_of(case: Case, step: Step, spec: Compressor) -> BatchLayout:
    used, starts = [len(each) for each in step.positions], [each.start for each in step.positions]
    return BatchLayout(spec, case.token_shape(step), list(step.lengths), used, starts)


def live_columns(case: Case, spec: Compressor, positions: range) -> range:
    """The table columns that need a page while a sequence sends `positions`."""
    if case.cache_mode == 2:
        return range(1)
    if case.pages != "all" and not positions:
        return range(0)
    first = 0 if case.pages == "all" else spec.oldest(positions.start)
    return range(first // case.block_size, -(-positions.stop // case.block_size))


def table_width(case: Case, step: Step) -> int:
    """Wider than needed, so that a kernel that takes unused tokens for used ones stays inside the table."""
    if case.cache_mode == 2:
        return 1
    reach = max(step.start_pos or (0,), default=0) + max(step.lengths, default=0) + case.spare_tokens
    return reach // case.block_size + 1


def state_pages(case: Case) -> StatePages:
    """Gives each page a place from the first call that needs it to the last, then shuffles the places."""
    spec = spec_of(case)
    needs = [list(_needs(case, spec, step)) for step in case.steps]
    last_use = {key: index for index, need in enumerate(needs) for _, _, key in need}
    places: dict[Key, int] = {}
    freed: list[int] = []
    entries = []
    for index, need in enumerate(needs):
        for _, _, key in need:
            if key not in places:
                places[key] = freed.pop() if freed else len(places)
        entries.append(np.array([(row, column, places[key]) for row, column, key in need], int).reshape(-1, 3).T)
        freed += [places.pop(key) for _, _, key in need if last_use[key] == index and key in places]

    page_of_place = case.first_page + _shuffled(len(freed) + 1, case.seed)  # with one more that nothing may touch
    if case.cache_mode == 2 and case.pages == "page0":
        page_of_place[0] = 0
    layouts = []
    for step, (rows, columns, used) in zip(case.steps, entries, strict=True):
        table = np.zeros((len(step.lengths), table_width(case, step)), np.int32)
        table[rows, columns] = page_of_place[used]
        layouts.append(layout_of(case, step, replace(spec, table=table.ravel() if case.cache_mode == 2 else table)))
    return StatePages(case.first_page + len(page_of_place), layouts)


def _needs(case: Case, spec: Compressor, step: Step) -> Iterator[tuple[int, int, Key]]:
    """The table entries of a call that need a page, as (batch row, column, key)."""
    for row, (sequence, positions) in enumerate(zip(step.sequence_ids, step.positions, strict=True)):
        for column in live_columns(case, spec, positions):
            first, stop = column * case.block_size, (column + 1) * case.block_size
            if case.pages == "page0" and case.cache_mode == 1:
                history = first < positions.start
                if not history and stop <= spec.oldest(positions.stop):
                    continue  # nothing will read it, so an engine may leave it unallocated
            # Past the prefix, every sequence reads the copy that sequence 0 wrote.
            shared = stop <= case.shared_prefix <= positions.start
            yield row, column, (0 if shared else sequence, column)


def _shuffled(count: int, seed: int) -> Array:
    return np.argsort(np.random.PCG64([seed, count + 1]).random_raw(count), kind="stable")


def kv_format_of(case: Case) -> str:
    return case.kv_format or {512: "fp8_584", 128: "fp8_132"}.get(case.head_dim, "bf16")


def quantizer_of(case: Case) -> Quantizer:
    quantizer = Quantizer(FORMATS[kv_format_of(case)], case.head_dim, case.hadamard, case.kv_layout, case.kv_page_rows)
    check_format(kv_format_of(case), quantizer)
    return quantizer


def kv_stride(case: Case) -> int:
    align = case.kv_page_align or KV_FORMATS[kv_format_of(case)]
    return -(-case.kv_page_rows * quantizer_of(case).row_bytes // align) * align


def kv_pages(case: Case, layouts: list[BatchLayout]) -> KvPages:
    """Group g of a sequence goes to row g % P of that sequence's page g // P."""
    places: dict[Key, int] = {}
    used = []
    for step, layout in zip(case.steps, layouts, strict=True):
        sequences, groups = (each[layout.rows].tolist() for each in layout.row_groups)
        keys = ((step.sequence_ids[b], g // case.kv_page_rows) for b, g in zip(sequences, groups, strict=True))
        used.append([places.setdefault(key, len(places)) for key in keys])
    # As a rule, the first and the last page stay unused: that is where a slot of −1 lands by mistake.
    page_of_place = case.first_page + _shuffled(len(places), case.seed + 1)
    if case.pages == "page0":
        page_of_place[:1] = 0
    slots = []
    for layout, each in zip(layouts, used, strict=True):
        slots.append(np.full(layout.row_count, -1))
        row_in_page = layout.row_groups[1][layout.rows] % case.kv_page_rows
        slots[-1][layout.rows] = page_of_place[np.array(each, int)] * case.kv_page_rows + row_in_page
        if case.kv_skips:
            slots[-1][layout.rows[1::3]] = -1
    return KvPages((case.first_page + len(places) + 1, kv_stride(case)), slots)
