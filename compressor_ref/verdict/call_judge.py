"""The verdict on each output of one call, by the derived bounds."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..base.blocks import blocks
from ..base.dtypes import FLOAT32, Array, rounded, widen
from ..base.errors import InputError
from ..base.wording import counted
from ..bounds.codes import wrong_bytes
from ..bounds.limits import ElementLimit, Limit
from ..bounds.tail import Interval, Path, paths
from ..goldens.golden import Expected, as_table
from ..operator.tensors import BYTE_RESULTS, CACHES, KV_CACHE, RESULT_SETS, RESULTS, STATE_CACHE
from . import kv_cache
from .compare import Comparison
from .evidence import NO_ROWS, Compared, ComparedBytes, Evidence
from .finding import Finding
from .locate import describe_mismatch, describe_row, error_map
from .paths import CountWrong, Explanation, best_path, describe_path
from .results import MismatchError, ShapeError, read_table, rows_in
from .sharpness import sharpness, what_would_do
from .state_cache import split_cache
from .submission import Submission


class Carried(NamedTuple):
    """From one call to the next."""

    caches: dict[str, Array]  # those that the kernel returned, as tables
    path: Path | None  # where it rounded


class CallJudge:
    def __init__(self, submission: Submission, index: int, expected: Expected, before: Carried) -> None:
        self.submission, self.method = submission, submission.method
        self.index, self.expected, self.before = index, expected, before
        self.call, self.results = submission.golden.calls[index], submission.results[index]
        self.carried = Carried({}, before.path)
        self._wrong: dict[str, Compared | ComparedBytes] = {}

    def finding(self, name: str) -> Finding:
        if name not in self.results:
            advice = "not among the results; save it too, or pick outputs with --only"
            return Finding(self.index, name, "missing", (advice,))
        try:
            got = self.table(name)
        except MismatchError as error:
            return Finding(self.index, name, "fail", (str(error),), misshapen=isinstance(error, ShapeError))
        if name in CACHES.values() and self.call is not self.submission.golden.calls[-1]:  # else it only takes memory
            self.carried.caches[name] = got
        return self.judge_table(name, got)

    def evidence(self) -> Evidence:
        state, kv = (self._cache_before(name) for name in (STATE_CACHE, KV_CACHE))
        if state is not None:
            state = widen(state).reshape(self.call.inputs["state_cache"].shape)
        return Evidence(self.index, self.expected, state, kv, self._wrong)

    def _cache_before(self, name: str) -> Array | None:
        """The kernel's own last cache counts here even if `--only` leaves it unjudged."""
        if self.index and name not in self.before.caches:
            call, results = self.submission.golden.calls[self.index - 1], self.submission.results[self.index - 1]
            if name in results:
                with suppress(MismatchError, InputError):
                    return read_table(results[name], name, call, None, self.method.allow)
        before = next(self.earlier_caches(name), None)
        return before.copy() if self.index and before is not None else before  # the reference's goes on changing

    def table(self, name: str) -> Array:
        return read_table(self.results[name], name, self.call, self.expected.values.get(name), self.method.allow)

    def earlier_caches(self, name: str) -> Iterator[Array]:
        """What the call may have started from: the kernel's own last cache, or the reference's."""
        if name in self.before.caches:
            yield self.before.caches[name]
        if (reference := self.submission.caches.before(self.index, name)) is not None:
            yield as_table(name, reference)
            if name == STATE_CACHE and "cache" in self.method.allow:
                yield rounded(as_table(name, reference), self.call.io)

    def judge_table(self, name: str, got: Array) -> Finding:
        if name in BYTE_RESULTS:
            return self._judge_bytes(name, got)
        if name == STATE_CACHE:
            assert self.expected.stored is not None
            comparison, stray = split_cache(self.call.layout, got, self.expected.stored, self.earlier_caches(name))
            compared = Compared(comparison, comparison.got_rows, comparison.mismatch(), stray)
        elif self.expected.pooled:
            compared = self._compare_after_rope(got)
        elif RESULTS[name].part == "backward":
            compared = self._compare_gradient(name, got)
        else:
            compared = self.compare(name, got, self.expected)
        return self._conclude(name, compared)

    def comparison(self, name: str, got: Array, values: Array, limit: Limit) -> Comparison:
        table = as_table(name, values)
        rows = self.call.layout.rows if RESULTS[name].rows == "R" else np.arange(len(table))
        got_rows = rows_in(got, self.call, rows) if RESULTS[name].rows == "R" else rows
        return Comparison(got, got_rows, table, rows, limit, self.call.dtype(name))

    def compare(self, name: str, got: Array, expected: Expected) -> Compared:
        comparison = self.comparison(name, got, expected.values[name], expected.limits[name])
        return Compared(comparison, comparison.rows, comparison.mismatch())

    # The backward is a kernel of its own, which takes the saved tensors as they are.

    def _compare_gradient(self, name: str, got: Array) -> Compared:
        if self._on_own_saved is None:
            return self.compare(name, got, self.expected)
        own = self.compare(name, got, self._on_own_saved)._replace(note="on the kernel's own saved tensors")
        if own.mismatch and not self.compare(name, got, self.expected).mismatch:
            # It may have been given the golden's saved tensors instead.
            other = self.compare(name, got, self._on_expected_saved)
            return own if other.mismatch else other._replace(note="on the golden's saved tensors")
        return own

    @cached_property
    def _on_own_saved(self) -> Expected | None:
        """None where that is no sharper, or the kernel's saved tensors are absent or wrong."""
        golden = self.submission.golden
        if not golden.saved or (golden.case and self.expected.limits["kv"].exact and not self.method.allow):
            return None
        softmax, kv = (self.own_saved(name, only_if_right=True) for name in RESULT_SETS["saved"])
        return None if softmax is None or kv is None else self.submission.reference.backward_on(self.call, softmax, kv)

    @cached_property
    def _on_expected_saved(self) -> Expected:
        shape = self.call.shape("kv")[-2:]
        saved = (self.expected.values[name].reshape(-1, *shape) for name in RESULT_SETS["saved"])
        return self.submission.reference.backward_on(self.call, *saved)

    def own_saved(self, name: str, only_if_right: bool) -> Array | None:
        """[output rows, N, D]"""
        try:
            got = self.table(name) if name in self.results else None
        except MismatchError:
            return None
        if got is None or (only_if_right and self.compare(name, got, self.expected).mismatch):
            return None
        layout = self.call.layout
        if len(got) < layout.row_count:
            compact, got = got, np.zeros((layout.row_count, got.shape[1]), FLOAT32)
            got[layout.rows] = compact
        return widen(got).reshape(layout.row_count, *self.call.shape(name)[-2:])

    # After pooling, where a kernel rounds is its own choice.

    def _best_path(self, count_wrong: CountWrong) -> Explanation:
        assert self.expected.pooled is not None
        if not len(self.call.exit_rows):
            return Explanation(paths(self.call)[0], Interval(*np.zeros((2, 0, self.call.spec.D), FLOAT32)), NO_ROWS)
        candidates = dict.fromkeys(filter(None, (self.before.path, *paths(self.call))))
        explanation = best_path(self.call, self.expected.pooled, self.method.allow, candidates, count_wrong)
        self.carried = self.carried._replace(path=explanation.path)
        return explanation

    def _compare_after_rope(self, got: Array) -> Compared:
        rows = self.call.exit_rows
        got_rows = rows_in(got, self.call, rows)

        def comparison(chosen: Array, interval: Interval) -> Comparison:
            limit = ElementLimit(interval.radius)
            return Comparison(got, got_rows[chosen], interval.centre, np.arange(len(chosen)), limit, self.call.io)

        def count_wrong(chosen: Array, interval: Interval) -> Array:
            return np.count_nonzero(comparison(chosen, interval).ratio(slice(None)) > 1, axis=1)[None]

        explanation = self._best_path(count_wrong)
        whole = comparison(np.arange(len(rows)), explanation.interval)
        return Compared(
            whole, rows, whole.mismatch() if explanation.total else None, note=describe_path(explanation.path)
        )

    def _judge_bytes(self, name: str, table: Array) -> Finding:
        call, quantizer, rows = self.call, self.call.quantizer, self.call.exit_rows
        assert quantizer is not None
        if name == KV_CACHE:
            earlier = (cache for cache in self.earlier_caches(name) if cache.shape == table.shape)
            got = kv_cache.read_cache(call, table, earlier)
        else:
            got = kv_cache.Bytes(table[rows_in(table, call, rows)], None, NO_ROWS)

        def count_wrong(chosen: Array, interval: Interval) -> Array:
            return wrong_bytes(quantizer, got.rows[chosen], interval).by_floor_and_row()

        explanation = self._best_path(count_wrong)
        centre, radius = explanation.interval
        unchanged = 0 if got.cache is None or call.inputs["kv_cache"] is None else got.cache.size - got.rows.size
        finding = Finding(self.index, name, "fail", values=got.rows.size + unchanged, out_of_bounds=explanation.total)
        if self.method.maps:

            def ratio(part: slice) -> Array:
                return kv_cache.wrong_by_column(quantizer, got.rows[part], Interval(centre[part], radius[part]))

            finding = replace(finding, error_map=error_map(call, name, rows, blocks(*centre.shape), ratio, NO_ROWS))
        if explanation.total or got.stray.size:
            self._wrong[name] = ComparedBytes(got, explanation.wrong)
            worst, lines = kv_cache.describe_wrong(call, got, explanation) if explanation.total else (None, [])
            if got.stray.size:
                lines.append(kv_cache.describe_stray(call, got))
            return replace(finding, worst=worst, lines=tuple(lines))
        passed = f"{counted(len(rows), 'row')} of bytes that a correct kernel gives; {describe_path(explanation.path)}"
        finding = replace(finding, roundings=describe_path(explanation.path) if len(rows) else "")
        passed = (passed if len(rows) else "no row is stored") + ("; the other bytes untouched" if unchanged else "")
        every_row = np.arange(len(rows))
        comparison = Comparison(centre, every_row, centre, every_row, ElementLimit(radius), FLOAT32)
        return self._unless_inconclusive(finding, comparison, passed)

    # From a comparison to a finding.

    def failure(self, name: str, compared: Compared, limit: str = "bounds") -> Finding:
        """With no lines if nothing is wrong."""
        comparison, places, mismatch, stray, note = compared
        worst, lines = describe_mismatch(self.call, name, mismatch, places, limit) if mismatch else (None, [])
        if stray.size:
            first = describe_row(self.call, name, int(stray[0]))
            lines.append(f"{counted(stray.size, 'row')} changed that the call must not write; first: {first}")
        if lines and note and RESULTS[name].part == "backward":
            lines.append(f"judged {note}")
        values = comparison.got.size if name == STATE_CACHE else comparison.size
        finding = Finding(self.index, name, "fail", tuple(lines), values, 0, mismatch.total if mismatch else 0, worst)
        if self.method.maps:
            finding = replace(
                finding, error_map=error_map(self.call, name, places, comparison.blocks(), comparison.ratio, stray)
            )
        return finding

    def _conclude(self, name: str, compared: Compared) -> Finding:
        finding, comparison = self.failure(name, compared), compared.comparison
        if finding.lines:
            self._wrong[name] = compared
            return finding
        passed = describe_pass(name, comparison, "bit-exact" if comparison.limit.exact else "within bounds")
        if compared.note and comparison.size:
            passed += f"; {compared.note}" if self.expected.pooled else f", {compared.note}"
            finding = replace(finding, roundings=compared.note if self.expected.pooled else "")
        return self._unless_inconclusive(finding, comparison, passed, on_saved=bool(compared.note))

    def _unless_inconclusive(
        self, finding: Finding, comparison: Comparison, passed: str, on_saved: bool = False
    ) -> Finding:
        unjudged, why_not = sharpness(comparison.expected, comparison.rows, comparison.limit, comparison.precision)
        if why_not:
            could_be_sharper = RESULTS[finding.name].part == "backward" and not (on_saved or self.call.backward_alone)
            advice = what_would_do(comparison.expected, comparison.precision, could_be_sharper, bool(self.method.allow))
            return replace(
                finding, status="inconclusive", unjudged=unjudged, lines=(f"within bounds, but {why_not}", advice)
            )
        lines = [passed]
        if unjudged:
            lines.append(f"{unjudged} of them unjudged: there the data is ill-conditioned, and leaves no useful bound")
        return replace(finding, status="pass", unjudged=unjudged, lines=tuple(lines))


def describe_pass(name: str, comparison: Comparison, how: str) -> str:
    rows = len(comparison.rows)
    if name == STATE_CACHE:
        return f"{counted(rows, 'row')} written, {how}; the others untouched" if rows else "untouched"
    return (
        f"{counted(comparison.size, 'value')} {how}"
        if comparison.size
        else "no valid values; shape and dtype are right"
    )
