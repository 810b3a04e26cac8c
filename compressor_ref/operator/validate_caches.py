"""The rules on the two caches: what a device has no defined result for is refused."""

import warnings

import numpy as np

from ..base.dtypes import Array
from ..base.errors import InputError
from ..spec.quantize import Quantizer
from .call import Call
from .layout import BatchLayout, Slots
from .rings import smallest_ring


def check_state_cache(call: Call) -> None:
    layout, spec, cache = call.layout, call.spec, call.inputs["state_cache"]
    if cache is None:
        if s := next((s for s in layout.batch if s.history), None):
            raise InputError(
                f"state_cache is None, but sequence {s.b} starts at position {s.positions.start} "
                f"and needs positions {s.history[0]}..{s.history[-1]} from it"
            )
        return
    if not spec.block_size:
        raise InputError("state_cache has block_size 0, but a page needs at least one row")
    if spec.ring and spec.block_size < (smallest := smallest_ring(spec.r, spec.coff)):
        raise InputError(
            f"state_cache has block_size {spec.block_size}, but a ring needs at least coff·cmp_ratio - 1 = {smallest}"
        )
    if (stride := call.inputs["state_cache_stride_dim0"]) < (page_size := spec.block_size * 2 * spec.C):
        raise InputError(f"state_cache_stride_dim0 is {stride}, but must be at least a page's size, {page_size}")
    if call.inputs["state_block_table"] is None and any(layout.seqused):
        raise InputError("state_block_table is None, but a call with a state_cache needs it")
    _check_table_width(layout)
    for slots in (layout.reads, layout.stores):
        if (outside := np.flatnonzero((slots.page < 0) | (slots.page >= len(cache)))).size:
            raise InputError(
                f"state_block_table gives page {slots.page[outside[0]]} for {slots.describe(outside[0])}, "
                f"but state_cache has {len(cache)} pages"
            )
    _refuse_clashes(layout, layout.reads, layout.stores)


def _check_table_width(layout: BatchLayout) -> None:
    spec = layout.spec
    if spec.table is None or spec.ring:
        return
    reach = spec.table.shape[1] * spec.block_size
    for s in layout.batch:
        if s.positions and s.positions.stop > reach:
            position = max(reach, s.history.start)
            raise InputError(
                f"state_block_table has {spec.table.shape[1]} columns, but sequence {s.b}, position {position} "
                f"needs column {position // spec.block_size} (block_size {spec.block_size})"
            )


def _first_repeat(values: Array) -> tuple[int, int] | None:
    """The indices of two equal values, if there are any."""
    order = np.argsort(values, kind="stable")
    repeats = np.flatnonzero(np.diff(values[order]) == 0)
    return (order[repeats[0]], order[repeats[0] + 1]) if repeats.size else None


def _refuse_clashes(layout: BatchLayout, reads: Slots, stores: Slots) -> None:
    """A row must not be stored twice, or stored by one sequence and read by another."""
    stored, read = layout.flat(stores), layout.flat(reads)

    def clash(store: int, other: str) -> InputError:
        return InputError(
            f"state_block_table puts {stores.describe(store)} in page {stores.page[store]}, "
            f"row {stores.row[store]}, which {other}"
        )

    if twice := _first_repeat(stored):
        raise clash(twice[0], f"also stores {stores.describe(twice[1])}")
    if stored.size and read.size:
        order = np.argsort(stored)
        nearest = order[np.minimum(np.searchsorted(stored, read, sorter=order), len(stored) - 1)]
        if (shared := np.flatnonzero((stored[nearest] == read) & (stores.sequence[nearest] != reads.sequence))).size:
            raise clash(nearest[shared[0]], f"is read for {reads.describe(shared[0])}")


def warn_of_page_zero(layout: BatchLayout) -> None:
    if (unallocated := np.flatnonzero(~layout.spec.allocated(layout.reads.page))).size:
        warnings.warn(
            f"{layout.reads.describe(unallocated[0])} reads its history from page 0, which means unallocated: "
            "check state_block_table",
            stacklevel=4,  # the caller of the entry point
        )


def check_format(name: str, quantizer: Quantizer) -> None:
    if quantizer.format.D not in (None, quantizer.D):
        raise InputError(f"kv_format {name} is for a head size of {quantizer.format.D}, but D is {quantizer.D}")
    if quantizer.hadamard and quantizer.D.bit_count() != 1:
        raise InputError(f"hadamard needs a head size that is a power of two, but D is {quantizer.D}")


def check_kv_cache(call: Call, quantizer: Quantizer) -> None:
    inputs = call.inputs
    check_format(inputs["kv_format"], quantizer)
    if inputs["kv_slots"] is None:
        if inputs["kv_cache"] is not None:
            raise InputError("kv_slots is missing, but a call with a kv_cache needs it")
        return
    if inputs["kv_page_rows"] is None:
        raise InputError("kv_page_rows is missing, but kv_slots need it")
    rows = call.exit_rows
    slots = call.flat("kv_slots")[rows]
    if twice := _first_repeat(slots):
        raise InputError(f"kv_slots puts output rows {rows[twice[0]]} and {rows[twice[1]]} in slot {slots[twice[0]]}")
    if inputs["kv_cache"] is not None and (problem := kv_cache_problem(call, inputs["kv_cache"].shape)):
        raise InputError(f"kv_cache {problem}")


def kv_cache_problem(call: Call, shape: tuple[int, ...]) -> str:
    """Why a byte cache of [pages, stride] cannot hold the call's rows, if it cannot."""
    assert call.quantizer is not None
    (pages, stride), page_rows, row_bytes = shape, call.quantizer.page_rows, call.quantizer.row_bytes
    if stride < page_rows * row_bytes:
        return f"has pages of {stride} bytes, but {page_rows} rows of {row_bytes} bytes take {page_rows * row_bytes}"
    highest = call.flat("kv_slots")[call.exit_rows].max(initial=-1)
    if highest >= pages * page_rows:
        return f"has {pages} pages of {page_rows} rows, which is too small for slot {highest}"
    return ""
