"""A golden: the inputs of one or more calls, what each should give, and within which limits."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .cases import catalogue
from .cases.data import make_inputs, refuse_oversize
from .cases.fields import MAX_GIB, Case
from .inputs import check_calls, flatten, operator_inputs, users_calls
from .reference.api import float_dtype
from .reference.arrays import Array
from .verdict.bounds.premises import Premises
from .verdict.expect import Expected, expect


@dataclass(frozen=True, repr=False, eq=False)
class Golden:
    name: str
    case: Case | None  # None for the user's own inputs
    dtype: str  # io
    calls: Sequence[dict[str, Any]]  # each call's inputs; only the first has a `state_cache`
    expected: Sequence[Expected]
    path: str | None = None

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Every operator input by name, in its true dtype; None if absent. They are copies, free to be changed.

        In a case of several calls, the keys that belong to one call start with `call0.`, `call1.` and so on.
        """
        return _copies(flatten(self.calls if len(self.calls) > 1 else [operator_inputs(self.calls[0])]))

    def arguments(self, index: int, cache: Array | None) -> dict[str, Any]:
        """What a backend is called with in call `index`."""
        inputs = self.calls[index]
        context = {name: inputs[name] for name in ("sequence_ids", "state_cache_stride_dim0")}
        arguments = operator_inputs(inputs) | context | {"state_cache": cache}
        return _copies(arguments) | {"dtype": self.dtype, "grad_enabled": self.saved}

    @property
    def cache(self) -> Array | None:
        return self.calls[0]["state_cache"]

    @property
    def saved(self) -> bool:
        return "kv" in self.expected[0].values

    @property
    def label(self) -> str:
        if self.case is None and self.path is None:
            scalars = ", ".join(f"{name}={self.calls[0][name]}" for name in ("cmp_ratio", "coff", "cache_mode"))
            return f"{self.name} ({self.dtype}, {scalars})"
        return f"{self.name} ({self.path})" if self.path else self.name

    def __repr__(self) -> str:
        return f"<Golden {self.label}>"

    def premises(self, allow: frozenset[str] = frozenset()) -> Premises:
        return Premises(independent=self.case is not None, allow=allow)

    def recompute(self, allow: frozenset[str]) -> Iterator[Expected]:
        """The calls again, with limits that accept some deliberate roundings."""
        return expect([each.call for each in self.expected], self.cache, self.saved, self.premises(allow))

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the golden, whole or not at all: npz, safetensors or bin. By default the path's suffix decides."""
        from .files.golden_file import write_golden

        write_golden(self, Path(path), format)


def generate(name: str, /, *, max_gib: float = MAX_GIB, **fields: Any) -> Golden:
    """The golden of a named case, with any case fields overridden."""
    entry = catalogue.find(name)
    case = entry.case.changed(fields)
    return golden_of(case, catalogue.variant_name(entry, case), max_gib)


def golden_of(case: Case, name: str, max_gib: float = MAX_GIB) -> Golden:
    refuse_oversize(case, max_gib)
    return _compute(name, case, case.dtype, make_inputs(case), case.grad)


def golden_for(inputs: Mapping[str, Any], dtype: Any = None, *, name: str = "own_inputs") -> Golden:
    """The golden of the user's own inputs. `dtype` is io, for when the arrays do not tell it."""
    io, calls = users_calls(inputs, dtype)
    return _compute(name, None, io, calls, saved=calls[0].get("norm_weight") is None)


def load(path: str | os.PathLike[str]) -> Golden:
    """Opens a golden in any of its formats, and checks its inputs against their hash."""
    from .files.golden_file import read_golden

    return read_golden(Path(path))


def _compute(name: str, case: Case | None, io: str, inputs: list[dict[str, Any]], saved: bool) -> Golden:
    inputs, calls = check_calls(inputs, float_dtype(io))
    expected = expect(calls, inputs[0]["state_cache"], saved, Premises(independent=case is not None))
    return Golden(name, case, io, inputs, list(expected))


def _copies(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in tensors.items()}
