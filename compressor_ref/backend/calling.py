"""Takes a backend through the calls of a golden."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..base.dtypes import Array, bits, widen
from ..base.errors import InputError
from ..base.tensors import LazyTensor
from ..goldens.golden import Golden, ReferenceCaches, copies
from ..operator.keys import call_prefix
from ..operator.tensors import CACHES, SCALARS, STATE_CACHE
from ..verdict.results import MismatchError, read_table, results_by_call
from .engine_inputs import ENGINE_INPUTS

Backend = Callable[..., Mapping[str, Any]]
Results = dict[str, Array]


class BrokenRuleError(AssertionError):
    """The backend changed what it must not, or returned nothing."""

    def __init__(self, rule: str, detail: str = "") -> None:
        super().__init__(f"{rule}: {detail}" if detail else rule)
        self.rule = rule


def engine_inputs_of(backend: Backend) -> list[str]:
    try:
        return [name for name in inspect.signature(backend).parameters if name in ENGINE_INPUTS]
    except (TypeError, ValueError):  # a native function may have no signature
        return []


def invoke(backend: Backend, arguments: Mapping[str, Any], caches_are_its_own: bool = False) -> Results:
    """One call, on copies. The results may be views of the backend's buffers."""
    own = {name: arguments[name] for name in CACHES if name in arguments and caches_are_its_own}
    given = copies({name: value for name, value in arguments.items() if name not in own}) | own
    returned = backend(**given)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and name not in CACHES:
            refuse_changed_input(name, given[name], value)
    (results,) = results_by_call({} if returned is None else returned, calls=1)
    if not results:
        raise BrokenRuleError("it returned no results", "to skip a case, raise NotImplementedError")
    return {name: tensor.read() for name, tensor in results.items()}


def refuse_changed_input(name: str, now: Array, before: Array) -> None:
    changed = bits(now.reshape(-1)) != bits(before.reshape(-1))
    if changed.any():
        first = [int(each) for each in np.unravel_index(changed.argmax(), before.shape)]
        raise BrokenRuleError(f"it changed its input {name}", f"{np.count_nonzero(changed)} values, first {first}")


def call_by_call(
    one_call: Callable[[dict[str, Any]], Results], golden: Golden, engine_inputs: Collection[str]
) -> Iterator[Results]:
    """Each call gets the caches that the backend returned last, or else the reference's."""
    reference, returned = ReferenceCaches(golden), dict[str, LazyTensor]()
    for index, call in enumerate(golden.calls):
        arguments = {"ring_policy": SCALARS["ring_policy"].default, **call.inputs}
        arguments |= {"dtype": golden.dtype, "grad_enabled": golden.saved}
        arguments |= {name: ENGINE_INPUTS[name](call, index) for name in engine_inputs}
        for name, result in CACHES.items():
            if index and arguments.get(name) is not None:
                arguments[name] = reference.before(index, result)
                with suppress(KeyError, MismatchError, InputError):  # the verdict reports a malformed one
                    own = read_table(returned[result], result, call, allow=frozenset({"cache"}))
                    arguments[name] = (widen(own) if result == STATE_CACHE else own).reshape(call.inputs[name].shape)
        results = one_call(arguments)
        returned = results_by_call(results, calls=1)[0]
        yield {call_prefix(index, len(golden.calls)) + name: values for name, values in results.items()}


def call_backend(backend: Backend, golden: Golden) -> Results:
    """All results of a case, from a backend in this process."""
    calls = call_by_call(lambda arguments: copies(invoke(backend, arguments)), golden, engine_inputs_of(backend))
    return {key: values for results in calls for key, values in results.items()}
