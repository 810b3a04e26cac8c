"""The size of a golden, worked out before anything is allocated."""

from ..base.errors import InputError
from ..operator.layout import BatchLayout
from .fields import Case
from .pages import kv_stride, layout_of, live_columns, spec_of, table_width


def refuse_oversize(elements: int, max_gib: float) -> None:
    if not (size := 4 * elements / 2**30) <= max_gib:
        raise InputError(
            f"the arrays would take {size:,.2f} GiB, over the limit of {max_gib:g} GiB; "
            "raise it with --max-gib (max_gib= in Python)"
        )


def result_elements(layout: BatchLayout, hidden: int | None, saved: bool, grad: bool) -> int:
    """Of one call's expected values and bounds. `hidden` is None with a projected entry."""
    spec = layout.spec
    elements = 2 * sum(layout.seqused) * spec.C + 3 * layout.row_count * spec.D
    if saved:
        elements += 3 * layout.row_count * spec.r * spec.C
    if grad:
        elements += layout.token_count * (hidden or 4 * spec.C) + 2 * spec.C * (hidden or 0) + 2 * spec.r * spec.C
    return elements


def case_elements(case: Case) -> int:
    spec, hidden = spec_of(case), None if case.entry.startswith("projected") else case.hidden
    pages = max(sum(len(live_columns(case, spec, each)) for each in step.positions) for step in case.steps)
    elements = (case.first_page + pages + 1) * case.block_size * 2 * spec.C + 2 * spec.C * (spec.r + (hidden or 0))
    for step in case.steps:
        layout = layout_of(case, step, spec)
        elements += layout.token_count * (hidden or 2 * spec.C) + len(step.lengths) * table_width(case, step)
        elements += result_elements(layout, hidden, saved=case.grad, grad=case.grad)
        if case.exit == "quantized":
            elements += (layout.row_count // case.kv_page_rows + 2 * len(step.lengths) + 1) * kv_stride(case) // 2
    if case.exit == "quantized":
        elements += case.first_page * kv_stride(case) // 2
    return elements
