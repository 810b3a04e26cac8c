"""The golden of a case, or of the user's own inputs."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..base.blocks import blocks
from ..base.dtypes import DType, float_dtype
from ..base.errors import InputError
from ..base.limits import MAX_GIB
from ..base.tensors import LazyTensor
from ..bounds.assumptions import Assumptions
from ..cases.data import make_inputs
from ..cases.fields import Case
from ..cases.size import case_elements, refuse_oversize, result_elements
from ..operator.call import Call
from ..operator.tensors import KV_CACHE, RESULT_SETS
from ..operator.validate import prepare
from ..operator.validate_caches import warn_of_page_zero
from .expect import Reference
from .golden import Expected, Golden, store
from .own_inputs import grad_disabled, own_calls, own_tensors


class CacheAlreadyUpdatedError(InputError):
    """A cache among the inputs is the one that the kernel left, not the one that it was given."""


def golden_of(case: Case, name: str, max_gib: float = MAX_GIB) -> Golden:
    refuse_oversize(case_elements(case), max_gib)
    calls = prepare_calls(make_inputs(case), float_dtype(case.dtype))
    return Golden(name, case, calls, Reference(calls[0], Assumptions(independent=True)).expect(calls, case.grad))


def golden_of_own_inputs(tensors: Mapping[str, Any], dtype: Any, name: str, max_gib: float = MAX_GIB) -> Golden:
    # A compressed file may hold far more than its size, so this comes before anything is read.
    elements = sum(prod(each.shape) for each in own_tensors(tensors).values() if isinstance(each, LazyTensor))
    refuse_oversize(elements, max_gib)
    io, inputs = own_calls(tensors, dtype)
    calls = prepare_calls(inputs, io)
    first = calls[0]
    # With grad_enabled=False, a device leaves garbage in the saved tensors, so then they are not results.
    are_results = first.norm_rope is None and not grad_disabled(tensors)
    saved = are_results or first.has_backward
    hidden = None if first.projected else first.inputs["x"].shape[-1]
    elements += sum(result_elements(call.layout, hidden, saved, first.has_backward) for call in calls)
    refuse_oversize(elements, max_gib)
    expected = Reference(first, Assumptions(independent=False)).expect(calls, saved)
    _refuse_updated_caches(calls, expected)
    for each in [] if are_results else expected:
        for saved_name in RESULT_SETS["saved"]:
            each.values.pop(saved_name, None)
            each.limits.pop(saved_name, None)
    return Golden(name, None, calls, expected)


def prepare_calls(inputs: Sequence[Mapping[str, Any]], io: DType) -> list[Call]:
    calls: list[Call] = []
    for index, each in enumerate(inputs):
        try:
            calls.append(prepare(each, io))
            if calls[-1].inputs.keys() != calls[0].inputs.keys() or calls[-1].has_backward != calls[0].has_backward:
                raise InputError("its inputs are not those of call 0; give each input in every call or in none")
        except InputError as error:
            raise InputError(f"call {index}: {error}" if len(inputs) > 1 else str(error)) from None
        warn_of_page_zero(calls[-1].layout)
    return calls


def _refuse_updated_caches(calls: Sequence[Call], expected: Sequence[Expected]) -> None:
    """With such a cache, a kernel that wipes it would pass, and a ring's history would be lost."""
    for name, holds_its_rows in (("state_cache", _holds_stored_rows), ("kv_cache", _holds_stored_bytes)):
        if calls[0].inputs.get(name) is None:
            continue
        answers = (holds_its_rows(call, each) for call, each in zip(calls[::-1], expected[::-1], strict=True))
        if next((answer for answer in answers if answer is not None), False):  # of the last call that stores
            raise CacheAlreadyUpdatedError(
                f"{name} already holds the rows that the call stores, so it is the cache after the kernel ran in "
                "place; give a copy that was made before"
            )


@np.errstate(all="ignore")
def _holds_stored_rows(call: Call, expected: Expected) -> bool | None:
    """None if the call stores nothing that could tell."""
    assert expected.stored is not None
    stores, (values, limit) = call.layout.stores, expected.stored
    if not values[: len(stores.row)].any():
        return None
    for block in blocks(len(stores.row), values.shape[1]):
        error = np.abs(call.inputs["state_cache"][stores.page[block], stores.row[block]] - values[block])
        # Loosely, since the kernel may have rounded them.
        if not (error <= limit.typical(block) + np.abs(values[block]).mean(axis=1, keepdims=True) / 16).all():
            return False
    return True


def _holds_stored_bytes(call: Call, expected: Expected) -> bool | None:
    written = [np.full_like(call.inputs["kv_cache"], fill) for fill in (0, 255)]
    for cache in written:
        store(call, expected, KV_CACHE, cache)
    telling = (written[0] == written[1]) & (written[0] != 0)
    # Correct kernels differ in a few of the codes.
    return bool(np.mean(call.inputs["kv_cache"][telling] == written[0][telling]) > 0.75) if telling.any() else None
