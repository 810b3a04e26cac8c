"""The goldens in a folder, and which of them a result belongs to. Its cost does not grow with the folder."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from ..base.dtypes import FLOAT32, UINT8, DType, float_dtype
from ..base.errors import InputError
from ..base.tensors import LazyTensor, as_lazy
from ..cases.catalogue import CATALOGUE
from ..operator.keys import by_name, call_prefix
from ..operator.tensors import CACHES, RESULTS
from ..verdict.results import Shape, accepted_shapes, readings, results_by_call, shape_problem
from .golden_meta import read_meta
from .reading import MANIFEST, open_tensors

CHOOSE = "choose with --golden PATH or --case NAME"
_VARIANT = r"(?:@\w+)*(?:-[0-9a-f]{8})?"  # what follows a case's name in that of a variant


@dataclass(frozen=True, eq=False)
class Header:
    """What is known of a golden without reading its values."""

    path: Path
    meta: dict[str, Any]
    shapes: dict[str, list[Shape]]  # those that each result of the first call may have

    @classmethod
    def read(cls, path: Path) -> "Header | None":
        with open_tensors(path) as tensors:
            if not any("expected." in key for key in tensors):
                return None
            meta = read_meta(path, tensors)
            prefix = call_prefix(0, meta["calls"])
            if (valid_rows := tensors.get(f"{prefix}valid_rows")) is None:
                raise InputError(f"{path} is not a whole golden: it lacks {prefix}valid_rows")
            keys = {name: f"{prefix}expected.{name}" for name in RESULTS} | {out: name for name, out in CACHES.items()}
            valid = valid_rows.read()
            found = {name: tensors[key].shape for name, key in keys.items() if tensors.get(key)}
        return cls(path, meta, {name: accepted_shapes(name, shape, valid) for name, shape in found.items()})

    def mismatches(self, tensors: Mapping[str, Any]) -> list[str]:
        """How the results differ from this golden's shapes; nothing if they fit."""
        try:
            calls = results_by_call(tensors, self.meta["calls"])
        except InputError as error:
            return [str(error)] * len(RESULTS)
        shared = {name: tensor for name, tensor in calls[0].items() if name in self.shapes}
        if not shared:
            return ["it has none of these outputs"] * len(RESULTS)
        problems = [] if calls[-1] else [f"it has {len(calls)} calls"]
        for name, tensor in shared.items():
            if not readings(tensor, name, self.shapes[name], self.dtype(name)):
                label = name if tensor.dtype else f"{name}.bin"
                problems.append(f"{label} {shape_problem(tensor, self.shapes[name], self.dtype(name))}")
        return problems

    def dtype(self, name: str) -> DType:
        return {"io": float_dtype(self.meta["dtype"]), "float32": FLOAT32, "uint8": UINT8}[RESULTS[name].dtype]


def mentions(result: Path) -> list[str]:
    """Every run of whole words in a result's file name, the longest first."""
    name = result.absolute().name.lower()
    words = [match.span() for match in re.finditer(r"[^\W_]+", name)]
    runs = (name[start:stop] for index, (start, _) in enumerate(words) for _, stop in words[index:])
    return sorted(runs, key=len, reverse=True)


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_stem: dict[str, list[Path]] = {}
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix in (".npz", ".safetensors"):
                self._by_stem.setdefault(path.stem.lower(), []).append(path)
            elif (path / MANIFEST).exists():
                self._by_stem.setdefault(path.name.lower(), []).append(path)
        self._unreadable: list[InputError] = []

    def named(self, name: str) -> list[Header]:
        return [header for path in self._by_stem.get(name.lower(), ()) if (header := Header.read(path))]

    @cached_property
    def _headers(self) -> list[Header]:
        headers: list[Header] = []
        for path in (path for paths in self._by_stem.values() for path in paths):
            try:
                headers += filter(None, [Header.read(path)])
            except InputError as error:
                self._unreadable.append(error)
        return headers

    @cached_property
    def _index(self) -> dict[Any, list[Header]]:
        """By case, by the case that it is a variant of, by hash, and by each size that a result may have."""
        index: dict[Any, list[Header]] = {}
        for header in self._headers:
            case = header.meta["case"].lower()
            keys: set[Any] = {case, re.sub(f"{_VARIANT}$", "", case), header.meta["inputs_sha256"]}
            for key in keys | {prod(shape) for shapes in header.shapes.values() for shape in shapes}:
                index.setdefault(key, []).append(header)
        return index

    def refuse_unreadable(self) -> None:
        for error in self._unreadable:
            raise InputError(f"{error}; make it again, remove it, or name the golden with --golden")

    def by_meta(self, meta: Mapping[str, Any]) -> Path:
        """The golden that a result's own meta was copied from."""
        same = [each for each in self.named(meta["case"]) if each.meta["inputs_sha256"] == meta["inputs_sha256"]]
        if not (same := same or self._index.get(meta["inputs_sha256"], [])):
            raise InputError(
                f"its meta is that of a golden of {meta['case']}, which is not in ./{self.folder}; {CHOOSE}"
            )
        return same[0].path

    def by_name(self, result: Path, tensors: Mapping[str, Any]) -> Path | None:
        """The golden that a result's file name names. If it names one that is not here, that is an error."""
        runs = mentions(result)
        for run in runs:
            is_case = re.sub(f"{_VARIANT}$", "", run) in CATALOGUE
            if (headers := self.named(run)) or is_case:
                headers = headers or self._index.get(run, [])
                break
        else:
            headers = next((self._index[run] for run in runs if run in self._index), [])
            if not headers:
                return None
        if not headers:
            self.refuse_unreadable()
            raise InputError(f"{result} is named for {run}, which has no golden in ./{self.folder}; {CHOOSE}")
        return _the_one(headers) or self._by_shapes(result, tensors, headers)

    def by_shapes(self, result: Path, tensors: Mapping[str, Any]) -> Path:
        """Only the goldens that have a result of the rarest of these sizes can fit."""
        first_call = [as_lazy(each) for (call, name), each in by_name(tensors).items() if name in RESULTS and not call]
        pools = [[header for size in _sizes(each) for header in self._index.get(size, ())] for each in first_call]
        near = min(filter(None, pools), key=len, default=[])
        if any(not header.mismatches(tensors) for header in near):
            return self._by_shapes(result, tensors, list(dict.fromkeys(near)))
        return self._by_shapes(result, tensors, self._headers)

    def _by_shapes(self, result: Path, tensors: Mapping[str, Any], headers: list[Header]) -> Path:
        mismatches = {header: header.mismatches(tensors) for header in headers}
        fitting = [header for header in headers if not mismatches[header]]
        if path := _the_one(fitting):
            return path
        if fitting:
            listed = ", ".join(str(each.path) for each in fitting[:12]) + (", ..." if len(fitting) > 12 else "")
            raise InputError(f"{len(fitting)} goldens fit {result}: {listed}; {CHOOSE}")
        self.refuse_unreadable()
        if not headers:
            raise InputError(f"{result} holds no inputs, and there is no golden in ./{self.folder}; {CHOOSE}")
        nearest = min(headers, key=lambda header: len(mismatches[header]))
        raise InputError(
            f"no golden has the shapes of {result} (for {nearest.path}, {mismatches[nearest][0]}); {CHOOSE}"
        )


def _sizes(tensor: LazyTensor) -> list[int]:
    """The numbers of elements that it may have."""
    return [prod(tensor.shape)] if tensor.dtype else [tensor.shape[0] // itemsize for itemsize in (1, 2, 4)]


def _the_one(headers: Iterable[Header]) -> Path | None:
    """One golden in several formats is still one golden."""
    by_inputs = {header.meta["inputs_sha256"]: header.path for header in reversed(list(headers))}
    return by_inputs.popitem()[1] if len(by_inputs) == 1 else None
