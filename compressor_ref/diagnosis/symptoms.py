"""What can be seen in a failed result without knowing its cause."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT16, FLOATS, Array, widen
from ..base.wording import counted, in_brief
from ..goldens.golden import Expected, as_table
from ..operator.call import Call
from ..operator.tensors import RESULTS, STATE_CACHE
from ..verdict.compare import Comparison, Mismatch
from ..verdict.evidence import Compared, ComparedBytes, Evidence
from ..verdict.kv_cache import read_cache
from ..verdict.locate import last_axis, uses_history, wrong_columns
from .samples import a_few, constant

SAMPLE_ROWS = 32


def never_written(call: Call, evidence: Evidence, name: str) -> tuple[bool, str]:
    """Whether all of an output looks unwritten, and a sentence if its wrong rows do."""
    compared = evidence.wrong[name]
    by_row = compared.wrong if isinstance(compared, ComparedBytes) else compared.mismatch and compared.mismatch.by_row
    if by_row is None or not by_row.any():
        return False, ""
    rows, before = np.array(a_few(np.flatnonzero(by_row), SAMPLE_ROWS)), None
    if isinstance(compared, ComparedBytes):
        got, stray = compared.got.rows[rows], compared.got.stray
        if compared.got.cache is not None and evidence.kv_cache is not None:
            before = read_cache(call, evidence.kv_cache, ()).rows[rows]
    else:
        got, stray = widen(compared.comparison.take(rows)[0]), compared.stray
        if name == STATE_CACHE and evidence.state_cache is not None:
            before = evidence.state_cache[np.divmod(compared.places[rows], call.spec.block_size)]
    # Rows that should be zero pass where nothing but zeros came back.
    everything = by_row.all() or (isinstance(compared, Compared) and constant(_a_few_rows(compared.comparison)))
    which = f"{name}: {'it was' if everything else 'the wrong rows were'} never written"
    if before is not None and np.array_equal(got, before, equal_nan=True):
        return bool(everything and not stray.size), f"{which}, and still holds what the call was given"
    if before is None and got.size > 1 and constant(got):
        return bool(everything), f"{which}, it seems: every value is {got.flat[0]:g}"
    return False, ""


def _a_few_rows(comparison: Comparison) -> Array:
    return comparison.take(np.array(a_few(np.arange(len(comparison.rows)), SAMPLE_ROWS)))[0]


def other_sixteen_bits(call: Call, expected: Expected, name: str, values: Array) -> str:
    """Says so if the values, as the other 16-bit float, are the bits of the right ones."""
    other, right = FLOAT16 if call.io == BFLOAT16 else BFLOAT16, as_table(name, expected.values[name])
    row = int(call.layout.rows[0]) if RESULTS[name].rows == "R" and len(call.layout.rows) else 0
    got = values.reshape(-1)[row * right.shape[1] :][: right.shape[1]]
    if got.dtype not in FLOATS or got.shape != right.shape[1:] or not len(right) or not right[row].any():
        return ""
    if not np.allclose(widen(got.astype(other).view(call.io)), right[row], rtol=0, atol=np.abs(right[row]).max() / 32):
        return ""
    return f"{name} holds {call.io} bits read as {other}; save them as uint16, or widen first"


def first_stage(name: str, passed: list[str]) -> str:
    earlier = [each for each in list(RESULTS)[: list(RESULTS).index(name)] if each in passed]
    after = f", after a right {earlier[-1]}" if earlier else ""
    where = f"look at {RESULTS[name].stage}" if earlier or name == STATE_CACHE else "earlier stages were not checked"
    return f"the first stage that is wrong is {name}{after}: {where}"


def patterns(call: Call, wrong: Mapping[str, Compared | ComparedBytes], name: str) -> Iterator[str]:
    compared = wrong[name]
    if isinstance(compared, Compared) and compared.mismatch:
        yield from (f"{name}: {each}" for each in _patterns(call, name, compared, compared.mismatch))


def _patterns(call: Call, name: str, compared: Compared, mismatch: Mismatch) -> Iterator[str]:
    wrong, kind = np.flatnonzero(mismatch.by_row), RESULTS[name].rows
    rows, counted_all = compared.places[wrong], len(mismatch.by_row) == len(compared.places)
    if shift := _shift(compared.comparison, compared.places, wrong):
        yield f"the wrong rows are shifted by {abs(shift)}: row i holds what belongs in row i{shift:+d}"
    if (
        counted_all
        and kind == "R"
        and len(rows) < len(compared.places)
        and all(uses_history(call.layout, row) for row in rows)
    ):
        yield "only windows that used history are wrong"
    if counted_all and kind == "T" and not np.isin(rows, call.layout.pooled_tokens).any():
        yield "only tokens in no finished window are wrong: a kernel must write zeros there"
    columns = wrong_columns(call, name, mismatch)
    band = columns[-1] - columns[0] + 1
    if band <= last_axis(call, name) * 0.75 and mismatch.total >= 8 and len(columns) > band / 2:
        yield f"only a band of {counted(band, 'column')} is wrong: {in_brief(range(columns[0], columns[-1] + 1))}"


def _shift(comparison: Comparison, places: Array, wrong: Array) -> int:
    """k, if each wrong row i that has one holds the expected row i + k, within its bounds."""
    for probe in a_few(wrong, 2):
        near = np.arange(max(0, probe - 1024), min(len(places), probe + 1024))
        lead = widen(comparison.got[comparison.got_rows[probe], :8])
        distance = np.abs(comparison.expected[comparison.rows[near], :8] - lead).sum(axis=1)
        nearest = np.nan_to_num(distance, nan=np.inf).argmin()
        shift = int(places[near[nearest]] - places[probe])
        if not shift or not distance[nearest] < np.abs(lead).sum() / 16:
            continue
        _, holders, sources = np.intersect1d(places[wrong] + shift, places, return_indices=True)
        some = a_few(np.arange(len(sources)), SAMPLE_ROWS)
        moved = replace(
            comparison, got_rows=comparison.got_rows[wrong[holders[some]]], rows=comparison.rows[sources[some]]
        )
        if 2 * len(sources) >= len(wrong) and moved.mismatch() is None:
            return shift
    return 0
