"""The rows of the quantised exit in a byte cache, and a wrong byte in the operator's terms."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..base.blocks import blocks
from ..base.dtypes import FLOAT32, UINT8, Array
from ..base.wording import counted, in_brief
from ..bounds.codes import wrong_bytes
from ..bounds.tail import Interval
from ..operator.call import Call
from ..spec.quantize import E2M1, Quantizer
from .finding import Worst
from .paths import Explanation


class Bytes(NamedTuple):
    """What a kernel gave for the call's `exit_rows`."""

    rows: Array  # [n, row bytes]
    cache: Array | None  # [pages, stride]; None if it gave kv_rows
    stray: Array  # the offsets of the cache's bytes that changed, and must not


def addresses(quantizer: Quantizer, slots: Array, stride: int) -> Array:
    """[slots, row bytes]: the offset in the cache of each byte of a row, the pad included."""
    data, scales = quantizer.offsets(slots, stride)
    after_data = np.arange(quantizer.row_bytes - quantizer.data_bytes)
    return np.hstack([data[:, None] + np.arange(quantizer.data_bytes), scales[:, None] + after_data])


def read_cache(call: Call, cache: Array, earlier: Iterable[Array]) -> Bytes:
    """A byte outside the stored rows must keep the value that it has in one of the `earlier` caches."""
    quantizer, flat = call.quantizer, np.ascontiguousarray(cache).reshape(-1)
    assert quantizer is not None
    starts = quantizer.offsets(call.flat("kv_slots")[call.exit_rows], cache.shape[1])
    sizes = quantizer.data_bytes, quantizer.row_bytes - quantizer.data_bytes
    parts = [(start, size) for start, size in zip(starts, sizes, strict=True) if size and len(start)]
    rows = np.hstack(
        [sliding_window_view(flat, size)[start] for start, size in parts] or [np.zeros((0, sum(sizes)), UINT8)]
    )
    changed = None
    for before in earlier:
        differs = flat != before.reshape(-1)
        changed = differs if changed is None else changed & differs
        for start, size in parts:
            sliding_window_view(changed, size, writeable=True)[start] = False
        if not changed.any():
            return Bytes(rows, cache, np.zeros(0, int))
    return Bytes(rows, cache, np.zeros(0, int) if changed is None else np.flatnonzero(changed))


def describe_stray(call: Call, got: Bytes) -> str:
    quantizer = call.quantizer
    assert quantizer is not None and got.cache is not None
    stride = got.cache.shape[1]
    page, byte = divmod(int(got.stray[0]), stride)
    slots = page * quantizer.page_rows + np.arange(quantizer.page_rows)
    where = "past the page's last row"
    for row, column in np.argwhere(addresses(quantizer, slots, stride) == got.stray[0]):
        where = f"in the {'data' if column < quantizer.data_bytes else 'scales'} of slot {slots[row]}"
    changed = counted(len(got.stray), "byte")
    return f"{changed} changed that the call must not write; first: page {page}, byte {byte}, {where}"


@np.errstate(all="ignore")
def describe_wrong(call: Call, got: Bytes, explanation: Explanation) -> tuple[Worst, list[str]]:
    """Counts the wrong codes and scales, and spells out the first. A wrong scale comes before its codes."""
    quantizer, rows = call.quantizer, np.flatnonzero(explanation.wrong)
    assert quantizer is not None
    shown = rows[blocks(len(rows), 4 * quantizer.D)[0]]
    interval = Interval(*(each[shown] for each in explanation.interval))
    wrong = wrong_bytes(quantizer, got.rows[shown], interval)
    scales = wrong.scales[wrong.best_floor]
    counts = {"scales": scales, "codes": wrong.columns[:, : quantizer.format.quantized]}
    counts["bfloat16 values"] = wrong.columns[:, quantizer.format.quantized :]
    what = " and ".join(f"{np.count_nonzero(each)} {name}" for name, each in counts.items() if each.any())
    among = "" if len(shown) == len(rows) else f" in the first {len(shown)}"
    summary = f"{len(rows)} of {counted(len(got.rows), 'row')} wrong ({in_brief(call.exit_rows[rows])}): {what}{among}"

    at = int(wrong.rows(wrong.best_floor).argmax())
    kv_row, centre = got.rows[shown[at]][None], interval.centre[at : at + 1]
    if scales[at].any():
        block = int(scales[at].argmax())
        byte = quantizer.data_bytes + block * quantizer.format.scale.itemsize
        amax = np.abs(quantizer.blocks(centre)).max(axis=2)
        value, expected = quantizer.unpack(kv_row)[2][0, block], quantizer.scales(amax, wrong.best_floor)[0, block]
        part = f"the scale of block {block}"
        meaning = (
            f"is a scale of {value:.7g}, where a largest magnitude of {amax[0, block]:.7g} asks for {expected:.7g}"
        )
    else:
        column = int(wrong.columns[at].argmax())
        byte, part = _byte_of(quantizer, column)
        value, expected = quantizer.dequantize(kv_row)[0, column], centre[0, column]
        meaning = f"decodes to {value:.7g}, for a value of {expected:.7g}"

    row = int(call.exit_rows[shown[at]])
    b, group = (each[row] for each in call.layout.row_groups)
    if got.cache is None:
        index = (*map(int, np.unravel_index(row, call.layout.row_shape)), byte)
        place = f"byte {byte} of row {row}"
    else:
        slot, stride = call.flat("kv_slots")[row : row + 1], got.cache.shape[1]
        index = divmod(int(addresses(quantizer, slot, stride)[0, byte]), stride)
        place = f"slot {slot[0]}, page {index[0]}, byte {index[1]}"
    first = f"first: sequence {b}, group {group}, {part} ({place}): 0x{kv_row[0, byte]:02x} {meaning}"
    return Worst(index, float(value), float(expected), 0.0), [summary, first]


def _byte_of(quantizer: Quantizer, column: int) -> tuple[int, str]:
    quantized = quantizer.format.quantized
    if column >= quantized:
        return quantizer.code_bytes + 2 * (column - quantized), f"column {column}, which is bfloat16"
    byte = column // 2 if quantizer.format.element == E2M1 else column
    return byte, f"block {column // quantizer.format.block}, column {column}"


def wrong_by_column(quantizer: Quantizer, kv_rows: Array, interval: Interval) -> Array:
    """[n, D] for a plot: infinite where a code or its scale is wrong, else 0."""
    wrong = wrong_bytes(quantizer, kv_rows, interval)
    columns = wrong.columns.copy()
    columns[:, : quantizer.format.quantized] |= wrong.scales[wrong.best_floor].repeat(quantizer.format.block, axis=1)
    return np.where(columns, np.inf, 0).astype(FLOAT32)
