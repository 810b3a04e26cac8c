"""The goldens in a folder, and which of them has a result's shapes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..members import Member
from ..names import RESULTS, call_prefix
from ..reference.api import float_dtype
from ..verdict.expect import precision
from ..verdict.results import accepted_shapes, readings, results_by_call, shape_problem
from .golden_file import read_meta
from .reading import MANIFEST, open_tensors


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
        return max((len(name) for name in names if mentioned(name, result)), default=0)


def mentioned(name: str, result: Path) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", result.absolute().name, re.IGNORECASE))


class Shelf:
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
        self.refuse_unreadable(lambda path: mentioned(path.stem, result) and len(path.stem) > longest)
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
