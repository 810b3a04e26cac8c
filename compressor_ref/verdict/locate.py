"""A finding in the operator's terms."""

import numpy as np

from ..reference.arrays import Array
from ..reference.call import Call
from ..reference.walk import Span
from ..wording import counted, first_to_last, in_brief
from .compare import Misfit
from .expect import BY_OUTPUT_ROW, BY_TOKEN, Expected
from .judge import CACHE, Finding


def group_of_row(call: Call, row: int) -> tuple[Span, int]:
    span = next(span for span in call.walk.spans if 0 <= row - span.first_row < len(span.groups))
    return span, span.groups[row - span.first_row]


def uses_history(call: Call, span: Span, group: int) -> bool:
    return bool(span.history) and call.walk.window_positions(range(group, group + 1), 0).start < span.positions.start


def describe_row(call: Call, name: str, row: int) -> str:
    walk = call.walk
    if name in BY_OUTPUT_ROW:
        span, group = group_of_row(call, row)
        positions = first_to_last(range(group * walk.ratio, (group + 1) * walk.ratio))
        history = "with history" if uses_history(call, span, group) else "no history"
        return f"sequence {span.sequence}, positions {positions}, {history}"
    if name in BY_TOKEN:
        if walk.token_positions[row] < 0:
            return "an unused token"
        owner = next(span for span in walk.spans if 0 <= row - span.first_token < len(span.positions))
        unpooled = "" if row in walk.pooled_tokens else ", in no finished window"
        return f"sequence {owner.sequence}, position {walk.token_positions[row]}{unpooled}"
    if name == CACHE and call.paging:
        place = "page {}, row {}".format(*divmod(row, call.paging.block_size))
        for slots in (call.stores, call.optional_stores, call.reads):
            if (at := np.flatnonzero(call.paging.flat(slots) == row)).size:
                return f"{place}: {slots.describe(at[0])}"
        return place
    return f"positions p with p % {walk.ratio} = {row}" if name == "d_ape" else f"projection column {row}"


def index_of(expected: Expected, name: str, misfit: Misfit) -> list[int]:
    """The worst value's index in the result's own shape."""
    flat = misfit.row * len(misfit.by_column) + misfit.column
    return [int(each) for each in np.unravel_index(flat, expected.values[name].shape)]


def bad_columns(call: Call, name: str, misfit: Misfit) -> tuple[Array, int]:
    """The columns of the result's last axis that hold a wrong value, and how many there are in all."""
    width = call.walk.head_dim if name in BY_OUTPUT_ROW else len(misfit.by_column)
    return np.flatnonzero(misfit.by_column.reshape(-1, width).any(axis=0)), width


def describe(finding: Finding, expected: Expected, rule: str) -> list[str]:
    """The lines of the report for one output."""
    call, name, misfit = expected.call, finding.name, finding.misfit
    if finding.status == "missing":
        return ["not among the results; save it too, or pick outputs with --only"]
    if finding.problem:
        return [finding.problem]
    lines = []
    if misfit:
        rows, (columns, _) = np.flatnonzero(misfit.by_row), bad_columns(call, name, misfit)
        place = describe_row(call, name, misfit.row)
        where = f"all in row {misfit.row} ({place})" if len(rows) == 1 else f"in {len(rows)} rows ({in_brief(rows)})"
        lines += [
            f"{misfit.count} of {finding.values} values out of {'tolerance' if rule == 'cann' else 'bounds'}, "
            f"{where}, columns {in_brief(columns)}",
            f"worst {index_of(expected, name, misfit)}: got {misfit.got:.7g}, expected {misfit.expected:.7g}"
            + (f" ± {misfit.allowed:.2g}" if misfit.allowed else " exactly")
            + (f" ({place})" if len(rows) > 1 else ""),
        ]
    if finding.stray_rows.size:
        first = describe_row(call, name, int(finding.stray_rows[0]))
        lines.append(f"{counted(finding.stray_rows.size, 'row')} changed that the call must not write; first: {first}")
    if not lines and finding.status == "pass":
        lines.append(_passed(finding, expected, rule))
    if finding.unjudged:
        lines.append(
            f"{finding.unjudged} of {finding.values} values unjudged: ill-conditioned data leaves no useful bound"
        )
    return lines


def _passed(finding: Finding, expected: Expected, rule: str) -> str:
    exact = rule != "cann" and expected.limits[finding.name].largest() == 0
    how = "within tolerance" if rule == "cann" else "bit-exact" if exact else "within bounds"
    if finding.name == CACHE:
        rows = finding.values // (2 * expected.call.walk.width)
        return f"{counted(rows, 'row')} written, {how}; the others untouched" if rows else "untouched"
    judged = finding.values - finding.unjudged
    return f"{counted(judged, 'value')} {how}" if judged else "no valid values; shape and dtype are right"
