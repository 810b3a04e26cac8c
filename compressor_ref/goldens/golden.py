"""A golden: the inputs of one or more calls, what each should give, and within which limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import Array
from ..bounds.assumptions import Assumptions
from ..bounds.limits import ElementLimit, Limit
from ..cases.fields import Case
from ..operator.call import Call
from ..operator.keys import call_prefix
from ..operator.tensors import CACHES, PER_CALL, RESULTS, STATE_CACHE, part_of


class Bounded(NamedTuple):
    values: Array  # [rows, columns]
    limit: ElementLimit


@dataclass(frozen=True, eq=False)
class Expected:
    """Of one call. It holds no whole cache, so that its size does not grow with the calls before it."""

    values: dict[str, Array]  # by result name: float32 and not rounded to io, or bytes
    limits: dict[str, Limit]  # of those that are judged as they stand
    stored: Bounded | None = None  # a cache row for each of the layout's `writable` slots
    pooled: Bounded | None = None  # where steps follow pooling: the output rows before them


@dataclass(frozen=True, repr=False, eq=False)
class Golden:
    name: str
    case: Case | None  # None for the user's own inputs
    calls: Sequence[Call]
    expected: Sequence[Expected]
    path: str | None = None

    @property
    def dtype(self) -> str:
        """io"""
        return self.calls[0].io.name

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Every operator input by name, in its true dtype; None if absent. They are copies, free to be changed.

        In a case of several calls, the keys that belong to one call start with `call0.`, `call1.` and so on.
        """
        flat = flatten(self.calls)
        return copies({key: each for key, each in flat.items() if len(self.calls) > 1 or part_of(key) != "context"})

    @property
    def saved(self) -> bool:
        return "kv" in self.expected[0].values

    @cached_property
    def result_names(self) -> list[str]:
        return self.calls[0].result_names(self.saved)

    @property
    def label(self) -> str:
        call = self.calls[0]
        if self.case is None and self.path is None:
            scalars = ", ".join(f"{name}={call.inputs[name]}" for name in ("cmp_ratio", "coff", "cache_mode"))
            return f"{self.name} ({self.dtype}, {scalars}{', the backward alone' if call.backward_alone else ''})"
        return f"{self.name} ({self.path})" if self.path else self.name

    def __repr__(self) -> str:
        return f"<Golden {self.label}>"

    def assumptions(self, allow: frozenset[str] = frozenset()) -> Assumptions:
        return Assumptions(independent=self.case is not None, allow=allow)


class ReferenceCaches:
    """The caches as the reference leaves them, call after call. It copies one only when a call changes it."""

    def __init__(self, golden: Golden) -> None:
        self._golden = golden
        self._caches: dict[str, Any] = {result: golden.calls[0].inputs.get(name) for name, result in CACHES.items()}
        self._done = dict.fromkeys(self._caches, 0)

    def before(self, index: int, name: str) -> Any:
        """The cache that call `index` starts from, by its result name. Calls are asked for in order."""
        for done in range(self._done[name], index if self._caches[name] is not None else 0):
            if done == 0:
                self._caches[name] = self._caches[name].copy()
            store(self._golden.calls[done], self._golden.expected[done], name, self._caches[name])
        self._done[name] = max(self._done[name], index)
        return self._caches[name]


def store(call: Call, expected: Expected, name: str, cache: Array) -> None:
    """Does to a cache what the call does."""
    if name == STATE_CACHE:
        assert expected.stored is not None
        stores = call.layout.stores
        cache[stores.page, stores.row] = expected.stored.values[: len(stores.row)]
    else:
        assert call.quantizer is not None
        rows = call.layout.rows
        call.quantizer.store(as_table("kv_rows", expected.values["kv_rows"])[rows], call.flat("kv_slots")[rows], cache)


def as_table(name: str, values: Array) -> Array:
    """A result as [rows, columns]. A row is an output row, a token, a cache row, or a row of a parameter."""
    split = -2 if RESULTS[name].part == "saved" else -1
    return values.reshape(prod(values.shape[:split]), prod(values.shape[split:]))


def flatten(calls: Sequence[Call]) -> dict[str, Any]:
    """One mapping of inputs: what the calls share once, and the rest behind each call's prefix."""
    flat = {name: value for name, value in calls[0].inputs.items() if name not in PER_CALL or len(calls) == 1}
    for index, call in enumerate(calls):
        flat |= {call_prefix(index, len(calls)) + name: call.inputs[name] for name in PER_CALL if name in call.inputs}
    return flat


def copies(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in tensors.items()}
