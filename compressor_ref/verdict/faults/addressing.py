"""Faults in where and when the cache is read and written."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import numpy as np

from ...reference.arrays import Array
from ...reference.cache import Paging, Slots, needed_later
from ...reference.call import Call
from ...reference.forward import exchange
from .fault import fault


def _paged(change: Callable[[Call, Paging], Call]) -> Callable[[Call], Call]:
    @wraps(change)
    def when_there_is_a_cache(call: Call) -> Call:
        return change(call, call.paging) if call.paging else call

    return when_there_is_a_cache


def _at_offsets(call: Call, paging: Paging, offset: Callable[[Array], Array]) -> Call:
    """Pages are sought at other element offsets of the strided cache. What falls between two pages is lost."""

    def moved(slots: Slots) -> tuple[Slots, Array]:
        page, rest = np.divmod(offset(slots.page) + slots.row * 2 * call.walk.width, paging.stride)
        row, column = np.divmod(rest, 2 * call.walk.width)
        lands = (row < paging.block_size) & (column == 0)
        return slots._replace(page=page * lands, row=row * lands), lands

    stores, lands = moved(call.stores)
    return replace(call, reads=moved(call.reads)[0], stores=stores.where(lands))


@fault("call", "vllm-project/vllm-ascend#9816")
@_paged
def idle_batch_writes(call: Call, paging: Paging) -> Call:
    """A batch in which no token is used still writes the cache."""
    walk = call.walk
    if walk.used_tokens.size:
        return call
    starts = (span.positions.start for span in walk.spans)
    whole = walk.placed(range(start, start + length) for start, length in zip(starts, walk.lengths, strict=True))
    idle = replace(whole, spans=[span._replace(groups=range(0), history=range(0)) for span in whole.spans])
    return replace(call, walk=idle, stores=paging.locate(span.positions[-paging.block_size :] for span in idle.spans))


@fault("call", "vllm-project/vllm-ascend#9111")
@_paged
def only_last_groups_stored(call: Call, paging: Paging) -> Call:
    """A linear cache stores only the last groups, so a rejected draft resumes on unwritten rows."""
    slots = paging.locate(needed_later(call.walk))
    return call if paging.ring else replace(call, stores=slots.where(slots.page != 0))


@fault("call", "sgl-project/sglang#34189")
def only_four_drafts_stored(call: Call) -> Call:
    """A call that resumes a sequence stores at most its last four tokens."""
    first = np.array([span.positions.stop - 4 if span.positions.start else 0 for span in call.walk.spans], int)
    return replace(call, stores=call.stores.where(call.stores.position >= first[call.stores.sequence]))


@fault("exchange", "the compressor tests of sgl-project/sgl-kernel-npu")
def store_before_read(call: Call, cache: Array, rows: Array) -> Array:
    """New rows are stored in the ring before its history is read."""
    exchange(call, cache, rows)
    return exchange(call, cache, rows)


@fault("call", "hw-native-sys/pypto-lib#417")
@_paged
def table_by_offset(call: Call, paging: Paging) -> Call:
    """To store a token, the page table is indexed by its offset in the call, not by its position."""
    if paging.ring:
        return call
    slots = paging.locate(span.positions for span in call.walk.spans)
    slots = slots._replace(page=paging.locate(range(len(span.positions)) for span in call.walk.spans).page)
    return replace(call, stores=slots.where(slots.page != 0))


@fault("call", "ROCm/aiter#4680")
@_paged
def byte_offset_wraps(call: Call, paging: Paging) -> Call:
    """A page's byte offset is held in 32 bits, and wraps at 4 GiB."""
    return _at_offsets(call, paging, lambda page: page * (paging.stride % 2**30) % 2**30)


@fault("call")
@_paged
def stride_ignored(call: Call, paging: Paging) -> Call:
    """state_cache_stride_dim0 is ignored, and the pages are taken to be contiguous."""
    return _at_offsets(call, paging, lambda page: page * paging.block_size * 2 * call.walk.width)


@fault("call")
@_paged
def page0_written(call: Call, paging: Paging) -> Call:
    """A linear cache stores tokens on page 0, which means unallocated."""
    return call if paging.ring else replace(call, stores=paging.locate(span.positions for span in call.walk.spans))


@fault("call")
def ring_skips_page0(call: Call) -> Call:
    """A ring on page 0 is not written, though there it is an ordinary page."""
    return replace(call, stores=call.stores.where(call.stores.page != 0))
