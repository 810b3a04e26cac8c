"""CANN's own acceptance rules, for those who must also pass that gate: the defaults of its two pytest flows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, rounded, widen
from ..base.errors import InputError
from ..bounds.limits import ElementLimit
from ..goldens.golden import as_table
from ..operator.call import Call
from ..operator.execute import run_backward, run_forward
from ..operator.tensors import BYTE_RESULTS, RESULT_SETS, RESULTS, STATE_CACHE
from ..spec.compressor import Compressor, Parameters
from .call_judge import CallJudge, describe_pass
from .compare import Comparison
from .evidence import Compared
from .finding import Finding
from .state_cache import split_cache

OUTLIERS = 0.005  # the share of a tensor's valid elements that may be out of tolerance
# Three-way: values from the first number up are large, and a small one is wrong if it errs by more than the second.
# CANN writes them as these decimals.
SMALL_VALUES = {FLOAT16: (2e-11, 2e-16), BFLOAT16: (2e-8, 2e-16), FLOAT32: (2e-14, 2e-30)}
RATIO_LIMITS = {"MARE": 10, "MERE": 2, "RMSE": 2, "small errors": 2}


def tolerance(expected: Array, dtype: DType) -> ElementLimit:
    rtol, atol = (2.0**-7, 1e-4) if dtype == BFLOAT16 else (5e-3, 2.5e-5)
    return ElementLimit(atol + rtol * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)))


def three_way_ratios(device: Array, benchmark: Array, truth: Array, dtype: DType) -> dict[str, float]:
    """The device's errors over the benchmark's."""
    threshold, small_error = SMALL_VALUES[dtype]
    large = np.abs(truth) >= threshold

    def metrics(values: Array) -> list[float]:
        error = np.abs(values - truth).astype(FLOAT64)
        wrong = int(np.count_nonzero(error[~large] > small_error))
        if not large.any():
            return [0, 0, 0, wrong]
        relative = error[large] / np.maximum(np.abs(truth[large]), 1e-7)
        return [relative.max(), relative.mean(), np.sqrt(np.mean(error[large] ** 2)), wrong]

    floors = (threshold, threshold, threshold, 1)
    each = zip(RATIO_LIMITS, metrics(device), metrics(benchmark), floors, strict=True)
    return {name: ours / max(theirs, floor) for name, ours, theirs, floor in each}


@dataclass(frozen=True)
class Benchmark(Compressor):
    """The operator from PyTorch's small operators, each of whose matrix products gives io."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return rounded(super().project(x, parameters), self.io)

    def pool_grad(self, d_cmp_kv: Array, softmax_score: Array, kv: Array) -> tuple[Array, Array]:
        """In CANN's order of operations, since d_ape's ratios compare nothing but float32 roundings."""
        incoming = widen(d_cmp_kv)[:, None]
        d_softmax = incoming * kv
        return incoming * softmax_score, softmax_score * (d_softmax - (softmax_score * d_softmax).sum(1, keepdims=True))

    def project_grad(self, d_rows: Array, x: Array, w: Array, pooled: Array) -> tuple[Array, Array]:
        halves = zip(np.split(rounded(d_rows, self.io), 2, axis=1), np.split(w, 2), strict=True)
        kv_part, score_part = (rounded(gradient @ weights, self.io) for gradient, weights in halves)
        return kv_part + score_part, super().project_grad(d_rows, x, w, pooled)[1]


class CannJudge(CallJudge):
    @cached_property
    def _is_backward_flow(self) -> bool:
        """The backward's test judges the forward's outputs its own way too, all but the cache."""
        return any(due and RESULTS[name].part != "forward" for name, due in self.submission.due.items())

    def judge_table(self, name: str, got: Array) -> Finding:
        if name in BYTE_RESULTS:
            raise InputError("CANN has no rule for the Compressor's quantised bytes; leave out --rule cann")
        if name == STATE_CACHE:
            return self._two_way(name, self._cache_comparison(got))
        values = rounded(self.expected.values[name], self.call.dtype(name))
        comparison = self.comparison(name, got, values, tolerance(as_table(name, values), self.call.dtype(name)))
        if self._is_backward_flow:
            return self._three_way(name, comparison)
        comparison = replace(comparison, precision=FLOAT32)
        return self._two_way(name, Compared(comparison, comparison.rows, comparison.mismatch(count_all=True)))

    def _cache_comparison(self, got: Array) -> Compared:
        """The cache takes io's tolerances. Its unwritten rows need not keep their bits, but none may be an outlier."""
        assert self.expected.stored is not None
        comparison, changed = split_cache(self.call.layout, got, self.expected.stored, self.earlier_caches(STATE_CACHE))
        comparison = replace(comparison, limit=tolerance(comparison.expected, self.call.io))
        before = widen(next(self.earlier_caches(STATE_CACHE))[changed])
        unwritten = Comparison(got, changed, before, np.arange(len(changed)), tolerance(before, self.call.io), FLOAT32)
        far = unwritten.mismatch(count_all=True)
        stray = changed[far.by_row > 0] if far else changed[:0]
        return Compared(comparison, comparison.got_rows, comparison.mismatch(count_all=True), stray)

    def _two_way(self, name: str, compared: Compared) -> Finding:
        finding, failed = self.failure(name, compared, "tolerance"), bool(compared.stray.size)
        if compared.mismatch:
            parts = np.split(compared.mismatch.by_column, 2 if name == STATE_CACHE else 1)  # kv and scores count apart
            failed |= any(part.sum() > OUTLIERS * compared.comparison.size / len(parts) for part in parts)
        if failed:
            return finding
        lines = finding.lines or (describe_pass(name, compared.comparison, "within tolerance"),)
        return replace(finding, status="pass", lines=lines)

    def _three_way(self, name: str, comparison: Comparison) -> Finding:
        dtype, device = self.call.dtype(name), widen(comparison.take(slice(None))[0])
        outputs = self._backward if RESULTS[name].part == "backward" else self._forward
        benchmark, truth = (widen(as_table(name, each[name])[comparison.rows].astype(dtype)) for each in outputs)
        ratios = three_way_ratios(device, benchmark, truth, dtype)
        passed = all(ratios[metric] < limit for metric, limit in RATIO_LIMITS.items())
        figures = ", ".join(
            f"{metric} {ratios[metric]:.3g} (under {limit} passes)" for metric, limit in RATIO_LIMITS.items()
        )
        finding = self.failure(name, Compared(comparison, comparison.rows, None))
        return replace(finding, status="pass" if passed else "fail", lines=(f"over the benchmark's errors: {figures}",))

    @cached_property
    def _benchmark_and_truth(self) -> list[Call]:
        specs = Benchmark(**vars(self.call.spec)), replace(self.call.spec, io=FLOAT64)
        return [replace(self.call, layout=replace(self.call.layout, spec=spec)) for spec in specs]

    @cached_property
    def _forward(self) -> list[dict[str, Array]]:
        cache = self.submission.caches.before(self.index, STATE_CACHE)
        return [run_forward(call, call.parameters(), cache, True, in_place=False) for call in self._benchmark_and_truth]

    @cached_property
    def _backward(self) -> list[dict[str, Array]]:
        """Both start from the device's own saved tensors."""
        saved = []
        for name in RESULT_SETS["saved"]:
            own = self.call.flat(name) if self.call.backward_alone else self.own_saved(name, only_if_right=False)
            saved.append(widen(self._forward[1][name]) if own is None else own)
        return [
            run_backward(call, call.parameters().w, saved[0], saved[1], call.io) for call in self._benchmark_and_truth
        ]
