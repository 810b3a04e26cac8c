"""Faults in where and when the state cache is read and written."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..base.dtypes import Array
from ..operator.call import Call
from ..spec.compressor import Compressor, Forward, Sequence
from .fault import Faulty, fault

NOWHERE = -1  # a page for what lands outside every page


def _linear(call: Call) -> bool:
    return call.spec.table is not None and not call.spec.ring


def _ring(call: Call) -> bool:
    return call.spec.ring


def _stride(call: Call) -> int:
    return call.inputs["state_cache_stride_dim0"] or 0


def _elements(call: Call) -> int:
    return _stride(call) * len(call.inputs["state_cache"]) if _stride(call) else 0


class _AtOtherOffsets(Faulty):
    """Pages are sought at other element offsets of the strided cache. What falls between two pages is lost."""

    def offset(self, page: Array) -> Array:
        raise NotImplementedError

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        page, row = super().slots(b, positions)
        width = 2 * self.call.spec.C
        moved, rest = np.divmod(self.offset(page.astype(np.int64)) + row * width, _stride(self.call))
        lands = super().allocated(page) & (moved >= 0) & (rest < self.block_size * width) & (rest % width == 0)
        return np.where(lands, moved, NOWHERE), np.where(lands, rest // width, 0)

    def allocated(self, page: Array) -> Array:
        return page != NOWHERE


@fault("ROCm/aiter#4680", applies=lambda call: _elements(call) > 2**30)
class byte_offset_wraps(_AtOtherOffsets):
    """A page's byte offset is held in 32 bits, and wraps at 4 GiB."""

    def offset(self, page: Array) -> Array:
        return page * (_stride(self.call) % 2**30) % 2**30


@fault(applies=lambda call: _elements(call) > 2**31)
class element_offset_wraps(_AtOtherOffsets):
    """A page's offset in elements is held in an int32, and turns negative at 2^31."""

    def offset(self, page: Array) -> Array:
        return (page * (_stride(self.call) % 2**32)).astype(np.int32).astype(np.int64)


@fault(applies=lambda call: _stride(call) > call.spec.block_size * 2 * call.spec.C)
class stride_ignored(_AtOtherOffsets):
    """state_cache_stride_dim0 is ignored, and the pages are taken to be contiguous."""

    def offset(self, page: Array) -> Array:
        return page * self.block_size * 2 * self.call.spec.C


@fault(applies=lambda call: _stride(call) and len(call.inputs["state_cache"]) > 2**16)
class page_id_in_16_bits(Faulty):
    """A page id is held in 16 bits."""

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        page, row = super().slots(b, positions)
        return page % 2**16, row


@fault(applies=lambda call: call.spec.block_size > 256)
class page_row_in_8_bits(Faulty):
    """The row within a page is held in 8 bits."""

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        page, row = super().slots(b, positions)
        return page, row % 256


@fault("hw-native-sys/pypto-lib#417", applies=lambda call: _linear(call) and any(call.layout.start_pos))
class table_by_offset(Faulty):
    """To store a token, the page table is indexed by its offset in the call, not by its position."""

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        offsets = positions - self.call.inputs["start_pos"][b]
        return super().slots(b, np.where(offsets >= 0, offsets, positions))[0], super().slots(b, positions)[1]


@fault(applies=_linear)
class page0_written(Faulty):
    """A linear cache stores tokens on page 0, which means unallocated."""

    def allocated(self, page: Array) -> Array:
        return np.ones(page.shape, bool)


@fault(applies=_ring)
class ring_skips_page0(Faulty):
    """A ring on page 0 is not written, though there it is an ordinary page."""

    def allocated(self, page: Array) -> Array:
        return page != 0


@fault("vllm-project/vllm-ascend#9816", applies=lambda call: _stride(call) and not any(call.layout.seqused))
class idle_batch_writes(page0_written):
    """A batch in which no token is used still writes the cache."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        batch = super().sequences(cu_seqlens, self.call.layout.lengths, *rest)
        return [s._replace(groups=range(0), history=range(0), stored=s.positions[-self.block_size :]) for s in batch]


@fault("vllm-project/vllm-ascend#9111", applies=_linear)
class only_last_groups_stored(Faulty):
    """A linear cache stores only the last groups, so a rejected draft resumes on unwritten rows."""

    def stored(self, positions: range) -> range:
        return range(max(positions.start, self.oldest(positions.stop)), positions.stop)


@fault("ggml-org/llama.cpp#25691", applies=lambda call: call.spec.ring and call.spec.ring_policy == "last")
class ring_stores_needed_only(Faulty):
    """A ring stores only what the next window needs, so a rejected draft resumes on rows that it lacks."""

    def stored(self, positions: range) -> range:
        return Compressor.stored(replace(self, ring_policy="needed"), positions)


@fault("sgl-project/sglang#34189", applies=lambda call: any(call.layout.start_pos))
class only_four_drafts_stored(Faulty):
    """A call that resumes a sequence stores at most its last four tokens."""

    def stored(self, positions: range) -> range:
        return super().stored(positions)[-4:] if positions.start else super().stored(positions)


@fault("the compressor tests of sgl-project/sgl-kernel-npu", applies=_ring)
class store_before_read(Faulty):
    """New rows are stored in the ring before its history is read."""

    def forward(self, *arguments: Any) -> Forward:
        super().forward(*arguments)
        return super().forward(*arguments)
