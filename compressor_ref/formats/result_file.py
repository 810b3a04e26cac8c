"""Judges a result file by the golden that it belongs to."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..base.dtypes import bits, float_dtype
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..checking import report_on
from ..goldens.golden import Golden
from ..goldens.make import CacheAlreadyUpdatedError, golden_of_own_inputs
from ..goldens.own_inputs import UntoldDtypeError, own_calls
from ..operator.keys import by_name, holds_inputs
from ..operator.tensors import CACHES, RESULTS, SCALARS, part_of
from ..report.report import Report
from ..verdict.method import Method
from .golden_file import read_golden
from .golden_meta import input_hash, input_tensors, read_meta
from .reading import open_tensors
from .shelf import Shelf


@dataclass(frozen=True)
class ResultChecker:
    named: Golden | None  # by --golden or --case
    folder: Path  # of the other goldens
    dtype: str | None
    method: Method
    max_gib: float

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(self.folder)

    def check(self, path: Path) -> Report:
        """By the named golden; else by the result's own inputs; else by the golden on the shelf that it belongs to."""
        with open_tensors(path) as tensors:
            named = by_name(tensors)
            if {name for _, name in named}.isdisjoint(RESULTS if holds_inputs(named) else (*RESULTS, *CACHES)):
                is_golden = any("expected." in str(key) for key in tensors)
                what = "is a golden, not a result" if is_golden else "holds no output such as cmp_kv"
                raise InputError(f"nothing to check: {path} {what}")
            # Raw dumps of the inputs have no shapes, so a golden must serve in their place.
            own_inputs = holds_inputs(key for key, each in named.items() if getattr(each, "dtype", None) is not None)
            if own_inputs and not self.named:
                return self._check_by_own_inputs(path, tensors)
            golden, by_shapes = (self.named, False) if self.named else self._from_shelf(path, tensors)
            if self.dtype and float_dtype(self.dtype).name != golden.dtype:
                raise InputError(f"--dtype is {self.dtype}, but {golden.label} is a {golden.dtype} golden")
            if own_inputs:
                _refuse_other_inputs(path, tensors, golden)
            elif self.named and (meta := _meta(path, tensors)) and meta["inputs_sha256"] != _hash(golden):
                raise InputError(f"the meta in {path} is that of a golden of {meta['case']}, not of {golden.label}")
            report = report_on(golden, tensors, self.method)
        if report.failures and by_shapes:
            self._shelf.refuse_unreadable()  # the result may be right, for the golden that cannot be read
        return report

    def _from_shelf(self, path: Path, tensors: Mapping[str, Any]) -> tuple[Golden, bool]:
        """And whether nothing but the shapes chose it."""
        meta = _meta(path, tensors)
        named = self._shelf.by_meta(meta) if meta else self._shelf.by_name(path, tensors)
        return read_golden(named or self._shelf.by_shapes(path, tensors)), not named

    def _source(self, path: Path, tensors: Mapping[str, Any]) -> Golden | None:
        """The golden on the shelf that the result's inputs were copied from, if there is one."""
        with suppress(InputError):
            golden, _ = self._from_shelf(path, tensors)
            _refuse_other_inputs(path, tensors, golden)
            return golden
        return None

    def _check_by_own_inputs(self, path: Path, tensors: Mapping[str, Any]) -> Report:
        # A cache that was saved after the kernel ran in place no longer says what the kernel was given.
        golden = self._source(path, tensors) if _saved_after_the_call(tensors) else None
        try:
            golden = golden or own_golden(path, tensors, self.dtype, self.max_gib)
        except (UntoldDtypeError, CacheAlreadyUpdatedError):
            if (golden := self._source(path, tensors)) is None:
                raise
        report = report_on(golden, tensors, self.method)
        misshapen = next((finding for finding in report.failures if finding.misshapen), None)
        if misshapen and (defaults := _defaults_taken(tensors)):
            raise InputError(f"{misshapen.name} {misshapen.lines[0]}{defaults}")
        return report


def own_golden(path: Path, tensors: Mapping[str, Any], dtype: str | None, max_gib: float) -> Golden:
    """The golden of the inputs in a file. If they came from a golden, its `meta` tells the dtype and the name."""
    meta = _meta(path, tensors)
    try:
        golden = golden_of_own_inputs(tensors, dtype or meta.get("dtype"), path.absolute().stem, max_gib)
    except InputError as error:
        raise type(error)(f"{error}{_defaults_taken(tensors)}") from None
    return replace(golden, name=meta["case"]) if meta and meta["inputs_sha256"] == _hash(golden) else golden


def _meta(path: Path, tensors: Mapping[str, Any]) -> dict[str, Any]:
    with suppress(InputError):
        return read_meta(path, tensors)
    return {}


def _hash(golden: Golden) -> str:
    return input_hash(input_tensors(golden.calls))


def _defaults_taken(tensors: Mapping[str, Any]) -> str:
    """Scalars are easy to leave out of a file, and then the shapes make no sense."""
    named = by_name(tensors)
    absent = {
        name: each.default for name, each in SCALARS.items() if each.part == "always" and (None, name) not in named
    }
    taken = ", ".join(f"{name}={value}" for name, value in absent.items())
    return taken and f"; the file does not give {', '.join(absent)}, so {taken} was assumed: save the true values too"


def _saved_after_the_call(tensors: Mapping[str, Any]) -> set[str]:
    """The caches among the inputs that may have been: they equal the last result, or there is none."""
    named, suspects = by_name(tensors), set()
    for name, result in CACHES.items():
        if (None, name) in named:
            last = max((key for key in named if key[1] == result), key=lambda key: key[0] or 0, default=None)
            if last is None or _same(as_lazy(named[None, name]).read(), as_lazy(named[last]).read()):
                suspects.add(name)
    return suspects


def _refuse_other_inputs(path: Path, tensors: Mapping[str, Any], golden: Golden) -> None:
    """A result that holds inputs cannot be judged by a golden of different ones."""
    ignored = _saved_after_the_call(tensors)
    for own, call in zip(own_calls(tensors, golden.dtype)[1], golden.calls, strict=False):
        for name, value in own.items():
            theirs = call.inputs.get(name, SCALARS[name].default if name in SCALARS else None)
            if name not in ignored and part_of(name) != "context" and not _same(value, theirs):
                raise InputError(
                    f"{path} holds its own {name}, which differs from that of {golden.label}; "
                    "leave out --golden and --case to judge it on its own inputs"
                )


def _same(own: Any, theirs: Any) -> bool:
    one, other = np.ravel(own), np.ravel(theirs)
    if one.dtype.kind in "fV" and other.dtype.kind in "fV":  # NaN differs from itself, but its bits do not
        one, other = (bits(each if one.dtype == other.dtype else each.astype(np.float32)) for each in (one, other))
    return one.shape == other.shape and one.tolist() == other.tolist() if one.size == 1 else np.array_equal(one, other)
