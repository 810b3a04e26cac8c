"""Which golden a result file belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..golden import Golden, golden_for, load
from ..inputs import UntoldDtypeError, users_calls
from ..members import by_name, holds_inputs
from ..names import GOLDENS, INTEGER_INPUTS, RESULTS, SCALARS
from ..reference.api import float_dtype
from ..reference.arrays import widen
from ..verdict.check import check
from ..verdict.report import Report
from .golden_file import input_hash, input_tensors, read_meta
from .reading import open_tensors
from .shelf import Shelf, mentioned


@dataclass(frozen=True)
class Goldens:
    named: Golden | None  # by --golden or --case
    dtype: str | None

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(Path(GOLDENS))

    def check(self, path: Path, **options: Any) -> Report:
        """Judges a result by the named golden; else by its own inputs; else by the golden on the shelf that fits."""
        tensors = open_tensors(path)
        named = by_name(tensors)
        names, own_inputs = {name for _, name in named}, holds_inputs(named)
        if names.isdisjoint(RESULTS if own_inputs else (*RESULTS, "state_cache")):
            is_golden = any("expected." in str(key) for key in tensors)
            what = "is a golden, not a result" if is_golden else "holds no output such as cmp_kv"
            raise InputError(f"nothing to check: {path} {what}")
        # Raw dumps of the inputs have no shapes, so a golden must serve in their place.
        own_inputs &= holds_inputs(
            {key: each for key, each in named.items() if getattr(each, "dtype", None) is not None}
        )
        if own_inputs and not self.named:
            return self._check_by_own_inputs(path, tensors, options)
        golden = self.named or load(self._shelf.find(path, tensors))
        if self.dtype and float_dtype(self.dtype).name != golden.dtype:
            raise InputError(f"--dtype is {self.dtype}, but {golden.label} is a {golden.dtype} golden")
        if own_inputs:
            _refuse_other_inputs(path, tensors, golden)
        report = check(golden, tensors, **options)
        if report.failures and not self.named and not mentioned(golden.name, path):
            self._shelf.refuse_unreadable()  # the result may be right, for the golden that cannot be read
        return report

    def _check_by_own_inputs(self, path: Path, tensors: Mapping[str, Any], options: dict[str, Any]) -> Report:
        try:
            golden = golden_of_own_inputs(path, tensors, self.dtype)
        except UntoldDtypeError as untold:
            # They may have been copied from a golden on the shelf, which knows.
            try:
                source = load(self._shelf.find(path, tensors))
                _refuse_other_inputs(path, tensors, source)
            except InputError:
                raise untold from None
            golden = golden_of_own_inputs(path, tensors, source.dtype)
        report = check(golden, tensors, **options)
        misshapen = next((each for each in report.failures if "shape" in each.problem), None)
        if misshapen and (defaults := _defaults_taken(tensors)):
            raise InputError(f"{misshapen.name} {misshapen.problem}{defaults}")
        return report


def _defaults_taken(tensors: Mapping[str, Any]) -> str:
    """Scalars are easy to leave out of a file, and then the shapes make no sense."""
    named = by_name(tensors)
    absent = {name: value for name, value in SCALARS.items() if (None, name) not in named}
    taken = ", ".join(f"{name}={value}" for name, value in absent.items())
    return taken and f"; the file does not give {', '.join(absent)}, so {taken} was assumed: save the true values too"


def golden_of_own_inputs(path: Path, tensors: Mapping[str, Any], dtype: str | None) -> Golden:
    """The golden of the inputs in a file. If they came from a golden, its `meta` tells the dtype and the name."""
    try:
        meta = read_meta(path, tensors)
    except InputError:
        meta = {}
    try:
        golden = golden_for(tensors, dtype or meta.get("dtype"), name=path.absolute().stem)
    except InputError as error:
        raise type(error)(f"{error}{_defaults_taken(tensors)}") from None
    if meta and meta.get("inputs_sha256") == input_hash(input_tensors(golden.calls)):
        return replace(golden, name=meta["case"])
    return golden


def _refuse_other_inputs(path: Path, tensors: Mapping[str, Any], golden: Golden) -> None:
    """A result that holds inputs cannot be judged by a golden of different ones."""
    _, calls = users_calls(tensors, golden.dtype)
    for own, theirs in zip(calls, golden.calls, strict=False):
        for name in ("x", "wkv", "wgate", "kv_proj", "score_proj", "ape", "d_cmp_kv", *INTEGER_INPUTS):
            if own.get(name) is not None and not _same(own[name], theirs.get(name)):
                raise InputError(
                    f"{path} holds its own {name}, which differs from that of {golden.label}; "
                    "leave out --golden and --case to judge it on its own inputs"
                )


def _same(own: Any, theirs: Any) -> bool:
    return theirs is not None and np.array_equal(widen(np.ravel(own)), widen(theirs).ravel(), equal_nan=True)
