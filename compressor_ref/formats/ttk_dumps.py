"""The tensors that TTK dumps, flat or in a folder for each case, as inputs and results by name."""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided

from ..base.dtypes import Array
from ..base.errors import InputError
from ..base.tensors import LazyTensor, as_lazy
from . import pytorch
from .case_tables import table_rows
from .reading import file_dtype, naming_damage, npy_file, raw_file
from .ttk_table import INPUT_SLOTS, OUTPUT_SLOTS, TtkRow

_FILE = re.compile(
    r"(?:(?P<case>.+)_)?(?P<role>input|output)(?:_tensor)?(?:_(?P<mode>eager|graph_[a-z]+))?_(?P<slot>\d{1,2})"
    r"(?:_(?P<dtype>[a-z]+\d*))?(?:_+shape_\w+)?\.(?:bin|npy|pt)"
)
Slot = tuple[str, str, int]  # a role, a mode and an index


class Dump(NamedTuple):
    """One run of one case. An e2e case may have one for each mode."""

    name: str
    row: TtkRow
    inputs: dict[int, Path]
    outputs: dict[int, Path]

    def tensors(self) -> dict[str, Any]:
        row, tensors = self.row, dict[str, Any]()
        for slot, name in enumerate(INPUT_SLOTS):
            if row.shapes[name] is None:
                continue
            if slot not in self.inputs:
                raise InputError(f"{self.name} has no dump of input {slot}, {name}; run TTK with --dump in,out")
            tensors[name] = self._input(name, self.inputs[slot])
        for slot, name in enumerate(OUTPUT_SLOTS[row.api]):
            if slot in self.outputs:
                path = self.outputs[slot]
                tensors[name] = self._input("state_cache", path) if name == "state_cache_out" else _open(path)
        return tensors | row.scalars | {"dtype": row.dtypes["x"]}

    def _input(self, name: str, path: Path) -> Array:
        """In the table's shape. A strided cache is dumped as its whole buffer."""
        shape, tensor = tuple(self.row.shapes[name]), _open(path)
        with naming_damage(path):
            values = tensor.read() if tensor.dtype else tensor.read().view(file_dtype(self.row.dtypes[name]))
        if values.size == prod(shape):
            return values.reshape(shape)
        stride, flat = self.row.scalars["state_cache_stride_dim0"], values.reshape(-1)[self.row.cache_offset :]
        page_size = prod(shape[1:])
        if name != "state_cache" or stride == page_size or flat.size < (shape[0] - 1) * stride + page_size:
            raise InputError(f"{path} has {values.size} values, but the table gives {name} the shape {list(shape)}")
        return as_strided(flat, shape, [step * flat.itemsize for step in (stride, shape[2], 1)]).copy()


def _open(path: Path) -> LazyTensor:
    with naming_damage(path):
        tensor = (
            raw_file(path) if path.suffix == ".bin" else npy_file(path) if path.suffix == ".npy" else pytorch.load(path)
        )
    return as_lazy(tensor)


def find_dumps(folder: Path, table: Path) -> list[Dump]:
    """Those of the table's cases that have a device's output in the folder. Any other file is passed over."""
    rows = table_rows(table)
    if not all(row.has("tensor_view_shapes") for row in rows.values()):
        raise InputError(f"{table} is a pytest table, but dumps need the TTK table that they were run from")
    with naming_damage(folder):
        by_case = _files_by_case(folder)
    by_ending = {case[-12:]: found for case, found in by_case.items()}
    dumps = []
    for name, row in rows.items():
        prefix = row.text("dump_file_prefix", required=False) if row.has("dump_file_prefix") else ""
        files = _one_for_each_slot(by_case.get(prefix or name) or by_ending.get(_hash_of(prefix or name), []))
        inputs = {slot: path for (role, _, slot), path in sorted(files.items(), reverse=True) if role == "input"}
        for mode in dict.fromkeys(mode for role, mode, _ in sorted(files) if role == "output"):
            outputs = {slot: path for (role, own, slot), path in files.items() if (role, own) == ("output", mode)}
            dumps.append(Dump(f"{name} ({mode})" if mode else name, TtkRow(row), inputs, outputs))
    if not dumps:
        raise InputError(f"{folder} holds no device output of a case of {table}; run TTK with --dump in,out")
    return dumps


def _hash_of(name: str) -> str:
    """What TTK ends a folder's name with, if the case's own is not plain."""
    return sha256(name.encode()).hexdigest()[:12]


def _files_by_case(folder: Path) -> dict[str, list[tuple[Slot, Path]]]:
    by_case: dict[str, list[tuple[Slot, Path]]] = {}
    for path in _files(folder, depth=2):
        match = _FILE.fullmatch(path.name)
        if match and match["dtype"] != "none":
            slot = match["role"], match["mode"] or "", int(match["slot"])
            by_case.setdefault(match["case"] or path.absolute().parent.name, []).append((slot, path))
    return by_case


def _one_for_each_slot(found: list[tuple[Slot, Path]]) -> dict[Slot, Path]:
    files: dict[Slot, Path] = {}
    for slot, path in sorted(found, key=lambda each: each[1].suffix):  # as in TTK: bin, else npy, else pt
        first = files.setdefault(slot, path)
        if first != path and first.suffix == path.suffix and slot[0] == "output":
            raise InputError(f"{first} and {path} are dumps of the same output; check one run at a time")
    return files


def _files(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif depth and os.access(path, os.R_OK | os.X_OK) and path.is_dir():
            yield from _files(path, depth - 1)
