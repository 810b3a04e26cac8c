"""CANN's own acceptance rule, for those who must also pass that gate."""

from dataclasses import replace

import numpy as np

from ..reference.arrays import BFLOAT16, FLOAT32, Array, DType, rounded, widen
from ..reference.backward import backward
from .bounds.limits import ElementLimit
from .compare import Comparison
from .expect import Expected, precision
from .judge import CACHE, Finding, Judge, Results

OUTLIERS = 0.005  # the share of a tensor's valid elements that may be out of tolerance


def tolerance(expected: Array, dtype: DType) -> ElementLimit:
    rtol, atol = (2.0**-7, 1e-4) if dtype == BFLOAT16 else (5e-3, 2.5e-5)
    return ElementLimit(atol + rtol * np.abs(expected))


@np.errstate(all="ignore")
def cann_expected(results: Results, index: int) -> Expected:
    """CANN's golden is rounded, and its backward is fed the device's own saved tensors."""
    golden = results.golden[index]
    call, values = golden.call, dict(golden.values)
    if call.d_cmp_kv is not None:
        softmax, kv = (_own_or_expected(results, index, name) for name in ("softmax_score", "kv"))
        values |= backward(replace(call, rounds_to=call.io), softmax, kv).gradients
    return replace(
        golden, values={name: rounded(widen(each), precision(name, call.io)) for name, each in values.items()}
    )


def _own_or_expected(results: Results, index: int, name: str) -> Array:
    golden, own = results.golden[index], results.table_if_usable(index, name)
    return widen(golden.values[name] if own is None else own).reshape(-1, *golden.call.walk.window_shape)


class CannJudge(Judge):
    def comparison(self, index: int, name: str, expected: Expected) -> tuple[Comparison, Array]:
        comparison, changed = super().comparison(index, name, expected)
        limit = tolerance(comparison.expected, expected.call.io if name == CACHE else comparison.precision)
        comparison = replace(comparison, limit=limit, precision=FLOAT32, strict=True)
        # The unwritten cache need not keep its bits, but all of it must be within tolerance.
        misfit = replace(comparison, rows=changed).tally().misfit
        return comparison, np.flatnonzero(misfit.by_row) if misfit else changed[:0]

    def finding(self, index: int, name: str, expected: Expected, quick: bool) -> Finding:
        comparison, stray = self.comparison(index, name, expected)
        tally, failed = replace(comparison.tally(), unjudged=0), bool(stray.size)
        if tally.misfit:
            parts = np.split(tally.misfit.by_column, 2 if name == CACHE else 1)  # kv and scores count apart
            rows = np.flatnonzero(tally.misfit.by_row)
            special = ~np.isfinite(widen(comparison.got[rows])) & np.isfinite(comparison.expected[rows])
            failed |= bool(special.any()) or any(part.sum() > OUTLIERS * tally.values / len(parts) for part in parts)
        return self.conclude(index, name, tally, stray, failed)
