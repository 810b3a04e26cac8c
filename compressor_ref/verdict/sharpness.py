"""Whether an output's bounds are narrow enough for being within them to mean that it is right."""

from typing import NamedTuple

import numpy as np

from ..base.blocks import as_rows, blocks
from ..base.dtypes import FLOAT32, FLOAT64, Array, DType
from ..bounds.limits import Limit
from ..bounds.rounding import TAU, half_ulp

MOST_UNJUDGED = 1 / 20  # of an output's values
# A kernel within b of a value e, with its result made 10% larger, passes only if 0.1·e ≤ 2.1·b. So a limit that refuses
# an error of e/22 refuses every such result, and zeros too.
NOTICED = 1 / 22
_SAMPLE_ROWS = 8


class Sharpness(NamedTuple):
    unjudged: int  # values whose bound lets through half of both their own size and the output's usual size
    why_not: str  # why the output is inconclusive, if it is


@np.errstate(all="ignore")
def sharpness(expected: Array, rows: Array, limit: Limit, precision: DType) -> Sharpness:
    """For those `rows` of a table."""
    if not len(rows) or (limit.exact and precision == FLOAT32):
        return Sharpness(0, "")
    width, sample = expected.shape[1], rows[:: len(rows) // _SAMPLE_ROWS | 1]
    usual = _usual_size(expected[sample]) or _usual_size(expected[as_rows(rows)])
    unjudged = whole_rows = 0
    for block in blocks(len(rows), width):
        chosen = as_rows(rows[block])
        # If all values are zero, any finite bound says something.
        if not limit.largest(chosen) <= (usual / 2 or np.inf):
            wide = ~(limit.typical(chosen) <= np.maximum(np.abs(expected[chosen]), usual or np.inf) / 2)
            unjudged += int(np.count_nonzero(wide))
            whole_rows += int(np.count_nonzero(wide.all(axis=1)))

    def notices(chosen: Array) -> bool:
        values = expected[chosen]
        error = NOTICED * np.abs(values) - (half_ulp(values, precision) if precision != FLOAT32 else 0)
        return bool((limit.ratio(chosen, np.where(np.abs(values) < TAU, 0, error)) > 1).any())

    if unjudged > MOST_UNJUDGED * len(rows) * width or whole_rows:
        where = f", {whole_rows} whole rows among them" if whole_rows > 1 else ", a whole row among them" * whole_rows
        return Sharpness(unjudged, f"{unjudged} of {len(rows) * width} values have no useful bound{where}")
    if usual and not notices(sample) and not any(notices(rows[block]) for block in blocks(len(rows), width)):
        return Sharpness(unjudged, "the bounds are so wide that a result 10% too large might pass")
    return Sharpness(unjudged, "")


def _usual_size(values: Array) -> float:
    """The root mean square of the finite values that are not zero."""
    telling = values[np.isfinite(values) & (values != 0)].astype(FLOAT64)
    return float(np.sqrt(telling @ telling / len(telling))) if len(telling) else 0.0


def what_would_do(expected: Array, precision: DType, saved_would_help: bool, allow: bool) -> str:
    """The likeliest reason for wide bounds, and the data that would give narrow ones."""
    if not np.isfinite(expected).all():
        return "the expected values hold NaN or infinity; use finite inputs"
    usual, smallest = (
        _usual_size(expected[:: len(expected) // 64 | 1]),
        2.0**-20 if precision == np.float16 else 2.0**-110,
    )
    if usual and not smallest < usual < (2.0**12 if precision == np.float16 else 2.0**110):
        return f"values near {usual:.0e} are at the edge of {precision}'s range; scale the inputs towards 1"
    if saved_would_help:
        return "add the kernel's softmax_score and kv to the results, so that its backward is judged on them"
    if allow:
        return "the roundings that --allow accepts add up; use smaller scores or shorter windows, and no norm"
    advice = "use inputs of mean 0 that give scores of order 1, as `gen --case` does"
    return f"rounding errors grow with the scores, and with sums that are long or cancel; {advice}"
