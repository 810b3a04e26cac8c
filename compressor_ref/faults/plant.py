"""Results as a kernel with a known fault would give them."""

from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, UINT8, Array
from ..goldens.golden import Golden
from ..operator.call import Call
from ..operator.keys import call_prefix
from ..operator.layout import BatchLayout
from ..operator.pieces import backward_excerpt
from ..operator.tensors import CACHES, KV_CACHE, RESULT_SETS, STATE_CACHE
from ..spec.compressor import Compressor, Sequence
from .fault import NO_FAULT, Fault, Operands
from .gradients import BACKWARD_STEPS


class Planter:
    """Plants faults in one golden, one after another."""

    def __init__(self, golden: Golden) -> None:
        parameters = golden.calls[0].parameters()
        self._golden, self._operands = golden, [Operands(call, parameters) for call in golden.calls]

    def bears_on(self, fault: Fault) -> bool:
        calls = self._golden.calls
        return (calls[0].has_backward or fault.steps.isdisjoint(BACKWARD_STEPS)) and any(map(fault.bears_on, calls))

    @np.errstate(all="ignore")
    def results(self, fault: Fault) -> dict[str, Array]:
        """Raises one of `OUT_OF_BOUNDS` where the fault would leave its page table or its buffers."""
        golden, results = self._golden, {}
        caches: dict[str, Any] = {result: golden.calls[0].inputs.get(name) for name, result in CACHES.items()}
        for index, operands in enumerate(self._operands):
            caches = {name: None if cache is None else cache.copy() for name, cache in caches.items()}
            call = operands.call
            outputs = _one_call(fault if fault.bears_on(call) else NO_FAULT, operands, caches) | caches
            for name in golden.result_names:
                key = call_prefix(index, len(golden.calls)) + name
                results[key] = outputs[name].astype(call.dtype(name), copy=False).reshape(call.shape(name))
        return results


def _one_call(fault: Fault, operands: Operands, caches: dict[str, Array]) -> dict[str, Array]:
    call, spec = operands.call, fault.spec(operands)
    layout, x = fault.layout(spec, call), operands.tokens(slice(None))
    forward = spec.forward(layout.batch, x, operands.parameters, caches[STATE_CACHE])
    outputs = {}
    for name in ("cmp_kv", *RESULT_SETS["saved"]):
        outputs[name] = np.zeros((layout.row_count, *getattr(forward, name).shape[1:]), FLOAT32)
        outputs[name][layout.rows] = getattr(forward, name)
    if call.norm_rope:
        outputs["cmp_kv"][layout.rows] = fault.norm_rope(call).forward(forward.cmp_kv, layout.rows)
    if call.quantizer:
        outputs["kv_rows"] = _quantize_and_store(fault, call, outputs["cmp_kv"], layout.rows, caches[KV_CACHE])
    if call.has_backward:
        saved = (outputs[name] for name in RESULT_SETS["saved"])
        d_rows, d_ape, d_x, d_w = spec.backward(
            pooled_parts(spec, layout), x, operands.parameters.w, call.flat("d_cmp_kv"), *saved
        )
        outputs |= {"d_kv_proj": d_rows[:, : spec.C], "d_score_proj": d_rows[:, spec.C :], "d_ape": d_ape, "d_x": d_x}
        outputs |= {"d_wkv": d_w[: spec.C], "d_wgate": d_w[spec.C :]}
    return outputs


def pooled_parts(spec: Compressor, layout: BatchLayout) -> list[Sequence]:
    return [backward_excerpt(spec, s, spec.pooled(s)) for s in layout.batch if s.groups]


def _quantize_and_store(fault: Fault, call: Call, values: Array, rows: Array, cache: Array | None) -> Array:
    quantizer = fault.quantizer(call)
    kv_rows = np.zeros((len(values), quantizer.row_bytes), UINT8)
    kv_rows[rows] = quantizer.quantize(quantizer.transform(values[rows]))
    if cache is not None:
        quantizer.store(kv_rows[rows], call.flat("kv_slots")[rows], cache)
    return kv_rows
