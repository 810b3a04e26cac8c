"""Which golden a result file belongs to."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..golden import Golden, golden_for, load
from ..inputs import users_calls
from ..members import Member, by_name
from ..names import GOLDENS, RESULTS, call_prefix
from ..reference.api import float_dtype
from ..reference.arrays import widen
from ..verdict.check import check
from ..verdict.expect import precision
from ..verdict.report import Report
from ..verdict.results import accepted_shapes, holds_inputs, readings, results_by_call, shape_problem
from .golden_file import input_hash, input_tensors, read_meta
from .reading import MANIFEST, open_tensors


@dataclass(frozen=True)
class Goldens:
    named: Golden | None  # by --golden or --case
    dtype: str | None

    @cached_property
    def _shelf(self) -> "Shelf":
        return Shelf(Path(GOLDENS))

    def check(self, path: Path, **options: Any) -> Report:
        """Judges a result by the named golden; else by its own inputs; else by the golden on the shelf that fits."""
        tensors = open_tensors(path)
        names, own_inputs = {name for _, name in by_name(tensors)}, holds_inputs(tensors)
        if names.isdisjoint(RESULTS if own_inputs else (*RESULTS, "state_cache")):
            is_golden = any("expected." in str(key) for key in tensors)
            what = "is a golden, not a result" if is_golden else "holds no output such as cmp_kv"
            raise InputError(f"nothing to check: {path} {what}")
        if own_inputs and not self.named:
            return check(golden_of_own_inputs(path, tensors, self.dtype), tensors, **options)
        golden = self.named or load(self._shelf.find(path, tensors))
        if self.dtype and float_dtype(self.dtype).name != golden.dtype:
            raise InputError(f"--dtype is {self.dtype}, but {golden.label} is a {golden.dtype} golden")
        if own_inputs:
            _refuse_other_inputs(path, tensors, golden)
        report = check(golden, tensors, **options)
        if report.failures and not self.named and not _mentioned(golden.name, path):
            self._shelf.refuse_unreadable()  # the result may be right, for the golden that cannot be read
        return report


@dataclass(frozen=True, eq=False)
class Candidate:
    path: Path
    meta: dict[str, Any]
    members: dict[str, Member]

    def misfits(self, tensors: Mapping[str, Any]) -> list[str]:
        """How the results differ from this golden's shapes; nothing if they fit."""
        calls, io = self.meta["calls"], float_dtype(self.meta["dtype"])
        try:
            results = results_by_call(tensors, calls)
        except InputError as error:
            return [str(error)] * len(RESULTS)
        shared, misfits = 0, []
        for index, members in enumerate(results):
            prefix = call_prefix(index, calls)
            valid_rows = self.members.get(f"{prefix}valid_rows")
            for name, member in members.items():
                if valid_rows and (expected := self.members.get(f"{prefix}expected.{name}")):
                    shared += 1
                    shapes, wanted = accepted_shapes(name, expected.shape, valid_rows.read()), precision(name, io)
                    if not readings(member, shapes, wanted):
                        label = prefix + name + ".bin" * (member.dtype is None)
                        misfits.append(f"{label} {shape_problem(member, shapes, wanted)}")
        return misfits if shared else ["it has none of these outputs"] * len(RESULTS)

    def name_length_in(self, result: Path) -> int:
        """How much of the result's file name is this golden's name."""
        names = (self.meta["case"], self.path.stem if self.path.is_file() else self.path.name)
        return max((len(name) for name in names if _mentioned(name, result)), default=0)


def _mentioned(name: str, result: Path) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", result.absolute().name, re.IGNORECASE))


class Shelf:
    """The goldens in a folder, known by their headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.candidates: list[Candidate] = []
        self.unreadable: dict[Path, InputError] = {}
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix in (".npz", ".safetensors") or (path / MANIFEST).exists():
                try:
                    members = open_tensors(path)
                    if any(key.endswith("expected.cmp_kv") for key in members):
                        self.candidates.append(Candidate(path, read_meta(path, members), members))
                except InputError as error:
                    self.unreadable[path] = error

    def refuse_unreadable(self, matters: Callable[[Path], bool] = lambda _: True) -> None:
        for path, error in self.unreadable.items():
            if matters(path):
                raise InputError(f"{error}; make it again, remove it, or name the golden with --golden")

    def find(self, result: Path, tensors: Mapping[str, Any]) -> Path:
        """The golden whose shapes fit. Where several do, or none, the one named in the result's file name."""
        misfits = {each: each.misfits(tensors) for each in self.candidates}
        fitting = [each for each in self.candidates if not misfits[each]]
        pool = fitting or self.candidates
        longest = max((each.name_length_in(result) for each in pool), default=0)
        self.refuse_unreadable(lambda path: _mentioned(path.stem, result) and len(path.stem) > longest)
        chosen = [each for each in pool if each.name_length_in(result) == longest] if longest else fitting
        # One golden in several formats is still one golden.
        if len({each.meta["inputs_sha256"] for each in chosen}) == 1:
            return chosen[0].path
        self.refuse_unreadable(lambda _: not fitting)
        if fitting:
            listed = [str(each.path) for each in fitting[:12]] + ["..."] * (len(fitting) > 12)
            problem = f"{len(fitting)} goldens fit {result}: {', '.join(listed)}"
        elif self.candidates:
            nearest = min(self.candidates, key=lambda each: len(misfits[each]))
            problem = f"no golden has the shapes of {result} (for {nearest.path}, {misfits[nearest][0]})"
        else:
            problem = f"{result} holds no inputs, and there is no golden in ./{self.folder}"
        raise InputError(f"{problem}; choose with --golden PATH or --case NAME")


def golden_of_own_inputs(path: Path, tensors: Mapping[str, Any], dtype: str | None) -> Golden:
    """The golden of the inputs in a file. If they came from a golden, its `meta` tells the dtype and the name."""
    try:
        meta = read_meta(path, tensors)
    except InputError:
        meta = {}
    golden = golden_for(tensors, dtype or meta.get("dtype"), name=path.absolute().stem)
    if meta and meta.get("inputs_sha256") == input_hash(input_tensors(golden.calls)):
        return replace(golden, name=meta["case"])
    return golden


def _refuse_other_inputs(path: Path, tensors: Mapping[str, Any], golden: Golden) -> None:
    """A result that holds inputs cannot be judged by a golden of different ones."""
    _, calls = users_calls(tensors, golden.dtype)
    for own, theirs in zip(calls, golden.calls, strict=False):
        for name in ("x", "wkv", "wgate", "kv_proj", "score_proj", "ape", "d_cmp_kv"):
            if own.get(name) is not None and not _same(own[name], theirs.get(name)):
                raise InputError(
                    f"{path} holds its own {name}, which differs from that of {golden.label}; "
                    "leave out --golden and --case to judge it on its own inputs"
                )


def _same(own: Any, theirs: Any) -> bool:
    return theirs is not None and np.array_equal(widen(own).ravel(), widen(theirs).ravel(), equal_nan=True)
