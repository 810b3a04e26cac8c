"""Works out what each call should give, and within which limits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..base.dtypes import FLOAT32, UINT8, Array, widen
from ..bounds.assumptions import Assumptions
from ..bounds.forward import ForwardErrors
from ..bounds.gradients import GradientErrors, WindowErrors, errors_as_inputs
from ..bounds.limits import ElementLimit, Limit
from ..bounds.weights import WeightNorms
from ..operator.call import Call
from ..operator.execute import run_backward, run_forward
from ..operator.tensors import RESULT_SETS, STATE_CACHE
from .golden import Bounded, Expected, as_table, store


class Reference:
    """Runs the calls of one golden, which share their parameters."""

    @np.errstate(all="ignore")
    def __init__(self, first: Call, assumptions: Assumptions) -> None:
        self._assumptions, self._parameters = assumptions, first.parameters()
        self._weights = None if self._parameters.w is None else WeightNorms(self._parameters.w)

    @np.errstate(all="ignore")
    def expect(self, calls: Sequence[Call], saved: bool) -> list[Expected]:
        """Each call starts from the cache that the one before left, and from the errors of its rows."""
        if calls[0].backward_alone:
            return [self.backward_on(call, call.flat("softmax_score"), call.flat("kv")) for call in calls]
        cache, cache_errors, results = calls[0].inputs["state_cache"], None, []
        carried = cache is not None and len(calls) > 1
        cache = cache.copy() if carried else cache
        for call in calls:
            results.append(expected := self._one_call(call, cache, cache_errors, saved))
            if carried and expected.stored:
                store(call, expected, STATE_CACHE, cache)
                if cache_errors is None and not expected.stored.limit.exact:
                    cache_errors = np.zeros(cache.shape, FLOAT32)
                if cache_errors is not None:
                    stores = call.layout.stores
                    cache_errors[stores.page, stores.row] = expected.stored.limit.typical(slice(len(stores.row)))
        return results

    @np.errstate(all="ignore")
    def backward_on(self, call: Call, softmax_score: Array, kv: Array) -> Expected:
        """The gradients of a kernel that is given these saved tensors, each [output rows, N, D]."""
        saved = widen(softmax_score), widen(kv)
        return self._backward(call, saved, errors_as_inputs(call, self._assumptions.allow, *saved))

    def _one_call(self, call: Call, cache: Array, cache_errors: Array | None, saved: bool) -> Expected:
        errors = ForwardErrors(call, self._assumptions, self._parameters, self._weights, (cache, cache_errors), saved)
        outputs = run_forward(call, self._parameters, cache, saved, in_place=False, observe=errors.observe)
        values, limits = dict[str, Array](), dict[str, Limit]()
        pooled = Bounded(outputs["cmp_kv"], ElementLimit(errors.pooled))
        if call.norm_rope:
            values |= _after_pooling(call, pooled.values)
        else:
            values["cmp_kv"], limits["cmp_kv"] = pooled
        for name in RESULT_SETS["saved"] if saved else ():
            error = getattr(errors, name)
            values[name], limits[name] = outputs[name], ElementLimit(as_table(name, error) if error.ndim else error)
        expected = Expected(
            {name: each.reshape(call.shape(name)) for name, each in values.items()},
            limits,
            None if cache is None else Bounded(outputs["stored_rows"], ElementLimit(errors.stored_rows)),
            pooled if call.norm_rope else None,
        )
        if not call.has_backward:
            return expected
        gradients = self._backward(call, (outputs["softmax_score"], outputs["kv"]), errors.of_windows)
        return replace(expected, values=expected.values | gradients.values, limits=limits | gradients.limits)

    def _backward(self, call: Call, saved: tuple[Array, Array], window_errors: WindowErrors) -> Expected:
        errors = GradientErrors(call, self._assumptions, self._weights, saved, window_errors)
        gradients = run_backward(call, self._parameters.w, *saved, rounds_to=FLOAT32, observe=errors.observe)
        values = {name: np.ascontiguousarray(each).reshape(call.shape(name)) for name, each in gradients.items()}
        return Expected(values, errors.limits())


def _after_pooling(call: Call, pooled: Array) -> dict[str, Array]:
    """What a kernel gives that rounds nowhere between the steps."""
    assert call.norm_rope is not None
    rows, quantizer = call.layout.rows, call.quantizer
    result = call.norm_rope.forward(pooled[rows], rows)
    if quantizer is None:
        cmp_kv = np.zeros_like(pooled)
        cmp_kv[rows] = result
        return {"cmp_kv": cmp_kv}
    kv_rows = np.zeros((len(pooled), quantizer.row_bytes), UINT8)
    kv_rows[rows] = quantizer.quantize(quantizer.transform(result))
    return {"kv_rows": kv_rows}
