"""A place in an output, in the operator's terms."""

from collections.abc import Callable, Iterable

import numpy as np

from ..base.dtypes import Array
from ..base.wording import first_to_last, in_brief
from ..operator.call import Call
from ..operator.layout import BatchLayout
from ..operator.tensors import RESULTS, STATE_CACHE
from .compare import Mismatch
from .finding import ErrorMap, Worst

# Fewer cells than a plot has pixels, so that one wrong element stays visible.
ROW_CELLS, COLUMN_CELLS = 96, 256


def uses_history(layout: BatchLayout, row: int) -> bool:
    b, group = (int(each[row]) for each in layout.row_groups)
    s = layout.batch[b]
    return bool(s.history) and layout.spec.window_positions(range(group, group + 1)).start < s.positions.start


def describe_row(call: Call, name: str, row: int) -> str:
    layout, ratio, kind = call.layout, call.spec.r, RESULTS[name].rows
    if kind == "R":
        b, group = (each[row] for each in layout.row_groups)
        positions = first_to_last(range(group * ratio, (group + 1) * ratio))
        return f"sequence {b}, positions {positions}, {'with history' if uses_history(layout, row) else 'no history'}"
    if kind == "T":
        b, position = (each[row] for each in layout.token_positions)
        if b < 0:
            return "an unused token"
        return f"sequence {b}, position {position}{'' if row in layout.pooled_tokens else ', in no finished window'}"
    if name == STATE_CACHE:
        place = "page {}, row {}".format(*divmod(row, call.spec.block_size))
        for slots in (layout.writable, layout.reads):
            if (at := np.flatnonzero(layout.flat(slots) == row)).size:
                return f"{place}: {slots.describe(at[0])}"
        return place
    return f"positions p with p % {ratio} = {row}" if kind == "r" else f"projection column {row}"


def last_axis(call: Call, name: str) -> int:
    return call.shape(name)[-1]


def wrong_columns(call: Call, name: str, mismatch: Mismatch) -> Array:
    """Of the result's last axis."""
    return np.flatnonzero(mismatch.by_column.reshape(-1, last_axis(call, name)).any(axis=0))


def describe_mismatch(call: Call, name: str, mismatch: Mismatch, places: Array, limit: str) -> tuple[Worst, list[str]]:
    """`places` has the result's row for each that was compared."""
    width, row = len(mismatch.by_column), int(places[mismatch.row])
    index = np.unravel_index(row * width + mismatch.column, call.shape(name))
    worst = Worst(tuple(map(int, index)), mismatch.got, mismatch.expected, mismatch.allowed)
    rows, place = np.sort(places[np.flatnonzero(mismatch.by_row)]), describe_row(call, name, row)
    among = f"{len(mismatch.by_row) * width}"
    if len(mismatch.by_row) < len(places):
        among = f"the first {among}"
    where = f"all in row {row} ({place})" if len(rows) == 1 else f"in {len(rows)} rows ({in_brief(rows)})"
    allowed = f"± {worst.allowed:.2g}" if worst.allowed else "exactly"
    columns = in_brief(wrong_columns(call, name, mismatch))
    return worst, [
        f"{mismatch.total} of {among} values out of {limit}, {where}, columns {columns}",
        f"worst {list(worst.index)}: got {worst.got:.7g}, expected {worst.expected:.7g} {allowed}"
        + (f" ({place})" if len(rows) > 1 else ""),
    ]


@np.errstate(all="ignore")
def error_map(
    call: Call, name: str, places: Array, parts: Iterable[slice], ratio: Callable[[slice], Array], stray: Array
) -> ErrorMap:
    """From the ratios of each of the `parts` of the rows that were compared. Stray rows are wrong throughout."""
    by_output_row = RESULTS[name].rows in ("R", "kv_pages")
    columns = call.spec.D if by_output_row else last_axis(call, name)
    rows = call.layout.row_count if by_output_row else int(np.prod(call.shape(name)[:-1]))
    tall, wide = max(1, -(-rows // ROW_CELLS)), -(-columns // COLUMN_CELLS)
    starts = np.arange(0, columns, wide)
    cells = np.full((-(-rows // tall), len(starts)), np.nan)
    for part in parts:
        values = ratio(part)
        by_column = np.fmax.reduce(values.reshape(len(values), -1, columns), axis=1)
        np.fmax.at(cells, places[part] // tall, np.fmax.reduceat(by_column, starts, axis=1))
    cells[stray // tall] = np.inf
    return ErrorMap(cells, (rows, columns), (tall, wide), *_edges(call, name, by_output_row))


def _edges(call: Call, name: str, by_output_row: bool) -> tuple[Array, str]:
    later = call.layout.batch[1:]
    if by_output_row:
        return np.unique([s.first_row for s in later]), "output row (lines: sequences)"
    if RESULTS[name].rows == "T":
        return np.unique([s.first_token for s in later]), "token (lines: sequences)"
    if name == STATE_CACHE:
        return np.arange(1, len(call.inputs["state_cache"])) * call.spec.block_size, "cache row (lines: pages)"
    return np.zeros(0), "row"
